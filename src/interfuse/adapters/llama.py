"""Llama, and the models that transformers loads as one."""

from typing import Any

from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama import modeling_llama as stock

from interfuse.adapters.patching import Fusion, is_bare, is_plain
from interfuse.adapters.pieces import not_bare
from interfuse.ops.activation import activation
from interfuse.ops.adaln import adaln, residual_adaln
from interfuse.ops.rope import rope
from interfuse.ops.rope_table import RopeTable


def rms_norm(self: Any, hidden_states: Tensor) -> Tensor:
    if self.weight.dtype != hidden_states.dtype or not is_plain(self.weight):  # the stock result has the wider dtype
        return type(self).forward(self, hidden_states)
    return adaln(hidden_states, norm="rms", weight=self.weight, eps=self.variance_epsilon)


def layer(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    norm = self.post_attention_layernorm
    if args or norm.weight.dtype != hidden_states.dtype:
        return type(self).forward(self, hidden_states, *args, **kwargs)
    attended, _ = self.self_attn(hidden_states=self.input_layernorm(hidden_states), **kwargs)
    x, h = residual_adaln(hidden_states, attended, norm="rms", weight=norm.weight, eps=norm.variance_epsilon)
    return x + self.mlp(h)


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
    return self.down_proj(activation(self.gate_proj(x), self.up_proj(x)))


def _mlp_obstacle(module: Any) -> str | None:
    if is_bare(module.act_fn, SiLUActivation) or is_bare(module.act_fn, nn.SiLU):
        return None
    return "act_fn is hooked, or is not SiLU"


FUSIONS = {
    stock.LlamaDecoderLayer: Fusion(
        layer, "residual + norm", lambda module: not_bare(module, stock.LlamaRMSNorm, "post_attention_layernorm")
    ),
    stock.LlamaRMSNorm: Fusion(rms_norm, "RMSNorm"),
    stock.LlamaAttention: Fusion(attention, "RoPE"),
    stock.LlamaMLP: Fusion(mlp, "SwiGLU", _mlp_obstacle),
}
