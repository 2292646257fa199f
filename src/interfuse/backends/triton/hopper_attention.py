"""8-bit attention for Hopper, in Gluon: one warp feeds tiles of keys and values to three warp groups.

A tile's exponentials take as long as its two matmuls. The groups drift apart, so that one's softmax runs beside the
others' matmuls. A program takes one block of queries after another, so that this holds from block to block too.
"""

from collections.abc import Sequence
from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from interfuse.backends.triton.attention import QUERIES, finish, locate_work, weigh
from interfuse.backends.triton.attention_codes import TILE, key_count
from interfuse.backends.triton.codes import to_e4m3
from interfuse.backends.triton.hopper import advance, barriers, tma_load
from interfuse.backends.triton.tiles import reveal, take_turn

GROUPS, STAGES = gl.constexpr(3), gl.constexpr(4)
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE.value, 32]))
TOTALS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 8, 32]))
E4M3_ONE = gl.constexpr(0x38)
ROWS = GROUPS.value * QUERIES.value


@gluon.jit
def _block(number: gl.tensor, counts: gl.tensor, sizes: gl.tuple) -> gl.tuple:
    """Where a block of queries lies, and how many keys and tiles it attends to."""
    work = locate_work(number, sizes, GROUPS * QUERIES)
    count = key_count(counts, work[0], reveal(sizes[2]))
    return work, count, gl.maximum(gl.cdiv(count, TILE), 1)


@gluon.jit
def _feed(
    q: gl.tensor, k: gl.tensor, v: gl.tensor, counts: gl.tensor, sizes: gl.tuple, blocks: gl.tensor, pipe: gl.tuple
) -> None:  # fmt: skip
    """The last tile goes first, since it alone needs a mask, and the queries go with it.

    The ring of queries is as long as that of the tiles, so a slot is free whenever the tile's is.
    """
    queries, keys, values, full, empty, _ = pipe
    BYTES: gl.constexpr = k.block_type.nbytes + v.block_type.nbytes
    stage, phase, slot = 0, 1, 0
    for number in range(gl.program_id(0), blocks, gl.num_programs(0)):
        work, _count, tiles = _block(number, counts, sizes)
        for step in range(tiles):
            tile, ready = work[5] + tiles - 1 - step, full.index(stage)
            mbarrier.wait(empty.index(stage), phase)
            mbarrier.expect(ready, BYTES + GROUPS * q.block_type.nbytes, pred=step == 0)
            mbarrier.expect(ready, BYTES, pred=step > 0)
            for group in gl.static_range(GROUPS):
                tma_load(q, [work[3] + group * QUERIES, 0], ready, queries.index(slot * GROUPS + group), pred=step == 0)
            tma_load(k, [tile * TILE, 0], ready, keys.index(stage))
            tma_load(v, [tile * v.block_type.shape[0], 0], ready, values.index(stage))
            stage, phase = advance(stage, phase, STAGES)
        slot = (slot + 1) % STAGES


@gluon.jit
def _step(
    queries: gl.tensor, pipe: gl.tuple, stage: gl.tensor, phase: gl.tensor, scale: gl.tensor, k_scale: gl.tensor,
    exists: gl.tensor, state: gl.tuple,
) -> gl.tuple:  # fmt: skip
    """The probabilities are summed by a matmul with ones, which saves a sixth of the loop's instructions."""
    _, keys, values, full, empty, ones = pipe
    levels, sums, totals = state
    SUMS: gl.constexpr = sums.type.layout
    mbarrier.wait(full.index(stage), phase)
    scores = gl.zeros((QUERIES, TILE), gl.int32, SCORES)
    scores = warpgroup_mma(queries, keys.index(stage).permute((1, 0)), scores, use_acc=False)
    weights, carry, levels = weigh(scores, scale * k_scale, exists, levels)
    weights = gl.convert_layout(weights, gl.DotOperandLayout(0, SUMS, 4), assert_trivial=True)
    codes = to_e4m3(weights, True).to(gl.float8e4nv, bitcast=True)
    product = warpgroup_mma(codes, values.index(stage).permute((1, 0)), sums, use_acc=False, is_async=True)
    codes = gl.convert_layout(codes, gl.DotOperandLayout(0, TOTALS, 4), assert_trivial=True)
    total = warpgroup_mma(codes, ones.permute((1, 0)), gl.zeros_like(totals), use_acc=False, is_async=True)
    product, total = warpgroup_mma_wait(0, (product, total))
    mbarrier.arrive(empty.index(stage))
    return levels, _carried(sums, carry) + product, _carried(totals, carry) + total


