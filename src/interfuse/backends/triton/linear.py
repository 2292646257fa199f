"""A matmul with its scales and its epilogue inside, for the cases in which that beats torch's."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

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
from interfuse.backends.triton.tiles import conceal, load, token_numbers, token_tile
from interfuse.formats import FORMATS


class Tile(NamedTuple):
    """It is `tokens` by 2 * `half`.

    The halves are stored one by one, which leaves shared memory for another stage or a residual. With SwiGLU they are
    the gate and the up projection of the same columns.
    """

    tokens: int
    half: int
    depth_bytes: int
    warps: int
    stages: int


HOPPER = Tile(128, 128, 128, warps=8, stages=4)
LARGE = Tile(128, 64, 64, warps=8, stages=3)  # within 64 KB of shared memory
SMALL = Tile(64, 32, 128, warps=4, stages=3)  # for too few tokens to fill the GPU otherwise
BAND = tl.constexpr(16)  # rows of tiles that are worked through together, so that their operands stay in the L2


@triton.jit
def _scale_and_bias(
    half: tl.tensor, x_scale: tl.tensor, weight_scales: tl.tensor, bias: tl.tensor, first: tl.tensor,
    WEIGHT_STEP: tl.constexpr, ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """From raw sums to the linear layer's result, for the weight's rows from `first`."""
    columns = first + tl.arange(0, half.shape[1])[None, :]
    half = half.to(tl.float32)
    if weight_scales is not None:
        half = half * x_scale * load(weight_scales, (WEIGHT_STEP,), (), columns, columns < ROWS)
    if bias is not None:
        half += load(bias, (1,), (), columns, columns < ROWS)
    return half


@triton.jit(do_not_specialize=["count"])
def linear_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, gate: tl.tensor, index: tl.tensor,
    x_scales: tl.tensor, weight_scales: tl.tensor, out: tl.tensor,
    gate_strides: tl.tuple, sizes: tl.tuple, count: tl.tensor, rows: tl.tuple,
    X_STEP: tl.constexpr, WEIGHT_STEP: tl.constexpr, KIND: tl.constexpr, UP_FIRST: tl.constexpr, LIMIT: tl.constexpr,
    WIDTH: tl.constexpr, K: tl.constexpr, TOKENS: tl.constexpr, HALF: tl.constexpr, DEPTH: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """out = residual + gate * act(x @ weight.T + bias). x, weight, residual and out are tensor descriptors."""
    GATED: tl.constexpr = KIND == "swiglu"
    STEP: tl.constexpr = HALF if GATED else 2 * HALF
    ROWS: tl.constexpr = 2 * WIDTH if GATED else WIDTH
    ACROSS: tl.constexpr = (WIDTH + STEP - 1) // STEP
    down = tl.cdiv(count, TOKENS)
    for tile in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=PERSISTENT):
        top = tile // (BAND * ACROSS) * BAND
        within, height = tile - top * ACROSS, tl.minimum(down - top, BAND)
        block, first = top + within % height, within // height * STEP

        sums = tl.zeros((TOKENS, 2 * HALF), tl.int32 if x.dtype == tl.int8 else tl.float32)
        for k in range(0, K, DEPTH):
            weights = weight.load([0, first, k]).reshape(2 * HALF, DEPTH) if GATED else weight.load([first, k])
            sums = tl.dot(x.load([block * TOKENS, k]), weights.T, sums, out_dtype=sums.dtype)
        left, right = tl.split(tl.permute(tl.reshape(sums, (TOKENS, 2, HALF)), (0, 2, 1)))

        token = token_numbers(block, count, TOKENS)
        x_scale = 1.0 if x_scales is None else tl.load(x_scales + token * X_STEP, token < count)
        for i in tl.static_range(STEP // HALF):
            start = first + i * HALF
            half = _scale_and_bias(right if i else left, x_scale, weight_scales, bias, start, WEIGHT_STEP, ROWS)
            if GATED:
                second = _scale_and_bias(right, x_scale, weight_scales, bias, WIDTH + first, WEIGHT_STEP, ROWS)
                half = activate(second, "silu") * half if UP_FIRST else activate(half, "silu") * second
            else:
                half = activate(half, KIND)
            if residual is not None:
                at, live = token_tile(token, count, sizes, True)
                at, valid = with_row(index, rows, at, live)
                columns = start + tl.arange(0, HALF)[None, :]
                before = residual.load([block * TOKENS, start]).to(tl.float32)
                half = add_gated(before, half, gate, gate_strides, at, columns, (columns < WIDTH) & live, valid, LIMIT)
            out.store([block * TOKENS, start], half.to(out.dtype))


def choose_tile(
    target: str, processors: int, count: int, rows: int, element: str | None, activation: str | None, adds: bool
) -> Tile | None:
    """For `count` tokens and a weight of `rows` rows; None where torch's matmul and a second pass are faster."""
    tiles = cdiv(count, HOPPER.tokens) * cdiv(rows, 2 * HOPPER.half)
    # torch has more tile shapes to choose from, so a last wave that is partly idle soon costs what an epilogue saves.
    fills_hopper = target == "sm_90" and tiles >= 0.95 * processors * max(2, cdiv(tiles, processors))
    if element is None:
        return HOPPER if fills_hopper and (activation == "swiglu" or adds) else None
    if element == "e4m3" and target.startswith("sm_"):
        return HOPPER if fills_hopper else None
    if 4 * tiles < processors:  # INT8, and FP8 on AMD, for which torch has no matmul that also applies the scales
        return SMALL
    return HOPPER if target == "sm_90" else LARGE


