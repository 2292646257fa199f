"""The matmul for Hopper, in Gluon: its kernel, which joins `hopper_sums` and `hopper_epilogue`."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from interfuse.backends.triton.hopper import barriers, sums_layout
from interfuse.backends.triton.hopper_epilogue import CHUNK, RING, fill_ring, send_codes, send_half, send_heads
from interfuse.backends.triton.hopper_sums import (
    DEPTH_BYTES,
    GROUPS,
    HALF,
    SLAB,
    STAGES,
    begin_tile,
    feed,
    finish_tile,
    first_runs,
    place_tile,
    tiles_across,
)
from interfuse.backends.triton.rows import with_row
from interfuse.backends.triton.tiles import take_turn, token_tile


@gluon.jit
def _vectors() -> gl.tensor:
    """Room for a value for each column of each group's halves."""
    return gl.allocate_shared_memory(gl.float32, [GROUPS * 2, HALF], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _load_columns(vector: gl.tensor, step: gl.tensor, firsts: gl.tuple, rows: gl.tensor) -> gl.tuple:
    """A scale, a bias or a gate for each column of a tile's halves, or ones if there is no such vector."""
    column = gl.arange(0, HALF, gl.BlockedLayout([1], [32], [4], [0]))
    if vector is None:
        return 1.0, 1.0
    else:
        return [gl.load(vector + (first + column) * step, first + column < rows, other=0) for first in firsts]


@gluon.jit
def _multiply(
    bias: gl.tensor, residual: gl.tensor, gate: gl.tensor, index: gl.tensor, x_scales: gl.tensor,
    weight_scales: gl.tensor, out: gl.tensor, out_scales: gl.tensor, table: gl.tensor, norms: gl.tensor,
    gate_strides: gl.tuple, x_step: gl.tensor, scale_step: gl.tensor, sizes: gl.tuple, count: gl.tensor, rows: gl.tuple,
    heads: gl.tuple, extent: gl.tuple, pipe: gl.tuple, staging: gl.tuple, JOB: gl.constexpr, group: gl.tensor,
) -> None:  # fmt: skip
    SUMS: gl.constexpr = sums_layout(HALF, pipe[0].dtype.primitive_bitwidth)
    scales, biases = staging[2], staging[3]
    shared_gate, own_gate = gate if JOB.one_gate else None, None if JOB.one_gate else gate
    width, steps = extent[2], gl.cdiv(extent[3], pipe[0].shape[2])
    position, backwards, weight_rows = (gl.to_tensor(0), gl.to_tensor(0)), 0, 2 * width if JOB.gated else width
    tiles = gl.where(group == GROUPS - 1, extent[0], extent[0] + extent[1]) * tiles_across(extent, JOB)
    if table is not None:
        norm_weights, table_phase = _load_columns(norms, 1, (0, HALF), 2 * HALF), 1
        for i in gl.static_range(2):
            staging[4].index(2 * group + i).store(norm_weights[i])

    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        top, firsts, is_short = place_tile(tile, extent, JOB)
        top += group * SLAB
        # What the epilogue needs is asked for now, and arrives behind the sums.
        x_scale, runs = None, None
        if x_scales is not None:
            row = gl.minimum(top + gl.arange(0, SLAB, gl.SliceLayout(1, SUMS)), count - 1)
            own_scales = x_scales + row.to(gl.int64) * x_step
            x_scale = None if JOB.x_blocks else gl.load(own_scales)
            runs = first_runs(own_scales, steps, backwards) if JOB.x_blocks else None
        column_scales = _load_columns(weight_scales, JOB.weight_step, firsts, weight_rows)
        column_biases = _load_columns(bias, 1, firsts, weight_rows)
        column_gates = _load_columns(shared_gate, 1, firsts, weight_rows)
        left, right, position = begin_tile(pipe, position, group, is_short)  # while the last tile leaves the ring
        if residual is not None:
            fill_ring(residual, top, firsts[0], staging, group)
        if table is not None and firsts[0] < heads.end:
            fill_ring(table, top, 0, staging, group)
            table_phase ^= 1
        left, right, unit, position = finish_tile(left, right, pipe, position, steps, group, is_short, runs, backwards)
        backwards ^= 1

        for i in gl.static_range(2):
            factor = gl.cast(column_gates[i], gl.float32) * JOB.unit
            if scales is not None:
                scales.index(2 * group + i).store(factor * column_scales[i])
            if biases is not None:
                biases.index(2 * group + i).store(factor * column_biases[i].to(gl.float32))
        affine = (None if x_scales is None else unit if JOB.x_blocks else x_scale, staging[2], staging[3])
        tokens = None
        if residual is not None:
            token = top + gl.arange(0, SLAB, gl.SliceLayout(1, sums_layout(CHUNK, 16)))[:, None]
            at, live = token_tile(token, count, sizes, True)
            tokens = with_row(index, rows, at, live) + (live,)
        if table is not None and firsts[0] < heads.end:
            send_heads(left, right, affine, heads, table_phase, out, top, firsts, staging, group)
        else:
            for half in range(1 if JOB.gated else 2):  # unrolled, this would take twice as long to compile
                first = firsts[0] + half * HALF
                if out_scales is not None:
                    end, buffer = gl.where(first < width, count, 0), staging[0].index(group)
                    send_codes(
                        left, right, affine, out, out_scales, scale_step, top, first, end, buffer, group, half, JOB
                    )
                else:
                    send_half(
                        left, right, affine, residual, own_gate, gate_strides, tokens, out, top, first, width, staging,
                        group, half, JOB,
                    )  # fmt: skip
                left = right
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["x_step", "scale_step", "count", "tall", "short", "depth"])
def linear_kernel(
    x: gl.tensor, weight: gl.tensor, bias: gl.tensor, residual: gl.tensor, gate: gl.tensor, index: gl.tensor,
    x_scales: gl.tensor, weight_scales: gl.tensor, out: gl.tensor, out_scales: gl.tensor,
    table: gl.tensor, norms: gl.tensor, gate_strides: gl.tuple, x_step: gl.tensor, scale_step: gl.tensor,
    sizes: gl.tuple, count: gl.tensor, rows: gl.tuple, heads: gl.tuple, tall: gl.tensor, short: gl.tensor,
    width: gl.tensor, depth: gl.tensor, JOB: gl.constexpr,
) -> None:  # fmt: skip
    """out = residual + gate * act(x @ weight.T + bias), or that product with its `heads` normed and turned.

    x, weight, residual, out and table are tensor descriptors.
    """
    DEPTH: gl.constexpr = x.block_type.shape[1]
    pipe = (
        gl.allocate_shared_memory(x.dtype, [STAGES * GROUPS, SLAB, DEPTH], x.layout),
        gl.allocate_shared_memory(x.dtype, [STAGES * 2, HALF, DEPTH], weight.layout),
        barriers(STAGES, 1),
        barriers(STAGES, GROUPS),
    )
    BUFFERS: gl.constexpr = GROUPS * (RING if out_scales is None else 1)
    staging = (
        gl.allocate_shared_memory(out.dtype, [BUFFERS, SLAB, out.block_type.shape[1]], out.layout),
        None if residual is None and table is None else barriers(BUFFERS, 1),
        None if weight_scales is None and not JOB.one_gate else _vectors(),
        None if bias is None else _vectors(),
        None if table is None else _vectors(),
    )
    fence_async_shared()
    extent = (tall, short, width, depth)
    take_turn()
    gl.warp_specialize(
        [
            (_multiply, (bias, residual, gate, index, x_scales, weight_scales, out, out_scales, table, norms,
                         gate_strides, x_step, scale_step, sizes, count, rows, heads, extent, pipe, staging, JOB,
                         gl.to_tensor(0))),
            (_multiply, (bias, residual, gate, index, x_scales, weight_scales, out, out_scales, table, norms,
                         gate_strides, x_step, scale_step, sizes, count, rows, heads, extent, pipe, staging, JOB,
                         gl.to_tensor(1))),
            (_multiply, (bias, residual, gate, index, x_scales, weight_scales, out, out_scales, table, norms,
                         gate_strides, x_step, scale_step, sizes, count, rows, heads, extent, pipe, staging, JOB,
                         gl.to_tensor(2))),
            (feed, (x, weight, pipe, extent, JOB)),
        ],
        [4, 4, 1],  # warps of each but the first
        [160, 160, 32],  # and registers
    )  # fmt: skip


@cache
def _block(role: str, itemsize: int) -> tuple[list[int], Any]:
    rows = (HALF if role == "weight" else SLAB).value
    columns = CHUNK.value if role == "out" else DEPTH_BYTES // itemsize
    return [rows, columns], gl.NVMMASharedLayout(columns * itemsize, 8 * itemsize, rank=2)


def describe(matrix: Tensor, role: str) -> Any:
    """A descriptor for "x", "weight", "out" or "codes", which are written in pairs."""
    matrix = matrix.view(torch.int16) if role == "codes" else matrix
    return TensorDescriptor.from_tensor(matrix, *_block(role, matrix.element_size()))
