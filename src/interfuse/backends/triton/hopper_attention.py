"""Attention for Hopper, in Gluon: one warp feeds tiles of keys and values to three warp groups.

The groups drift apart, so that one's softmax runs beside the others' matmuls. A program takes one block of queries
after another, so that this holds from block to block too. The last heads may go in blocks for two groups, so that all
processors end together.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from interfuse.backends import Kernel
from interfuse.backends.layout import Ints, row_step
from interfuse.backends.triton import launch
from interfuse.backends.triton.attention import QUERIES, average, locate_work
from interfuse.backends.triton.attention_codes import TILE, key_count
from interfuse.backends.triton.hopper import advance, barriers, pinned, store_product, sums_layout, tma_load
from interfuse.backends.triton.hopper_softmax import sums_in_8_bits, sums_in_16_bits
from interfuse.backends.triton.launch import cdiv
from interfuse.backends.triton.tiles import conceal, element_type, own_strides, reveal, take_turn

GROUPS = gl.constexpr(3)
TALL, SHORT = gl.constexpr(GROUPS.value * QUERIES.value), gl.constexpr(2 * QUERIES.value)
E4M3_ONE = gl.constexpr(0x38)
NO_TURN = gl.constexpr(2**31 - 1)


@gluon.jit
def _block(turn: gl.tensor, counts: gl.tensor, job: gl.tuple) -> gl.tuple:
    """Where a block of queries lies, the token after its last, and how many keys and tiles it attends to."""
    sizes, tall_heads, blocks = job
    number, length = gl.where(turn < blocks, turn, turn - blocks), reveal(sizes[0])
    tall = tall_heads * gl.cdiv(length, TALL)
    rows = gl.where(number < tall, TALL, SHORT)
    work = locate_work(
        gl.where(number < tall, number, number - tall + tall_heads * gl.cdiv(length, SHORT)), sizes, rows
    )
    count = key_count(counts, work[0], reveal(sizes[2]))
    return work, gl.minimum(work[2] + rows, length), count, gl.maximum(gl.cdiv(count, TILE), 1)


@gluon.jit
def _next_turn(turn: gl.tensor, blocks: gl.tensor, retry: gl.tensor, board: gl.tuple, group: gl.tensor) -> gl.tensor:
    """A program takes its share of the blocks, and then, as turn `blocks + number`, each that a group asks to retry."""
    ONE: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    following = turn + gl.num_programs(0)
    if board is None:
        following = gl.where(following < blocks, following, NO_TURN)
    elif following >= blocks:
        retries, posted = board
        if turn < blocks:
            retries.index(group).store(gl.full((1,), retry, gl.int32, ONE))
            mbarrier.arrive(posted)
        mbarrier.wait(posted, 0)
        following = gl.to_tensor(NO_TURN)
        for other in gl.static_range(GROUPS):
            asked = gl.max(retries.index(other).load(ONE), 0)
            following = gl.where(asked > turn, gl.minimum(following, asked), following)
    return following


@gluon.jit
def _corner(steps: gl.tuple, sample: gl.tensor, head: gl.tensor, token: gl.tensor) -> gl.tuple:
    return sample * reveal(steps[0]) + head * reveal(steps[1]) + token, head * reveal(steps[2])


@gluon.jit
def _feed(
    q: gl.tensor, k: gl.tensor, v: gl.tensor, counts: gl.tensor, steps: gl.tuple, job: gl.tuple, queries: gl.tensor,
    ring: gl.tuple, board: gl.tuple,
) -> None:  # fmt: skip
    """The tile that needs a mask goes first, and the queries go with it.

    The ring of queries is as long as that of the keys, so a slot is free whenever the tile's is. In 16 bits the ring is
    short, so keys and values have barriers of their own.
    """
    keys, values, full, empty = ring
    PARTS: gl.constexpr = full.shape[0] // keys.shape[0]
    BYTES: gl.constexpr = k.block_type.nbytes * 2 // PARTS
    stage, phase, slot, turn = 0, 1, 0, gl.program_id(0)
    while turn != NO_TURN:
        work, _, count, tiles = _block(turn, counts, job)
        key_head = work[4] % reveal(job[0][3])
        for step in range(tiles):
            if steps is None:
                tile = work[5] + tiles - 1 - step
                q_at, k_at, v_at = (work[3], 0), (tile * TILE, 0), (tile * values.shape[1], 0)
            else:  # the first two tiles overlap, since what lies past the last key may be anything
                token, q_at = gl.maximum(count - (tiles - step) * TILE, 0), _corner(steps[0], work[0], work[1], work[2])
                k_at, v_at = _corner(steps[1], work[0], key_head, token), _corner(steps[2], work[0], key_head, token)
            ready = full.index(PARTS * stage)
            mbarrier.wait(empty.index(PARTS * stage), phase)
            mbarrier.expect(ready, BYTES + GROUPS * q.block_type.nbytes, pred=step == 0)
            mbarrier.expect(ready, BYTES, pred=step > 0)
            for group in gl.static_range(GROUPS):
                own = queries.index(slot * GROUPS + group)
                tma_load(q, [q_at[0] + group * QUERIES, q_at[1]], ready, own, pred=step == 0)
            tma_load(k, [k_at[0], k_at[1]], ready, keys.index(stage))
            if PARTS == 2:
                ready = full.index(2 * stage + 1)
                mbarrier.wait(empty.index(2 * stage + 1), phase)
                mbarrier.expect(ready, BYTES)
            tma_load(v, [v_at[0], v_at[1]], ready, values.index(stage))
            stage, phase = advance(stage, phase, keys.shape[0])
        slot, turn = (slot + 1) % keys.shape[0], _next_turn(turn, job[2], NO_TURN, board, GROUPS)


@gluon.jit
def _let_pass(ring: gl.tuple, position: gl.tuple, tiles: gl.tensor) -> gl.tuple:
    keys, _, full, empty = ring
    PARTS: gl.constexpr = full.shape[0] // keys.shape[0]
    stage, phase = position
    for _step in range(tiles):
        for part in gl.static_range(PARTS):
            mbarrier.wait(full.index(PARTS * stage + part), phase)
            mbarrier.arrive(empty.index(PARTS * stage + part))
        stage, phase = advance(stage, phase, keys.shape[0])
    return stage, phase


@gluon.jit
def _store(
    out: gl.tensor, strides: gl.tuple, scales: gl.tensor, step: gl.tensor, job: gl.tuple, work: gl.tuple,
    first: gl.tensor, end: gl.tensor, y: gl.tensor, DTYPE: gl.constexpr,
) -> None:  # fmt: skip
    if scales is not None:
        step = pinned(step)
        scales += (work[0] * reveal(job[0][0])).to(gl.int64) * step + work[1]
    store_product(out, strides, scales, step, work[:2], first, end, y, DTYPE)


@gluon.jit
def _attend(
    scales: gl.tuple, counts: gl.tensor, out: gl.tensor, strides: gl.tuple, out_scales: gl.tensor,
    scale_step: gl.tensor, job: gl.tuple, queries: gl.tensor, ring: gl.tuple, board: gl.tuple, DTYPE: gl.constexpr,
    group: gl.tensor,
) -> None:  # fmt: skip
    """A group whose sums overflow asks to retry that block, and is careful from then on, so it asks only once."""
    BITS: gl.constexpr = queries.dtype.primitive_bitwidth
    SUMS: gl.constexpr = sums_layout(queries.shape[2], BITS)
    position, slot, turn, retry = (gl.to_tensor(0), gl.to_tensor(0)), 0, gl.program_id(0), gl.to_tensor(NO_TURN)
    while turn != NO_TURN:
        work, end, count, tiles = _block(turn, counts, job)
        first, own = work[2] + group * QUERIES, queries.index(slot * GROUPS + group)
        if first < end and (turn < job[2] or turn == retry):
            token = first + gl.arange(0, QUERIES, gl.SliceLayout(1, SUMS))
            if BITS == 8:
                q_scales, k_scales, v_scales, ones = scales
                query = group * QUERIES + gl.arange(0, QUERIES, gl.SliceLayout(1, sums_layout(TILE, 8)))
                q_scale = gl.load(q_scales + work[3] + query)
                sums, total, position = sums_in_8_bits(
                    own, ring, position, count, tiles, ones, q_scale, k_scales + work[5]
                )
            else:
                sums, total, position = sums_in_16_bits(own, ring, position, count, tiles, scales[0], retry != NO_TURN)
                v_scales = None
            if board is not None:
                overflows = (token < end) & ~(gl.sum(gl.abs(sums), 1) + total < 2.0**120)
                if gl.max(overflows.to(gl.int32), 0) > 0 and retry == NO_TURN:
                    retry, end = job[2] + turn, 0  # nothing is stored, since `out` may be q
            column = gl.arange(0, queries.shape[2], gl.SliceLayout(0, SUMS))[None, :]
            y = average(sums, total, v_scales, work, column, None if counts is None else count)
            _store(out, strides, out_scales, scale_step, job, work, first, end, y, DTYPE)
        else:
            position = _let_pass(ring, position, tiles)
        slot, turn = (slot + 1) % ring[0].shape[0], _next_turn(turn, job[2], retry, board, group)


@gluon.jit(do_not_specialize=["scale_step", "tall_heads", "blocks"])
def attention_kernel(
    q: gl.tensor, k: gl.tensor, v: gl.tensor, q_scales: gl.tensor, k_scales: gl.tensor, v_scales: gl.tensor,
    counts: gl.tensor, out: gl.tensor, out_scales: gl.tensor,
    strides: gl.tuple, scale_step: gl.tensor, steps: gl.tuple, sizes: gl.tuple, tall_heads: gl.tensor,
    blocks: gl.tensor, scale: gl.tensor, DTYPE: gl.constexpr,
) -> None:  # fmt: skip
    """q, k and v are tensor descriptors: of codes, with scales, or of 16-bit operands, with `steps` and `scale`."""
    PARTS: gl.constexpr = q.dtype.primitive_bitwidth // 8
    STAGES: gl.constexpr = 2 if k.block_type.nbytes > 16384 else 4
    queries = gl.allocate_shared_memory(q.dtype, [STAGES * GROUPS, QUERIES, q.block_type.shape[1]], q.layout)
    ring = (
        gl.allocate_shared_memory(k.dtype, [STAGES, TILE, k.block_type.shape[1]], k.layout),
        gl.allocate_shared_memory(v.dtype, [STAGES, v.block_type.shape[0], v.block_type.shape[1]], v.layout),
        barriers(STAGES * PARTS, 1),
        barriers(STAGES * PARTS, GROUPS),
    )
    job, board = (sizes, tall_heads, blocks), None
    if q.dtype == gl.bfloat16:  # in the others, weights always follow the highest score
        retries = gl.allocate_shared_memory(gl.int32, [GROUPS + 1, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        board = (retries, barriers(1, GROUPS + 1).index(0))
    if steps is None:
        ones = gl.full((8, TILE), E4M3_ONE, gl.uint8, gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
        ones = gl.allocate_shared_memory(v.dtype, [8, TILE], v.layout, ones.to(v.dtype, bitcast=True))
        scales = (q_scales, k_scales, v_scales, ones)  # type: gl.tuple
    else:
        scales = (scale,)
    fence_async_shared()
    take_turn()
    gl.warp_specialize(
        [
            (_attend, (scales, counts, out, strides, out_scales, scale_step, job, queries, ring, board, DTYPE,
                       gl.to_tensor(0))),
            (_attend, (scales, counts, out, strides, out_scales, scale_step, job, queries, ring, board, DTYPE,
                       gl.to_tensor(1))),
            (_attend, (scales, counts, out, strides, out_scales, scale_step, job, queries, ring, board, DTYPE,
                       gl.to_tensor(2))),
            (_feed, (q, k, v, counts, steps, job, queries, ring, board)),
        ],
        [4, 4, 1],  # warps of each but the first
        [160, 160, 32],  # and registers
    )  # fmt: skip


def _describe(x: Tensor, shape: Ints, step: int, rows: int, columns: int) -> Any:
    layout = gl.NVMMASharedLayout(min(128, columns * x.element_size()), 8 * x.element_size(), rank=2)
    return TensorDescriptor(x, shape, [step, 1], [rows, columns], layout)


def _launcher(q: Tensor, k_shape: Ints, out: Tensor, scales: Tensor | None, describe: Any, **arguments: Any) -> Kernel:
    (batch, length, heads, _), processors = q.shape, launch.processors(out.device)
    tall, short = cdiv(length, TALL.value), cdiv(length, SHORT.value)
    tall_heads, blocks = min(
        ((n, n * tall + (batch * heads - n) * short) for n in range(batch * heads, -1, -1)[:processors]),
        key=lambda choice: launch.waves(choice[0] * tall, choice[1], processors),
    )
    return launch.launcher(
        attention_kernel, min(blocks, processors), out.device, launch.HOPPER_OPTIONS, describe,
        strides=own_strides(out.view(q.shape).transpose(1, 2)), scale_step=None if scales is None else row_step(scales),
        sizes=conceal((length, heads, *k_shape[1:3])), tall_heads=tall_heads, blocks=blocks,
        DTYPE=element_type(q.dtype), **arguments,
    )  # fmt: skip


def launcher_for_codes(q: Tensor, k_shape: Ints, out: Tensor, scales: Tensor | None) -> Kernel:
    def describe(tensors: Sequence[Any]) -> list[Any]:
        q, k, v, *others = tensors
        matrices = (q, QUERIES.value), (k, TILE.value), (v.view(torch.float8_e4m3fn), q.shape[1])
        return [_describe(x, x.shape, x.shape[1], rows, x.shape[1]) for x, rows in matrices] + others

    return _launcher(q, k_shape, out, scales, describe, steps=None, scale=None)


def _as_matrix(x: Tensor) -> tuple[Ints, Ints] | None:
    """A shape in which each token of `[B, S, H, d]` is a row; and the rows to the next sample, and the rows and columns
    to the next head. None if the copy engine cannot read x so.
    """
    (batch, length, heads, dim), step = x.shape, x.stride(1)
    if x.stride(3) != 1 or step < dim or any(stride % 8 for stride in x.stride()[:3]):
        return None
    (sample_rows, askew), (head_rows, head_columns) = divmod(x.stride(0), step), divmod(x.stride(2), step)
    shape = (batch - 1) * sample_rows + (heads - 1) * head_rows + length, (heads - 1) * head_columns + dim
    fits = not (askew and batch > 1) and shape[1] <= step and max(*shape, sample_rows, head_rows) < 2**30 - 256
    return (shape, (sample_rows, head_rows, head_columns)) if fits else None


def launcher_for_operands(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, scales: Tensor | None, scale: float
) -> Kernel | None:
    matrices: list[Any] = [_as_matrix(x) for x in (q, k, v)]
    if None in matrices:
        return None

    def describe(tensors: Sequence[Any]) -> list[Any]:
        operands = zip(tensors, matrices, (QUERIES.value, TILE.value, TILE.value), strict=False)
        return [_describe(x, shape, x.stride(1), rows, x.shape[3]) for x, (shape, _), rows in operands] + [*tensors[3:]]

    steps = tuple(conceal(steps) for _, steps in matrices)
    return _launcher(q, k.shape, out, scales, describe, steps=steps, scale=scale * math.log2(math.e))
