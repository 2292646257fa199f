"""`x @ weight.T`, for a batch of plain or quantized weights that are read where they lie."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from interfuse.backends.cpu.codes import E4M3_IN_HALF, power_of_two
from interfuse.backends.cpu.dots import SHIFTED_EXPONENT, UNSIGNED_OFFSET, Dot, choose_dot
from interfuse.backends.cpu.memory import LINE, Fixed, Row, Span, Width, cheapest_ways
from interfuse.backends.cpu.operands import LANES, Operand, operand
from interfuse.backends.cpu.products import SCALE_BLOCK, Block, Tile, add_directly, add_packed
from interfuse.backends.cpu.program import Program
from interfuse.backends.cpu.shares import Thread
from interfuse.backends.cpu.targets import Target, host_features
from interfuse.backends.cpu.vectors import F32, I32, Value, Variable, constant, join, loop, maximum, minimum

RESULT_LANES = 16
TOKENS_AT_ONCE = 256  # so that their staged copy stays in the L3


class Scales(NamedTuple):
    """A weight's: one for each row, or for each block of its columns."""

    entries: Operand
    by_block: bool
    row_shift: Any  # 2 to this power of rows share them

    @classmethod
    def of(cls, scales: Tensor, rows: int) -> "Scales":
        if scales.dim() == 0 or scales.shape == (rows, 1):
            return cls(operand(scales.view(-1)), False, None)
        return cls(operand(scales), True, 0 if len(scales) == rows else SCALE_BLOCK.bit_length() - 1)


def stage_kernel(
    thread: Thread, x: Operand, staged: Operand, corrections: Any, sizes: tuple[Value, ...], depth: Width, dot: Dot
) -> None:
    """Copies x as the factors that it is multiplied as, padded with zeros, and finds how to correct its sums."""
    for at, _ in thread.tokens(sizes):
        row, boost = x.at(*at), None
        if dot.shifts_codes:  # they are tiny, so x is made as large as it can be
            peak = Variable(constant(0, I32, LANES))
            for span in depth._replace(lanes=LANES, ways=cheapest_ways(x.dtype)).spans():
                peak.set(maximum(peak, abs(row.load(span)).view(I32)))
            exponent = 126 - minimum(maximum((peak.fold(maximum) >> 23) - 127, 0), 127)
            boost, corrections.at(*at)[0] = power_of_two(exponent), power_of_two(-SHIFTED_EXPONENT - exponent)
        found = Variable(constant(0, I32, depth.lanes))
        for span in depth.spans():
            factors = join(*(dot.load(row, piece) for piece in dot.pieces(span)))
            staged.at(*at).store_stored(span._replace(count=None), factors if boost is None else factors * boost)
            if dot.offsets_weights:
                found.set(found + factors.to(I32))
        if dot.offsets_weights:
            corrections.at(*at)[0] = found.fold() * -UNSIGNED_OFFSET