def _describable(matrix: Tensor | None) -> bool:
    return matrix is not None and matrix.stride(1) == 1 and matrix.stride(0) * matrix.element_size() % 16 == 0


def _library_gelu(tensors: Sequence[Any], addresses: Sequence[int]) -> None:
    """cuBLASLt's own epilogue, which hides behind the matmul better than ours does."""
    x, weight, bias, *_, out = tensors
    torch._addmm_activation(bias, as_matrix(x), weight.T, use_gelu=True, out=as_matrix(out))  # type: ignore[arg-type]


def _scale_step(scales: Tensor | None) -> int | None:
    """From one row's scale to the next; 0 for a tensor scale, and None if there is no one step."""
    matrix = None if scales is None else as_matrix(scales)
    return 0 if scales is None or scales.numel() == 1 else None if matrix is None else matrix.stride(0)


def plan(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, gate: Tensor | None, index: Tensor | None,
    x_scales: Tensor | None, x_tensor_scale: Tensor | None, weight_scales: Tensor | None,
    weight_tensor_scale: Tensor | None, out: Tensor,
    segments: Ints | None, activation: str | None, up_first: bool, saturate: bool, format: str | None, dtype: torch.dtype,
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
    if tile is None or (gate is not None and gate.element_size() > 2):  # a tile of fp32 gates has no room
        return decline
    gated, step = activation == "swiglu", tile.depth_bytes // x.element_size()
    tiles = cdiv(count, tile.tokens) * cdiv(width, tile.half * (1 if gated else 2))
    sizes, strides, rows = modulated_layout(out.shape, {"out": out}, {"gate": gate}, index, segments)
    run = launcher(
        linear_kernel, min(tiles, processors) if tile is HOPPER else tiles, x.device,
        {"num_warps": tile.warps, "num_stages": min(tile.stages, 4 if residual is None else 3)},
        gate_strides=strides["gate"], sizes=conceal(sizes), count=count, rows=rows, X_STEP=steps[0], WEIGHT_STEP=steps[1],
        KIND=activation, UP_FIRST=up_first, LIMIT=torch.finfo(dtype).max if saturate else None, WIDTH=width, K=depth,
        TOKENS=tile.tokens, HALF=tile.half, DEPTH=step, PERSISTENT=tile is HOPPER,
    )  # fmt: skip

    def describe(tensor: Any, *block: int) -> TensorDescriptor:
        tensor = tensor.view(torch.float8_e4m3fn) if tensor.dtype == torch.uint8 else tensor
        shape = (2, width, depth) if len(block) == 3 else (-1, tensor.shape[-1])
        return TensorDescriptor.from_tensor(tensor.view(shape), list(block))

    def kernel(tensors: Sequence[Any], addresses: Sequence[int]) -> object:
        x, weight, bias, residual, gate, index, x_scales, x_overall, weight_scales, weight_overall, out = tensors
        if any(addresses[slot] % 16 for slot in (0, 1, 3, -1)):
            return NotImplemented
        arguments = (
            describe(x, tile.tokens, step),
            describe(weight, 2, tile.half, step) if gated else describe(weight, 2 * tile.half, step),
            bias, None if residual is None else describe(residual, tile.tokens, tile.half), gate, index,
            x_overall if x_scales is None else x_scales, weight_overall if weight_scales is None else weight_scales,
            describe(out, tile.tokens, tile.half),
        )  # fmt: skip
        return run(arguments, ())

    return kernel
