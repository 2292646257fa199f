"""A matmul with its scales and its epilogue inside, for the cases in which that beats torch's.

The kernel here takes 8-bit codes on any GPU. Hopper has its own, which takes 16-bit operands too.
"""

import math
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from packaging.version import Version
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from interfuse.backends import Kernel, decline
from interfuse.backends.layout import Ints, as_matrix
from interfuse.backends.triton import launch
from interfuse.backends.triton.activation import activate_product
from interfuse.backends.triton.adaln import add_gated
from interfuse.backends.triton.launch import cdiv, launcher
from interfuse.backends.triton.rows import modulated_layout, with_row
from interfuse.backends.triton.tiles import conceal, token_numbers, token_tile
from interfuse.formats import FORMATS


class Tile(NamedTuple):
    """It is `tokens` by 2 * `half`. With SwiGLU its halves are the gate and the up projection of the same columns."""

    tokens: int
    half: int
    depth: int
    warps: int


LARGE = Tile(128, 64, 64, warps=8)  # within 64 KB of shared memory
SMALL = Tile(64, 32, 128, warps=4)  # for too few tokens to fill the GPU otherwise
HOPPER = Tile(192, 128, 128, warps=4)  # has a kernel of its own
BAND = tl.constexpr(16)  # rows of tiles that are worked through together, so that their operands stay in the L2

# Gluon is experimental, and a mistake about its barriers would hang the GPU.
KNOWN_GLUON = Version(triton.__version__).release < (3, 10)


class Job(NamedTuple):
    """What a kernel knows at compile time."""

    width: int  # of the result
    depth: int
    kind: str | None
    gated: bool
    up_first: bool
    limit: float | None
    x_step: int  # from one scale to the next
    weight_step: int


