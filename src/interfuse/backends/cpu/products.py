"""The two inner loops of the matmul. Each adds the products of a block of a weight with every token to their sums."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from interfuse.backends.cpu.dots import Dot
from interfuse.backends.cpu.memory import LINE, Row, Span, Width
from interfuse.backends.cpu.operands import Operand
from interfuse.backends.cpu.vectors import (
    I32,
    Value,
    Variable,
    constant,
    fma,
    join,
    loop,
    maximum,
    minimum,
    transposed,
    when,
    zip_quads,
)
from interfuse.formats import FORMATS

SCALE_BLOCK = FORMATS["fp8_block"].block
AHEAD_BYTES = 384


class Tile(NamedTuple):
    """The sums that are kept in registers."""

    tokens: int
    rows: int


class Block(NamedTuple):
    """Some rows and columns of a weight, and the same columns of x. Numbers past the last stand for the last."""

    tokens: Value
    rows: Value
    depth: Width
    x: Callable[[Value], Row]
    weight: Callable[[Value], Row]
    scales: Callable[[Value], Row] | None  # a row's, if it has one for each block of columns
    sums: Operand


def _lane_sums(vectors: list[Value]) -> list[Value]:
    """The sum of each vector's lanes. Taken four at a time, they share their shuffles."""
    fours = vectors + vectors[-1:] * (-len(vectors) % 4)
    for step in (1, 2):
        fours = [low + high for low, high in zip_quads(fours, step)]
    while (half := fours[0].lanes // 2) >= 4:
        fours = [four[:half] + four[half:] for four in fours]
    return [fours[number // 4][number % 4] for number in range(len(vectors))]


def _add_span(dot: Dot, sums: list[list[Variable]], xs: list[Row], weights: list[Row], span: Span) -> None:
    for piece in dot.pieces(span):
        rows = list(range(len(weights)))  # the side with fewer registers is the one that is held in them
        for group in [[row] for row in rows] if len(xs) == 1 else [rows]:
            loaded = {row: dot.load(weights[row], piece) for row in group}
            for part in range(0, dot.columns, dot.lanes):
                for x, own in zip(xs, sums, strict=True):
                    factors = x.load_stored(Span(piece.start + part, dot.lanes))
                    for row, columns in loaded.items():
                        own[row].set(dot.accumulate(own[row], columns[part : part + dot.lanes], factors))


def _zeros(dot: Dot, tokens: int, count: int) -> list[list[Variable]]:
    return [[Variable(constant(0, *dot.sums)) for _ in range(count)] for _ in range(tokens)]


def add_directly(block: Block, dot: Dot, tile: Tile) -> None:
    """For few tokens, where reading the weight is the cost. A register's lanes are columns of one row.

    A tile's rows lie far apart, since several streams draw more from memory than one does.
    """
    apart = (block.rows + tile.rows - 1) // tile.rows | 1  # odd, or they would compete for the same sets of the L1
    for first in loop(0, apart):
        rows = [first + number * apart for number in range(tile.rows)]
        weights, scales = [block.weight(row) for row in rows], block.scales and [block.scales(row) for row in rows]
        for token in loop(0, block.tokens, tile.tokens):
            xs, sums = [block.x(token + number) for number in range(tile.tokens)], _zeros(dot, *tile)
            for span in block.depth.spans():
                for weight in weights:
                    weight.moved(AHEAD_BYTES // weight.dtype.itemsize).prefetch(span)
                unscaled = _zeros(dot, *tile) if scales else sums
                _add_span(dot, unscaled, xs, weights, span)
                for number, blocks in enumerate(scales or ()):
                    for own, part in zip(sums, unscaled, strict=True):
                        own[number].set(fma(part[number], blocks[span.start // SCALE_BLOCK], own[number]))
            for number, found in enumerate(_lane_sums([total for own in sums for total in own])):
                totals, row = block.sums.at(token + number // tile.rows), rows[number % tile.rows]
                totals[row] = totals[row] + found


def _pack(block: Block, dot: Dot, top: Value, rows: int, panel: Row) -> None:
    """Rows from `top` as factors, transposed in words of four bytes, which are what one lane multiplies."""
    lanes = dot.sums[1]
    for first in loop(0, rows, lanes):
        weights = [block.weight(top + first + number) for number in range(lanes)]
        scales = block.scales and [block.scales(top + first + number) for number in range(lanes)]
        for span in block.depth.spans():  # of 16 bytes
            columns = transposed([row.load_stored(span).view(I32) for row in weights])
            scale = scales and join(*(row[span.start // SCALE_BLOCK].spread(1) for row in scales))
            for number, factors in enumerate(word for four in columns for word in dot.words(four, weights[0].dtype)):
                place = (span.start * dot.factor.itemsize // 4 + number) * rows + first
                panel.store_stored(Span(place, lanes), (factors if scale is None else factors * scale).view(I32))


def _add_panel(block: Block, dot: Dot, panel: Row, words: Value, tokens: list[Value], top: Value, rows: int) -> None:
    lanes = dot.sums[1]
    xs, firsts = [Row(block.x(token).pointer, torch.int32) for token in tokens], range(0, rows, lanes)
    sums = _zeros(dot, len(tokens), len(firsts))
    for start in loop(0, words, 4):
        for word in (start + number for number in range(4)):
            weights = [panel.load(Span(word * rows + first, lanes)).view(dot.element) for first in firsts]
            for x, own in zip(xs, sums, strict=True):
                factors = x[word].spread(lanes).view(dot.element)
                for total, weight in zip(own, weights, strict=True):
                    total.set(dot.accumulate(total, weight, factors))
    for token, own in zip(tokens, sums, strict=True):
        for first, total in zip(firsts, own, strict=True):
            totals, span = block.sums.at(token), Span(top + first, lanes)
            totals.store(span, totals.load(span) + total)


def add_packed(block: Block, dot: Dot, tile: Tile, panel: Row) -> None:
    """For many tokens, where arithmetic is the cost. A few rows are packed, one to a lane, and serve them all."""
    size, lanes = block.depth.size, block.depth.lanes
    words = (size + lanes - 1) // lanes * (lanes * dot.factor.itemsize // 4)
    passes = (block.tokens + tile.tokens - 1) // tile.tokens
    full = maximum(block.tokens - passes * (tile.tokens - 1), 0)  # the others take a token less, so that none is idle
    for top in loop(0, block.rows, tile.rows):
        _pack(block, dot, top, tile.rows, panel)
        for number in loop(0, passes):
            for row in loop(number, tile.rows, passes):
                coming = block.weight(top + tile.rows + row)
                for column in loop(0, size, LINE // coming.dtype.itemsize):
                    coming.prefetch(Span(column, 1), 2)
            first = number * (tile.tokens - 1) + minimum(number, full)
            for count, applies in ((tile.tokens, number < full), (tile.tokens - 1, number >= full)):
                with when(applies):
                    _add_panel(block, dot, panel, words, [first + token for token in range(count)], top, tile.rows)
