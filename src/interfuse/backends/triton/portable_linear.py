"""A matmul of 8-bit codes for any GPU, with its scales and its epilogue inside."""

from collections.abc import Iterable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from interfuse.backends.layout import Ints
from interfuse.backends.triton.activation import activate_product
from interfuse.backends.triton.adaln import add_gated
from interfuse.backends.triton.linear_tiles import Tile
from interfuse.backends.triton.rows import with_row
from interfuse.backends.triton.tiles import conceal, reveal, take_turn, token_numbers, token_tile

BAND = tl.constexpr(16)  # rows of tiles that are worked through together, so that their operands stay in the L2


@triton.jit
def _load_halves(vector: tl.tensor, step: tl.tensor, rows: tl.tensor, exists: tl.tensor) -> tl.tuple:
    """A scale or a bias for each column of a tile's halves. As one load it is large enough to be shared by threads."""
    both = tl.load(vector + rows * step, exists, other=0).to(tl.float32)
    left, right = tl.split(tl.trans(tl.reshape(both, (2, rows.shape[0] // 2))))
    return left[None, :], right[None, :]


@triton.jit
def _described(matrix: tl.tensor, step: tl.tensor, shape: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Any:
    """`step` counts 16 bytes, so that Triton knows each row to be aligned."""
    elements = reveal(step).to(tl.int64) * (128 // matrix.dtype.element_ty.primitive_bitwidth)
    return tl.make_tensor_descriptor(matrix, [shape[0], shape[1]], [elements, 1], [ROWS, COLUMNS])


@triton.jit(do_not_specialize=["x_step", "count"])
def linear_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, gate: tl.tensor, index: tl.tensor,
    x_scales: tl.tensor, weight_scales: tl.tensor, out: tl.tensor, _: tl.tensor,
    gate_strides: tl.tuple, x_step: tl.tensor, sizes: tl.tuple, count: tl.tensor, rows: tl.tuple, width: tl.tensor,
    depth: tl.tensor, steps: tl.tuple, JOB: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """out = residual + gate * act(x @ weight.T + bias).

    x, weight, residual and out are tensor descriptors or, on a GPU with no copy engine, pointers with the `steps` of
    their rows. Given the host's descriptors there, Triton would load single bytes.
    The blank stands for the scales that only Hopper's kernel writes.
    """
    TOKENS: tl.constexpr = TILE.tokens
    DEPTH: tl.constexpr = TILE.depth
    HALF: tl.constexpr = TILE.half
    STEP: tl.constexpr = HALF if JOB.gated else 2 * HALF
    all_rows = 2 * width if JOB.gated else width
    if steps is not None:
        x = _described(x, steps[0], (count, depth), TOKENS, DEPTH)
        weight = _described(weight, steps[1], (all_rows, depth), HALF, DEPTH)
        out = _described(out, steps[2], (count, width), TOKENS, HALF)
        if residual is not None:
            residual = _described(residual, steps[3], (count, width), TOKENS, HALF)
    across = tl.cdiv(width, STEP)
    top = tl.program_id(0) // (BAND * across) * BAND
    within, height = tl.program_id(0) - top * across, tl.minimum(tl.cdiv(count, TOKENS) - top, BAND)
    block, first = top + within % height, within // height * STEP
    second = first + (width if JOB.gated else HALF)

    token = token_numbers(block, count, TOKENS)
    own_scales = x_scales + token.to(tl.int64) * x_step
    place = tl.arange(0, 2 * HALF)
    weight_rows = place + tl.where(place < HALF, first, second - HALF)
    exists = weight_rows < all_rows

    left = tl.zeros((TOKENS, HALF), tl.int32 if x.dtype == tl.int8 else tl.float32)
    right = tl.zeros((TOKENS, HALF), left.dtype)
    take_turn()
    for step in tl.range(tl.cdiv(depth, DEPTH), num_stages=TILE.stages):  # said here, they cover the scales too
        slab = x.load([block * TOKENS, step * DEPTH])
        left_slab, right_slab = weight.load([first, step * DEPTH]).T, weight.load([second, step * DEPTH]).T
        if JOB.x_blocks:
            x_scale = tl.load(own_scales + step, token < count, other=0)
            left_part, right_part = tl.dot(slab, left_slab) * x_scale, tl.dot(slab, right_slab) * x_scale
            if JOB.weight_blocks:
                scales = _load_halves(weight_scales + step, JOB.weight_step, weight_rows, exists)
                left_part, right_part = left_part * scales[0], right_part * scales[1]
            left, right = left + left_part, right + right_part
        else:
            left = tl.dot(slab, left_slab, left, out_dtype=left.dtype)
            right = tl.dot(slab, right_slab, right, out_dtype=right.dtype)

    if not JOB.x_blocks:
        x_scale = tl.load(own_scales, token < count, other=0)
        left, right = left.to(tl.float32) * x_scale, right.to(tl.float32) * x_scale
    if not JOB.weight_blocks:
        scales = _load_halves(weight_scales, JOB.weight_step, weight_rows, exists)
        left, right = left * scales[0], right * scales[1]
    if bias is not None:
        biases = _load_halves(bias, 1, weight_rows, exists)
        left, right = left + biases[0], right + biases[1]
    for i in tl.static_range(STEP // HALF):
        y, start = activate_product(right if i else left, right, JOB), first + i * HALF
        if residual is not None:
            at, live = token_tile(token, count, sizes, True)
            at, valid = with_row(index, rows, at, live)
            columns = start + tl.arange(0, HALF)[None, :]
            before = residual.load([block * TOKENS, start]).to(tl.float32)
            y = add_gated(before, y, gate, gate_strides, at, columns, (columns < width) & live, valid, JOB.limit)
        out.store([block * TOKENS, start], y.to(out.dtype))


def row_steps(matrices: Iterable[Tensor]) -> Ints:
    return conceal(matrix.stride(0) * matrix.element_size() // 16 for matrix in matrices)


def describe(tile: Tile, matrix: Tensor, role: str) -> TensorDescriptor:
    blocks = {"x": [tile.tokens, tile.depth], "weight": [tile.half, tile.depth], "out": [tile.tokens, tile.half]}
    return TensorDescriptor.from_tensor(matrix, blocks[role])
