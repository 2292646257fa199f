"""The q and kv projection of multi-head latent attention, with the key's up-projection absorbed into q."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from interfuse.dispatch import Op, Output
from interfuse.formats import FORMATS
from interfuse.ops.activation import quantize
from interfuse.ops.adaln import adaln
from interfuse.ops.checks import check_choice, check_dtype, check_norm_numbers, check_shape, check_token_index
from interfuse.ops.head_linear import head_linear
from interfuse.ops.linear import input_format, linear
from interfuse.ops.quantized import Quantized, check_storage
from interfuse.ops.rope import MAX_NORM_WIDTH, rms_rope, rope
from interfuse.ops.rope_table import RopeTable

Weight = Tensor | Quantized

MLA_FORMATS = ("int8", "fp8_block")
BLOCK = FORMATS["fp8_block"].block


def mla_projection(
    x: Tensor, positions: Tensor, table: RopeTable, weights: Sequence[Tensor | None], scales: Sequence[Tensor | None],
    format: str | None, eps: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """What `nn.MLAProjection` computes.

    Args:
        weights: q_a, kv_a, q_b, w_kc, q_norm and kv_norm. If kv_a is None, its rows follow those of q_a.
        scales, format: those of the first three, if they are codes. In "fp8_block", 128 rows may share their scales.
    """
    if not isinstance(table, RopeTable) or table.operands[0] is None:
        raise TypeError(f"table must be a RopeTable of cosines and sines, got {table!r:.60}")
    q, k = _OP.run((x, positions, table.cos, table.sin, *weights, *scales, None, None), (format, eps))
    # Not `narrow`, which passes through torch's dispatcher three times: 1% of a token's time on a CPU.
    return q, k, k.as_strided((x.shape[0], 1, weights[3].shape[1]), k.stride())  # type: ignore[union-attr]


def project_in_stages(
    x: Tensor, positions: Tensor, table: RopeTable, first: Sequence[Weight], q_b: Weight, w_kc: Tensor,
    q_norm: Tensor, kv_norm: Tensor, eps: float, q: Tensor, k: Tensor,
) -> None:  # fmt: skip
    """The projection as five launches, each of which writes where the next one reads."""
    (heads, rank, plain), rotary = w_kc.shape, 2 * table.cos.shape[-1]
    x_format = _input_format(first[0], x) and _input_format(first[-1], x)
    tokens = x if x_format is None else quantize(x, x_format)
    low = x.new_empty(len(x), len(q_norm) + rank + rotary)
    for weight, part in zip(first, low.split([weight.shape[0] for weight in first], 1), strict=True):
        linear(tokens, weight, weight_only=x_format is None, out=part)
    q_latent, kv_latent, k_rotary = low.split([len(q_norm), rank, rotary], 1)

    q_format = _input_format(q_b, x)
    normed = _normalize(q_latent, kv_latent, q_norm, kv_norm, eps, q_format, k[:, 0, :rank])
    q_heads = linear(normed, q_b, weight_only=q_format is None).unflatten(1, (heads, plain + rotary))
    turned = q[None, :, :, rank:], k[None, :, :, rank:]
    _side_by_side(
        partial(head_linear, q_heads[..., :plain], w_kc, out=q[..., :rank]),
        partial(rope, q_heads[None, :, :, plain:], k_rotary[None, :, None], table, positions=positions, out=turned),
        x,
    )


def _side_by_side(main: Callable[[], object], other: Callable[[], object], x: Tensor) -> None:
    """As two branches of a CUDA graph. Outside one, a second stream would cost the host more than it saves."""
    if not x.is_cuda or not torch.cuda.is_current_stream_capturing():
        other()
        main()
        return
    stream, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(stream)
    main()
    with side:
        other()
    stream.wait_stream(side)


def _input_format(weight: Weight, x: Tensor) -> str | None:
    """FP8 weights meet activations of 16 bits."""
    meets = isinstance(weight, Quantized) and weight.format == "int8"
    return input_format("int8", weight.shape, x.device, x.dtype) if meets else None


def _normalize(q: Tensor, kv: Tensor, q_norm: Tensor, kv_norm: Tensor, eps: float, format: Any, v: Tensor) -> Any:
    """Returns the norm of q, quantized if a format is named, and writes that of kv into v."""
    size = math.gcd(q.shape[1], kv.shape[1])
    if format is None and size % 16 == 0 and max(q.shape[1], kv.shape[1]) <= MAX_NORM_WIDTH:
        # Cut into heads of one size, they are the q and k of a norm across heads, which is one launch.
        q, kv, v = (t.unflatten(1, (-1, size))[None] for t in (q, kv, v))
        return rms_rope(q, kv, None, q_norm, kv_norm, eps=eps, across_heads=True, out=(None, v))[0][0].flatten(1)
    adaln(kv, norm="rms", weight=kv_norm, eps=eps, out=v)
    return adaln(q, norm="rms", weight=q_norm, eps=eps, quantize=format)


def scales_by_row(scales: Tensor, rows: int) -> Tensor:
    """From a row of scales for each 128 rows of a weight, if that is what they are."""
    return scales if len(scales) == rows else scales.repeat_interleave(BLOCK, 0)[:rows]


def _composite(
    x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, q_a: Tensor, kv_a: Tensor | None, q_b: Tensor,
    w_kc: Tensor, q_norm: Tensor, kv_norm: Tensor, q_a_scales: Any, kv_a_scales: Any, q_b_scales: Any,
    q: Tensor, k: Tensor, format: str | None, eps: float,
) -> None:  # fmt: skip
    def weight(codes: Tensor, scales: Tensor) -> Weight:
        if format is None:
            return codes
        return Quantized(format, tuple(codes.shape), x.dtype, codes, scales_by_row(scales, len(codes)))

    first = [weight(q_a, q_a_scales)] + ([] if kv_a is None else [weight(kv_a, kv_a_scales)])
    project_in_stages(
        x, positions, RopeTable(cos, sin), first, weight(q_b, q_b_scales), w_kc, q_norm, kv_norm, eps, q, k
    )


def _check_weight(
    name: str, weight: Tensor, scales: Any, shape: tuple[int, int], meaning: str, format: str | None, x: Tensor
) -> None:
    check_shape(name, weight, shape, meaning)
    if format is None:
        check_dtype(name, weight, (x.dtype,))
        return
    if format == "fp8_block" and scales is not None and scales.dim() == 2 and len(scales) == -(-shape[0] // BLOCK):
        scales = scales[:1].expand(shape[0], -1)
    check_storage(name, format, shape, weight, scales, None)


def _check(
    x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, q_a: Tensor, kv_a: Tensor | None, q_b: Tensor,
    w_kc: Tensor, q_norm: Tensor, kv_norm: Tensor, q_a_scales: Any, kv_a_scales: Any, q_b_scales: Any,
    format: str | None, eps: float,
) -> tuple[Output, Output]:  # fmt: skip
    check_choice("the format", format, (*MLA_FORMATS, None))
    check_norm_numbers(0.0, eps)
    for name, tensor, axes in (
        ("x", x, "tokens, hidden"),
        ("positions", positions, "tokens"),
        ("the table", cos, "positions, pairs"),
        ("q_a", q_a, "rank, hidden"),
        ("q_b", q_b, "channels, rank"),
        ("w_kc", w_kc, "heads, rank, channels"),
        ("q_norm", q_norm, "rank"),
        ("kv_norm", kv_norm, "rank"),
    ):
        if tensor is None or tensor.dim() != axes.count(",") + 1:
            raise ValueError(f"{name} must be [{axes}], got {tensor if tensor is None else tuple(tensor.shape)}")
        if 0 in tensor.shape[axes.startswith("tokens") :]:
            raise ValueError(f"{name} must not be empty, got {tuple(tensor.shape)}")
    for name, tensor in (("x", x), ("q_norm", q_norm), ("kv_norm", kv_norm)):
        check_dtype(name, tensor)
    check_dtype("w_kc", w_kc, (x.dtype,))
    check_token_index("positions", positions, (), x.shape[0])
    check_shape("sin", sin, cos.shape, "that of cos")

    (heads, rank, plain), q_rank, rotary, hidden = w_kc.shape, q_norm.shape[0], 2 * cos.shape[1], x.shape[1]
    check_shape("kv_norm", kv_norm, (rank,), "the rank of w_kc")
    kv_rows = f"{rank} for kv_norm and {rotary} for the table, by the width of x"
    if kv_a is None:
        shape = q_rank + rank + rotary, hidden
        _check_weight("the stacked weight", q_a, q_a_scales, shape, f"{q_rank} for q_norm, {kv_rows}", format, x)
    else:
        _check_weight("q_a", q_a, q_a_scales, (q_rank, hidden), "the width of q_norm, by that of x", format, x)
        _check_weight("kv_a", kv_a, kv_a_scales, (rank + rotary, hidden), kv_rows, format, x)
    meaning = f"{heads} heads of {plain} + {rotary}, by the width of q_norm"
    _check_weight("q_b", q_b, q_b_scales, (heads * (plain + rotary), q_rank), meaning, format, x)
    return Output(x, (x.shape[0], heads, rank + rotary), ()), Output(x, (x.shape[0], 1, rank + rotary), ())


_OP = Op(
    "mla",
    inputs=(
        *("x", "positions", "cos", "sin", "q_a", "kv_a", "q_b", "w_kc", "q_norm", "kv_norm"),
        *("q_a_scales", "kv_a_scales", "q_b_scales"),
    ),
    outputs=("q", "k"),
    options="str? format, float eps",
    check=_check,
    composite=_composite,
)