@triton.jit
def _scale_and_bias(
    half: tl.tensor, x_scale: tl.tensor, weight_scales: tl.tensor, bias: tl.tensor, first: tl.tensor, JOB: tl.constexpr
) -> tl.tensor:
    """From raw sums to the linear layer's result, for the weight's rows from `first`."""
    columns = first + tl.arange(0, half.shape[1])[None, :]
    exists = columns < (2 * JOB.width if JOB.gated else JOB.width)
    half = half.to(tl.float32) * x_scale * tl.load(weight_scales + columns * JOB.weight_step, exists, other=0)
    return half if bias is None else half + tl.load(bias + columns, exists, other=0).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def linear_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, gate: tl.tensor, index: tl.tensor,
    x_scales: tl.tensor, weight_scales: tl.tensor, out: tl.tensor,
    gate_strides: tl.tuple, sizes: tl.tuple, count: tl.tensor, rows: tl.tuple, JOB: tl.constexpr,
) -> None:  # fmt: skip
    """out = residual + gate * act(x @ weight.T + bias). x, weight, residual and out are tensor descriptors."""
    TOKENS: tl.constexpr = x.block_shape[0]
    HALF: tl.constexpr = weight.block_shape[0]
    STEP: tl.constexpr = HALF if JOB.gated else 2 * HALF
    ACROSS: tl.constexpr = (JOB.width + STEP - 1) // STEP
    top = tl.program_id(0) // (BAND * ACROSS) * BAND
    within, height = tl.program_id(0) - top * ACROSS, tl.minimum(tl.cdiv(count, TOKENS) - top, BAND)
    block, first = top + within % height, within // height * STEP
    second = first + (JOB.width if JOB.gated else HALF)

    left = tl.zeros((TOKENS, HALF), tl.int32 if x.dtype == tl.int8 else tl.float32)
    right = tl.zeros((TOKENS, HALF), left.dtype)
    for k in range(0, JOB.depth, x.block_shape[1]):
        slab = x.load([block * TOKENS, k])
        left = tl.dot(slab, weight.load([first, k]).T, left, out_dtype=left.dtype)
        right = tl.dot(slab, weight.load([second, k]).T, right, out_dtype=right.dtype)

    token = token_numbers(block, count, TOKENS)
    x_scale = tl.load(x_scales + token * JOB.x_step, token < count, other=0)
    halves = (
        _scale_and_bias(left, x_scale, weight_scales, bias, first, JOB),
        _scale_and_bias(right, x_scale, weight_scales, bias, second, JOB),
    )
    for i in tl.static_range(STEP // HALF):
        y, start = activate_product(halves[i], halves[1], JOB), first + i * HALF
        if residual is not None:
            at, live = token_tile(token, count, sizes, True)
            at, valid = with_row(index, rows, at, live)
            columns = start + tl.arange(0, HALF)[None, :]
            before = residual.load([block * TOKENS, start]).to(tl.float32)
            y = add_gated(before, y, gate, gate_strides, at, columns, (columns < JOB.width) & live, valid, JOB.limit)
        out.store([block * TOKENS, start], y.to(out.dtype))


def choose_tile(
    target: str, processors: int, count: int, rows: int, element: str | None, activation: str | None, adds: bool
) -> Tile | None:
    """For `count` tokens and a weight of `rows` rows; None where torch's matmul and a second pass are faster."""
    tiles = cdiv(count, HOPPER.tokens) * cdiv(rows, 2 * HOPPER.half)
    on_hopper = target == "sm_90" and KNOWN_GLUON
    if element == "int8" or (element == "e4m3" and not target.startswith("sm_")):  # torch has no good matmul for these
        return SMALL if 4 * tiles < processors else HOPPER if on_hopper else LARGE
    # torch has more tile shapes to choose from, so a last wave that is partly idle soon costs all there is to gain.
    # With no pass to save, the gain is in energy, and shows only in a long matmul.
    waves = max(cdiv(tiles, processors), 2 if activation == "swiglu" or adds else 12)
    useful = count * rows / (waves * processors * HOPPER.tokens * 2 * HOPPER.half)
    return HOPPER if on_hopper and useful >= 0.94 else None


def _describe(tile: Tile, matrix: Tensor, role: str) -> TensorDescriptor:
    blocks = {"x": [tile.tokens, tile.depth], "weight": [tile.half, tile.depth], "out": [tile.tokens, tile.half]}
    return TensorDescriptor.from_tensor(matrix, blocks[role])


def _describable(matrix: Tensor | None) -> bool:
    return matrix is not None and matrix.stride(1) == 1 and matrix.stride(0) * matrix.element_size() % 16 == 0


def _library_gelu(tensors: Sequence[Any], addresses: Sequence[int]) -> None:
    """cuBLASLt's own epilogue, which hides behind the matmul better than ours does."""
    x, weight, bias, *_, out = tensors
    torch._addmm_activation(bias, as_matrix(x), weight.T, use_gelu=True, out=as_matrix(out))  # type: ignore[arg-type]


def _library_fp8(tensors: Sequence[Any], addresses: Sequence[int]) -> object:
    """torch's matmul for contiguous operands with a scale per row, in a quarter of the composite form's host time."""
    x, weight, bias, _, _, _, x_scales, _, weight_scales, _, out = tensors
    if math.gcd(16, *addresses) != 16:
        return NotImplemented
    return torch._scaled_mm(
        x.flatten(0, -2).view(torch.float8_e4m3fn), weight.view(torch.float8_e4m3fn).T,
        x_scales.view(-1, 1), weight_scales.view(1, -1), bias, None, out.dtype, True, out=out.flatten(0, -2),
    )  # fmt: skip


def _scale_step(scales: Tensor | None) -> int | None:
    """From one row's scale to the next; 0 for a tensor scale, and None if there is no one step."""
    matrix = None if scales is None else as_matrix(scales)
    return 0 if scales is None or scales.numel() == 1 else None if matrix is None else matrix.stride(0)


def plan(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, gate: Tensor | None, index: Tensor | None,
    x_scales: Tensor | None, x_tensor_scale: Tensor | None, weight_scales: Tensor | None,
    weight_tensor_scale: Tensor | None, out: Tensor,
    segments: Ints | None, activation: str | None, up_first: bool, saturate: bool, format: str | None,
    dtype: torch.dtype,
) -> Kernel:  # fmt: skip
    width, depth, count = out.shape[-1], x.shape[-1], math.prod(out.shape[:-1])
    matrices = [as_matrix(t) for t in (x, weight, out, out if residual is None else residual)]
    steps = _scale_step(x_scales), _scale_step(weight_scales)
    if dtype.itemsize != 2 or depth == 0 or not all(map(_describable, matrices)) or None in steps:
        return decline
    if (bias is not None and not bias.is_contiguous()) or (format is not None and FORMATS[format].block):
        return decline
    if (format, activation) == (None, "gelu_tanh") and x.is_cuda and bias is not None and residual is None:
        return _library_gelu if out.is_contiguous() else decline

    element, processors = format and FORMATS[format].element, launch.processors(x.device)
    tile = choose_tile(
        launch.target_of(x.device), processors, count, len(weight), element, activation, residual is not None
    )
    gated = activation == "swiglu"
    if tile is None and element == "e4m3" and activation is None and residual is None and x.is_cuda and x.dim() > 1:
        dense = all(t is not None and t.is_contiguous() for t in (x, weight, x_scales, weight_scales, out))
        return _library_fp8 if dense else decline
    if tile is None or (tile is HOPPER and gated and residual is not None):
        return decline
    tiles = cdiv(count, tile.tokens) * cdiv(width, tile.half * (1 if gated else 2))
    if tile is HOPPER:
        hopper = import_module("interfuse.backends.triton.hopper_linear")
        function, describe, options, tiles = (
            hopper.linear_kernel,
            hopper.describe,
            hopper.OPTIONS,
            min(tiles, processors),
        )
    else:
        function, describe, options = (
            linear_kernel,
            partial(_describe, tile),
            {"num_warps": tile.warps, "num_stages": 3},
        )
    sizes, strides, rows = modulated_layout(out.shape, {"out": out}, {"gate": gate}, index, segments)
    job = Job(width, depth, activation, gated, up_first, torch.finfo(dtype).max if saturate else None, *steps)  # type: ignore[arg-type]
    run = launcher(
        function, tiles, x.device, options,
        gate_strides=strides["gate"], sizes=conceal(sizes), count=count, rows=rows, JOB=job,
    )  # fmt: skip

    def matrix(tensor: Tensor, role: str) -> Any:
        tensor = tensor.view(torch.float8_e4m3fn) if tensor.dtype == torch.uint8 else tensor
        return describe(tensor.view(-1, tensor.shape[-1]), role)

    def kernel(tensors: Sequence[Any], addresses: Sequence[int]) -> object:
        x, weight, bias, residual, gate, index, x_scales, x_overall, weight_scales, weight_overall, out = tensors
        if any(addresses[slot] % 16 for slot in (0, 1, 3, -1)):
            return NotImplemented
        arguments = (
            matrix(x, "x"), matrix(weight, "weight"), bias, None if residual is None else matrix(residual, "out"),
            gate, index, x_overall if x_scales is None else x_scales,
            weight_overall if weight_scales is None else weight_scales, matrix(out, "out"),
        )  # fmt: skip
        return run(arguments, ())

    return kernel
