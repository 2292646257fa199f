"""Llama, and the models that transformers loads as one."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as stock

from interfuse.adapters import decoder
from interfuse.adapters.patching import Fusion, runs_fused
from interfuse.dispatch import is_recording
from interfuse.formats import FORMATS
from interfuse.nn import Linear
from interfuse.nn.bare import is_bare
from interfuse.nn.pieces import project, project_all
from interfuse.ops.decoder import after_attention, before_attention
from interfuse.ops.rope import rope

FEW_TOKENS = 64  # up to which a CPU spends as long in Python as in the kernels

_SHARED = decoder.fusions(stock.LlamaDecoderLayer, stock.LlamaRMSNorm, stock.LlamaMLP)


def attention(
    self: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_mask: Any = None,
    cache: Any = None, **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    q, k, v = (x.unflatten(-1, (-1, self.head_dim)) for x in project_all(decoder.qkv_layers(self), hidden_states))
    q, k = rope(q, k, decoder.table(position_embeddings), pairing="half")
    k, v = decoder.cached(self, k, v, cache, kwargs)
    return decoder.attend(self, q, k, v, attention_mask, **kwargs)


def _parts(layers: list[Any], dtype: torch.dtype) -> tuple[list[Any], str | None] | None:
    """The layers' tensors and their format, if they are bare and alike. Read from their tables, which is faster."""
    parts: list[Any] = []
    format = layers[0].__dict__.get("format")
    for layer in layers:
        if not is_bare(layer, nn.Linear if format is None else Linear):
            return None
        weight, bias = layer._parameters["weight" if format is None else "codes"], layer._parameters["bias"]
        fits = weight.dtype == dtype if format is None else layer.format == format and not layer.weight_only
        if not fits or (bias is not None and bias.dtype != dtype):
            return None
        parts += weight, layer._buffers.get("scales"), bias
    return None if format is not None and FORMATS[format].tensor_range else (parts, format)


def layer(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """On a CPU, a few tokens go through two calls and the attention."""
    x, general = hidden_states, _SHARED[stock.LlamaDecoderLayer].forward
    if args or not x.is_cpu or not is_recording(x.device) or x.numel() > FEW_TOKENS * x.shape[-1]:
        return general(self, x, *args, **kwargs)
    attn, mlp, first, second = map(
        self._modules.get, ("self_attn", "mlp", "input_layernorm", "post_attention_layernorm")
    )
    norms, found = (first._parameters["weight"], second._parameters["weight"]), None
    if runs_fused(attn) and runs_fused(mlp) and norms[0].dtype == norms[1].dtype == x.dtype:
        names = "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"
        found = _parts([*map(attn._modules.get, names[:4]), *map(mlp._modules.get, names[4:])], x.dtype)
    if found is None or torch.is_autocast_enabled("cpu"):
        return general(self, x, **kwargs)

    (parts, format), (cos, sin) = found, kwargs.pop("position_embeddings")
    q, k, v = before_attention(x, norms[0], first.variance_epsilon, parts[:9], format, cos, sin, attn.head_dim)
    mask, cache = kwargs.pop("attention_mask", None), kwargs.pop("cache", None)
    k, v = decoder.cached(attn, k, v, cache, kwargs)
    attended, _ = decoder.attend_heads(attn, q, k, v, mask, **kwargs)
    return after_attention(x, attended, norms[1], second.variance_epsilon, parts[9:], format)


class _WithOurHead:
    """A model as its stock forward sees it."""

    def __init__(self, model: Any) -> None:
        self._model, self.lm_head = model, partial(project, model.lm_head)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def language_model(self: Any, *args: Any, **kwargs: Any) -> Any:
    """A small model's head is a fifth of its weights, and torch reads them at half the speed of a CPU's memory."""
    if not is_bare(self.lm_head, nn.Linear) or not is_recording(self.lm_head.weight.device):
        return NotImplemented
    return type(self).forward(_WithOurHead(self), *args, **kwargs)


FUSIONS = _SHARED | {
    stock.LlamaForCausalLM: Fusion(language_model, "output head, on a CPU"),
    stock.LlamaDecoderLayer: replace(_SHARED[stock.LlamaDecoderLayer], forward=layer),
    stock.LlamaAttention: Fusion(attention, "RoPE"),
}
