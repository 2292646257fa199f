"""A matmul with its scales and its epilogue inside, for the cases in which that beats torch's.

The kernel here takes 8-bit codes on any GPU. Hopper has its own, which takes 16-bit operands too.
"""

import math
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from operator import itemgetter
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from interfuse.backends import Kernel, decline
from interfuse.backends.layout import Ints, as_matrix
from interfuse.backends.scaled import MATVEC_TOKENS
from interfuse.backends.triton import has_hopper_kernels, launch
from interfuse.backends.triton.activation import activate_product
from interfuse.backends.triton.adaln import add_gated
from interfuse.backends.triton.launch import cdiv, launcher
from interfuse.backends.triton.matvec import matvec_launcher
from interfuse.backends.triton.rows import modulated_layout, with_row
from interfuse.backends.triton.tiles import conceal, take_turn, token_numbers, token_tile
from interfuse.formats import FORMATS


class Tile(NamedTuple):
    """It is `tokens` by 2 * `half`. With SwiGLU its halves are the gate and the up projection of the same columns."""

    tokens: int
    half: int
    depth: int
    warps: int
    stages: int = 3


LARGE = Tile(128, 64, 64, warps=8)  # within 64 KB of shared memory
SMALL = Tile(64, 32, 128, warps=4)  # for too few tokens to fill the GPU otherwise
DEEP = Tile(64, 32, 256, warps=4, stages=4)  # the same on Hopper, which has room to hide the latency of memory
MEDIUM = Tile(64, 64, 128, warps=4, stages=4)  # two to a Hopper processor
HOPPER = Tile(192, 128, 128, warps=4)  # has a kernel of its own
BAND = tl.constexpr(16)  # rows of tiles that are worked through together, so that their operands stay in the L2

_ROLES = {0: "x", 1: "weight", 3: "out", 8: "out"}  # of the kernels' descriptors, by position


class Job(NamedTuple):
    """What a kernel knows at compile time. It has no sizes, so that a model's layers share their kernels."""

    kind: str | None
    gated: bool
    up_first: bool
    limit: float | None
    one_gate: bool  # all tokens share it, so it can join the scales and the bias
    blockwise: bool  # each step of the depth has scales of its own
    x_step: int  # from one row's scales to the next
    weight_step: int


@triton.jit
def _weight_rows(first: tl.tensor, width: tl.tensor, HALF: tl.constexpr, JOB: tl.constexpr) -> tl.tuple:
    """As a row of a tile, and which of them exist."""
    rows = first + tl.arange(0, HALF)[None, :]
    return rows, rows < (2 * width if JOB.gated else width)


@triton.jit
def _scaled(sums: tl.tensor, x_scale: tl.tensor, scales: tl.tensor, rows: tl.tuple, JOB: tl.constexpr) -> tl.tensor:
    return sums.to(tl.float32) * x_scale * tl.load(scales + rows[0] * JOB.weight_step, rows[1], other=0)


@triton.jit
def _biased(y: tl.tensor, bias: tl.tensor, rows: tl.tuple) -> tl.tensor:
    return y if bias is None else y + tl.load(bias + rows[0], rows[1], other=0).to(tl.float32)


