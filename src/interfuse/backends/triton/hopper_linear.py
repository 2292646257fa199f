"""The matmul for Hopper, in Gluon: its kernel, and what follows the sums of `hopper_sums`."""

from functools import cache
from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from interfuse.backends.triton.activation import activate_product
from interfuse.backends.triton.adaln import add_gated
from interfuse.backends.triton.hopper import barrier, barriers, rows_of, store_product, sums_layout, tma_load, tma_store
from interfuse.backends.triton.hopper_sums import (
    DEPTH_BYTES,
    GROUPS,
    HALF,
    SLAB,
    STAGES,
    feed,
    place_tile,
    sum_tile,
    tiles_across,
)
from interfuse.backends.triton.rows import with_row
from interfuse.backends.triton.tiles import take_turn, token_tile

mbarrier, tma = hopper.mbarrier, hopper.tma

CHUNK, RING = gl.constexpr(32), gl.constexpr(4)  # columns finished at a time, and buffers that they leave through


@gluon.jit
def _chunks(half: gl.tensor) -> gl.tuple:
    """Four runs of CHUNK columns. Each thread keeps the values it has."""
    LAYOUT: gl.constexpr = sums_layout(CHUNK, 16)
    even, odd = gl.split(gl.permute(gl.reshape(half, (SLAB, 2, 2, CHUNK)), (0, 3, 1, 2)))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    return (
        gl.convert_layout(first, LAYOUT, assert_trivial=True), gl.convert_layout(second, LAYOUT, assert_trivial=True),
        gl.convert_layout(third, LAYOUT, assert_trivial=True), gl.convert_layout(fourth, LAYOUT, assert_trivial=True),
    )  # fmt: skip


@gluon.jit
def _load_columns(vector: gl.tensor, step: gl.tensor, firsts: gl.tuple, rows: gl.tensor) -> gl.tuple:
    """A scale, a bias or a gate for each column of a tile's halves, or ones if there is no such vector."""
    column = gl.arange(0, HALF, gl.BlockedLayout([1], [32], [4], [0]))
    if vector is None:
        return 1.0, 1.0
    else:
        return [gl.load(vector + (first + column) * step, first + column < rows, other=0) for first in firsts]


@gluon.jit
def _scale_and_bias(
    sums: gl.tensor, x_scale: gl.tensor, scales: gl.tensor, biases: gl.tensor, half: gl.tensor, START: gl.constexpr
) -> gl.tensor:
    """`scales` and `biases` are in shared memory, or None. `half` counts through all groups."""
    COLUMNS: gl.constexpr = gl.SliceLayout(0, sums.type.layout)
    y = sums.to(gl.float32)
    if scales is not None:
        if x_scale is not None:
            y *= rows_of(x_scale, sums)[:, None]
        y = y * scales.index(half).slice(START, sums.shape[1]).load(COLUMNS)[None, :]
    if biases is not None:
        y += biases.index(half).slice(START, sums.shape[1]).load(COLUMNS)[None, :]
    return y


