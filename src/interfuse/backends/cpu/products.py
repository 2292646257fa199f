"""The two inner loops of the matmul. Each adds the products of a block of a weight with every token to their sums."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from interfuse.backends.cpu.dots import SHIFTED_CODES, Dot, NanWatch
from interfuse.backends.cpu.memory import LINE, Row, Span, Width
from interfuse.backends.cpu.operands import Operand
from interfuse.backends.cpu.vectors import (
    F32,
    I32,
    Value,
    Variable,
    constant,
    fence,
    fma,
    loop,
    maximum,
    minimum,
    transposed,
    when,
    zip_quads,
)
from interfuse.formats import FORMATS

SCALE_BLOCK = FORMATS["fp8_block"].block
AHEAD_BYTES = 384  # of the prefetch in each row
CODES_AHEAD = 1280  # the same for shifted FP8, which has fewer rows in flight
WIDE_AHEAD = 2048  # and with AVX-512, which takes a cache line at a time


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
    fours = [four.halved(4) for four in fours]
    return [fours[number // 4][number % 4] for number in range(len(vectors))]


def _add_span(dot: Dot, sums: list[list[Variable]], xs: list[Row], weights: list[Row], span: Span) -> None:
    parts = range(0, dot.columns, dot.lanes)[:: -1 if dot.shifts_codes else 1]  # the last codes are ready first
    # Four tokens' sums fill AVX2's registers, so a weight is read again for each part rather than spilled.
    crowded = len(xs) > 2 and dot.sums[1] == 8 and weights[0].dtype in (torch.bfloat16, torch.int8)
    for piece in dot.pieces(span):
        rows = list(range(len(weights)))  # the side with fewer registers is the one that is held in them
        for group in [[row] for row in rows] if len(xs) == 1 else [rows]:
            for part in parts:
                if crowded or part == parts[0]:
                    loaded = {row: dot.load(weights[row], piece) for row in group}
                for x, own in zip(xs, sums, strict=True):
                    factors = x.load_stored(Span(piece.start + part, dot.lanes))
                    for row, columns in loaded.items():
                        own[row].set(dot.accumulate(own[row], columns[part : part + dot.lanes], factors))
                if crowded:
                    fence(*(total for own in sums for total in own))


def _add_codes(
    dot: Dot, sums: list[list[Variable]], xs: list[Row], weights: list[Row], span: Span, nans: NanWatch
) -> None:
    """The same for FP8 that is shifted. The order is strict, or LLVM would mix the rows and run out of registers."""
    for number, piece in enumerate(dot.pieces(span)):
        for row, weight in enumerate(weights):
            if (row + number) % (LINE // dot.columns) == 0:  # in turns, since a burst would stall the arithmetic
                weight.moved(CODES_AHEAD).prefetch(piece)
            _add_span(dot, [[own[row]] for own in sums], xs, [weight], piece)
            codes = weight.load_stored(piece)  # which is still in its register
            fence(*(own[row] for own in sums))
            nans.see(codes)


def _zeros(element: Any, lanes: int, tokens: int, count: int) -> list[list[Variable]]:
    """Negative zeros, which LLVM knows that it need not add."""
    return [[Variable(constant(-0.0, element, lanes)) for _ in range(count)] for _ in range(tokens)]


def _restore_nans(block: Block) -> None:
    """Reads the block again, for the rows that hold a NaN code."""
    for row in loop(0, block.rows):
        nans = NanWatch()
        for span in block.depth._replace(lanes=SHIFTED_CODES, ragged=True).spans():
            nans.see(block.weight(row).load_stored(span))
        with when(nans.found()):
            for token in loop(0, block.tokens):
                block.sums.at(token)[row] = constant(math.nan, F32)


def add_directly(block: Block, dot: Dot, tile: Tile) -> None:
    """For few tokens, where reading the weight is the cost. A register's lanes are columns of one row.

    A tile's rows lie far apart, since several streams draw more from memory than one does.
    """
    apart = (block.rows + tile.rows - 1) // tile.rows | 1  # odd, or they would compete for the same sets of the L1
    nans = NanWatch() if dot.shifts_codes else None  # one for all rows, since registers are scarce
    element, lanes = dot.sums
    ahead = WIDE_AHEAD if lanes == 16 else AHEAD_BYTES
    if dot.shifts_codes and tile.tokens == 1:  # two registers of sums for a row, or each FMA would wait for the last
        dot = dot._replace(lanes=2 * dot.lanes, parts=dot.parts // 2)
    for first in loop(0, apart):
        rows = [first + number * apart for number in range(tile.rows)]
        weights, scales = [block.weight(row) for row in rows], block.scales and [block.scales(row) for row in rows]
        for token in loop(0, block.tokens, tile.tokens):
            xs = [block.x(token + number) for number in range(tile.tokens)]
            sums = _zeros(element, lanes if scales else dot.sums[1], *tile)
            for span in block.depth.spans():
                unscaled = _zeros(*dot.sums, *tile) if scales else sums
                if nans is None:
                    for weight in weights:
                        weight.moved(ahead // weight.dtype.itemsize).prefetch(span)
                    _add_span(dot, unscaled, xs, weights, span)
                else:
                    _add_codes(dot, unscaled, xs, weights, span, nans)
                for number, blocks in enumerate(scales or ()):
                    for own, part in zip(sums, unscaled, strict=True):
                        own[number].set(fma(part[number].halved(lanes), blocks[span.start // SCALE_BLOCK], own[number]))
            for number, found in enumerate(_lane_sums([total.halved(lanes) for own in sums for total in own])):
                totals, row = block.sums.at(token + number // tile.rows), rows[number % tile.rows]
                totals[row] = totals[row] + found
    if nans:
        with when(nans.found()):
            _restore_nans(block)


class Panel(NamedTuple):
    """Some rows of a block as factors, transposed in words of four bytes, which are what one lane multiplies."""

    top: Value
    rows: int
    words: Row
    scales: Row  # transposed too, if the block has any


def _pack(block: Block, dot: Dot, panel: Panel) -> None:
    lanes = dot.sums[1]
    for first in loop(0, panel.rows, lanes):
        weights = [block.weight(panel.top + first + number) for number in range(lanes)]
        for span in block.depth.spans():
            columns = transposed([row.load_stored(span).view(I32) for row in weights])
            for number, factors in enumerate(word for four in columns for word in dot.words(four, weights[0].dtype)):
                place = (span.start // dot.in_word + number) * panel.rows + first
                panel.words.store_stored(Span(place, lanes), factors.view(I32))
    if block.scales:
        for column in loop(0, (block.depth.size + SCALE_BLOCK - 1) // SCALE_BLOCK):
            for row in loop(0, panel.rows):  # innermost, so that their cache misses overlap
                panel.scales[column * panel.rows + row] = block.scales(panel.top + row)[column]


def _add_panel(block: Block, dot: Dot, panel: Panel, tokens: list[Value], ahead: tuple[Value, Value]) -> None:
    """Meanwhile it asks for some rows of the next panel, a little at a time: `ahead` is the first, and the step."""
    (element, lanes), size, step = dot.sums, block.depth.size, 4 * dot.in_word
    xs, firsts = [Row(block.x(token).pointer, torch.int32) for token in tokens], range(0, panel.rows, lanes)
    sums = _zeros(element, lanes, len(tokens), len(firsts))

    def hand_over(scales: Row | None) -> None:
        for token, own in zip(tokens, sums, strict=True):
            for first, total in zip(firsts, own, strict=True):
                totals, span = block.sums.at(token), Span(panel.top + first, lanes)
                before, scale = totals.load(span), scales and scales.load(Span(first, lanes))
                totals.store(span, before + total if scale is None else fma(total, scale, before))
                total.set(constant(0, element, lanes))

    for left in loop(0, size, SCALE_BLOCK):
        for row in loop(ahead[0], panel.rows, ahead[1]):
            block.weight(panel.top + panel.rows + row).prefetch(Span(left, SCALE_BLOCK))
        for start in loop(left // dot.in_word, (minimum(left + SCALE_BLOCK, size) + step - 1) // step * 4, 4):
            for word in (start + number for number in range(4)):
                weights = [panel.words.load(Span(word * panel.rows + first, lanes)) for first in firsts]
                for x, own in zip(xs, sums, strict=True):
                    factors = x[word].spread(lanes).view(dot.element)
                    for total, weight in zip(own, weights, strict=True):
                        total.set(dot.accumulate(total, weight.view(dot.element), factors))
                    if dot.factor == torch.int16 and lanes == 8:  # or LLVM would multiply ahead, and spill the sums
                        fence(*own)
        if block.scales:
            hand_over(panel.scales.moved(left // SCALE_BLOCK * panel.rows))
    if not block.scales:
        hand_over(None)


def add_packed(block: Block, dot: Dot, tile: Tile, words: Row, scales: Row) -> None:
    """For many tokens, where arithmetic is the cost. A few rows are packed, one to a lane, and serve them all."""
    passes = (block.tokens + tile.tokens - 1) // tile.tokens
    full = maximum(block.tokens - passes * (tile.tokens - 1), 0)  # the others take a token less, so that none is idle
    for top in loop(0, block.rows, tile.rows):
        panel = Panel(top, tile.rows, words, scales)
        _pack(block, dot, panel)
        for number in loop(0, passes):
            first = number * (tile.tokens - 1) + minimum(number, full)
            for count, applies in ((tile.tokens, number < full), (tile.tokens - 1, number >= full)):
                with when(applies):
                    _add_panel(block, dot, panel, [first + token for token in range(count)], (number, passes))