@triton.jit(do_not_specialize=["count", "depth"])
def linear_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, gate: tl.tensor, index: tl.tensor,
    x_scales: tl.tensor, weight_scales: tl.tensor, out: tl.tensor,
    gate_strides: tl.tuple, sizes: tl.tuple, count: tl.tensor, rows: tl.tuple, width: tl.tensor, depth: tl.tensor,
    JOB: tl.constexpr,
) -> None:  # fmt: skip
    """out = residual + gate * act(x @ weight.T + bias). x, weight, residual and out are tensor descriptors."""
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
    own_scales = x_scales + token.to(tl.int64) * JOB.x_step
    left_rows, right_rows = _weight_rows(first, width, HALF, JOB), _weight_rows(second, width, HALF, JOB)

    left = tl.zeros((TOKENS, HALF), tl.int32 if x.dtype == tl.int8 else tl.float32)
    right = tl.zeros((TOKENS, HALF), left.dtype)
    take_turn()
    for step in range(tl.cdiv(depth, DEPTH)):
        slab = x.load([block * TOKENS, step * DEPTH])
        left_slab, right_slab = weight.load([first, step * DEPTH]).T, weight.load([second, step * DEPTH]).T
        if JOB.blockwise:
            step_scale = tl.load(own_scales + step, token < count, other=0)
            left += _scaled(tl.dot(slab, left_slab), step_scale, weight_scales + step, left_rows, JOB)
            right += _scaled(tl.dot(slab, right_slab), step_scale, weight_scales + step, right_rows, JOB)
        else:
            left = tl.dot(slab, left_slab, left, out_dtype=left.dtype)
            right = tl.dot(slab, right_slab, right, out_dtype=right.dtype)

    if not JOB.blockwise:
        x_scale = tl.load(own_scales, token < count, other=0)
        left = _scaled(left, x_scale, weight_scales, left_rows, JOB)
        right = _scaled(right, x_scale, weight_scales, right_rows, JOB)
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


def stack_tiles(count: int, across: int, processors: int) -> tuple[float, int, int]:
    """The rows of tall and of short Hopper tiles that cover `count` tokens soonest, led by that time in tall tiles."""

    def cover(tall: int) -> tuple[float, int, int]:
        short = max(0, cdiv(count - tall * HOPPER.tokens, 128))
        return launch.waves(tall * across, (tall + short) * across, processors), tall, short

    most = cdiv(count, HOPPER.tokens)
    return min(map(cover, range(most, max(-1, most - 3 * cdiv(processors, across)), -1)), key=lambda found: found[0])


def choose_tile(
    device: torch.device, count: int, weight: Ints, format: str | None, activation: str | None, adds: bool
) -> Tile | None:
    """For `count` tokens and a weight of this shape; None where torch's matmul and a second pass are faster."""
    (rows, depth), element, processors = weight, format and FORMATS[format].element, launch.processors(device)
    on_hopper = has_hopper_kernels(launch.target_of(device))

    def tiles(tile: Tile) -> int:
        return cdiv(count, tile.tokens) * cdiv(rows, 2 * tile.half)

    if element == "int8" or (element == "e4m3" and not launch.nvidia_arch(device)):  # torch has no good matmul
        is_small = 4 * tiles(HOPPER) < processors
        return (DEEP if is_small else HOPPER) if on_hopper else SMALL if is_small else LARGE
    # torch's would take longer to launch than these take to run.
    if element and on_hopper and tiles(DEEP) <= processors:
        return DEEP
    if element and on_hopper and tiles(MEDIUM) <= 2 * processors and depth <= 8192:
        return MEDIUM
    # torch has more tile shapes to choose from, so a last wave that is partly idle soon costs all there is to gain. In
    # 16 bits with no pass to save, the gain is in energy, and shows only in a deep matmul. In FP8 it is also host time.
    fewest = 1 if element else 2 if activation == "swiglu" or adds or depth >= 3072 else 12
    waves = max(stack_tiles(count, cdiv(rows, 2 * HOPPER.half), processors)[0], fewest)
    useful = count * rows / (waves * processors * HOPPER.tokens * 2 * HOPPER.half)
    return HOPPER if on_hopper and useful >= (0.88 if element else 0.9) else None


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


