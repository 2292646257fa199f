"""A matmul, plain or quantized, with the work that follows it."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from interfuse.backends import scaled
from interfuse.backends.layout import as_matrix, for_torchs_matmul
from interfuse.dispatch import Op, Output
from interfuse.formats import COARSE, FORMATS, format_of
from interfuse.ops.activation import KINDS
from interfuse.ops.activation import activation as activate
from interfuse.ops.adaln import gated_residual
from interfuse.ops.checks import FLOATS, check_choice, check_dtype, check_shape
from interfuse.ops.quantized import Quantized, check_storage, out_parts, stored_outputs
from interfuse.ops.rows import Rows, check_rows, join_rows, split_rows
from interfuse.ops.weight_only import weight_only_linear

_FP8 = ("fp8", "fp8_tensor")  # with one scale for all of a row


def linear(
    x: Tensor | Quantized,
    weight: Tensor | Quantized,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    up_first: bool = False,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    rows: Rows = None,
    saturate: bool = False,
    weight_only: bool = False,
    quantize: str | None = None,
    tensor_scale: Tensor | None = None,
    out: Any = None,
) -> Any:
    """`residual + gate * act(x @ weight.T + bias)` in the dtype of x. Every stage after the product is optional.

    Where it is faster, the stages run inside the matmul and the result is rounded once. Elsewhere they follow torch's
    matmul, whose result is rounded as in eager code.

    Args:
        x: `[..., K]`. If the device can multiply the weight's format, x is quantized to match unless it already is.
            If it cannot, x is left as it is and the weight is decoded for this call.
        weight, bias: `[N, K]` and `[N]`.
        activation: a `kind` of `interfuse.activation`, or "swiglu": `silu(first half) * second half`, N/2 wide.
        up_first: for "swiglu", the halves come in the other order.
        residual, gate, rows, saturate: as x and the rest in `gated_residual`.
        weight_only: leave x as it is on every device.
        quantize, tensor_scale: return the result as a `Quantized`; see `interfuse.quantize`. Not with a
            residual. On an H100 a large matmul writes "fp8_coarse" itself.
        out: where to write. It may be the residual, or a slice of a larger buffer.
    """
    index, segments = split_rows(rows)
    if isinstance(weight, Quantized) or isinstance(x, Quantized):
        x, weight = _matching(x, weight, weight_only)
    if quantize is not None or tensor_scale is not None:
        if residual is not None or gate is not None or rows is not None or saturate:
            raise ValueError("quantize does not go with residual, gate, rows or saturate")
        if quantize != COARSE or tensor_scale is not None or isinstance(x, Quantized) != isinstance(weight, Quantized):
            store = {"quantize": quantize, "tensor_scale": tensor_scale, "out": out}
            return _then_quantize(x, weight, bias, activation, up_first, **store)
    outs = (out, None) if quantize is None else out_parts(out, quantize)
    if isinstance(weight, Quantized) and isinstance(x, Quantized):
        scales = x.scales, x.tensor_scale, weight.scales, weight.tensor_scale
        formats: tuple[str | None, ...] = x.format, weight.format
        tensors = (x.codes, weight.codes, bias, residual, gate, index, *scales, *outs)
    elif isinstance(weight, Quantized):
        if activation is None and residual is None and gate is None and rows is None and not saturate:
            return weight_only_linear(x, weight, bias, out)
        product = weight_only_linear(x, weight, bias)
        _check_epilogue(product.shape, product.dtype, residual, gate, index, segments, activation, saturate)
        return epilogue(
            product, activation=activation, up_first=up_first, residual=residual, gate=gate, rows=rows,
            saturate=saturate, out=out,
        )  # fmt: skip
    else:
        tensors, formats = (x, weight, bias, residual, gate, index, None, None, None, None, *outs), (None, None)
    dtype: Any = getattr(x, "dtype", None)
    result, out_scales = _OP.run(tensors, (segments, activation, up_first, saturate, *formats, quantize, dtype))
    return result if quantize is None else as_operand(format_of(quantize), result, out_scales, None, dtype)


def _then_quantize(x: Any, weight: Any, bias: Any, activation: str | None, up_first: bool, **store: Any) -> Quantized:
    """For operands that are matched already."""
    multiply = partial(linear, x, weight, bias, weight_only=isinstance(x, Tensor))
    if activation == "swiglu" and scaled.runs_hopper_kernels(x.device):  # so the pass reads half as much
        return epilogue(multiply(activation=activation, up_first=up_first), **store)
    product = multiply()
    _check_epilogue(product.shape, product.dtype, None, None, None, None, activation, False)
    return epilogue(product, activation=activation, up_first=up_first, **store)


def input_format(format: str, shape: Sequence[int], device: torch.device, dtype: torch.dtype) -> str | None:
    """The format in which activations of `dtype` best meet such a weight, or None if they should stay as they are."""
    if not scaled.multiplies_natively(format, shape[0], shape[1], dtype, device):
        return None
    return "fp8" if format in _FP8 else format  # a scale per row takes one pass, and is closer


def _check_depth(x: Any, weight: Any) -> None:
    for name, operand in (("x", x), ("weight", weight)):
        if not isinstance(operand, (Tensor, Quantized)):
            raise TypeError(f"{name} must be a tensor, got {type(operand).__name__}")
    if len(x.shape) == 0 or len(weight.shape) != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(f"weight must be [N, K] for x [..., K], got {tuple(weight.shape)} for {tuple(x.shape)}")


def _can_multiply(x_format: str | None, format: str | None) -> bool:
    return x_format == format or (x_format in (*_FP8, "fp8_block") and format in _FP8)


def _matching(x: Any, weight: Any, weight_only: bool) -> tuple[Any, Any]:
    """Both operands quantized alike, or both plain, or a weight that the matmul decodes."""
    _check_depth(x, weight)
    meets = isinstance(weight, Quantized) and not weight_only
    format = input_format(weight.format, weight.shape, weight.device, x.dtype) if meets else None
    if isinstance(x, Quantized):
        if format is not None and _can_multiply(x.format, weight.format):
            return x, weight
        x, format = x.dequantize(), None  # rounding it to a second format would only lose more
    if format is not None:
        return activate(x, kind=None, quantize=format), weight
    check_dtype("x", x)
    if isinstance(weight, Quantized) and math.prod(x.shape[:-1]) > scaled.decoded_tokens(weight.format, weight.device):
        return x, weight.dequantize(x.dtype)
    return x, weight


def epilogue(
    product: Tensor,
    *,
    activation: str | None = None,
    up_first: bool = False,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    rows: Rows = None,
    saturate: bool = False,
    out: Any = None,
    **store: Any,
) -> Any:
    """The stages of `linear` that follow the matmul, for a product that was made some other way.

    `store` holds `quantize` and `tensor_scale`, or nothing.
    """
    if activation is not None or store:
        up = None
        if activation == "swiglu":
            first, second = product.chunk(2, -1)
            activation, (product, up) = "silu", (second, first) if up_first else (first, second)
        product = activate(product, up, kind=activation, out=out if residual is None else None, **store)
        if residual is None:
            return product
    if residual is not None:
        return gated_residual(residual, product, gate, rows=rows, saturate=saturate, out=out)
    return product if out is None or product is out else out.copy_(product)


def _matmul(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    flat_x, flat_out = as_matrix(for_torchs_matmul(x)), as_matrix(out)
    if flat_x is None or flat_out is None:
        if x.shape[-2] < 128:  # too short to fill a device one sample at a time
            _matmul(x.contiguous(), weight, bias, product := out.new_empty(out.shape))
            out.copy_(product)
            return
        for sample, sample_out in zip(x, out, strict=True):
            _matmul(sample, weight, bias, sample_out)
    elif bias is None:
        torch.mm(flat_x, weight.T, out=flat_out)
    else:
        torch.addmm(bias, flat_x, weight.T, out=flat_out)


def _quantized_matmul(x: Quantized, weight: Quantized, bias: Tensor | None, out: Tensor) -> None:
    codes, flat_out = as_matrix(x.codes), as_matrix(out)
    is_alike = FORMATS[x.format].block == FORMATS[weight.format].block
    if (codes is None or flat_out is None) and not FORMATS[x.format].swizzled:
        for sample in range(len(out)):
            linear(x.select(sample), weight, bias, out=out[sample])
    elif codes is not None and is_alike and scaled.torch_serves(weight.format, codes, weight.codes):
        scales = x.scales if x.scales is None else x.scales.reshape(-1, x.scales.shape[-1])
        direct = flat_out is not None and flat_out.is_contiguous() and out.data_ptr() % 16 == 0
        product: Any = flat_out if direct else out.new_empty(len(codes), out.shape[-1])
        weights = weight.codes, weight.scales, weight.tensor_scale
        scaled.scaled_matmul(weight.format, (codes, scales, x.tensor_scale), weights, bias, product)
        if not direct:
            out.copy_(product.view(out.shape))
    else:
        with torch.autocast(out.device.type, enabled=False):
            operands = x.dequantize(torch.float32), weight.dequantize(torch.float32)
            out.copy_(F.linear(*operands, None if bias is None else bias.float()))


def as_operand(format: str, codes: Tensor, scales: Any, tensor_scale: Any, dtype: torch.dtype) -> Quantized:
    """An operand of the op, whose rows are whole blocks."""
    shape = (*codes.shape[:-1], codes.shape[-1] * (2 if format == "nvfp4" else 1))
    return Quantized(format, shape, dtype, codes, scales, tensor_scale)


def _composite(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, gate: Tensor | None, index: Tensor | None,
    x_scales: Any, x_tensor_scale: Any, weight_scales: Any, weight_tensor_scale: Any, out: Tensor, out_scales: Any,
    segments: tuple[int, ...] | None, activation: str | None, up_first: bool, saturate: bool, x_format: Any,
    format: str | None, store: str | None, dtype: torch.dtype,
) -> None:  # fmt: skip
    operands: Any = (x, weight)
    if format is not None:
        operands = (
            as_operand(x_format, x, x_scales, x_tensor_scale, dtype),
            as_operand(format, weight, weight_scales, weight_tensor_scale, dtype),
        )
    if store is not None:
        result = as_operand(format_of(store), out, out_scales, None, dtype)
        _then_quantize(operands[0], operands[1], bias, activation, up_first, quantize=store, out=result)
        return
    fits_in_out = activation != "swiglu" and (residual is None or residual.data_ptr() != out.data_ptr())
    product = out if fits_in_out else out.new_empty(*x.shape[:-1], len(weight))
    if activation is not None or residual is not None:  # the back end may yet take the product alone
        linear(operands[0], operands[1], bias, out=product)
    else:
        (_matmul if format is None else _quantized_matmul)(operands[0], operands[1], bias, product)
    epilogue(
        product, activation=activation, up_first=up_first, residual=residual, gate=gate,
        rows=join_rows(index, segments), saturate=saturate, out=out,
    )  # fmt: skip


def check_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, gate: Tensor | None, rows: Tensor | None,
    x_scales: Any, x_tensor_scale: Any, weight_scales: Any, weight_tensor_scale: Any,
    segments: tuple[int, ...] | None, activation: str | None, up_first: bool, saturate: bool, x_format: Any,
    format: str | None, store: str | None, dtype: torch.dtype,
) -> tuple[Output | None, ...]:  # fmt: skip
    _check_depth(x, weight)
    if not _can_multiply(x_format, format):
        raise ValueError(f"x in {x_format} cannot meet a weight in {format}")
    if format is None:
        check_dtype("x", x, FLOATS)
        check_dtype("weight", weight, (dtype,))
    else:
        for name, operand in (
            ("x", as_operand(x_format, x, x_scales, x_tensor_scale, dtype)),
            ("weight", as_operand(format, weight, weight_scales, weight_tensor_scale, dtype)),
        ):
            check_storage(name, operand.format, operand.shape, operand.codes, operand.scales, operand.tensor_scale)
    check_dtype("bias", bias, (dtype,))
    check_shape("bias", bias, weight.shape[:1], "one per row of weight")
    shape = _check_epilogue(
        (*x.shape[:-1], weight.shape[0]), dtype, residual, gate, rows, segments, activation, saturate
    )
    return (
        (Output(x, shape, ("residual",), dtype), None) if store is None else stored_outputs(x, shape, (), store, None)
    )


def _check_epilogue(
    product: Sequence[int], dtype: torch.dtype, residual: Tensor | None, gate: Tensor | None, rows: Tensor | None,
    segments: tuple[int, ...] | None, activation: str | None, saturate: bool,
) -> tuple[int, ...]:  # fmt: skip
    """Returns the shape of the result."""
    check_dtype("residual", residual, (dtype,))
    check_choice("activation", activation, (*KINDS, "swiglu", None))
    if activation == "swiglu" and product[-1] % 2:
        raise ValueError(f"for swiglu, weight must have an even number of rows, got {product[-1]}")
    shape = (*product[:-1], product[-1] // 2 if activation == "swiglu" else product[-1])
    if residual is None and (gate is not None or saturate):
        raise ValueError("gate and saturate apply to a residual, but residual is None")
    check_shape("residual", residual, shape, "that of the result")
    check_rows(shape, {"gate": gate}, rows, segments)
    return shape


_OP = Op(
    "linear",
    inputs=(
        *("x", "weight", "bias", "residual", "gate", "rows"),
        *("x_scales", "x_tensor_scale", "weight_scales", "weight_tensor_scale"),
    ),
    outputs=("out", "out_scales"),
    options=(
        "SymInt[]? segments, str? activation, bool up_first, bool saturate, str? x_format, str? format, str? store, "
        "ScalarType dtype"
    ),
    check=check_linear,
    composite=_composite,
)
