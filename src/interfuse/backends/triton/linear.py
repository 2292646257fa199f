"""Planning a matmul: one of our kernels where that beats torch's matmul and a second pass, or else torch's."""

import math
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from interfuse.backends import Kernel, decline
from interfuse.backends.layout import Ints, as_matrix, row_step
from interfuse.backends.scaled import MATVEC_TOKENS
from interfuse.backends.triton import launch, portable_linear
from interfuse.backends.triton.launch import cdiv, launcher
from interfuse.backends.triton.linear_tiles import HOPPER, choose_tile, stack_tiles
from interfuse.backends.triton.matvec import matvec_launcher
from interfuse.backends.triton.rows import modulated_layout
from interfuse.backends.triton.tiles import conceal
from interfuse.formats import FORMATS


class Job(NamedTuple):
    """What a kernel knows at compile time. It has no sizes, so that a model's layers share their kernels."""

    kind: str | None
    gated: bool
    up_first: bool
    limit: float | None
    one_gate: bool  # all tokens share it, so it can join the scales and the bias
    coded: bool  # the operands have 8 bits, so the activation need not be exact
    x_blocks: bool  # each step of the depth has scales of its own
    weight_blocks: bool
    weight_step: int  # from one row's scales to the next
    unit: float  # that the scales and the bias are multiplied by, which saves GELU an instruction


class Heads(NamedTuple):
    """The columns that Hopper's kernel norms and turns: those of q, and from `k` to `end` those of k."""

    k: int
    end: int
    eps: float


def _describable(matrix: Tensor | None) -> bool:
    return matrix is not None and matrix.stride(1) == 1 and matrix.stride(0) * matrix.element_size() % 16 == 0


def _library_gelu(tensors: Sequence[Any], addresses: Sequence[int]) -> None:
    """cuBLASLt's own epilogue, which torch uses only for a contiguous result."""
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
    format: str | None, store: str | None, dtype: torch.dtype, heads: Heads | None = None,
) -> Kernel:  # fmt: skip
    """With `heads`, the kernel takes two more tensors, which `linear_rope` packs."""
    width, depth, count = out.shape[-1], x.shape[-1], math.prod(out.shape[:-1])
    matrices: list[Any] = [as_matrix(t) for t in (x, weight, out, out if residual is None else residual)]
    steps: Any = [0 if t is None else row_step(t) for t in (x_scales, weight_scales, out_scales)]
    is_plain = activation is None and residual is None and store is None and heads is None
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
    if tile is None and x_format == format == "fp8" and is_plain and x.is_cuda and x.dim() > 1:
        dense = all(t is not None and t.is_contiguous() for t in (x, weight, x_scales, weight_scales, out))
        return _library_fp8 if dense else decline
    if tile is None or (tile is HOPPER and (weight_blocks or (gated and adds))):  # too few registers
        return decline
    if ((store or heads) and tile is not HOPPER) or (store and width % HOPPER.half):
        return decline
    if tile is not HOPPER and x_blocks:
        tile = tile._replace(depth=FORMATS["fp8_block"].block)
    across, has_copy_engine = cdiv(width, tile.half * (1 if gated else 2)), launch.has_copy_engine(x.device)
    if tile is HOPPER:
        hopper, processors = import_module("interfuse.backends.triton.hopper_linear"), launch.processors(x.device)
        _, tall, short = stack_tiles(count, across, processors)
        function, describe, options = hopper.linear_kernel, hopper.describe, launch.HOPPER_OPTIONS
        programs = min((tall + short) * across, processors)
        own: dict[str, Any] = {"scale_step": steps[2], "heads": heads, "tall": tall, "short": short}
        own |= {} if heads else {"table": None, "norms": None}
    else:
        function, programs = portable_linear.linear_kernel, cdiv(count, tile.tokens) * across
        describe, options = partial(portable_linear.describe, tile), {"num_warps": tile.warps}
        own = {"steps": None if has_copy_engine else portable_linear.row_steps(matrices), "TILE": tile}
    roles = {0: "x", 1: "weight", 3: "out", 8: "codes" if store else "out", 10: "out"}  # descriptors, by position

    def matrix(tensor: Tensor, role: str) -> Any:
        tensor = tensor.view(torch.float8_e4m3fn) if tensor.dtype == torch.uint8 else tensor
        return describe(tensor.view(-1, tensor.shape[-1]), role) if has_copy_engine else tensor

    def wrap(tensors: Sequence[Any]) -> list[Any]:
        return [matrix(t, roles[slot]) if slot in roles and t is not None else t for slot, t in enumerate(tensors)]

    sizes, strides, rows = modulated_layout(out.shape, {"out": out}, {"gate": gate}, index, segments)
    is_shared = gate is not None and rows is None and strides["gate"] == (0,) * len(sizes) + (1,)
    job = Job(
        activation, gated, up_first, torch.finfo(dtype).max if saturate else None, is_shared and activation is None,
        format is not None, x_blocks, weight_blocks, steps[1],
        0.5 if format and activation == "gelu_tanh" and tile is HOPPER else 1.0,
    )  # fmt: skip
    run = launcher(
        function, programs, x.device, options, wrap,
        gate_strides=strides["gate"], x_step=steps[0], sizes=conceal(sizes), count=count, rows=rows,
        **own, width=width, depth=depth, JOB=job,
    )  # fmt: skip
    # The kernels take one scale for each operand: its rows', or else its tensor's.
    unused = {7 - (x_scales is None), 9 - (weight_scales is None)}
    used = itemgetter(*sorted(set(range(14 if heads else 12)) - unused))

    def kernel(tensors: Sequence[Any], addresses: Sequence[int]) -> object:
        aligned = math.gcd(16, addresses[0], addresses[1], addresses[3], addresses[10]) == 16
        return run(used(tensors), used(addresses)) if aligned else NotImplemented

    return kernel
