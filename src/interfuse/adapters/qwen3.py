"""Qwen3: Llama with a norm on each head of q and k."""

from typing import Any

from torch import Tensor
from transformers.models.qwen3 import modeling_qwen3 as stock

from interfuse.adapters import decoder
from interfuse.adapters.patching import Fusion
from interfuse.nn.pieces import project_all
from interfuse.nn.stream import needs
from interfuse.ops.rope import rms_rope


def attention(
    self: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_mask: Any = None,
    cache: Any = None, **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    q, k, v = (x.unflatten(-1, (-1, self.head_dim)) for x in project_all(decoder.qkv_layers(self), hidden_states))
    weights, eps = (self.q_norm.weight, self.k_norm.weight), self.q_norm.variance_epsilon
    q, k = rms_rope(q, k, decoder.table(position_embeddings), *weights, eps=eps, pairing="half")
    k, v = decoder.cached(self, k, v, cache, kwargs)
    return decoder.attend(self, q, k, v, attention_mask, sliding_window=self.sliding_window, **kwargs)


FUSIONS = decoder.fusions(stock.Qwen3DecoderLayer, stock.Qwen3RMSNorm, stock.Qwen3MLP) | {
    stock.Qwen3Attention: Fusion(
        attention, "QK norm + RoPE", needs(q_norm=stock.Qwen3RMSNorm, k_norm=stock.Qwen3RMSNorm)
    )
}