@gluon.jit
def _carried(sums: gl.tensor, carry: gl.tensor) -> gl.tensor:
    LAYOUT: gl.constexpr = sums.type.layout
    return sums * gl.convert_layout(carry, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]


@gluon.jit
def _attend(
    q_scales: gl.tensor, k_scales: gl.tensor, v_scales: gl.tensor, counts: gl.tensor, out: gl.tensor, strides: gl.tuple,
    sizes: gl.tuple, blocks: gl.tensor, pipe: gl.tuple, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    DIM: gl.constexpr = pipe[0].shape[2]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 32])
    stage, phase, slot = 0, 0, 0
    for number in range(gl.program_id(0), blocks, gl.num_programs(0)):
        work, count, tiles = _block(number, counts, sizes)
        queries, last_scale = pipe[0].index(slot * GROUPS + GROUP), k_scales + (work[5] + tiles - 1)
        query = GROUP * QUERIES + gl.arange(0, QUERIES, gl.SliceLayout(1, SCORES))
        q_scale = gl.load(q_scales + work[3] + query, work[2] + query < reveal(sizes[0]), other=0)
        lowest = gl.full((QUERIES,), float("-inf"), gl.float32, gl.SliceLayout(1, SCORES))
        state = (lowest, lowest), gl.zeros((QUERIES, DIM), gl.float32, SUMS), gl.zeros((QUERIES, 8), gl.float32, TOTALS)
        exists = ((tiles - 1) * TILE + gl.arange(0, TILE, gl.SliceLayout(0, SCORES)) < count)[None, :]

        state = _step(queries, pipe, stage, phase, q_scale, gl.load(last_scale), exists, state)
        stage, phase = advance(stage, phase, STAGES)
        for step in range(1, tiles):
            state = _step(queries, pipe, stage, phase, q_scale, gl.load(last_scale - step), None, state)
            stage, phase = advance(stage, phase, STAGES)

        one_column, _ = gl.split(gl.reshape(state[2], (QUERIES, 4, 2)))  # they are all alike, and the rest compile away
        total = gl.convert_layout(gl.max(one_column, 1), gl.SliceLayout(1, SUMS), assert_trivial=True)
        token = work[2] + GROUP * QUERIES + gl.arange(0, QUERIES, gl.SliceLayout(1, SUMS))[:, None]
        column = gl.arange(0, DIM, gl.SliceLayout(0, SUMS))[None, :]
        finish(state[1], total, v_scales, out, strides, sizes, work, token, column, count)
        slot = (slot + 1) % STAGES


@gluon.jit(do_not_specialize=["blocks"])
def attention_kernel(
    q: gl.tensor, k: gl.tensor, v: gl.tensor, q_scales: gl.tensor, k_scales: gl.tensor, v_scales: gl.tensor,
    counts: gl.tensor, out: gl.tensor, strides: gl.tuple, sizes: gl.tuple, blocks: gl.tensor,
) -> None:  # fmt: skip
    """q, k and v are tensor descriptors of the codes."""
    DIM: gl.constexpr = q.block_type.shape[1]
    ones = gl.full((8, TILE), E4M3_ONE, gl.uint8, gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
    pipe = (
        gl.allocate_shared_memory(q.dtype, [STAGES * GROUPS, QUERIES, DIM], q.layout),
        gl.allocate_shared_memory(k.dtype, [STAGES, TILE, DIM], k.layout),
        gl.allocate_shared_memory(v.dtype, [STAGES, DIM, TILE], v.layout),
        barriers(STAGES, 1),
        barriers(STAGES, GROUPS),
        gl.allocate_shared_memory(v.dtype, [8, TILE], v.layout, ones.to(v.dtype, bitcast=True)),
    )
    fence_async_shared()
    take_turn()
    gl.warp_specialize(
        [
            (_attend, (q_scales, k_scales, v_scales, counts, out, strides, sizes, blocks, pipe, 0)),
            (_attend, (q_scales, k_scales, v_scales, counts, out, strides, sizes, blocks, pipe, 1)),
            (_attend, (q_scales, k_scales, v_scales, counts, out, strides, sizes, blocks, pipe, 2)),
            (_feed, (q, k, v, counts, sizes, blocks, pipe)),
        ],
        [4, 4, 1],  # warps of each but the first
        [160, 160, 32],  # and registers
    )


def describe(tensors: Sequence[Any]) -> list[Any]:
    q, k, v, *others = tensors
    matrices = (q, QUERIES.value), (k, TILE.value), (v.view(torch.float8_e4m3fn), q.shape[1])
    return [
        TensorDescriptor.from_tensor(x, [rows, x.shape[1]], gl.NVMMASharedLayout(x.shape[1], 8, rank=2))
        for x, rows in matrices
    ] + others
