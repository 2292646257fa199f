"""Which formats a device can multiply as they are, and torch's matmul for them."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from interfuse import backends
from interfuse.backends.triton import has_hopper_kernels, target_name
from interfuse.formats import FORMATS, MAX_ROW_WIDTH

Operand = tuple[Tensor, Any, Any]  # a matrix of codes, its scales and its tensor scale

DECODED_FORMATS = ("fp8", "fp8_tensor", "fp8_block", "int8")  # which the CPU's matmul can read as they are
MATVEC_TOKENS = 4  # on a GPU; each reads and decodes the weight for itself
DECODED_TOKENS = 128  # on a GPU; with more, expanding the weight once costs less

_INT8_FORMATS = frozenset(name for name, format in FORMATS.items() if format.element == "int8")
_DEPTH_MULTIPLES = {"fp8_block": 128, "mxfp8": 32, "nvfp4": 32}


@cache
def _native_formats(device: torch.device) -> frozenset[str]:
    if device.type == "cpu" and backends.choose(device) == "cpu":
        return _INT8_FORMATS
    if device.type != "cuda" or backends.choose(device) != "triton":
        return frozenset()
    target = target_name(device)
    arch = int(target[3:]) if target.startswith("sm_") else 0
    names = set(_INT8_FORMATS)
    if arch >= 89 or target in ("gfx950", "gfx1201"):  # gfx942 has another kind of FP8
        names |= {"fp8", "fp8_tensor"}
    if arch == 90 and tuple(map(int, str(torch.version.cuda).split("."))) >= (12, 9):
        names.add("fp8_block")
    if arch >= 100:
        names |= {"mxfp8", "nvfp4"}
    return frozenset(names)


@backends.run_while_tracing
def has_format(format: str, device: torch.device) -> bool:
    return format in _native_formats(device)


@backends.run_while_tracing
def runs_hopper_kernels(device: torch.device) -> bool:
    """If so, a large quantized matmul applies SwiGLU itself, and 16-bit attention has a kernel."""
    return device.type == "cuda" and has_format("fp8", device) and has_hopper_kernels(target_name(device))


@backends.run_while_tracing
def decoded_tokens(format: str, device: torch.device) -> float:
    """How many plain tokens a weight can meet, faster than if it were expanded first."""
    backend = backends.choose(device)
    if backend == "triton":
        return MATVEC_TOKENS if FORMATS[format].rotation else DECODED_TOKENS
    return math.inf if backend == "cpu" and format in DECODED_FORMATS else -1


def multiplies_natively(format: str, rows: int, depth: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a weight `[rows, depth]` is worth quantizing the activations for."""
    fits = rows % 16 == 0 and depth % _DEPTH_MULTIPLES.get(format, 16) == 0
    fits = depth <= MAX_ROW_WIDTH and (fits or (device.type == "cpu" and format in _INT8_FORMATS))
    return has_format(format, device) and dtype != torch.float32 and fits


def torch_serves(format: str, x: Tensor, weight: Tensor) -> bool:
    """Whether `scaled_matmul` takes these matrices of codes."""
    dense = x.is_contiguous() and weight.is_contiguous() and x.data_ptr() % 16 == weight.data_ptr() % 16 == 0
    return dense and FORMATS[format].element != "int8" and not torch.version.hip and has_format(format, x.device)


def _aligned(vector: Tensor) -> Tensor:
    """cuBLAS reads scales and biases 16 bytes at a time."""
    usable = vector.is_contiguous() and vector.storage_offset() % 8 == 0
    return vector if usable else vector.clone(memory_format=torch.contiguous_format)


def _recipe(format: str, operand: Operand, per_row: bool, is_weight: bool) -> tuple[list[Tensor], list[int], list[int]]:
    codes, scales, tensor_scale = operand
    swizzled, plain = SwizzleType.SWIZZLE_32_4_4.value, SwizzleType.NO_SWIZZLE.value
    if format == "nvfp4":
        recipes = [ScalingType.BlockWise1x16.value, ScalingType.TensorWise.value]
        return [scales.view(torch.float8_e4m3fn), tensor_scale], recipes, [swizzled, plain]
    if format == "mxfp8":
        return [scales.view(torch.float8_e8m0fnu)], [ScalingType.BlockWise1x32.value], [swizzled]
    if format == "fp8_block":  # cuBLAS wants each block's scales together
        return [scales.new_empty(scales.shape[::-1]).T.copy_(scales)], [ScalingType.BlockWise1x128.value], []
    if not per_row:
        return [tensor_scale], [ScalingType.TensorWise.value], []
    row = _aligned(tensor_scale.expand(len(codes)) if scales is None else scales[:, 0])
    return [row.view(1, -1) if is_weight else row.view(-1, 1)], [ScalingType.RowWise.value], []


def scaled_matmul(format: str, x: Operand, weight: Operand, bias: Tensor | None, out: Tensor) -> None:
    """`x @ weight.T + bias` into a contiguous matrix. `format` is the weight's."""
    if format == "fp8_block" and len(out) % 4:  # cuBLAS takes these scales four rows at a time
        codes, scales = (torch.nn.functional.pad(t, (0, 0, 0, -len(out) % 4)) for t in x[:2])
        padded = out.new_empty(len(codes), out.shape[1])
        scaled_matmul(format, (codes, scales, None), weight, bias, padded)
        out.copy_(padded[: len(out)])
        return
    element = torch.float4_e2m1fn_x2 if format == "nvfp4" else torch.float8_e4m3fn
    per_row = x[1] is not None or weight[1] is not None
    late_bias = bias if format == "fp8_block" else None  # that recipe has no bias
    fast_sums = format in ("fp8", "fp8_tensor")  # which the block formats do not offer
    torch._scaled_mm_v2(  # F.scaled_mm, but with `out`
        x[0].view(element), weight[0].view(element).T,
        *_recipe(format, x, per_row, False), *_recipe(format, weight, per_row, True),
        None if bias is None or bias is late_bias else _aligned(bias), out.dtype, (), fast_sums, out=out,
    )  # fmt: skip
    if late_bias is not None:
        out += late_bias
