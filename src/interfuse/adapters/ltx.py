"""LTX-Video. Its rotary table spans all heads, so each head has its own part."""

from typing import Any

from diffusers.models.transformers import transformer_ltx as stock
from torch import Tensor

from interfuse.adapters import diffusers_pieces as shared
from interfuse.adapters import timesteps
from interfuse.adapters.patching import Fusion
from interfuse.nn.pieces import Activations
from interfuse.nn.stream import Stream, needs, norm_and_rotate
from interfuse.ops.rope_table import RopeTable


def block(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, image_rotary_emb: Any = None,
    encoder_attention_mask: Tensor | None = None, *, rows: Tensor | None = None,
) -> Tensor:  # fmt: skip
    shift, scale, gate, ff_shift, ff_scale, ff_gate = timesteps.modulation(self.scale_shift_table, temb, rows)
    stream, store = Stream(hidden_states, rows), shared.feeding_attention(hidden_states, self.attn1, fusable=False)
    h = stream.normed(self.norm1, scale, shift, **store)
    stream.add(self.attn1(hidden_states=h, encoder_hidden_states=None, image_rotary_emb=image_rotary_emb), gate)
    context = {"encoder_hidden_states": encoder_hidden_states, "attention_mask": encoder_attention_mask}
    stream.add(self.attn2(stream.settled(), image_rotary_emb=None, **context))
    return stream.through(shared.feed_forward(self.ff), self.norm2, ff_scale, ff_shift, ff_gate)


def interleaved_table(attn: Any, rotary: Any) -> RopeTable | None:
    return rotary and shared.repeated_table(shared.split_heads(attn, rotary, parts=2), rotary[0].device)


def heads(
    attn: Any, x: Activations, context: Activations | None, table: RopeTable | None, k_table: RopeTable | None,
    pairing: str = "interleaved",
) -> list[Tensor]:  # fmt: skip
    """q, k and v, ready to attend."""
    if context is None and k_table is table:
        q, k, v = shared.project_heads(attn, shared.qkv_layers(attn, fusable=False), x)
        return [*norm_and_rotate(attn.norm_q, attn.norm_k, q, k, table, across_heads=True, pairing=pairing), v]
    (q,) = shared.project_heads(attn, [attn.to_q], x, parts=1)
    k, v = shared.project_heads(attn, [attn.to_k, attn.to_v], x if context is None else context, parts=2)
    q = shared.norm_across_heads(attn.norm_q, q, table, pairing)
    return [q, shared.norm_across_heads(attn.norm_k, k, k_table, pairing), v]


def attend(attn: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Tensor:
    if mask is not None:
        mask = attn.prepare_attention_mask(mask, k.shape[1], len(k))
        mask = mask.view(len(k), attn.heads, -1, mask.shape[-1])
    return shared.attend(attn, q, k, v, mask)


def attention(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None = None, attention_mask: Tensor | None = None,
    image_rotary_emb: Any = None, **kwargs: Any,
) -> Tensor:  # fmt: skip
    if kwargs:
        return NotImplemented
    table = interleaved_table(self, image_rotary_emb)
    q, k, v = heads(self, hidden_states, encoder_hidden_states, table, table)
    return shared.project_out(self, attend(self, q, k, v, attention_mask))


FUSIONS = shared.FUSIONS | {
    stock.LTXVideoTransformerBlock: Fusion(block, shared.BLOCK, needs("norm1", "norm2"), sensitive=()),
    stock.LTXAttention: shared.attention_fusion(attention, stock.LTXVideoAttnProcessor),
    stock.LTXVideoTransformer3DModel: timesteps.by_rows("transformer_blocks", "time_embed", dense_result=1),
}
