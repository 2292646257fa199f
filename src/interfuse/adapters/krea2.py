"""Krea2: grouped keys, a sigmoid gate on the attention's output, and norm weights that are stored less one."""

from typing import Any

from diffusers.models.transformers import transformer_krea2 as stock
from torch import Tensor, nn

from interfuse.adapters import diffusers_pieces as shared
from interfuse.adapters import positions
from interfuse.adapters.patching import Fusion, runs_fused
from interfuse.nn.bare import is_bare
from interfuse.nn.pieces import feeding, project
from interfuse.nn.stream import MLP, NORMS, Stream, needs, rms_norm, sequential_block
from interfuse.ops.activation import activation

NORMS[stock.Krea2RMSNorm] = lambda norm: rms_norm(norm) | {"weight_offset": 1.0}


def _mlp(ff: Any) -> MLP:
    return MLP(ff, (ff.gate, ff.up), ff.down) if is_bare(ff, stock.Krea2SwiGLU) else MLP(ff)


def _projections(attn: Any) -> list[nn.Module]:
    return [attn.to_q, attn.to_k, attn.to_v, attn.to_gate]


def block(
    self: Any, hidden_states: Tensor, temb: Tensor, image_rotary_emb: tuple[Tensor, Tensor],
    attention_mask: Tensor | None = None,
) -> Tensor:  # fmt: skip
    scale, shift, gate, ff_scale, ff_shift, ff_gate = (temb.unflatten(-1, (6, -1)) + self.scale_shift_table).unbind(-2)
    attn, modulation = self.attn, (shift, scale, gate, ff_shift, ff_scale, ff_gate)
    return sequential_block(
        self, Stream(hidden_states), modulation,
        lambda inputs: attn(inputs.pop(), attention_mask=attention_mask, image_rotary_emb=image_rotary_emb),
        feeding(hidden_states.dtype, *_projections(attn)) if runs_fused(attn) else {}, _mlp(self.ff),
    )  # fmt: skip


def text_block(self: Any, hidden_states: Tensor, attention_mask: Tensor | None = None) -> Tensor:
    stream = Stream(hidden_states)
    stream.add(self.attn(stream.normed(self.norm1), attention_mask=attention_mask))
    return stream.through(_mlp(self.ff), self.norm2)


def attention(
    self: Any, hidden_states: Tensor, attention_mask: Tensor | None = None,
    image_rotary_emb: tuple[Tensor, Tensor] | None = None, **kwargs: Any,
) -> Tensor:  # fmt: skip
    if kwargs:
        return NotImplemented
    table = shared.repeated_table(image_rotary_emb, hidden_states.device)
    q, k, v, gate = shared.rotated_heads(self, _projections(self), hidden_states, table)
    if (group := q.shape[2] // k.shape[2]) > 1:  # not every attention back end takes grouped keys
        k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
    attended, layer = shared.attend(self, q, k, v, attention_mask), self.to_out[0]
    return project(layer, activation(gate.flatten(2), attended, kind="sigmoid", **feeding(gate.dtype, layer)))


def final_layer(self: Any, hidden_states: Tensor, temb: Tensor) -> Tensor:
    scale, shift = (temb + self.scale_shift_table).chunk(2, 1)
    return self.linear(Stream(hidden_states).normed(self.norm, scale, shift))


FUSIONS = {
    stock.Krea2TransformerBlock: Fusion(block, shared.BLOCK, needs("norm1", "norm2"), sensitive=()),
    stock.Krea2TextFusionBlock: Fusion(text_block, "norms + residuals", needs("norm1", "norm2")),
    stock.Krea2Attention: shared.attention_fusion(attention, stock.Krea2AttnProcessor, also=", output gate"),
    stock.Krea2RotaryPosEmbed: positions.FUSION,
    stock.Krea2FinalLayer: Fusion(final_layer, "norm + modulation", needs("norm")),
}
