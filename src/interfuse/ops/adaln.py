"""Residual, norm and modulation: three views of one op whose every stage is optional."""

from torch import Tensor

from interfuse.dispatch import Op, Output
from interfuse.ops.checks import check_choice, check_dtype, check_norm_numbers, check_shape, out_pair
from interfuse.ops.rows import Rows, check_rows, split_rows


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
    out: Tensor | None = None,
) -> Tensor:
    """`(norm(x) * (weight + weight_offset) + bias) * (1 + scale) + shift`, in fp32, rounded once to the dtype of x.

    Args:
        x: `[..., D]` with any strides.
        scale, shift: broadcast against x. With `rows` they are `[R, D]` or `[R, B, D]`.
        norm: "layer", "rms" or None, over the last axis.
        weight, bias: `[D]`. Without a weight, `weight_offset` is not used.
        rows: the row that each token uses: an integer tensor `[S]` or `[B, S]`, or `(start, stop, row)` segments
            that cover every token once.
        out: where to write. It may be x, or a slice of a larger buffer.
    """
    index, segments = split_rows(rows)
    tensors = (x, None, None, scale, shift, weight, bias, index, None, out)
    return _OP.run(tensors, (segments, False, True, norm, weight_offset, eps))[1]


def gated_residual(
    x: Tensor,
    branch: Tensor,
    gate: Tensor | None = None,
    *,
    rows: Rows = None,
    saturate: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`x + gate * branch`, in fp32, rounded once to the dtype of x.

    Args:
        branch: shaped like x.
        gate: broadcasts against x, or is picked by `rows` as in `adaln`.
        saturate: give the largest finite value in place of infinity, as fp16 models need.
        out: where to write. It may be x, branch, or a slice of a larger buffer.
    """
    if branch is None:
        raise TypeError("branch must be a tensor, got None")
    index, segments = split_rows(rows)
    tensors = (x, branch, gate, None, None, None, None, index, out, None)
    return _OP.run(tensors, (segments, saturate, False, None, 0.0, 0.0))[0]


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
    rows: Rows = None,
    saturate: bool = False,
    out: tuple[Tensor | None, Tensor | None] | None = None,
) -> tuple[Tensor, Tensor]:
    """`x = gated_residual(x, branch, gate)` and then `h = adaln(x, scale, shift)`, in one pass. Returns `(x, h)`.

    The norm reads the rounded x. `out` is a pair, and either of its tensors may be x, branch or None.
    """
    if branch is None:
        raise TypeError("branch must be a tensor, got None")
    index, segments = split_rows(rows)
    x_out, h_out = (None, None) if out is None else out_pair(out)
    tensors = (x, branch, gate, scale, shift, weight, bias, index, x_out, h_out)
    return _OP.run(tensors, (segments, saturate, True, norm, weight_offset, eps))


def _check(
    x: Tensor, branch: Tensor | None, gate: Tensor | None, scale: Tensor | None, shift: Tensor | None,
    weight: Tensor | None, bias: Tensor | None, rows: Tensor | None,
    segments: tuple[int, ...] | None, saturate: bool, modulates: bool, norm: str | None, weight_offset: float,
    eps: float,
) -> tuple[Output | None, ...]:  # fmt: skip
    if x.dim() == 0:
        raise ValueError("x must have at least one axis, got a scalar")
    for name, tensor in (("x", x), ("branch", branch), ("weight", weight), ("bias", bias)):
        check_dtype(name, tensor)
    check_shape("branch", branch, x.shape, "that of x")
    check_shape("weight", weight, x.shape[-1:], "the width of x")
    check_shape("bias", bias, x.shape[-1:], "the width of x")
    check_choice("norm", norm, ("layer", "rms", None))
    check_norm_numbers(weight_offset, eps)
    check_rows(x.shape, {"gate": gate, "scale": scale, "shift": shift}, rows, segments)
    output = Output(x, x.shape, replaces=("x", "branch"))
    return None if branch is None else output, output if modulates else None


_OP = Op(
    "adaln",
    inputs=("x", "branch", "gate", "scale", "shift", "weight", "bias", "rows"),
    outputs=("x_out", "h_out"),
    options="SymInt[]? segments, bool saturate, bool modulates, str? norm, float weight_offset, float eps",
    check=_check,
)
