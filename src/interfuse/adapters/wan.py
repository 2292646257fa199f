"""Wan 2.1 and 2.2, whose modulation is in fp32 and whose q and k are normalised across heads."""

from typing import Any

from diffusers.models.transformers import transformer_wan as stock
from torch import Tensor

from interfuse.adapters import diffusers_pieces as shared
from interfuse.adapters import timesteps
from interfuse.adapters.patching import Fusion, runs_fused
from interfuse.nn.pieces import feeding
from interfuse.nn.stream import Stream, needs, norm_and_rotate

TEXT_TOKENS = 512  # any context before them is an image's


def block(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any,
    *, rows: Tensor | None = None,
) -> Tensor:  # fmt: skip
    temb = temb.float() if temb.dim() == 4 else temb.float()[:, None]
    shift, scale, gate, ff_shift, ff_scale, ff_gate = timesteps.modulation(self.scale_shift_table, temb, rows)
    stream = Stream(hidden_states, rows)
    store = shared.feeding_attention(hidden_states, self.attn1)
    stream.add(self.attn1(stream.normed(self.norm1, scale, shift, **store), None, None, rotary_emb), gate)
    store = feeding(hidden_states.dtype, self.attn2.to_q) if runs_fused(self.attn2) else {}
    stream.add(self.attn2(stream.normed(self.norm2, **store), encoder_hidden_states, None, None))
    return stream.through(shared.feed_forward(self.ffn), self.norm3, ff_scale, ff_shift, ff_gate)


def attention(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None = None, attention_mask: Tensor | None = None,
    rotary_emb: Any = None, **kwargs: Any,
) -> Tensor:  # fmt: skip
    context, fused = encoder_hidden_states, self.fused_projections
    if kwargs or self.is_cross_attention == (context is None) or (context is not None and rotary_emb is not None):
        return NotImplemented
    if context is None:
        q, k, v = shared.project_heads(self, shared.qkv_layers(self), hidden_states)
        table = shared.repeated_table(rotary_emb, q.device)
        q, k = norm_and_rotate(self.norm_q, self.norm_k, q, k, table, across_heads=True)
        return shared.attend_and_project(self, q, k, v, attention_mask)

    def attend(context: Tensor, layers: list[Any], norm: Any, mask: Tensor | None) -> Any:
        k, v = shared.project_heads(self, layers, context, parts=2)
        return shared.attend(self, q, shared.norm_across_heads(norm, k), v, mask, sharded=False)

    q = shared.norm_across_heads(self.norm_q, shared.project_heads(self, [self.to_q], hidden_states, parts=1)[0])
    split = 0 if self.add_k_proj is None else context.shape[1] - TEXT_TOKENS
    out = attend(context[:, split:], [self.to_kv] if fused else [self.to_k, self.to_v], self.norm_k, attention_mask)
    if self.add_k_proj is not None:
        layers = [self.to_added_kv] if fused else [self.add_k_proj, self.add_v_proj]
        out = out + attend(context[:, :split], layers, self.norm_added_k, None)
    return shared.project_out(self, out)


FUSIONS = shared.FUSIONS | {
    stock.WanTransformerBlock: Fusion(block, shared.BLOCK, needs("norm1", "norm2", "norm3"), sensitive=()),
    stock.WanAttention: shared.attention_fusion(attention, stock.WanAttnProcessor),
    stock.WanTransformer3DModel: timesteps.by_rows("blocks", "condition_embedder", dense_result=0),
}
