"""A persistent matmul for Hopper with its epilogue inside. It is used only where it beats cuBLAS plus a second pass."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from interfuse.backends import Kernel, decline
from interfuse.backends.layout import Ints, as_matrix
from interfuse.backends.triton import launch
from interfuse.backends.triton.activation import activate
from interfuse.backends.triton.adaln import add_gated
from interfuse.backends.triton.launch import cdiv, launcher
from interfuse.backends.triton.rows import modulated_layout, with_row
from interfuse.backends.triton.tiles import conceal, load, token_tile

# A tile is TOKENS x 2 * HALF. Its halves are stored one by one, which leaves shared memory for a fourth stage or a
# residual; with SwiGLU they are the gate and the up projection of the same columns.
TOKENS, HALF, DEPTH = tl.constexpr(128), tl.constexpr(128), tl.constexpr(64)
BAND = tl.constexpr(16)  # rows of tiles that are worked through together, so that their operands stay in the L2


@triton.jit
def _add_bias(tile: tl.tensor, bias: tl.tensor, first: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    if bias is not None:
        columns = first + tl.arange(0, HALF)[None, :]
        tile += load(bias, (1,), (), columns, columns < ROWS)
    return tile


@triton.jit
def _finish(
    tile: tl.tensor, residual: tl.tensor, gate: tl.tensor, index: tl.tensor, out: tl.tensor, gate_strides: tl.tuple,
    sizes: tl.tuple, count: tl.tensor, rows: tl.tuple, block: tl.tensor, first: tl.tensor,
    LIMIT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    if residual is not None:
        at, live = token_tile(block, count, sizes, TOKENS)
        at, valid = with_row(index, rows, at, live)
        columns = first + tl.arange(0, HALF)[None, :]
        x = residual.load([block * TOKENS, first]).to(tl.float32)
        tile = add_gated(x, tile, gate, gate_strides, at, columns, (columns < WIDTH) & live, valid, LIMIT)
    out.store([block * TOKENS, first], tile.to(out.dtype))


@triton.jit(do_not_specialize=["count"])
def linear_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, gate: tl.tensor, index: tl.tensor,
    out: tl.tensor, gate_strides: tl.tuple, sizes: tl.tuple, count: tl.tensor, rows: tl.tuple,
    KIND: tl.constexpr, UP_FIRST: tl.constexpr, LIMIT: tl.constexpr, WIDTH: tl.constexpr, K: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:  # fmt: skip
    """out = residual + gate * act(x @ weight.T + bias). x, weight, residual and out are TMA descriptors."""
    STEP: tl.constexpr = HALF if KIND == "swiglu" else 2 * HALF
    ACROSS: tl.constexpr = (WIDTH + STEP - 1) // STEP
    down = tl.cdiv(count, TOKENS)
    for tile in tl.range(tl.program_id(0), down * ACROSS, PROGRAMS, flatten=True):
        top = tile // (BAND * ACROSS) * BAND
        within, height = tile - top * ACROSS, tl.minimum(down - top, BAND)
        block, first = top + within % height, within // height * STEP

        product = tl.zeros((TOKENS, 2 * HALF), tl.float32)
        for k in range(0, K, DEPTH):
            weights = (
                weight.load([0, first, k]).reshape(2 * HALF, DEPTH) if KIND == "swiglu" else weight.load([first, k])
            )
            product = tl.dot(x.load([block * TOKENS, k]), weights.T, product)
        left, right = tl.split(tl.permute(tl.reshape(product, (TOKENS, 2, HALF)), (0, 2, 1)))

        if KIND == "swiglu":
            left, right = _add_bias(left, bias, first, 2 * WIDTH), _add_bias(right, bias, WIDTH + first, 2 * WIDTH)
            left = activate(right, "silu") * left if UP_FIRST else activate(left, "silu") * right
        for i in tl.static_range(STEP // HALF):
            half, start = right if i else left, first + i * HALF
            if KIND != "swiglu":
                half = _add_bias(half, bias, start, WIDTH)
                if KIND is not None:
                    half = activate(half, KIND)
            _finish(half, residual, gate, index, out, gate_strides, sizes, count, rows, block, start, LIMIT, WIDTH)


def pays(tiles: int, programs: int) -> bool:
    """Whether the last wave of tiles wastes less than the saved pass gains. cuBLAS has more tile shapes to fit with."""
    return tiles >= 0.95 * programs * max(2, cdiv(tiles, programs))


def _describable(matrix: Tensor | None) -> bool:
    return matrix is not None and matrix.stride(1) == 1 and matrix.stride(0) * matrix.element_size() % 16 == 0


def _library_gelu(tensors: Sequence[Any], addresses: Sequence[int]) -> None:
    """cuBLASLt's own epilogue, which hides behind the matmul better than ours does."""
    x, weight, bias, *_, out = tensors
    torch._addmm_activation(bias, as_matrix(x), weight.T, use_gelu=True, out=as_matrix(out))  # type: ignore[arg-type]


def plan(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, gate: Tensor | None, index: Tensor | None,
    out: Tensor, segments: Ints | None, activation: str | None, up_first: bool, saturate: bool,
) -> Kernel:  # fmt: skip
    target, width, depth = launch.target_of(x.device), out.shape[-1], x.shape[-1]
    matrices = [as_matrix(t) for t in (x, weight, out, out if residual is None else residual)]
    if x.element_size() != 2 or depth == 0 or not all(map(_describable, matrices)):
        return decline
    if bias is not None and not bias.is_contiguous():
        return decline
    if activation == "gelu_tanh" and bias is not None and residual is None and out.is_contiguous() and x.is_cuda:
        return _library_gelu

    gated = activation == "swiglu"
    count, programs = math.prod(out.shape[:-1]), launch.processors(x.device)
    tiles = cdiv(count, TOKENS.value) * cdiv(width, HALF.value * (1 if gated else 2))
    if target not in ("sm_90", "interpreter") or not (gated or residual is not None) or not pays(tiles, programs):
        return decline

    sizes, strides, rows = modulated_layout(out.shape, {"out": out}, {"gate": gate}, index, segments)
    run = launcher(
        linear_kernel, programs, x.device, {"num_warps": 8, "num_stages": 4 if residual is None else 3},
        gate_strides=strides["gate"], sizes=conceal(sizes), count=count, rows=rows, KIND=activation, UP_FIRST=up_first,
        LIMIT=torch.finfo(x.dtype).max if saturate else None, WIDTH=width, K=depth, PROGRAMS=programs,
    )  # fmt: skip

    def describe(tensor: Tensor | None, *block: tl.constexpr) -> TensorDescriptor | None:
        return tensor if tensor is None else TensorDescriptor.from_tensor(tensor, [int(size) for size in block])

    def kernel(tensors: Sequence[Any], addresses: Sequence[int]) -> object:
        x, weight, bias, residual, gate, index, out = tensors
        if any(addresses[slot] % 16 for slot in (0, 1, 3, 6)):
            return NotImplemented
        weights = describe(weight.unflatten(0, (2, -1)), 2, HALF, DEPTH) if gated else describe(weight, 2 * HALF, DEPTH)
        residual, out = (t if t is None else describe(as_matrix(t), TOKENS, HALF) for t in (residual, out))
        return run((describe(as_matrix(x), TOKENS, DEPTH), weights, bias, residual, gate, index, out), ())

    return kernel
