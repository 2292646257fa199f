"""8-bit attention for Hopper, in Gluon: one warp feeds tiles of keys and values to three warp groups.

A tile's exponentials take as long as its two matmuls. The groups drift apart, so that one's softmax runs beside the
others' matmuls.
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
def _feed(q: gl.tensor, k: gl.tensor, v: gl.tensor, pipe: gl.tuple, work: gl.tuple, tiles: gl.tensor) -> None:
    """The last tile goes first, since it alone needs a mask."""
    queries, keys, values, asked, full, empty, _ = pipe
    mbarrier.expect(asked, GROUPS * q.block_type.nbytes)
    for group in gl.static_range(GROUPS):
        tma_load(q, [work[3] + group * QUERIES, 0], asked, queries.index(group))
    stage, phase = 0, 1
    for step in range(tiles):
        tile = work[5] + tiles - 1 - step
        mbarrier.wait(empty.index(stage), phase)
        mbarrier.expect(full.index(stage), k.block_type.nbytes + v.block_type.nbytes)
        tma_load(k, [tile * TILE, 0], full.index(stage), keys.index(stage))
        tma_load(v, [tile * v.block_type.shape[0], 0], full.index(stage), values.index(stage))
        stage, phase = advance(stage, phase, STAGES)


@gluon.jit
def _step(
    queries: gl.tensor, pipe: gl.tuple, stage: gl.tensor, phase: gl.tensor, scale: gl.tensor, k_scale: gl.tensor,
    exists: gl.tensor, state: gl.tuple, sums: gl.tensor, totals: gl.tensor,
) -> gl.tuple:  # fmt: skip
    """The probabilities are summed by a matmul with ones, which saves a sixth of the loop's instructions."""
    _, keys, values, _, full, empty, ones = pipe
    SUMS: gl.constexpr = sums.type.layout
    mbarrier.wait(full.index(stage), phase)
    scores = gl.zeros((QUERIES, TILE), gl.int32, SCORES)
    scores = warpgroup_mma(queries, keys.index(stage).permute((1, 0)), scores, use_acc=False)
    weights, carry, state = weigh(scores, scale * k_scale, exists, state)
    weights = gl.convert_layout(weights, gl.DotOperandLayout(0, SUMS, 4), assert_trivial=True)
    codes = to_e4m3(weights, True).to(gl.float8e4nv, bitcast=True)
    product = warpgroup_mma(codes, values.index(stage).permute((1, 0)), sums, use_acc=False, is_async=True)
    codes = gl.convert_layout(codes, gl.DotOperandLayout(0, TOTALS, 4), assert_trivial=True)
    total = warpgroup_mma(codes, ones.permute((1, 0)), gl.zeros_like(totals), use_acc=False, is_async=True)
    product, total = warpgroup_mma_wait(0, (product, total))
    mbarrier.arrive(empty.index(stage))
    return state, _carried(sums, carry) + product, _carried(totals, carry) + total


@gluon.jit
def _carried(sums: gl.tensor, carry: gl.tensor) -> gl.tensor:
    LAYOUT: gl.constexpr = sums.type.layout
    return sums * gl.convert_layout(carry, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]


@gluon.jit
def _attend(
    q_scales: gl.tensor, k_scales: gl.tensor, v_scales: gl.tensor, out: gl.tensor, strides: gl.tuple, sizes: gl.tuple,
    pipe: gl.tuple, work: gl.tuple, count: gl.tensor, tiles: gl.tensor, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    queries = pipe[0].index(GROUP)
    DIM: gl.constexpr = queries.shape[1]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 32])
    query = GROUP * QUERIES + gl.arange(0, QUERIES, gl.SliceLayout(1, SCORES))
    q_scale = gl.load(q_scales + work[3] + query, work[2] + query < reveal(sizes[0]), other=0)
    lowest = gl.full((QUERIES,), float("-inf"), gl.float32, gl.SliceLayout(1, SCORES))
    sums, totals = gl.zeros((QUERIES, DIM), gl.float32, SUMS), gl.zeros((QUERIES, 8), gl.float32, TOTALS)
    k_scales += work[5] + tiles - 1
    exists = ((tiles - 1) * TILE + gl.arange(0, TILE, gl.SliceLayout(0, SCORES)) < count)[None, :]

    mbarrier.wait(pipe[3], 0)
    state, sums, totals = _step(queries, pipe, 0, 0, q_scale, gl.load(k_scales), exists, (lowest, lowest), sums, totals)
    stage, phase = 1, 0
    for step in range(1, tiles):
        k_scale = gl.load(k_scales - step)
        state, sums, totals = _step(queries, pipe, stage, phase, q_scale, k_scale, None, state, sums, totals)
        stage, phase = advance(stage, phase, STAGES)

    one_column, _ = gl.split(gl.reshape(totals, (QUERIES, 4, 2)))  # they are all alike, and the rest compile away
    total = gl.convert_layout(gl.max(one_column, 1), gl.SliceLayout(1, SUMS), assert_trivial=True)
    token = work[2] + GROUP * QUERIES + gl.arange(0, QUERIES, gl.SliceLayout(1, SUMS))[:, None]
    column = gl.arange(0, DIM, gl.SliceLayout(0, SUMS))[None, :]
    finish(sums, total, v_scales, out, strides, sizes, work, token, column, count)


@gluon.jit
def attention_kernel(
    q: gl.tensor, k: gl.tensor, v: gl.tensor, q_scales: gl.tensor, k_scales: gl.tensor, v_scales: gl.tensor,
    counts: gl.tensor, out: gl.tensor, strides: gl.tuple, sizes: gl.tuple, DIM: gl.constexpr, NATIVE_FP8: gl.constexpr,
) -> None:  # fmt: skip
    """q, k and v are tensor descriptors of the codes."""
    ones = gl.full((8, TILE), E4M3_ONE, gl.uint8, gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
    pipe = (
        gl.allocate_shared_memory(q.dtype, [GROUPS, QUERIES, DIM], q.layout),
        gl.allocate_shared_memory(k.dtype, [STAGES, TILE, DIM], k.layout),
        gl.allocate_shared_memory(v.dtype, [STAGES, DIM, TILE], v.layout),
        barriers(1, 1).index(0),
        barriers(STAGES, 1),
        barriers(STAGES, GROUPS),
        gl.allocate_shared_memory(v.dtype, [8, TILE], v.layout, ones.to(v.dtype, bitcast=True)),
    )
    fence_async_shared()
    work = locate_work(sizes, GROUPS * QUERIES)
    take_turn()
    count = key_count(counts, work[0], reveal(sizes[2]))
    tiles = gl.maximum(gl.cdiv(count, TILE), 1)
    gl.warp_specialize(
        [
            (_attend, (q_scales, k_scales, v_scales, out, strides, sizes, pipe, work, count, tiles, 0)),
            (_attend, (q_scales, k_scales, v_scales, out, strides, sizes, pipe, work, count, tiles, 1)),
            (_attend, (q_scales, k_scales, v_scales, out, strides, sizes, pipe, work, count, tiles, 2)),
            (_feed, (q, k, v, pipe, work, tiles)),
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
