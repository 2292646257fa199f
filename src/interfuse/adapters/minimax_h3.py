"""MiniMax H3: one packed sequence, whose tokens pick their modulation rows by index."""

from typing import Any

import torch.nn.functional as F
from diffusers.models.modeling_utils import get_parameter_dtype
from diffusers.models.transformers import transformer_minimax_h3 as stock
from torch import Tensor, nn

from interfuse.adapters import diffusers_pieces as shared
from interfuse.adapters.patching import Fusion
from interfuse.adapters.pieces import norm_options, not_bare, project
from interfuse.ops.adaln import adaln, residual_adaln


def block(
    self: Any,
    hidden_states: Tensor,
    temb: Tensor,
    adaln_indices: Tensor,
    rotary_emb: tuple[Tensor, Tensor],
    attention_mask: Tensor | None = None,
) -> Tensor:
    shift, scale, gate, ff_shift, ff_scale, ff_gate = self.adaln_proj(temb)
    x, rows = hidden_states, adaln_indices
    store = shared.feeding_attention(x.dtype, self.attn, stock.MiniMaxH3Attention)
    h = self.attn(adaln(x, scale, shift, rows=rows, **norm_options(self.norm1), **store), rotary_emb, attention_mask)
    store = shared.feeding_feed_forward(x.dtype, self.ff)
    x, h = residual_adaln(x, h, gate, ff_scale, ff_shift, rows=rows, **norm_options(self.norm2), **store)
    return shared.add_feed_forward(x, self.ff, h, ff_gate, rows=rows)


def refiner_block(self: Any, hidden_states: Tensor) -> Tensor:
    x, h = residual_adaln(hidden_states, self.attn(self.norm1(hidden_states)), **norm_options(self.norm2))
    return shared.add_feed_forward(x, self.ff, h, None)


def attention(
    self: Any,
    hidden_states: Tensor,
    rotary_emb: tuple[Tensor, Tensor] | None = None,
    attention_mask: Tensor | None = None,
) -> Tensor:
    q, k, v = shared.project_qkv(self, hidden_states)
    q, k = shared.norm_and_rotate(self.norm_q, self.norm_k, q, k, rotary_emb, "half")
    return self.to_out[1](project(self.to_out[0], shared.attend(self, q, k, v, attention_mask)))


def final_norm(self: Any, hidden_states: Tensor, temb: Tensor, timestep_indices: Tensor) -> Tensor:
    shift, scale = self.linear(F.silu(temb).to(get_parameter_dtype(self.linear))).chunk(2, -1)
    return adaln(hidden_states, scale, shift, rows=timestep_indices, **norm_options(self.norm))


FUSIONS = shared.FEED_FORWARD | {
    stock.MiniMaxH3TransformerBlock: Fusion(
        block,
        "norms + modulation + gated residuals",
        lambda module: not_bare(module, nn.RMSNorm, "norm1", "norm2"),
        sensitive=("adaln_proj",),
    ),
    stock.MiniMaxH3TokenRefinerBlock: Fusion(
        refiner_block, "residual + norm", lambda module: not_bare(module, nn.RMSNorm, "norm2")
    ),
    stock.MiniMaxH3Attention: Fusion(
        attention,
        "QK norm + RoPE",
        lambda module: shared.attention_obstacle(module, stock.MiniMaxH3AttnProcessor, ("norm_q", "norm_k")),
    ),
    stock.MiniMaxH3AdaLayerNormOut: Fusion(
        final_norm, "norm + modulation", lambda module: not_bare(module, nn.RMSNorm, "norm")
    ),
}