def _few_tokens(
    x: Tensor, weight: Tensor, bias: Tensor | None, x_scales: Any, weight_scales: Any, out: Tensor, format: str | None
) -> Kernel:
    tokens, scales, results = (t if t is None else as_matrix(t) for t in (x, x_scales, out))
    if tokens is None or results is None or (format and scales is None):
        return decline
    run = matvec_launcher(tokens[:, None], weight[:, None], weight_scales, bias, results[:, None], format, scales)
    used = itemgetter(0, 1, 8, 9, 2, 10, 6)
    return lambda tensors, addresses: run(used(tensors), used(addresses))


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
    # torch's matmul for block scales keeps the host busy for longer than these few tokens take.
    is_matvec = count <= MATVEC_TOKENS if format == "fp8_block" else count == 1 and format is None
    if is_matvec and depth and activation is None and residual is None:
        return _few_tokens(x, weight, bias, x_scales, weight_scales, out, format)
    if dtype.itemsize != 2 or depth == 0 or not all(map(_describable, matrices)) or None in steps:
        return decline
    blockwise = format == "fp8_block" and all(t is not None and t.stride(-1) == 1 for t in (x_scales, weight_scales))
    if (bias is not None and not bias.is_contiguous()) or (format and FORMATS[format].block and not blockwise):
        return decline
    if (format, activation) == (None, "gelu_tanh") and x.is_cuda and bias is not None and residual is None:
        return _library_gelu if out.is_contiguous() else decline

    gated = activation == "swiglu"
    tile = choose_tile(x.device, count, weight.shape, format, activation, residual is not None)
    if tile is None and format == "fp8" and activation is None and residual is None and x.is_cuda and x.dim() > 1:
        dense = all(t is not None and t.is_contiguous() for t in (x, weight, x_scales, weight_scales, out))
        return _library_fp8 if dense else decline
    if tile is None or (tile is HOPPER and (blockwise or (gated and residual is not None))):  # too few registers
        return decline
    tile = tile._replace(depth=FORMATS["fp8_block"].block) if blockwise else tile
    across = cdiv(width, tile.half * (1 if gated else 2))
    if tile is HOPPER:
        hopper, processors = import_module("interfuse.backends.triton.hopper_linear"), launch.processors(x.device)
        _, tall, short = stack_tiles(count, across, processors)
        function, describe, options = hopper.linear_kernel, hopper.describe, launch.HOPPER_OPTIONS
        programs, stack = min((tall + short) * across, processors), {"tall": tall, "short": short}
    else:
        function, describe, options = linear_kernel, partial(_describe, tile), {"num_warps": tile.warps}
        programs, stack = cdiv(count, tile.tokens) * across, {}

    def matrix(tensor: Tensor, role: str) -> Any:
        tensor = tensor.view(torch.float8_e4m3fn) if tensor.dtype == torch.uint8 else tensor
        return describe(tensor.view(-1, tensor.shape[-1]), role)

    def wrap(tensors: Sequence[Any]) -> list[Any]:
        return [matrix(t, _ROLES[slot]) if slot in _ROLES and t is not None else t for slot, t in enumerate(tensors)]

    sizes, strides, rows = modulated_layout(out.shape, {"out": out}, {"gate": gate}, index, segments)
    one_gate = gate is not None and activation is None and set(strides["gate"][:-1]) <= {0} and strides["gate"][-1] == 1
    limit = torch.finfo(dtype).max if saturate else None
    job = Job(activation, gated, up_first, limit, one_gate and rows is None, blockwise, *steps)  # type: ignore[arg-type]
    run = launcher(
        function, programs, x.device, {"num_stages": tile.stages} | options, wrap,
        gate_strides=strides["gate"], sizes=conceal(sizes), count=count, rows=rows, **stack, width=width, depth=depth,
        JOB=job,
    )  # fmt: skip
    # The kernels take one scale for each operand: its rows', or else its tensor's.
    used = itemgetter(*range(6), 6 + (x_scales is None), 8 + (weight_scales is None), 10)

    def kernel(tensors: Sequence[Any], addresses: Sequence[int]) -> object:
        aligned = math.gcd(16, addresses[0], addresses[1], addresses[3], addresses[10]) == 16
        return run(used(tensors), used(addresses)) if aligned else NotImplemented

    return kernel
