"""A matmul of 8-bit codes for any GPU, with its scales and its epilogue inside."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from interfuse.backends.triton.activation import activate_product
from interfuse.backends.triton.adaln import add_gated
from interfuse.backends.triton.linear_tiles import Tile
from interfuse.backends.triton.rows import with_row
from interfuse.backends.triton.tiles import take_turn, token_numbers, token_tile

BAND = tl.constexpr(16)  # rows of tiles that are worked through together, so that their operands stay in the L2


@triton.jit
def _weight_rows(first: tl.tensor, width: tl.tensor, HALF: tl.constexpr, JOB: tl.constexpr) -> tl.tuple:
    """As a row of a tile, and which of them exist."""
    rows = first + tl.arange(0, HALF)[None, :]
    return rows, rows < (2 * width if JOB.gated else width)


@triton.jit
def _scaled(y: tl.tensor, scales: tl.tensor, step: tl.tensor, rows: tl.tuple) -> tl.tensor:
    return y * tl.load(scales + rows[0] * step, rows[1], other=0)


@triton.jit
def _biased(y: tl.tensor, bias: tl.tensor, rows: tl.tuple) -> tl.tensor:
    return y if bias is None else y + tl.load(bias + rows[0], rows[1], other=0).to(tl.float32)


@triton.jit(do_not_specialize=["x_step", "count", "depth"])
def linear_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, gate: tl.tensor, index: tl.tensor,
    x_scales: tl.tensor, weight_scales: tl.tensor, out: tl.tensor, _: tl.tensor,
    gate_strides: tl.tuple, x_step: tl.tensor, sizes: tl.tuple, count: tl.tensor, rows: tl.tuple, width: tl.tensor,
    depth: tl.tensor, JOB: tl.constexpr,
) -> None:  # fmt: skip
    """out = residual + gate * act(x @ weight.T + bias). x, weight, residual and out are tensor descriptors.

    The blank stands for the scales that only Hopper's kernel writes.
    """
    TOKENS: tl.constexpr = x.block_shape[0]
    DEPTH: tl.constexpr = x.block_shape[1]
    HALF: tl.constexpr = weight.block_shape[0]
    STEP: tl.constexpr = HALF if JOB.gated else 2 * HALF
    across = tl.cdiv(width, STEP)
    top = tl.program_id(0) // (BAND * across) * BAND
    within, height = tl.program_id(0) - top * across, tl.minimum(tl.cdiv(count, TOKENS) - top, BAND)
    block, first = top + within % height, within // height * STEP
    second = first + (width if JOB.gated else HALF)

    token = token_numbers(block, count, TOKENS)
    own_scales = x_scales + token.to(tl.int64) * x_step
    left_rows, right_rows = _weight_rows(first, width, HALF, JOB), _weight_rows(second, width, HALF, JOB)

    left = tl.zeros((TOKENS, HALF), tl.int32 if x.dtype == tl.int8 else tl.float32)
    right = tl.zeros((TOKENS, HALF), left.dtype)
    take_turn()
    for step in range(tl.cdiv(depth, DEPTH)):
        slab = x.load([block * TOKENS, step * DEPTH])
        left_slab, right_slab = weight.load([first, step * DEPTH]).T, weight.load([second, step * DEPTH]).T
        if JOB.x_blocks:
            x_scale = tl.load(own_scales + step, token < count, other=0)
            left_part, right_part = tl.dot(slab, left_slab) * x_scale, tl.dot(slab, right_slab) * x_scale
            if JOB.weight_blocks:
                left_part = _scaled(left_part, weight_scales + step, JOB.weight_step, left_rows)
                right_part = _scaled(right_part, weight_scales + step, JOB.weight_step, right_rows)
            left, right = left + left_part, right + right_part
        else:
            left = tl.dot(slab, left_slab, left, out_dtype=left.dtype)
            right = tl.dot(slab, right_slab, right, out_dtype=right.dtype)

    if not JOB.x_blocks:
        x_scale = tl.load(own_scales, token < count, other=0)
        left, right = left.to(tl.float32) * x_scale, right.to(tl.float32) * x_scale
    if not JOB.weight_blocks:
        left = _scaled(left, weight_scales, JOB.weight_step, left_rows)
        right = _scaled(right, weight_scales, JOB.weight_step, right_rows)
    halves = _biased(left, bias, left_rows), _biased(right, bias, right_rows)
    for i in tl.static_range(STEP // HALF):
        y, start = activate_product(halves[i], halves[1], JOB), first + i * HALF
        if residual is not None:
            at, live = token_tile(token, count, sizes, True)
            at, valid = with_row(index, rows, at, live)
            columns = start + tl.arange(0, HALF)[None, :]
            before = residual.load([block * TOKENS, start]).to(tl.float32)
            y = add_gated(before, y, gate, gate_strides, at, columns, (columns < width) & live, valid, JOB.limit)
        out.store([block * TOKENS, start], y.to(out.dtype))


def describe(tile: Tile, matrix: Tensor, role: str) -> TensorDescriptor:
    blocks = {"x": [tile.tokens, tile.depth], "weight": [tile.half, tile.depth], "out": [tile.tokens, tile.half]}
    return TensorDescriptor.from_tensor(matrix, blocks[role])
