"""DeepSeek-V3. The cache holds what stock code puts there: the latent, and the key's rotated part in split halves."""

from typing import Any

from torch import Tensor, nn
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as stock

from interfuse.adapters import decoder
from interfuse.adapters.patching import Fusion, runs_fused
from interfuse.nn.pieces import feeding, is_direct, project, project_all
from interfuse.nn.stream import Stream
from interfuse.ops.rope import rope


def _first_layers(attn: Any) -> list[nn.Module]:
    return [attn.q_proj if attn.q_lora_rank is None else attn.q_a_proj, attn.kv_a_proj_with_mqa]


def attention(
    self: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_mask: Any = None,
    cache: Any = None, **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    h, layer = hidden_states, self.q_proj
    q, kv = project_all(_first_layers(self), h)
    if self.q_lora_rank is not None:
        norm, layer = self.q_a_layernorm, self.q_b_proj
        h = Stream(q).normed(norm, **feeding(q.dtype, layer)) if runs_fused(norm) else norm(q)
        q = project(layer, h)
    q = (q if is_direct(layer, h) else q.clone()).unflatten(-1, (-1, self.qk_head_dim))  # a hook may have kept it
    turning, pairing = q[..., self.qk_nope_head_dim :], "interleaved_to_half" if self.config.rope_interleave else "half"
    table, key = decoder.table(position_embeddings), kv[:, :, None, self.kv_lora_rank :]
    _, key = rope(turning, key, table, pairing=pairing, out=(turning, None))
    latent = self.kv_a_layernorm(kv[..., : self.kv_lora_rank])[:, :, None]
    k, v = self.expand_kv(*decoder.cached(self, latent, key, cache, kwargs))
    return decoder.attend(self, q, k, v, attention_mask, **kwargs)


FUSIONS = decoder.fusions(stock.DeepseekV3DecoderLayer, stock.DeepseekV3RMSNorm, stock.DeepseekV3MLP, _first_layers) | {
    stock.DeepseekV3Attention: Fusion(attention, "latent norms, RoPE")
}
