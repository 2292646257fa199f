"""A matmul with the work that follows it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from interfuse.backends.layout import as_matrix
from interfuse.dispatch import Op, Output
from interfuse.ops.activation import KINDS
from interfuse.ops.activation import activation as activate
from interfuse.ops.adaln import gated_residual
from interfuse.ops.checks import check_choice, check_dtype, check_shape
from interfuse.ops.rows import Rows, check_rows, join_rows, split_rows


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    up_first: bool = False,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    rows: Rows = None,
    saturate: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`residual + gate * act(x @ weight.T + bias)`, where every stage after the product is optional.

    Where it is faster, the stages run inside the matmul and the result is rounded once. Elsewhere they follow torch's
    matmul, whose result is rounded as in eager code.

    Args:
        x: `[..., K]`.
        weight, bias: `[N, K]` and `[N]`, in the dtype of x.
        activation: a `kind` of `interfuse.activation`, or "swiglu": `silu(first half) * second half`, N/2 wide.
        up_first: for "swiglu", the halves come in the other order.
        residual, gate, rows, saturate: as x and the rest in `gated_residual`.
        out: where to write. It may be the residual, or a slice of a larger buffer.
    """
    index, segments = split_rows(rows)
    return _OP.run((x, weight, bias, residual, gate, index, out), (segments, activation, up_first, saturate))[0]


def epilogue(
    product: Tensor,
    *,
    activation: str | None = None,
    up_first: bool = False,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    rows: Rows = None,
    saturate: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """The stages of `linear` that follow the matmul, for a product that was made some other way."""
    if activation is not None:
        up = None
        if activation == "swiglu":
            first, second = product.chunk(2, -1)
            activation, (product, up) = "silu", (second, first) if up_first else (first, second)
        product = activate(product, up, kind=activation, out=out if residual is None else None)
    if residual is not None:
        return gated_residual(residual, product, gate, rows=rows, saturate=saturate, out=out)
    return product if out is None or product is out else out.copy_(product)


def _matmul(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    flat_x, flat_out = as_matrix(x), as_matrix(out)
    if flat_x is None or flat_out is None:
        if x.shape[-2] < 128:  # too short to fill a device one sample at a time
            with torch.autocast(x.device.type, enabled=False):
                out.copy_(F.linear(x, weight, bias))
            return
        for sample, sample_out in zip(x, out, strict=True):
            _matmul(sample, weight, bias, sample_out)
    elif bias is None:
        torch.mm(flat_x, weight.T, out=flat_out)
    else:
        torch.addmm(bias, flat_x, weight.T, out=flat_out)


def _composite(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, gate: Tensor | None, index: Tensor | None,
    out: Tensor, segments: tuple[int, ...] | None, activation: str | None, up_first: bool, saturate: bool,
) -> None:  # fmt: skip
    fits_in_out = activation != "swiglu" and (residual is None or residual.data_ptr() != out.data_ptr())
    product = out if fits_in_out else x.new_empty(*x.shape[:-1], len(weight))
    _matmul(x, weight, bias, product)
    epilogue(
        product, activation=activation, up_first=up_first, residual=residual, gate=gate,
        rows=join_rows(index, segments), saturate=saturate, out=out,
    )  # fmt: skip


def _check(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, gate: Tensor | None,
    rows: Tensor | None, segments: tuple[int, ...] | None, activation: str | None, up_first: bool, saturate: bool,
) -> tuple[Output]:  # fmt: skip
    check_dtype("x", x)
    if weight is None:
        raise TypeError("weight must be a tensor, got None")
    for name, tensor in (("weight", weight), ("bias", bias), ("residual", residual)):
        check_dtype(name, tensor, (x.dtype,))
    if x.dim() == 0 or weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(f"weight must be [N, K] for x [..., K], got {tuple(weight.shape)} for {tuple(x.shape)}")
    check_shape("bias", bias, weight.shape[:1], "one per row of weight")
    check_choice("activation", activation, (*KINDS, "swiglu", None))
    if activation == "swiglu" and weight.shape[0] % 2:
        raise ValueError(f"for swiglu, weight must have an even number of rows, got {weight.shape[0]}")
    shape = (*x.shape[:-1], weight.shape[0] // 2 if activation == "swiglu" else weight.shape[0])
    if residual is None and (gate is not None or saturate):
        raise ValueError("gate and saturate apply to a residual, but residual is None")
    check_shape("residual", residual, shape, "that of the result")
    check_rows(shape, {"gate": gate}, rows, segments)
    return (Output(x, shape, replaces=("residual",)),)


_OP = Op(
    "linear",
    inputs=("x", "weight", "bias", "residual", "gate", "rows"),
    outputs=("out",),
    options="SymInt[]? segments, str? activation, bool up_first, bool saturate",
    check=_check,
    composite=_composite,
)
