"""Flux.1. Text comes first in the joint sequence."""

from functools import partial
from typing import Any

import torch
from diffusers.models.normalization import AdaLayerNormZero, AdaLayerNormZeroSingle
from diffusers.models.transformers import transformer_flux as stock
from torch import Tensor, nn

from interfuse.adapters import diffusers_pieces as shared
from interfuse.adapters import joint, positions
from interfuse.adapters.patching import Fusion, runs_fused
from interfuse.nn.bare import is_bare
from interfuse.nn.pieces import Activations, feeding, project
from interfuse.nn.stream import Stream, needs
from interfuse.ops.activation import activation
from interfuse.ops.linear import epilogue

Rotary = tuple[Tensor, Tensor] | None


def modulation(norm: Any, temb: Tensor, parts: int) -> tuple[Tensor, ...]:
    h = activation(temb) if is_bare(norm.silu, nn.SiLU) else norm.silu(temb)  # ours lets the weight's read start early
    return project(norm.linear, h)[:, None].chunk(parts, -1)


def side(stream: Stream, tables: Any, first: Any, second: Any, ff: Any, clips: bool = False) -> joint.Side:
    return joint.Side(stream, tables, first.norm, second, shared.feed_forward(ff), clips)


def double_block(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, image_rotary_emb: Rotary = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    norm, text_norm = self.norm1, self.norm1_context
    image, text, *ip_adapter = joint.double_block(
        self.attn,
        side(Stream(hidden_states), modulation(norm, temb, 6), norm, self.norm2, self.ff),
        side(Stream(encoder_hidden_states), modulation(text_norm, temb, 6), text_norm, self.norm2_context,
             self.ff_context, clips=True),
        image_rotary_emb=image_rotary_emb, **joint_attention_kwargs or {},
    )  # fmt: skip
    return text, image + ip_adapter[0] if ip_adapter else image


def single_block(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, image_rotary_emb: Rotary = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    attn, dtype, direct = self.attn, hidden_states.dtype, runs_fused(self.attn)

    def attend(h: Activations, **store: Any) -> Any:
        if direct and not joint_attention_kwargs:
            return _single_attention(attn, h, None, image_rotary_emb, **store)
        return epilogue(
            attn(hidden_states=h, image_rotary_emb=image_rotary_emb, **joint_attention_kwargs or {}), **store
        )

    text, image = joint.single_block(
        self, (encoder_hidden_states, hidden_states), modulation(self.norm, temb, 3), attend,
        feeding(dtype, *shared.qkv_layers(attn), self.proj_mlp) if direct else {}, saturate=dtype == torch.float16,
    )  # fmt: skip
    return text, image


def attention(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None = None, attention_mask: Tensor | None = None,
    image_rotary_emb: Rotary = None, **kwargs: Any,
) -> Any:  # fmt: skip
    x, text, attend = hidden_states, encoder_hidden_states, partial(shared.attend, self, mask=attention_mask)
    if kwargs or (text is None) != (self.added_kv_proj_dim is None):
        return NotImplemented
    if text is not None:
        return joint.double_attention(self, x, text, joint.text_first_tables(image_rotary_emb, text), attend)
    return _single_attention(self, x, attention_mask, image_rotary_emb)


def _single_attention(attn: Any, x: Activations, mask: Tensor | None, rotary: Rotary, **store: Any) -> Activations:
    q, k, v = shared.rotated_heads(attn, shared.qkv_layers(attn), x, shared.repeated_table(rotary, x.device))
    return shared.attend(attn, q, k, v, mask, **store)


DOUBLE_NORMS = ("norm1.norm", "norm1_context.norm", "norm2", "norm2_context")
FUSIONS = shared.FUSIONS | {
    stock.FluxTransformerBlock: Fusion(
        double_block,
        shared.BLOCK,
        needs(*DOUBLE_NORMS, norm1=AdaLayerNormZero, norm1_context=AdaLayerNormZero),
        sensitive=("norm1", "norm1_context"),
    ),
    stock.FluxSingleTransformerBlock: Fusion(
        single_block,
        shared.BLOCK,
        needs("norm.norm", norm=AdaLayerNormZeroSingle, act_mlp=nn.GELU),
        sensitive=("norm",),
    ),
    stock.FluxPosEmbed: positions.FUSION,
    stock.FluxAttention: shared.attention_fusion(attention, stock.FluxAttnProcessor),
}
