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
from interfuse.backends.layout import Ints, as_matrix, row_step
from interfuse.backends.scaled import MATVEC_TOKENS
from interfuse.backends.triton import has_hopper_kernels, launch
from interfuse.backends.triton.activation import activate_product
from interfuse.backends.triton.adaln import add_gated
from interfuse.backends.triton.launch import cdiv, launcher
from interfuse.backends.triton.matvec import matvec_launcher
from interfuse.backends.triton.rows import modulated_layout, with_row
from interfuse.backends.triton.tiles import conceal, element_type, own_strides, take_turn, token_numbers, token_tile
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

# Costs on an H100, as bytes of depth that take as long: of moving a byte for each result, less an epilogue's time, and
# of the start of torch's FP8 matmul, for one wave of tiles.
PASS_DEPTH, LAUNCH_DEPTH = 100, 700


class Job(NamedTuple):
    """What a kernel knows at compile time. It has no sizes, so that a model's layers share their kernels."""

    kind: str | None
    gated: bool
    up_first: bool
    limit: float | None
    one_gate: bool  # all tokens share it, so it can join the scales and the bias
    coded: bool  # the operands have 8 bits, which hide an error in the activation's twelfth
    x_blocks: bool  # each step of the depth has scales of its own
    weight_blocks: bool
    weight_step: int  # from one row's scales to the next
    dtype: Any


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


def stack_tiles(count: int, across: int, processors: int) -> tuple[float, int, int]:
    """The rows of tall and of short Hopper tiles that cover `count` tokens soonest, led by that time in tall tiles."""

    def cover(tall: int) -> tuple[float, int, int]:
        short = max(0, cdiv(count - tall * HOPPER.tokens, 128))
        return launch.waves(tall * across, (tall + short) * across, processors), tall, short

    most = cdiv(count, HOPPER.tokens)
    return min(map(cover, range(most, max(-1, most - 3 * cdiv(processors, across)), -1)), key=lambda found: found[0])


def choose_tile(
    device: torch.device, count: int, weight: Ints, format: str | None, saves: float, is_mixed: bool
) -> Tile | None:
    """For `count` tokens and a weight of this shape; None where torch's matmul and a second pass are faster.

    That pass would move `saves` bytes for each element of the product. A mixed matmul has blocks only in x.
    """
    (rows, depth), element, processors = weight, format and FORMATS[format].element, launch.processors(device)
    on_hopper = has_hopper_kernels(launch.target_of(device))

    def tiles(tile: Tile) -> int:
        return cdiv(count, tile.tokens) * cdiv(rows, 2 * tile.half)

    # torch's would take longer to launch than these take to run.
    if element == "e4m3" and on_hopper and tiles(DEEP) <= processors:
        return DEEP
    if element == "e4m3" and on_hopper and tiles(MEDIUM) <= 2 * processors and depth <= 8192:
        return MEDIUM
    if is_mixed or element == "int8" or (element == "e4m3" and not launch.nvidia_arch(device)):  # torch has none
        is_small = 4 * tiles(HOPPER) < processors
        return (DEEP if is_small else HOPPER) if on_hopper else SMALL if is_small else LARGE
    # torch has more tile shapes to choose from, so a last wave that is partly idle soon costs all there is to gain. In
    # 16 bits with no pass to save, the gain is in energy, and shows only in a deep matmul. In FP8 it is also host time.
    fewest = 1 if element else 2 if saves or depth >= 3072 else 12
    waves = max(stack_tiles(count, cdiv(rows, 2 * HOPPER.half), processors)[0], fewest)
    useful = count * rows / (waves * processors * HOPPER.tokens * 2 * HOPPER.half)
    gain = 1 + min((saves * PASS_DEPTH + bool(element) * LAUNCH_DEPTH / waves) / (depth * (1 if element else 2)), 0.25)
    return HOPPER if on_hopper and useful * gain >= (0.88 if element else 0.9) else None


def _describe(tile: Tile, matrix: Tensor, role: str) -> TensorDescriptor:
    blocks = {"x": [tile.tokens, tile.depth], "weight": [tile.half, tile.depth], "out": [tile.tokens, tile.half]}
    return TensorDescriptor.from_tensor(matrix, blocks[role])


def _describable(matrix: Tensor | None) -> bool:
    return matrix is not None and matrix.stride(1) == 1 and matrix.stride(0) * matrix.element_size() % 16 == 0


def _library_gelu(tensors: Sequence[Any], addresses: Sequence[int]) -> None:
    """cuBLASLt's own epilogue."""
    x, weight, bias, *_, out, _ = tensors
    torch._addmm_activation(bias, as_matrix(x), weight.T, use_gelu=True, out=as_matrix(out))  # type: ignore[arg-type]


def _library_fp8(tensors: Sequence[Any], addresses: Sequence[int]) -> object:
    """torch's matmul for contiguous operands with a scale per row, in a quarter of the composite form's host time."""
    x, weight, bias, _, _, _, x_scales, _, weight_scales, _, out, _ = tensors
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


