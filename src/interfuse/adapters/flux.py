"""Flux.1. Text comes first in the joint sequence."""

from typing import Any

import torch
from diffusers.models.normalization import AdaLayerNormContinuous, AdaLayerNormZero, AdaLayerNormZeroSingle
from diffusers.models.transformers import transformer_flux as stock
from torch import Tensor, nn

from interfuse.adapters import diffusers_pieces as shared
from interfuse.adapters.patching import Fusion
from interfuse.adapters.pieces import (
    adaln_joined,
    norm_options,
    not_bare,
    project,
    project_joined,
    project_streams,
    split_streams,
)
from interfuse.ops.adaln import adaln, gated_residual, residual_adaln


def _modulation(norm: Any, temb: Tensor, parts: int) -> tuple[Tensor, ...]:
    return norm.linear(norm.silu(temb))[:, None].chunk(parts, -1)


def _modulation_obstacle(block: Any, cls: type, *names: str) -> str | None:
    for name in names:
        if not_bare(block, cls, name) or not_bare(getattr(block, name), nn.LayerNorm, "norm"):
            return f"{name} is hooked or replaced"
    return None


def double_block(
    self: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    def before_attention(x: Tensor, norm: Any, is_text: bool) -> tuple[Any, list[Tensor]]:
        shift, scale, *rest = _modulation(norm, temb, 6)
        store = shared.feeding_attention(x.dtype, self.attn, stock.FluxAttention, text=is_text)
        return adaln(x, scale, shift, **norm_options(norm.norm), **store), rest

    def after_attention(x: Tensor, attended: Tensor, rest: list[Tensor], norm: Any, ff: Any, clip: bool) -> Tensor:
        gate, shift, scale, ff_gate = rest
        x, h = residual_adaln(
            x, attended, gate, scale, shift, **norm_options(norm), **shared.feeding_feed_forward(x.dtype, ff)
        )
        return shared.add_feed_forward(x, ff, h, ff_gate, saturate=clip)

    image, image_rest = before_attention(hidden_states, self.norm1, is_text=False)
    text, text_rest = before_attention(encoder_hidden_states, self.norm1_context, is_text=True)
    image, text, *ip_adapter = self.attn(
        hidden_states=image, encoder_hidden_states=text, image_rotary_emb=image_rotary_emb,
        **(joint_attention_kwargs or {}),
    )  # fmt: skip
    image = after_attention(hidden_states, image, image_rest, self.norm2, self.ff, clip=False)
    clip = encoder_hidden_states.dtype == torch.float16
    text = after_attention(encoder_hidden_states, text, text_rest, self.norm2_context, self.ff_context, clip)
    return text, image + ip_adapter[0] if ip_adapter else image


def single_block(
    self: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    streams = encoder_hidden_states, hidden_states
    shift, scale, gate = _modulation(self.norm, temb, 3)
    store = shared.feeding_attention(hidden_states.dtype, self.attn, stock.FluxAttention, self.proj_mlp)
    h = adaln_joined(streams, scale, shift, store, **norm_options(self.norm.norm))
    attended = self.attn(hidden_states=h, image_rotary_emb=image_rotary_emb, **(joint_attention_kwargs or {}))
    branch = project_joined(self.proj_out, attended, self.proj_mlp, h, "gelu_tanh")
    text, image = (
        gated_residual(x, part, gate, saturate=x.dtype == torch.float16)
        for x, part in zip(streams, split_streams(branch, streams), strict=True)
    )
    return text, image


def attention(
    self: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    **kwargs: Any,
) -> Any:
    if kwargs or (encoder_hidden_states is None) != (self.added_kv_proj_dim is None):
        return type(self).forward(
            self, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb, **kwargs
        )
    if encoder_hidden_states is None:
        q, k, v = shared.project_qkv(self, hidden_states)
        q, k = shared.norm_and_rotate(self.norm_q, self.norm_k, q, k, image_rotary_emb, "interleaved")
        return shared.attend(self, q, k, v, attention_mask)

    streams = encoder_hidden_states, hidden_states
    pairs = zip(shared.qkv_layers(self, text=True), shared.qkv_layers(self), strict=True)
    q, k, v = shared.split_heads(self, [project_streams(pair, streams) for pair in pairs])
    split = encoder_hidden_states.shape[1]
    for norms, span in (
        ((self.norm_added_q, self.norm_added_k), slice(split)),
        ((self.norm_q, self.norm_k), slice(split, None)),
    ):
        rotary = image_rotary_emb and (image_rotary_emb[0][span], image_rotary_emb[1][span])
        shared.norm_and_rotate(*norms, q[:, span], k[:, span], rotary, "interleaved", in_place=True)
    text, image = split_streams(shared.attend(self, q, k, v, attention_mask), streams)
    return self.to_out[1](project(self.to_out[0], image)), project(self.to_add_out, text)


def final_norm(self: Any, x: Tensor, conditioning_embedding: Tensor) -> Tensor:
    scale, shift = self.linear(self.silu(conditioning_embedding).to(x.dtype))[:, None].chunk(2, -1)
    return adaln(x, scale, shift, **norm_options(self.norm))


def _double_obstacle(block: Any) -> str | None:
    first = _modulation_obstacle(block, AdaLayerNormZero, "norm1", "norm1_context")
    return first or not_bare(block, nn.LayerNorm, "norm2", "norm2_context")


def _single_obstacle(block: Any) -> str | None:
    return _modulation_obstacle(block, AdaLayerNormZeroSingle, "norm") or not_bare(block, nn.GELU, "act_mlp")


def _attention_obstacle(attn: Any) -> str | None:
    added = [] if attn.added_kv_proj_dim is None else [("norm_added_q", "norm_added_k")]
    return shared.attention_obstacle(attn, stock.FluxAttnProcessor, ("norm_q", "norm_k"), *added)


FUSIONS = shared.FEED_FORWARD | {
    stock.FluxTransformerBlock: Fusion(
        double_block, "norms + modulation + gated residuals", _double_obstacle, sensitive=("norm1", "norm1_context")
    ),
    stock.FluxSingleTransformerBlock: Fusion(
        single_block, "norm + modulation, GELU, gated residual", _single_obstacle, sensitive=("norm",)
    ),
    stock.FluxAttention: Fusion(attention, "QK norm + RoPE", _attention_obstacle),
    AdaLayerNormContinuous: Fusion(final_norm, "norm + modulation", lambda norm: not_bare(norm, nn.LayerNorm, "norm")),
}
