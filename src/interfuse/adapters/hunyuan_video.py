"""HunyuanVideo: Flux.1's blocks with the video first, and text that is not rotated.

With `token_replace`, the first frame's tokens take their modulation from a second embedding.
"""

from functools import partial
from typing import Any

import torch
from diffusers.models.attention_processor import Attention
from diffusers.models.normalization import AdaLayerNormZero, AdaLayerNormZeroSingle
from diffusers.models.transformers import transformer_hunyuan_video as stock
from torch import Tensor, nn

from interfuse.adapters import diffusers_pieces as shared
from interfuse.adapters import flux, joint
from interfuse.adapters.flux import Rotary
from interfuse.adapters.patching import Fusion, runs_fused
from interfuse.nn.pieces import Activations, feeding, split_streams
from interfuse.nn.stream import Stream, needs, norm_and_rotate
from interfuse.ops.linear import epilogue


def _modulation(norm: Any, temb: Tensor, first_frame: Tensor | None, parts: int) -> tuple[Tensor, ...]:
    if first_frame is None:
        return flux.modulation(norm, temb, parts)
    return norm.linear(norm.silu(torch.stack((first_frame, temb)))).chunk(parts, -1)


def replacing_double_block(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, attention_mask: Tensor | None = None,
    freqs_cis: Rotary = None, token_replace_emb: Tensor | None = None, num_tokens: int | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    x = hidden_states.contiguous()  # the first block is handed a transposed tensor, whose rows are slow to read
    norm, text_norm, stream = self.norm1, self.norm1_context, Stream(x, joint.leading_rows(x, num_tokens))
    video, text = joint.double_block(
        self.attn,
        flux.side(stream, _modulation(norm, temb, token_replace_emb, 6), norm, self.norm2, self.ff),
        flux.side(Stream(encoder_hidden_states), flux.modulation(text_norm, temb, 6), text_norm, self.norm2_context,
                  self.ff_context),
        fusable=False, attention_mask=attention_mask, image_rotary_emb=freqs_cis,
    )  # fmt: skip
    return video, text


def double_block(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, attention_mask: Tensor | None = None,
    freqs_cis: Rotary = None, *args: Any, **kwargs: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return replacing_double_block(self, hidden_states, encoder_hidden_states, temb, attention_mask, freqs_cis)


def _single_attention(
    attn: Any, h: Activations, streams: Any, mask: Tensor | None, rotary: Rotary, **store: Any
) -> Activations:
    q, k, v = shared.project_heads(attn, shared.qkv_layers(attn, fusable=False), h)
    new_q, new_k = torch.empty_like(q), torch.empty_like(k)
    video, text = zip(*(split_streams(x, streams) for x in (q, k, new_q, new_k)), strict=True)
    for part, table in ((video, shared.repeated_table(rotary, q.device)), (text, None)):
        norm_and_rotate(attn.norm_q, attn.norm_k, part[0], part[1], table, out=part[2:])
    return shared.attend(attn, new_q, new_k, v, mask, **store)


def replacing_single_block(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, attention_mask: Tensor | None = None,
    image_rotary_emb: Rotary = None, token_replace_emb: Tensor | None = None, num_tokens: int | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    attn, streams, direct = self.attn, (hidden_states, encoder_hidden_states), runs_fused(self.attn)

    def attend(h: Activations, **store: Any) -> Any:
        if direct:  # the module takes the streams apart, only to join them again
            return _single_attention(attn, h, streams, attention_mask, image_rotary_emb, **store)
        video, text = split_streams(h, streams)
        arguments = {"attention_mask": attention_mask, "image_rotary_emb": image_rotary_emb}
        return epilogue(torch.cat(attn(hidden_states=video, encoder_hidden_states=text, **arguments), 1), **store)

    store = feeding(hidden_states.dtype, *shared.qkv_layers(attn, fusable=False), self.proj_mlp) if direct else {}
    modulation = _modulation(self.norm, temb, token_replace_emb, 3)
    video, text = joint.single_block(self, streams, modulation, attend, store, num_tokens)
    return video, text


def single_block(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, attention_mask: Tensor | None = None,
    image_rotary_emb: Rotary = None, *args: Any, **kwargs: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return replacing_single_block(self, hidden_states, encoder_hidden_states, temb, attention_mask, image_rotary_emb)


def attention(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None = None, attention_mask: Tensor | None = None,
    *, image_rotary_emb: Rotary = None, **cross_attention_kwargs: Any,
) -> Any:  # fmt: skip
    if cross_attention_kwargs or encoder_hidden_states is None:
        return NotImplemented
    streams = hidden_states, encoder_hidden_states
    if self.add_q_proj is None:
        attended = _single_attention(self, torch.cat(streams, 1), streams, attention_mask, image_rotary_emb)
        return tuple(split_streams(attended, streams))
    tables = shared.repeated_table(image_rotary_emb, hidden_states.device), None
    attend = partial(shared.attend, self, mask=attention_mask)
    return joint.double_attention(self, *streams, tables, attend, text_first=False, fusable=False)


def _double(forward: Any, norm: type) -> Fusion:
    obstacle = needs(*flux.DOUBLE_NORMS, norm1=norm, norm1_context=AdaLayerNormZero)
    return Fusion(forward, shared.BLOCK, obstacle, sensitive=("norm1", "norm1_context"))


def _single(forward: Any, norm: type) -> Fusion:
    return Fusion(forward, shared.BLOCK, needs("norm.norm", norm=norm, act_mlp=nn.GELU), sensitive=("norm",))


FUSIONS = shared.FUSIONS | {
    stock.HunyuanVideoTransformerBlock: _double(double_block, AdaLayerNormZero),
    stock.HunyuanVideoSingleTransformerBlock: _single(single_block, AdaLayerNormZeroSingle),
    stock.HunyuanVideoTokenReplaceTransformerBlock: _double(
        replacing_double_block, stock.HunyuanVideoTokenReplaceAdaLayerNormZero
    ),
    stock.HunyuanVideoTokenReplaceSingleTransformerBlock: _single(
        replacing_single_block, stock.HunyuanVideoTokenReplaceAdaLayerNormZeroSingle
    ),
    Attention: shared.attention_fusion(attention, stock.HunyuanVideoAttnProcessor2_0, in_block=True),
}
