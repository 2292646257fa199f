"""Z-Image: sandwich norms, gates through tanh, and no shift. Omni's clean tokens use a second row of modulation."""

from typing import Any

import torch
from diffusers.models.attention_processor import Attention
from diffusers.models.transformers import transformer_z_image as stock
from torch import Tensor

from interfuse.adapters import diffusers_pieces as shared
from interfuse.adapters.patching import Fusion
from interfuse.nn.bare import is_bare
from interfuse.nn.stream import MLP, Stream, needs, norm_options
from interfuse.ops.rope_table import RopeTable

_NORMS = ("attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2")
_has_bare_norms = needs(*_NORMS)


def block(
    self: Any, x: Tensor, attn_mask: Tensor | None, freqs_cis: Tensor, adaln_input: Tensor | None = None,
    noise_mask: Tensor | None = None, adaln_noisy: Any = None, adaln_clean: Any = None,
) -> Tensor:  # fmt: skip
    stream, scale, gate, ff_scale, ff_gate = Stream(x), None, None, None, None
    if self.modulation:
        if noise_mask is None:
            table = self.adaLN_modulation(adaln_input)[:, None]
        else:
            table = self.adaLN_modulation(torch.stack((adaln_clean, adaln_noisy)))
            stream.rows = (noise_mask == 1).to(torch.uint8)
        table = table.unflatten(-1, (2, 2, -1))
        (scale, ff_scale), (gate, ff_gate) = table[..., 0, :].unbind(-2), table[..., 1, :].tanh().unbind(-2)
    attn, ff = self.attention, self.feed_forward
    h = stream.normed(self.attention_norm1, scale, **shared.feeding_attention(x, attn, fusable=False))
    stream.add(attn(h, attention_mask=attn_mask, freqs_cis=freqs_cis), gate, self.attention_norm2)
    mlp = MLP(ff, (ff.w1, ff.w3), ff.w2) if is_bare(ff, stock.FeedForward) else MLP(ff)
    stream.add(mlp.run(stream.normed(self.ffn_norm1, ff_scale, **mlp.feeding(x))), ff_gate, self.ffn_norm2)
    return stream.settled()


def attention(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None = None, attention_mask: Tensor | None = None,
    *, freqs_cis: Tensor | None = None, **cross_attention_kwargs: Any,
) -> Tensor:  # fmt: skip
    if cross_attention_kwargs:
        return NotImplemented
    table = None if freqs_cis is None else RopeTable.from_complex(freqs_cis[:, :, None])
    q, k, v = shared.rotated_heads(self, shared.qkv_layers(self, fusable=False), hidden_states, table)
    if attention_mask is not None and attention_mask.dim() == 2:
        attention_mask = attention_mask[:, None, None]
    return shared.attend_and_project(self, q, k, v, attention_mask)


def _block_obstacle(module: Any) -> str | None:
    if obstacle := _has_bare_norms(module):
        return obstacle
    norms = [norm_options(getattr(module, name)) for name in _NORMS]
    alike = all(len(norm) == 3 and norm["eps"] == norms[0]["eps"] for norm in norms)  # a kind, a weight and eps
    return None if alike else "its norms are not RMSNorms with one eps"


FUSIONS = {
    stock.ZImageTransformerBlock: Fusion(block, shared.BLOCK, _block_obstacle, sensitive=("adaLN_modulation",)),
    Attention: shared.attention_fusion(attention, stock.ZSingleStreamAttnProcessor, in_block=True),
}
