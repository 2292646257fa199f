"""A decoder layer as two ops: all that comes before its attention, and all that comes after."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from interfuse.dispatch import Output, RecordedOp
from interfuse.ops.activation import activation
from interfuse.ops.adaln import adaln
from interfuse.ops.linear import input_format, linear
from interfuse.ops.quantized import Quantized
from interfuse.ops.rope import rope
from interfuse.ops.rope_table import RopeTable

Layers = Sequence[Tensor | None]
"""For each linear layer in turn: its weight or its codes, its scales, and its bias."""


def before_attention(
    x: Tensor, norm: Tensor, eps: float, qkv: Layers, format: str | None, cos: Tensor, sin: Tensor, head_dim: int
) -> tuple[Tensor, Tensor, Tensor]:
    """RMSNorm, the three projections and split-half RoPE, from x `[B, S, D]` to q, k and v `[B, S, H, d]`.

    `cos` and `sin` are `[B, S, d]`, with their halves alike.
    """
    return _BEFORE.run((x, norm, cos, sin, *qkv, None, None, None), (eps, format, head_dim))


def after_attention(
    x: Tensor, attended: Tensor, norm: Tensor, eps: float, layers: Layers, format: str | None
) -> Tensor:
    """The output projection and a SwiGLU block with its RMSNorm, each added to x. Layers: out, gate, up, down."""
    return _AFTER.run((x, attended, norm, *layers, None), (eps, format))[0]


def _layers(parts: Sequence[Any], format: str | None, x: Tensor) -> list[tuple[Any, Tensor | None]]:
    return [
        (weight if format is None else Quantized(format, weight.shape, x.dtype, weight, scales), bias)
        for weight, scales, bias in zip(parts[0::3], parts[1::3], parts[2::3], strict=True)
    ]


def _wanted(layer: tuple[Any, Any], x: Tensor) -> str | None:
    weight = layer[0]
    return input_format(weight.format, weight.shape, x.device, x.dtype) if isinstance(weight, Quantized) else None


def _before(x: Tensor, norm: Tensor, cos: Tensor, sin: Tensor, *rest: Any) -> None:
    *parts, q, k, v, eps, format, _ = rest
    layers = _layers(parts, format, x)
    h = adaln(x, norm="rms", weight=norm, eps=eps, quantize=_wanted(layers[0], x))
    for layer, out in zip(layers, (q, k, v), strict=True):
        linear(h, *layer, out=out.flatten(2))
    rope(q, k, RopeTable.from_repeated(cos[:, :, None], sin[:, :, None], "half"), pairing="half", out=(q, k))


def _after(x: Tensor, attended: Tensor, norm: Tensor, *rest: Any) -> None:
    *parts, out, eps, format = rest
    projection, gate, up, down = _layers(parts, format, x)
    linear(attended.flatten(2), *projection, residual=x, out=out)
    h = adaln(out, norm="rms", weight=norm, eps=eps, quantize=_wanted(gate, x))
    linear(activation(linear(h, *gate), linear(h, *up), quantize=_wanted(down, x)), *down, residual=out, out=out)


def _describe_qkv(x: Tensor, norm: Tensor, cos: Tensor, sin: Tensor, *rest: Any) -> tuple[Output, ...]:
    *parts, _, _, head_dim = rest
    return tuple(Output(x, (*x.shape[:2], len(weight) // head_dim, head_dim), ()) for weight in parts[::3])


def _parts(*layers: str) -> tuple[str, ...]:
    return tuple(f"{layer}_{part}" for layer in layers for part in ("weight", "scales", "bias"))


_BEFORE = RecordedOp(
    "before_attention",
    inputs=("x", "norm", "cos", "sin", *_parts("q", "k", "v")),
    outputs=("q", "k", "v"),
    options="float eps, str? format, int head_dim",
    check=_describe_qkv,
    composite=_before,
)
_AFTER = RecordedOp(
    "after_attention",
    inputs=("x", "attended", "norm", *_parts("out", "gate", "up", "down")),
    outputs=("out",),
    options="float eps, str? format",
    check=lambda x, *rest: (Output(x, x.shape, ()),),
    composite=_after,
)