def plan(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, gate: Tensor | None, index: Tensor | None,
    x_scales: Tensor | None, x_tensor_scale: Tensor | None, weight_scales: Tensor | None,
    weight_tensor_scale: Tensor | None, out: Tensor, out_scales: Tensor | None,
    segments: Ints | None, activation: str | None, up_first: bool, saturate: bool, x_format: str | None,
    format: str | None, store: str | None, dtype: torch.dtype,
) -> Kernel:  # fmt: skip
    width, depth, count = out.shape[-1], x.shape[-1], math.prod(out.shape[:-1])
    matrices: list[Any] = [as_matrix(t) for t in (x, weight, out, out if residual is None else residual)]
    steps: Any = [0 if t is None else row_step(t) for t in (x_scales, weight_scales, out_scales)]
    is_plain = activation is None and residual is None and store is None
    # torch's matmul for block scales keeps the host busy for longer than these few tokens take.
    if is_plain and depth and (count <= MATVEC_TOKENS if format == "fp8_block" else count == 1 and format is None):
        return _few_tokens(x, weight, bias, x_scales, weight_scales, out, format)
    if dtype.itemsize != 2 or depth == 0 or not all(map(_describable, matrices)) or None in steps:
        return decline
    x_blocks, weight_blocks = x_format == "fp8_block", format == "fp8_block"
    if (bias is not None and not bias.is_contiguous()) or (format and FORMATS[format].swizzled):
        return decline

    gated, adds = activation == "swiglu", residual is not None
    library_gelu = (format, activation, store) == (None, "gelu_tanh", None) and x.is_cuda and bias is not None
    library_gelu = library_gelu and not adds and out.is_contiguous()
    saves = 0 if is_plain or library_gelu else 3 if gated or store else 4
    tile = choose_tile(x.device, count, weight.shape, format, saves, x_blocks and not weight_blocks)
    if tile is None and library_gelu:
        return _library_gelu
    if tile is None and format == "fp8" and is_plain and x.is_cuda and x.dim() > 1:
        dense = all(t is not None and t.is_contiguous() for t in (x, weight, x_scales, weight_scales, out))
        return _library_fp8 if dense else decline
    if tile is None or (tile is HOPPER and (weight_blocks or (gated and adds))):  # too few registers
        return decline
    if store is not None and (tile is not HOPPER or width % HOPPER.half):
        return decline
    if tile is not HOPPER and x_blocks:
        tile = tile._replace(depth=FORMATS["fp8_block"].block)
    across = cdiv(width, tile.half * (1 if gated else 2))
    if tile is HOPPER:
        hopper, processors = import_module("interfuse.backends.triton.hopper_linear"), launch.processors(x.device)
        _, tall, short = stack_tiles(count, across, processors)
        function, describe, options = hopper.linear_kernel, hopper.describe, launch.HOPPER_OPTIONS
        programs = min((tall + short) * across, processors)
        own = {
            "out_strides": own_strides(matrices[2]) if store else None, "scale_step": steps[2],
            "tall": tall, "short": short,
        }  # fmt: skip
    else:
        function, describe, options = linear_kernel, partial(_describe, tile), {"num_warps": tile.warps}
        programs, own = cdiv(count, tile.tokens) * across, {}
    roles = {0: "x", 1: "weight"} | ({} if store else {3: "out", 8: "out"})  # of the descriptors, by position

    def matrix(tensor: Tensor, role: str) -> Any:
        tensor = tensor.view(torch.float8_e4m3fn) if tensor.dtype == torch.uint8 else tensor
        return describe(tensor.view(-1, tensor.shape[-1]), role)

    def wrap(tensors: Sequence[Any]) -> list[Any]:
        return [matrix(t, roles[slot]) if slot in roles and t is not None else t for slot, t in enumerate(tensors)]

    sizes, strides, rows = modulated_layout(out.shape, {"out": out}, {"gate": gate}, index, segments)
    is_shared = gate is not None and rows is None and strides["gate"] == (0,) * len(sizes) + (1,)
    job = Job(
        activation, gated, up_first, torch.finfo(dtype).max if saturate else None, is_shared and activation is None,
        format is not None, x_blocks, weight_blocks, steps[1], element_type(dtype),
    )  # fmt: skip
    run = launcher(
        function, programs, x.device, {"num_stages": tile.stages} | options, wrap,
        gate_strides=strides["gate"], x_step=steps[0], sizes=conceal(sizes), count=count, rows=rows,
        **own, width=width, depth=depth, JOB=job,
    )  # fmt: skip
    # The kernels take one scale for each operand: its rows', or else its tensor's.
    used = itemgetter(*range(6), 6 + (x_scales is None), 8 + (weight_scales is None), 10, 11)

    def kernel(tensors: Sequence[Any], addresses: Sequence[int]) -> object:
        aligned = math.gcd(16, addresses[0], addresses[1], addresses[3], addresses[10]) == 16
        return run(used(tensors), used(addresses)) if aligned else NotImplemented

    return kernel