def matmul_kernel(
    thread: Thread, x: Operand, corrections: Any, weight: Operand, x_scales: Any, scales: Any, bias: Any, out: Operand,
    sums: Operand, panel: Any, sizes: tuple[Value, ...], depth: Width, block_rows: Value, block_depth: Value,
    dot: Dot, tile: Tile,
) -> None:  # fmt: skip
    """Each thread takes some rows of the weight, a block at a time."""
    batches, tokens, rows = sizes
    by_block = scales is not None and scales.by_block

    def block(batch: Value, top: Value, count: Value, left: Value) -> Block:
        def real(row: Value) -> Value:
            return top + minimum(row, count - 1)

        def scales_of(row: Value) -> Row:
            return scales.entries.at(real(row) >> scales.row_shift).onward(left // SCALE_BLOCK)

        return Block(
            tokens, count, depth._replace(size=minimum(depth.size - left, block_depth)),
            lambda token: x.at(batch, minimum(token, tokens - 1)).moved(left),
            lambda row: weight.at(batch, real(row)).moved(left), scales_of if by_block else None, sums,
        )  # fmt: skip

    def finish(batch: Value, token: Value, top: Value, span: Span) -> Value:
        y = sums.at(token).load(span._replace(count=None))
        y = (y + corrections.at(batch, token)[0] if dot.offsets_weights else y).to(F32)
        if weight.dtype == torch.uint8:
            y = y * (corrections.at(batch, token)[0] if dot.shifts_codes else E4M3_IN_HALF)
        y = y if x_scales is None else y * x_scales.at(token)[0]
        y = y if scales is None or by_block else y * scales.entries.at().onward(top).load(span)
        return y if bias is None else y + bias.at().onward(top).load(span)

    for batch, start, stop in thread.runs(batches, rows, tile.rows):
        for top in loop(start, stop, block_rows):
            count = minimum(stop - top, block_rows)
            for token in loop(0, tokens + tile.tokens - 1):
                for column in loop(0, count + 2 * tile.rows, RESULT_LANES):
                    sums.at(token).store(Span(column, RESULT_LANES), constant(0, dot.sums[0], RESULT_LANES))
            for left in loop(0, depth.size, block_depth):
                if panel:
                    add_packed(block(batch, top, count, left), dot, tile, *(part.at() for part in panel))
                else:
                    add_directly(block(batch, top, count, left), dot, tile)
            for token in loop(0, tokens):
                for span in Width(count, RESULT_LANES).spans():
                    out.at(batch, token).onward(top).store(span, finish(batch, token, top, span))


class Settings(NamedTuple):
    tile: Tile
    lanes: int  # columns in a step of the inner loop
    block_rows: int
    block_depth: int


def _packs(target: Target, tokens: int, x: torch.dtype, weight: torch.dtype) -> bool:
    """From where packing a weight costs less than it saves, on Zen 5 with AVX-512 and otherwise on Zen 3."""
    if x == torch.int8:
        return tokens > (13 if target.lanes == 16 else 48)
    return tokens > (8 if target.looks_up_bytes and (x, weight) == (torch.bfloat16, torch.uint8) else 20)


def _settings(target: Target, dot: Dot, tokens: int, weight: Tensor, packs: bool, by_block: bool) -> Settings:
    """A tile's sums take about three quarters of the registers."""
    if packs and target.lanes == 16:
        # Blocks are tall, since nothing prefetches their first panel, and so shallow that x takes half of the L2.
        height = 192 * (TOKENS_AT_ONCE // tokens)
        return Settings(Tile(Fixed(8), Fixed(32)), LINE // weight.element_size(), height, 512 * dot.in_word)
    if packs:
        tile = Tile(Fixed(6), Fixed(target.registers // 8 * target.lanes))
        return Settings(tile, 16 // weight.element_size(), 192, 2048 * dot.in_word)
    count = tokens if tokens <= 2 else 4
    if target.lanes == 16:  # few streams, each prefetched far ahead, draw the most from memory
        rows = {1: 4, 2: 4, 4: 4 - by_block} if dot.parts > 1 else {1: 2, 2: 2, 4: 6}
    else:  # block scales need a second set of sums, and decoding needs registers
        spare = target.registers > 16
        rows = {1: 4, 2: 3, 4: 2 + spare} if by_block or dot.shifts_codes else {1: 5, 2: 4, 4: 3 + spare}
    lanes = SCALE_BLOCK if by_block else max(dot.columns, LINE // weight.element_size())
    return Settings(Tile(Fixed(count), Fixed(rows[count])), lanes, 4096 // count, weight.shape[-1])


def torch_is_faster(target: Target, tokens: int, weight: Tensor, dtype: torch.dtype) -> bool:
    """For many tokens: oneDNN with AMX, and the BLAS for a thin fp32 weight or on a CPU that this is not tuned for."""
    if not _packs(target, tokens, dtype, weight.dtype):
        return False
    if dtype == torch.float32:
        return target.name != "avx2" or min(weight.shape) < 256
    return dtype == torch.bfloat16 and "amx-bf16" in host_features()


def has_plain_rows(weight: Tensor) -> bool:
    return weight.stride(-1) == 1 and weight.shape[-1] > 0


def token_runs(tokens: int) -> list[slice]:
    """As even as they can be."""
    count = -(-tokens // TOKENS_AT_ONCE)
    return [slice(tokens * run // count, tokens * (run + 1) // count) for run in range(count)]


def add_matmul(
    program: Program, x: Tensor, weight: Tensor, out: Tensor, bias: Tensor | None = None,
    x_scales: Tensor | None = None, scales: Tensor | None = None,
) -> None:  # fmt: skip
    """For x `[tokens, K]` and a weight `[N, K]` with contiguous rows, or a batch of both.

    `x_scales` is `[tokens, 1]`. `scales` is a scalar, `[N, 1]`, or `[N, blocks]` with or without one row for 128.
    """
    x, weight, out = (t.unsqueeze(0) if t.dim() == 2 else t for t in (x, weight, out))
    for run in token_runs(x.shape[1]):
        _add_run(program, x[:, run], weight, out[:, run], bias, x_scales if x_scales is None else x_scales[run], scales)


def _add_run(program: Program, x: Tensor, weight: Tensor, out: Tensor, bias: Any, x_scales: Any, scales: Any) -> None:
    (batches, tokens, depth), rows = x.shape, weight.shape[1]
    packs = _packs(program.target, tokens, x.dtype, weight.dtype)
    weight_scales = None if scales is None else Scales.of(scales, rows)
    by_block = weight_scales is not None and weight_scales.by_block
    dot = choose_dot(program.target, x.dtype, weight.dtype, packs, full_range=scales is not None and scales.dim() > 0)
    tile, lanes, block_rows, block_depth = _settings(program.target, dot, tokens, weight, packs, by_block)
    sum_type = torch.float32 if dot.factor.is_floating_point else torch.int32
    with program.scope():
        staged = operand(program.temporary(batches, tokens, -(-depth // lanes) * lanes, dtype=dot.factor))
        corrections = operand(program.temporary(batches, tokens, 1, dtype=sum_type))
        program.add(
            stage_kernel, x.numel(), x=operand(x), staged=staged, corrections=corrections, sizes=(batches, tokens),
            depth=Width.of(depth, lanes, dot.ways), dot=dot,
        )  # fmt: skip
        spare = 2 * tile.rows + RESULT_LANES  # for the sums of a tile that reaches past the last row
        sums = program.temporary(tokens + tile.tokens, min(rows, block_rows) + spare, dtype=sum_type, private=True)
        panel = packs and (
            operand(program.temporary(tile.rows * block_depth // dot.in_word, dtype=torch.int32, private=True)),
            operand(program.temporary(tile.rows * block_depth // SCALE_BLOCK, private=True)),
        )
        program.add(
            matmul_kernel, weight.numel() * (3 + tokens) // 16, x=staged, corrections=corrections,
            weight=operand(weight), x_scales=operand(x_scales), scales=weight_scales, bias=operand(bias),
            out=operand(out), sums=operand(sums), panel=panel, sizes=(batches, tokens, rows),
            depth=Width.of(depth, lanes, dot.ways), block_rows=block_rows, block_depth=block_depth, dot=dot, tile=tile,
        )  # fmt: skip
