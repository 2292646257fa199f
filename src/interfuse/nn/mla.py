"""DeepSeek's q and kv projection."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from interfuse.backends.cpu.pages import move_to_huge_pages
from interfuse.nn.linear import Linear
from interfuse.ops import activation
from interfuse.ops.checks import FLOATS, check_choice, check_dtype
from interfuse.ops.mla import MLA_FORMATS, Weight, mla_projection, scales_by_row
from interfuse.ops.quantized import Quantized, check_storage
from interfuse.ops.rope_table import RopeTable


class MLAProjection(nn.Module):
    """From hidden states to the q, k and v of multi-head latent attention, with the key's up-projection absorbed.

    With H heads, ranks Rq and Rkv, and heads of N plain and P rotary channels:

    Args:
        qkv_a: `[Rq + Rkv + P, hidden]`, or the pair `(q_a, kv_a)`, which is stacked here.
        q_b: `[H * (N + P), Rq]`. These weights are tensors, or all `Quantized` in "int8" or in "fp8_block".
        w_kc: `[H, Rkv, N]`.
        q_norm, kv_norm: the RMSNorm weights, `[Rq]` and `[Rkv]`.
        quantize: one of those formats, for weights that are not in it yet. INT8 quantizes the activations too.
    """

    def __init__(
        self,
        qkv_a: Weight | Sequence[Weight],
        q_b: Weight,
        w_kc: Tensor,
        q_norm: Tensor,
        kv_norm: Tensor,
        *,
        eps: float = 1e-6,
        quantize: str | None = None,
    ) -> None:
        super().__init__()
        check_choice("quantize", quantize, (*MLA_FORMATS, None))
        first = [qkv_a] if isinstance(qkv_a, (Tensor, Quantized)) else qkv_a
        self.qkv_a_proj = _layer(_stacked([_in_format(weight, quantize) for weight in first]))
        self.q_b_proj = _layer(_in_format(q_b, quantize))
        if len({_stored(layer)[2] for layer in (self.qkv_a_proj, self.q_b_proj)}) > 1:
            raise TypeError("qkv_a and q_b must both be plain, or both in one format")
        self.w_kc, self.q_norm, self.kv_norm = map(_frozen, (w_kc, q_norm, kv_norm))
        self.eps = eps
        for weight in self.parameters():
            move_to_huge_pages(weight)

    @classmethod
    def from_state_dict(
        cls,
        tensors: Mapping[str, Tensor],
        heads: int,
        *,
        prefix: str = "",
        eps: float = 1e-6,
        quantize: str | None = None,
    ) -> MLAProjection:
        """From the tensors of one DeepSeek attention layer, whose keys start with `prefix`.

        They may be plain, FP8 with `weight_scale_inv`, or INT8 with `weight_scale`. `w_kc` is cut from `kv_b_proj`.
        """
        q_norm, kv_norm = (_find(tensors, f"{prefix}{name}_a_layernorm.weight") for name in ("q", "kv"))
        names = "q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "kv_b_proj"
        q_a, kv_a, q_b, kv_b = (_read(tensors, prefix + name, q_norm.dtype) for name in names)
        if heads < 1 or q_b.shape[0] % heads or kv_b.shape[0] % heads:
            raise ValueError(f"heads must divide {q_b.shape[0]} and {kv_b.shape[0]} rows, got {heads}")
        plain = q_b.shape[0] // heads - (kv_a.shape[0] - len(kv_norm))
        if not 0 < plain < kv_b.shape[0] // heads:
            raise ValueError(f"{heads} heads do not fit these weights: each would have {plain} plain channels")
        keys_and_values = kv_b.dequantize() if isinstance(kv_b, Quantized) else kv_b
        w_kc = keys_and_values.unflatten(0, (heads, -1))[:, :plain].mT
        return cls((q_a, kv_a), q_b, w_kc, q_norm, kv_norm, eps=eps, quantize=quantize)

    def forward(self, x: Tensor, positions: Tensor, table: RopeTable) -> tuple[Tensor, Tensor, Tensor]:
        """Returns q `[T, H, Rkv + P]`, k `[T, 1, Rkv + P]`, and v, which is a view of k's first Rkv channels.

        Args:
            x, positions: `[T, hidden]`, and each token's row of the table.
            table: a cache of P/2 pairs. Adjacent channels turn together.
        """
        # Read from the module's tables: through its attributes this would take a tenth of a token's time on a CPU.
        qkv_a, qkv_a_scales, format = _stored(self._modules["qkv_a_proj"])
        q_b, q_b_scales, _ = _stored(self._modules["q_b_proj"])
        own = self._parameters
        weights = qkv_a, None, q_b, own["w_kc"], own["q_norm"], own["kv_norm"]
        return mla_projection(x, positions, table, weights, (qkv_a_scales, None, q_b_scales), format, self.eps)


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach().contiguous(), requires_grad=False)


def _in_format(weight: Weight, format: str | None) -> Weight:
    if isinstance(weight, Tensor):
        return weight if format is None else activation.quantize(weight.detach(), format)
    if not isinstance(weight, Quantized):
        raise TypeError(f"a weight must be a tensor or a Quantized, got {type(weight).__name__}")
    check_choice("a weight's format", weight.format, MLA_FORMATS if format is None else (format,))
    return weight


def _stacked(parts: Sequence[Any]) -> Weight:
    if len({(getattr(part, "format", None), part.dtype, tuple(part.shape[1:])) for part in parts}) != 1:
        raise ValueError(f"q_a and kv_a must agree in format, dtype and width, got shapes {[p.shape for p in parts]}")
    if len(parts) == 1 or isinstance(parts[0], Tensor):
        return parts[0] if len(parts) == 1 else torch.cat(list(parts))
    codes, scales = torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts])
    return replace(parts[0], shape=tuple(codes.shape), codes=codes, scales=scales)


def _layer(weight: Weight) -> nn.Linear:
    if isinstance(weight, Quantized):
        return Linear(weight, weight_only=weight.format != "int8")
    if weight.dim() != 2:
        raise ValueError(f"a weight must be a matrix, got {tuple(weight.shape)}")
    layer = nn.utils.skip_init(nn.Linear, weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = _frozen(weight)
    return layer


def _stored(layer: Any) -> tuple[Any, Tensor | None, str | None]:
    """Its weight or codes, its scales and its format."""
    if type(layer) is Linear:
        return layer._parameters["codes"], layer._buffers["scales"], layer.format
    if type(layer) is not nn.Linear:
        raise TypeError(f"MLAProjection reads its layers' weights and cannot run a {type(layer).__qualname__} wrapper")
    return layer._parameters["weight"], None, None


def _find(tensors: Mapping[str, Tensor], key: str) -> Tensor:
    if key not in tensors:
        raise KeyError(f"{key} is missing; prefix must lead to an attention layer with a low-rank q")
    return tensors[key]


def _read(tensors: Mapping[str, Tensor], name: str, dtype: torch.dtype) -> Weight:
    if f"{name}.bias" in tensors:
        raise ValueError(f"{name} has a bias, which MLAProjection does not support")
    weight = _find(tensors, f"{name}.weight")
    check_dtype(f"{name}.weight", weight, (*FLOATS, torch.float8_e4m3fn, torch.int8))
    if weight.dtype in FLOATS:
        return weight
    if weight.dtype == torch.int8:
        format, scales = "int8", _find(tensors, f"{name}.weight_scale").reshape(-1, 1)
    else:
        format, weight = "fp8_block", weight.view(torch.uint8)
        scales = scales_by_row(_find(tensors, f"{name}.weight_scale_inv"), len(weight))
    check_storage(name, format, weight.shape, weight, scales.float(), None)
    return Quantized(format, tuple(weight.shape), dtype, weight, scales.float())
