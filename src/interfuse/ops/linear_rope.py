"""A quantized projection whose first outputs are the heads of q and k, with their RMSNorm and RoPE."""

from typing import Any

import torch
from torch import Tensor

from interfuse.dispatch import Op, Output
from interfuse.ops.checks import check_dtype, check_norm_numbers, check_shape
from interfuse.ops.linear import as_operand, check_linear, linear
from interfuse.ops.quantized import Quantized
from interfuse.ops.rope import check_table, rms_rope
from interfuse.ops.rope_table import RopeTable


def linear_rope(
    x: Quantized, weight: Quantized, bias: Tensor | None, table: RopeTable | None, q_weight: Tensor, k_weight: Tensor,
    heads: tuple[int, int], *, eps: float, weight_offset: float = 0.0, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`linear` of x `[B, S, K]`, and then `rms_rope` in place. `heads` counts those of q, and those of k that follow.

    The table's pairs are interleaved, and its cosines and sines may be rounded to fp16.
    """
    scales = x.scales, x.tensor_scale, weight.scales, weight.tensor_scale
    turns = (None, None) if table is None else table.operands[:2]
    if table is not None and turns[0] is None:
        raise ValueError("table must hold cosines and sines, got one of matrices")
    tensors = (x.codes, weight.codes, bias, *scales, *turns, q_weight, k_weight, out)
    return _OP.run(tensors, (*heads, weight_offset, eps, x.format, weight.format, x.dtype))[0]


def _composite(
    x: Tensor, weight: Tensor, bias: Tensor | None, x_scales: Any, x_tensor_scale: Any, weight_scales: Any,
    weight_tensor_scale: Any, cos: Any, sin: Any, q_weight: Tensor, k_weight: Tensor, out: Tensor,
    q_heads: int, k_heads: int, weight_offset: float, eps: float, x_format: str, format: str, dtype: torch.dtype,
) -> None:  # fmt: skip
    tokens = as_operand(x_format, x, x_scales, x_tensor_scale, dtype)
    linear(tokens, as_operand(format, weight, weight_scales, weight_tensor_scale, dtype), bias, out=out)
    both = out.narrow(2, 0, (q_heads + k_heads) * len(q_weight)).unflatten(2, (q_heads + k_heads, -1))
    q, k, table = both[:, :, :q_heads], both[:, :, q_heads:], None if cos is None else RopeTable(cos, sin)
    rms_rope(q, k, table, q_weight, k_weight, eps=eps, weight_offset=weight_offset, out=(q, k))


def _check(
    x: Tensor, weight: Tensor, bias: Tensor | None, x_scales: Any, x_tensor_scale: Any, weight_scales: Any,
    weight_tensor_scale: Any, cos: Tensor | None, sin: Any, q_weight: Tensor, k_weight: Tensor,
    q_heads: int, k_heads: int, weight_offset: float, eps: float, x_format: str, format: str, dtype: torch.dtype,
) -> tuple[Output | None]:  # fmt: skip
    scales = x_scales, x_tensor_scale, weight_scales, weight_tensor_scale
    output, _ = check_linear(
        x, weight, bias, None, None, None, *scales, None, None, False, False, x_format, format, None, dtype
    )
    check_norm_numbers(weight_offset, eps)
    size = q_weight.numel()
    for name, norm in (("q_weight", q_weight), ("k_weight", k_weight)):
        check_dtype(name, norm)
        check_shape(name, norm, (size,), "one head")
    if x.dim() != 3 or min(q_heads, k_heads) < 1 or (q_heads + k_heads) * size > len(weight):
        raise ValueError(
            f"x must be [B, S, K] and weight must have rows for {q_heads} + {k_heads} heads of {size}, "
            f"got {tuple(x.shape)} and {tuple(weight.shape)}"
        )
    for name, count in (("q", q_heads), ("k", k_heads)) if cos is not None else ():
        check_table(tuple(cos.shape), name, (*x.shape[:2], count, size), None)  # type: ignore[union-attr]
    return (output,)


_OP = Op(
    "linear_rope",
    inputs=(
        *("x", "weight", "bias", "x_scales", "x_tensor_scale", "weight_scales", "weight_tensor_scale"),
        *("cos", "sin", "q_weight", "k_weight"),
    ),
    outputs=("out",),
    options="int q_heads, int k_heads, float weight_offset, float eps, str x_format, str format, ScalarType dtype",
    check=_check,
    composite=_composite,
)
