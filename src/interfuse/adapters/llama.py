"""Llama, and the models that transformers loads as one."""

from typing import Any

from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama import modeling_llama as stock

from interfuse.adapters.patching import Fusion, is_bare, is_plain
from interfuse.nn.pieces import feeding, not_bare
from interfuse.ops.activation import activation
from interfuse.ops.adaln import adaln, residual_adaln
from interfuse.ops.rope import rope
from interfuse.ops.rope_table import RopeTable


def _norm_options(norm: Any) -> dict[str, Any]:
    return {"norm": "rms", "weight": norm.weight, "eps": norm.variance_epsilon}


def rms_norm(self: Any, hidden_states: Tensor) -> Tensor:
    if self.weight.dtype != hidden_states.dtype or not is_plain(self.weight):  # the stock result has the wider dtype
        return type(self).forward(self, hidden_states)
    return adaln(hidden_states, **_norm_options(self))


def layer(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    x, attn, ff = hidden_states, self.self_attn, self.mlp
    first, second = self.input_layernorm, self.post_attention_layernorm
    if args or first.weight.dtype != x.dtype or second.weight.dtype != x.dtype:
        return type(self).forward(self, x, *args, **kwargs)
    store = feeding(x.dtype, attn.q_proj, attn.k_proj, attn.v_proj) if is_bare(attn, stock.LlamaAttention) else {}
    attended, _ = attn(hidden_states=adaln(x, **_norm_options(first), **store), **kwargs)
    store = feeding(x.dtype, ff.gate_proj, ff.up_proj) if is_bare(ff, stock.LlamaMLP) else {}
    x, h = residual_adaln(x, attended, **_norm_options(second), **store)
    return x + ff(h)


def attention(
    self: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor | None = None,
    cache: Any = None,
    past_key_values: Any = None,  # the cache's other name
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    heads = (*hidden_states.shape[:-1], -1, self.head_dim)
    q, k, v = (projection(hidden_states).view(heads) for projection in (self.q_proj, self.k_proj, self.v_proj))
    cos, sin = (table[:, :, None, : self.head_dim // 2] for table in position_embeddings)
    q, k = rope(q, k, RopeTable(cos, sin), pairing="half")
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    cache = past_key_values if cache is None else cache
    if cache is not None:
        k, v = cache.update(k, v, self.layer_idx, kwargs=kwargs)
    attend = stock.ALL_ATTENTION_FUNCTIONS.get_interface(
        self.config._attn_implementation, stock.eager_attention_forward
    )
    dropout = self.attention_dropout if self.training else 0.0
    out, weights = attend(self, q, k, v, attention_mask, dropout=dropout, scaling=self.scaling, **kwargs)
    return self.o_proj(out.reshape(*heads[:-2], -1).contiguous()), weights


def mlp(self: Any, x: Tensor) -> Tensor:
    return self.down_proj(activation(self.gate_proj(x), self.up_proj(x), **feeding(x.dtype, self.down_proj)))


def _mlp_obstacle(module: Any) -> str | None:
    if is_bare(module.act_fn, SiLUActivation) or is_bare(module.act_fn, nn.SiLU):
        return None
    return "act_fn is hooked, or is not SiLU"


FUSIONS = {
    stock.LlamaDecoderLayer: Fusion(
        layer,
        "residual + norm",
        lambda module: not_bare(module, stock.LlamaRMSNorm, "input_layernorm", "post_attention_layernorm"),
        sensitive=(),
    ),
    stock.LlamaRMSNorm: Fusion(rms_norm, "RMSNorm"),
    stock.LlamaAttention: Fusion(attention, "RoPE"),
    stock.LlamaMLP: Fusion(mlp, "SwiGLU", _mlp_obstacle),
}