@gluon.jit
def _finish(
    sums: gl.tensor, others: gl.tensor, x_scale: gl.tensor, scales: gl.tensor, biases: gl.tensor, group: gl.tensor,
    half: gl.tensor, START: gl.constexpr, JOB: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Some columns of one half, up to their activation. If that is gated, `others` are those of the second half."""
    y = _scale_and_bias(sums, x_scale, scales, biases, 2 * group + half, START)
    up = _scale_and_bias(others, x_scale, scales, biases, 2 * group + 1, START) if JOB.gated else y
    return activate_product(y, up, JOB)


@gluon.jit
def _fetch_residual(residual: gl.tensor, top: gl.tensor, first: gl.tensor, staging: gl.tuple, slot: gl.tensor) -> None:
    mbarrier.expect(staging[1].index(slot), residual.block_type.nbytes)
    tma_load(residual, [top, first], staging[1].index(slot), staging[0].index(slot))


@gluon.jit
def _send_half(
    left: gl.tensor, right: gl.tensor, x_scale: gl.tensor, scales: gl.tensor, biases: gl.tensor, residual: gl.tensor,
    gate: gl.tensor, gate_strides: gl.tuple, tokens: gl.tuple, out: gl.tensor, top: gl.tensor, start: gl.tensor,
    width: gl.tensor, staging: gl.tuple, group: gl.tensor, half: gl.tensor, JOB: gl.constexpr,
) -> None:  # fmt: skip
    """A chunk at a time, each through the buffer that its residual arrives in.

    Triton traces a loop's body twice for each loop around it, but a function only once.
    """
    buffers, arrived = staging[:2]
    sums, others = _chunks(left), _chunks(right)
    for i in gl.static_range(RING):
        first, slot = start + i * CHUNK, group * RING + i
        y = _finish(sums[i], others[i], x_scale, scales, biases, group, half, i * CHUNK, JOB)
        if residual is None:
            tma.store_wait(RING - 1)
            barrier()
        else:
            at, valid, live = tokens
            mbarrier.wait(arrived.index(slot), half)
            before = buffers.index(slot).load(y.type.layout).to(gl.float32)
            column = first + gl.arange(0, CHUNK, gl.SliceLayout(0, y.type.layout))[None, :]
            y = add_gated(before, y, gate, gate_strides, at, column, (column < width) & live, valid, JOB.limit)
        buffers.index(slot).store(y.to(out.dtype))
        hopper.fence_async_shared()
        barrier()
        tma_store(out, [top, first], buffers.index(slot))
        if residual is not None and half == (1 if i == 0 else 0):  # the buffer before this one is free again
            tma.store_wait(1)
            barrier()
            _fetch_residual(residual, top, first + (RING - 1) * CHUNK, staging, group * RING + (i + RING - 1) % RING)


@gluon.jit
def _multiply(
    bias: gl.tensor, residual: gl.tensor, gate: gl.tensor, index: gl.tensor, x_scales: gl.tensor,
    weight_scales: gl.tensor, out: gl.tensor, out_scales: gl.tensor, gate_strides: gl.tuple, x_step: gl.tensor,
    out_strides: gl.tuple, scale_step: gl.tensor, sizes: gl.tuple, count: gl.tensor, rows: gl.tuple, extent: gl.tuple,
    pipe: gl.tuple, staging: gl.tuple, JOB: gl.constexpr, group: gl.tensor,
) -> None:  # fmt: skip
    SUMS: gl.constexpr = sums_layout(HALF, pipe[0].dtype.primitive_bitwidth)
    scales = None if weight_scales is None and not JOB.one_gate else staging[2]
    biases = None if bias is None else staging[3]
    shared_gate, own_gate = gate if JOB.one_gate else None, None if JOB.one_gate else gate
    width, steps = extent[2], gl.cdiv(extent[3], pipe[0].shape[2])
    position, backwards, weight_rows = (gl.to_tensor(0), gl.to_tensor(0)), 0, 2 * width if JOB.gated else width
    tiles = gl.where(group == GROUPS - 1, extent[0], extent[0] + extent[1]) * tiles_across(extent, JOB)
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        top, firsts, is_short = place_tile(tile, extent, JOB)
        top += group * SLAB
        # What the epilogue needs is asked for now, and arrives behind the sums.
        x_scale, own_scales = None, None
        if x_scales is not None:
            row = gl.minimum(top + gl.arange(0, SLAB, gl.SliceLayout(1, SUMS)), count - 1)
            own_scales = x_scales + row.to(gl.int64) * x_step
            x_scale = None if JOB.x_blocks else gl.load(own_scales)
        column_scales = _load_columns(weight_scales, JOB.weight_step, firsts, weight_rows)
        column_biases = _load_columns(bias, 1, firsts, weight_rows)
        column_gates = _load_columns(shared_gate, 1, firsts, weight_rows)
        if residual is not None:
            tma.store_wait(0)
            barrier()
            for i in gl.static_range(RING):
                _fetch_residual(residual, top, firsts[0] + i * CHUNK, staging, group * RING + i)

        block_scales = own_scales if JOB.x_blocks else None
        left, right, unit, position = sum_tile(pipe, position, steps, group, is_short, block_scales, backwards)
        backwards ^= 1
        if JOB.x_blocks:
            x_scale = unit

        for i in gl.static_range(2):
            factor = gl.cast(column_gates[i], gl.float32)
            if scales is not None:
                scales.index(2 * group + i).store(factor * column_scales[i])
            if biases is not None:
                biases.index(2 * group + i).store(factor * column_biases[i].to(gl.float32))
        tokens = None
        if residual is not None:
            token = top + gl.arange(0, SLAB, gl.SliceLayout(1, sums_layout(CHUNK, 16)))[:, None]
            at, live = token_tile(token, count, sizes, True)
            tokens = with_row(index, rows, at, live) + (live,)
        for half in range(1 if JOB.gated else 2):  # unrolled, this would take twice as long to compile
            if out_scales is not None:
                y = _finish(left, right, x_scale, scales, biases, group, half, 0, JOB)
                first = firsts[0] + half * HALF
                own, end = out_scales + first // HALF, gl.where(first < width, count, 0)
                store_product(out + first, out_strides, own, scale_step, (), top, end, y, JOB.dtype)
            else:
                _send_half(
                    left, right, x_scale, scales, biases, residual, own_gate, gate_strides, tokens, out, top,
                    firsts[0] + half * HALF, width, staging, group, half, JOB,
                )  # fmt: skip
            left = right
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["x_step", "scale_step", "count", "tall", "short", "depth"])
def linear_kernel(
    x: gl.tensor, weight: gl.tensor, bias: gl.tensor, residual: gl.tensor, gate: gl.tensor, index: gl.tensor,
    x_scales: gl.tensor, weight_scales: gl.tensor, out: gl.tensor, out_scales: gl.tensor,
    gate_strides: gl.tuple, x_step: gl.tensor, out_strides: gl.tuple, scale_step: gl.tensor, sizes: gl.tuple,
    count: gl.tensor, rows: gl.tuple, tall: gl.tensor, short: gl.tensor, width: gl.tensor, depth: gl.tensor,
    JOB: gl.constexpr,
) -> None:  # fmt: skip
    """out = residual + gate * act(x @ weight.T + bias). x, weight, residual and a plain out are tensor descriptors."""
    DEPTH: gl.constexpr = x.block_type.shape[1]
    pipe = (
        gl.allocate_shared_memory(x.dtype, [STAGES * GROUPS, SLAB, DEPTH], x.layout),
        gl.allocate_shared_memory(x.dtype, [STAGES * 2, HALF, DEPTH], weight.layout),
        barriers(STAGES, 1),
        barriers(STAGES, GROUPS),
    )
    staging = (
        gl.allocate_shared_memory(out.dtype, [GROUPS * RING, SLAB, CHUNK], out.layout) if out_scales is None else None,
        None if residual is None else barriers(GROUPS * RING, 1),
        gl.allocate_shared_memory(gl.float32, [GROUPS * 2, HALF], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        gl.allocate_shared_memory(gl.float32, [GROUPS * 2, HALF], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
    hopper.fence_async_shared()
    extent = (tall, short, width, depth)
    take_turn()
    gl.warp_specialize(
        [
            (_multiply, (bias, residual, gate, index, x_scales, weight_scales, out, out_scales, gate_strides, x_step,
                         out_strides, scale_step, sizes, count, rows, extent, pipe, staging, JOB, gl.to_tensor(0))),
            (_multiply, (bias, residual, gate, index, x_scales, weight_scales, out, out_scales, gate_strides, x_step,
                         out_strides, scale_step, sizes, count, rows, extent, pipe, staging, JOB, gl.to_tensor(1))),
            (_multiply, (bias, residual, gate, index, x_scales, weight_scales, out, out_scales, gate_strides, x_step,
                         out_strides, scale_step, sizes, count, rows, extent, pipe, staging, JOB, gl.to_tensor(2))),
            (feed, (x, weight, pipe, extent, JOB)),
        ],
        [4, 4, 1],  # warps of each but the first
        [160, 160, 32],  # and registers
    )  # fmt: skip


@cache
def _block(role: str, itemsize: int) -> tuple[list[int], Any]:
    rows, columns = (
        (SLAB.value, CHUNK.value)
        if role == "out"
        else (SLAB.value if role == "x" else HALF.value, DEPTH_BYTES // itemsize)
    )
    return [rows, columns], gl.NVMMASharedLayout(columns * itemsize, 8 * itemsize, rank=2)


def describe(matrix: torch.Tensor, role: str) -> Any:
    """A descriptor for "x", "weight" or "out"."""
    return TensorDescriptor.from_tensor(matrix, *_block(role, matrix.element_size()))
