"""Plain and gated activations, and quantizing alone, which is the same op with no activation."""

from typing import Any

from torch import Tensor

from interfuse.dispatch import Op, Output
from interfuse.formats import ROW_MAX, format_of
from interfuse.ops.checks import broadcasts, check_choice, check_dtype, check_shape
from interfuse.ops.quantized import Quantized, needs_first_pass, out_parts, scale_from, stored_outputs

KINDS = ("silu", "gelu", "gelu_tanh", "sigmoid")


def activation(
    x: Tensor,
    up: Tensor | None = None,
    *,
    kind: str | None = "silu",
    prefix: Tensor | None = None,
    quantize: str | None = None,
    tensor_scale: Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Any:
    """`act(x) * up`, in fp32, rounded once to the dtype of x.

    Args:
        x, up: any strides, so they can be the halves of one projection in either order. One of them may broadcast
            against the other, as a gate per head does.
        kind: "silu", "gelu", "gelu_tanh", "sigmoid", or None for no activation.
        prefix: `[..., P]`, passed through ahead of the result, as in `cat([prefix, act(x) * up], -1)`.
        quantize, tensor_scale: return the rounded result as a `Quantized`; see `interfuse.quantize`.
        out: where to write. It may be x, up, or a slice of a larger buffer.
    """
    if quantize is None:
        return _OP.run((x, up, prefix, tensor_scale, out, None), (kind, None))[0]
    outs = out_parts(out, quantize)
    if needs_first_pass(quantize, tensor_scale):
        tensor_scale = scale_from(_OP.run((x, up, prefix, None, None, None), (kind, ROW_MAX))[1], quantize)
    codes, scales = _OP.run((x, up, prefix, tensor_scale, *outs), (kind, quantize))
    return Quantized(format_of(quantize), _result_shape(x, up, prefix), x.dtype, codes, scales, tensor_scale)


def quantize(x: Tensor, format: str, *, tensor_scale: Tensor | None = None, out: Quantized | None = None) -> Quantized:
    """x in a format of few bits, with scales along its last axis. Codes are the nearest, ties to even.

    Args:
        format: "fp8" or "int8" (a scale per row), "fp8_tensor", "fp8_block", "int8_convrot", "mxfp8" or "nvfp4".
            "fp8_coarse" gives "fp8_block" whose scales are rounded up so far that neighbours mostly share theirs.
        tensor_scale: for "fp8_tensor" and "nvfp4", an fp32 scalar; values beyond its range saturate. If it is None,
            it is found from the largest magnitude, which takes a pass of its own.
    """
    if format is None:
        raise TypeError("format must be a format's name, got None")
    return activation(x, kind=None, quantize=format, tensor_scale=tensor_scale, out=out)


def _result_shape(x: Tensor, up: Tensor | None, prefix: Tensor | None) -> tuple[int, ...]:
    shape = x.shape if up is None or broadcasts(up.shape, x.shape) else up.shape
    return tuple(shape) if prefix is None else (*shape[:-1], prefix.shape[-1] + shape[-1])


def _check(
    x: Tensor, up: Tensor | None, prefix: Tensor | None, tensor_scale: Tensor | None, kind: str, format: str | None
) -> tuple[Output | None, ...]:
    for name, tensor in (("x", x), ("up", up), ("prefix", prefix)):
        check_dtype(name, tensor)
    check_choice("kind", kind, (*KINDS, None))
    if up is not None and not broadcasts(up.shape, x.shape) and not broadcasts(x.shape, up.shape):
        raise ValueError(f"up must broadcast to x {tuple(x.shape)}, or x to up, got {tuple(up.shape)}")
    shape = _result_shape(x, up, None)
    if len(shape) == 0 or (prefix is not None and prefix.dim() == 0):
        raise ValueError("x and prefix must have at least one axis, got a scalar")
    if prefix is not None:
        check_shape("prefix", prefix, (*shape[:-1], prefix.shape[-1]), "the tokens of x")
    replaces = ("x", "up") if prefix is None else ()
    return stored_outputs(x, _result_shape(x, up, prefix), replaces, format, tensor_scale)


_OP = Op(
    "activation",
    inputs=("x", "up", "prefix", "tensor_scale"),
    outputs=("out", "scales"),
    options="str? kind, str? format",
    check=_check,
)
