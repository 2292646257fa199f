"""MiniMax H3: one packed sequence, whose tokens pick their modulation rows by index."""

from typing import Any

import torch.nn.functional as F
from diffusers.models.modeling_utils import get_parameter_dtype
from diffusers.models.transformers import transformer_minimax_h3 as stock
from torch import Tensor

from interfuse.adapters import diffusers_pieces as shared
from interfuse.adapters.patching import Fusion
from interfuse.nn.stream import Stream, needs, norm_and_rotate, sequential_block


def block(
    self: Any, hidden_states: Tensor, temb: Tensor, adaln_indices: Tensor, rotary_emb: tuple[Tensor, Tensor],
    attention_mask: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return sequential_block(
        self, Stream(hidden_states, adaln_indices), self.adaln_proj(temb),
        lambda inputs: self.attn(inputs.pop(), rotary_emb, attention_mask),
        shared.feeding_attention(hidden_states, self.attn), shared.feed_forward(self.ff),
    )  # fmt: skip


def refiner_block(self: Any, hidden_states: Tensor) -> Tensor:
    stream = Stream(hidden_states)
    stream.add(self.attn(stream.normed(self.norm1)))
    return stream.through(shared.feed_forward(self.ff), self.norm2)


def attention(
    self: Any, hidden_states: Tensor, rotary_emb: tuple[Tensor, Tensor] | None = None,
    attention_mask: Tensor | None = None,
) -> Tensor:  # fmt: skip
    q, k, v = shared.project_heads(self, shared.qkv_layers(self), hidden_states)
    table = shared.repeated_table(rotary_emb, q.device, "half")
    q, k = norm_and_rotate(self.norm_q, self.norm_k, q, k, table, pairing="half")
    return shared.attend_and_project(self, q, k, v, attention_mask)


def final_norm(self: Any, hidden_states: Tensor, temb: Tensor, timestep_indices: Tensor) -> Tensor:
    shift, scale = self.linear(F.silu(temb).to(get_parameter_dtype(self.linear))).chunk(2, -1)
    return Stream(hidden_states, timestep_indices).normed(self.norm, scale, shift)


FUSIONS = shared.FUSIONS | {
    stock.MiniMaxH3TransformerBlock: Fusion(block, shared.BLOCK, needs("norm1", "norm2"), sensitive=("adaln_proj",)),
    stock.MiniMaxH3TokenRefinerBlock: Fusion(refiner_block, "norms + residuals", needs("norm1", "norm2")),
    stock.MiniMaxH3Attention: shared.attention_fusion(attention, stock.MiniMaxH3AttnProcessor),
    stock.MiniMaxH3AdaLayerNormOut: Fusion(final_norm, "norm + modulation", needs("norm")),
}
