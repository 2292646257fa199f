"""Residual, norm and modulation: three views of one op whose every stage is optional."""

from typing import Any

from torch import Tensor

from interfuse.dispatch import Op, Output
from interfuse.formats import MAX_ROW_WIDTH, ROW_MAX, format_of
from interfuse.ops.checks import check_choice, check_dtype, check_norm_numbers, check_shape, out_pair
from interfuse.ops.quantized import Quantized, needs_first_pass, out_parts, scale_from, stored_outputs
from interfuse.ops.rows import Rows, check_rows, split_rows

NORMS = ("layer", "rms", None)


def adaln(
    x: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    norm: str | None = "layer",
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    eps: float = 1e-6,
    rows: Rows = None,
    quantize: str | None = None,
    tensor_scale: Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Any:
    """`(norm(x) * (weight + weight_offset) + bias) * (1 + scale) + shift`, in fp32, rounded once to the dtype of x.

    Args:
        x: `[..., D]` with any strides.
        scale, shift: broadcast against x. With `rows` they are `[R, D]` or `[R, B, D]`.
        norm: "layer", "rms" or None, over the last axis.
        weight, bias: `[D]`. Without a weight, `weight_offset` is not used.
        rows: the row that each token uses: an integer tensor `[S]` or `[B, S]`, or `(start, stop, row)` segments
            that cover every token once.
        quantize, tensor_scale: return the rounded result as a `Quantized`; see `interfuse.quantize`.
        out: where to write. It may be x, or a slice of a larger buffer.
    """
    index, segments = split_rows(rows)
    if quantize is None:
        tensors = (x, None, None, None, scale, shift, weight, bias, index, tensor_scale, None, out, None)
        return _OP.run(tensors, (segments, None, False, True, norm, weight_offset, eps, None))[1]
    inputs = (x, None, None, None, scale, shift, weight, bias, index)
    options = (segments, None, False, True, norm, weight_offset, eps)
    return _quantized(inputs, options, quantize, tensor_scale, None, out)[1]


def gated_residual(
    x: Tensor,
    branch: Tensor,
    gate: Tensor | None = None,
    *,
    branch_norm: str | None = None,
    branch_weight: Tensor | None = None,
    weight_offset: float = 0.0,
    eps: float = 1e-6,
    rows: Rows = None,
    saturate: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`x + gate * branch`, in fp32, rounded once to the dtype of x.

    Args:
        branch: shaped like x.
        gate: broadcasts against x, or is picked by `rows` as in `adaln`.
        branch_norm, branch_weight: the branch first goes through this norm, as in a sandwich block, and is
            multiplied by `branch_weight + weight_offset`.
        saturate: give the largest finite value in place of infinity, as fp16 models need.
        out: where to write. It may be x, branch, or a slice of a larger buffer.
    """
    if branch is None:
        raise TypeError("branch must be a tensor, got None")
    index, segments = split_rows(rows)
    tensors = (x, branch, branch_weight, gate, None, None, None, None, index, None, out, None, None)
    return _OP.run(tensors, (segments, branch_norm, saturate, False, None, weight_offset, eps, None))[0]


def residual_adaln(
    x: Tensor,
    branch: Tensor,
    gate: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    norm: str | None = "layer",
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    eps: float = 1e-6,
    branch_norm: str | None = None,
    branch_weight: Tensor | None = None,
    rows: Rows = None,
    saturate: bool = False,
    quantize: str | None = None,
    tensor_scale: Tensor | None = None,
    out: tuple[Tensor | None, Tensor | Quantized | None] | None = None,
) -> tuple[Tensor, Any]:
    """`x = gated_residual(x, branch, gate)` and then `h = adaln(x, scale, shift)`, in one pass. Returns `(x, h)`.

    The norm reads the rounded x, and `quantize` applies to h. Both norms use `weight_offset` and `eps`.
    `out` is a pair, and either of its tensors may be x, branch or None.
    """
    if branch is None:
        raise TypeError("branch must be a tensor, got None")
    index, segments = split_rows(rows)
    x_out, h_out = (None, None) if out is None else out_pair(out)
    if quantize is None:
        tensors = (x, branch, branch_weight, gate, scale, shift, weight, bias, index, tensor_scale, x_out, h_out, None)
        return _OP.run(tensors, (segments, branch_norm, saturate, True, norm, weight_offset, eps, None))[:2]
    inputs = (x, branch, branch_weight, gate, scale, shift, weight, bias, index)
    options = (segments, branch_norm, saturate, True, norm, weight_offset, eps)
    return _quantized(inputs, options, quantize, tensor_scale, x_out, h_out)


def _quantized(
    inputs: tuple[Any, ...], options: tuple[Any, ...], format: str, tensor_scale: Tensor | None, x_out: Any, h_out: Any
) -> tuple[Tensor, Quantized]:
    x, outs, new_x = inputs[0], out_parts(h_out, format), None
    if needs_first_pass(format, tensor_scale):
        new_x, _, row_max = _OP.run((*inputs, None, x_out, None, None), (*options, ROW_MAX))
        tensor_scale = scale_from(row_max, format)
        if new_x is not None:  # the residual is done, so the second pass only reads it
            modulated = inputs[4] is not None or inputs[5] is not None
            inputs, x_out = (new_x, None, None, None, *inputs[4:8], inputs[8] if modulated else None), None
            options = (options[0] if modulated else None, None, *options[2:])
    x_out, codes, scales = _OP.run((*inputs, tensor_scale, x_out, *outs), (*options, format))
    h = Quantized(format_of(format), tuple(x.shape), x.dtype, codes, scales, tensor_scale)
    return x_out if new_x is None else new_x, h


def _check(
    x: Tensor, branch: Tensor | None, branch_weight: Tensor | None, gate: Tensor | None, scale: Tensor | None,
    shift: Tensor | None, weight: Tensor | None, bias: Tensor | None, rows: Tensor | None, tensor_scale: Tensor | None,
    segments: tuple[int, ...] | None, branch_norm: str | None, saturate: bool, modulates: bool, norm: str | None,
    weight_offset: float, eps: float, format: str | None,
) -> tuple[Output | None, ...]:  # fmt: skip
    if x.dim() == 0:
        raise ValueError("x must have at least one axis, got a scalar")
    check_dtype("x", x)
    check_dtype("branch", branch)
    check_shape("branch", branch, x.shape, "that of x")
    for name, vector in (("weight", weight), ("bias", bias), ("branch_weight", branch_weight)):
        check_dtype(name, vector)
        check_shape(name, vector, x.shape[-1:], "the width of x")
    check_choice("norm", norm, NORMS)
    check_choice("branch_norm", branch_norm, NORMS)
    if branch_norm is not None and x.shape[-1] > MAX_ROW_WIDTH:
        raise ValueError(f"branch_norm takes rows up to {MAX_ROW_WIDTH} wide, got {x.shape[-1]}")
    check_norm_numbers(weight_offset, eps)
    check_rows(x.shape, {"gate": gate, "scale": scale, "shift": shift}, rows, segments)
    replaces = ("x", "branch")
    h_outputs = stored_outputs(x, x.shape, replaces, format, tensor_scale) if modulates else (None, None)
    return None if branch is None else Output(x, x.shape, replaces), *h_outputs


_OP = Op(
    "adaln",
    inputs=("x", "branch", "branch_weight", "gate", "scale", "shift", "weight", "bias", "rows", "tensor_scale"),
    outputs=("x_out", "h_out", "scales"),
    options="SymInt[]? segments, str? branch_norm, bool saturate, bool modulates, str? norm, float weight_offset, "
    "float eps, str? format",
    check=_check,
)
