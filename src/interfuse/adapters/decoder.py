"""Parts of layers that transformers' language models share."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from interfuse.adapters.patching import Fusion, runs_fused
from interfuse.nn.bare import is_bare, is_plain
from interfuse.nn.pieces import feeding, project
from interfuse.nn.stream import MLP, NORMS, Stream, needs
from interfuse.ops.rope_table import RopeTable

_SDPA_OPTIONS = frozenset(("softcap", "position_bias", "output_attentions"))  # that transformers has to see


def table(position_embeddings: tuple[Tensor, Tensor]) -> RopeTable:
    cos, sin = position_embeddings
    half = cos.shape[-1] // 2
    return RopeTable(cos[:, :, None, :half], sin[:, :, None, :half])


def cached(attn: Any, k: Tensor, v: Tensor, cache: Any, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """k and v are `[B, S, H, d]`, and the results `[B, H, S, d]`."""
    cache, k, v = kwargs.pop("past_key_values", cache), k.transpose(1, 2), v.transpose(1, 2)  # its other name
    return (k, v) if cache is None else cache.update(k, v, attn.layer_idx, kwargs=kwargs)


def attend_heads(attn: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """By the implementation that the model is set to. q is `[B, S, H, d]`, and k and v are as `cached` gives them."""
    stock = sys.modules[type(attn).__module__]
    run = stock.ALL_ATTENTION_FUNCTIONS.get_interface(attn.config._attn_implementation, stock.eager_attention_forward)
    dropout = attn.attention_dropout if attn.training else 0.0
    is_cpu_step = q.is_cpu and q.shape[1] == 1 and run is sdpa_attention_forward
    if is_cpu_step and mask is None and not dropout and _SDPA_OPTIONS.isdisjoint(kwargs):
        # As tokens of one head, a group's queries read its keys once. torch would take three to seven times as long.
        grouped = q.reshape(len(q), k.shape[1], -1, q.shape[3])
        return F.scaled_dot_product_attention(grouped, k, v, scale=attn.scaling).reshape(*q.shape[:3], -1), None
    return run(attn, q.transpose(1, 2), k, v, mask, dropout=dropout, scaling=attn.scaling, **kwargs)


def attend(attn: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """`attend_heads`, and then the output projection."""
    out, weights = attend_heads(attn, q, k, v, mask, **kwargs)
    return project(attn.o_proj, out.reshape(*q.shape[:2], -1).contiguous()), weights


def qkv_layers(attn: Any) -> Sequence[nn.Module]:
    return attn.q_proj, attn.k_proj, attn.v_proj


def _swiglu(mlp: Any) -> MLP:
    return MLP(mlp, (mlp.gate_proj, mlp.up_proj), mlp.down_proj)


def _layer(
    inputs_of: Callable[[Any], Sequence[nn.Module]], self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    x, attn, first, second = hidden_states, self.self_attn, self.input_layernorm, self.post_attention_layernorm
    if args or first.weight.dtype != x.dtype or second.weight.dtype != x.dtype:
        return NotImplemented
    stream, store = Stream(x), feeding(x.dtype, *inputs_of(attn)) if runs_fused(attn) else {}
    stream.add(attn(hidden_states=stream.normed(first, **store), **kwargs)[0])
    return stream.through(_swiglu(self.mlp) if runs_fused(self.mlp) else MLP(self.mlp), second)


def _norm(self: Any, hidden_states: Tensor) -> Tensor:
    if self.weight.dtype != hidden_states.dtype or not is_plain(self.weight):  # the stock result has the wider dtype
        return NotImplemented
    return Stream(hidden_states).normed(self)


def _mlp(self: Any, x: Tensor) -> Tensor:
    return _swiglu(self).run(x)


def _mlp_obstacle(mlp: Any) -> str | None:
    is_silu = is_bare(mlp.act_fn, SiLUActivation) or is_bare(mlp.act_fn, nn.SiLU)
    return None if is_silu else "act_fn is hooked, or is not SiLU"


def fusions(
    layer: type, norm: type, mlp: type, inputs_of: Callable[[Any], Sequence[nn.Module]] = qkv_layers
) -> dict[type, Fusion]:
    """For a family's classes, all but its attention. `inputs_of` lists the layers that read an attention's input."""
    NORMS[norm] = lambda module: {"norm": "rms", "weight": module.weight, "eps": module.variance_epsilon}
    norms = needs("input_layernorm", "post_attention_layernorm")
    return {
        layer: Fusion(partial(_layer, inputs_of), "norms + residuals", norms, sensitive=()),
        norm: Fusion(_norm, "RMSNorm"),
        mlp: Fusion(_mlp, "SwiGLU", _mlp_obstacle),
    }
