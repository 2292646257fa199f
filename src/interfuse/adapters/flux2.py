"""Flux.2, and Klein with its cache of the reference images' keys and values."""

from functools import partial
from typing import Any

import torch
from diffusers.models.transformers import transformer_flux2 as stock
from torch import Tensor, nn

from interfuse.adapters import diffusers_pieces as shared
from interfuse.adapters import joint
from interfuse.adapters.flux import Rotary
from interfuse.adapters.patching import Fusion, runs_fused
from interfuse.nn.bare import is_bare
from interfuse.nn.pieces import feeding, fuses_swiglu_in_rows, is_splittable, project, project_pair, project_rows
from interfuse.nn.stream import MLP, Stream, needs, norm_and_rotate
from interfuse.ops.activation import activation

_CACHE_ARGUMENTS = {
    stock.Flux2KVAttnProcessor: {"kv_cache", "kv_cache_mode", "num_ref_tokens"},
    stock.Flux2KVParallelSelfAttnProcessor: {"kv_cache", "kv_cache_mode", "num_ref_tokens", "num_txt_tokens"},
}


def _is_swiglu(module: Any) -> bool:
    return is_bare(module, stock.Flux2SwiGLU) and is_bare(module.gate_fn, nn.SiLU)


def _side(x: Tensor, temb: Tensor, first: nn.Module, second: nn.Module, ff: Any, clips: bool = False) -> joint.Side:
    bare = is_bare(ff, stock.Flux2FeedForward) and _is_swiglu(ff.act_fn)
    mlp = MLP(ff, (ff.linear_in,), ff.linear_out) if bare else MLP(ff)
    before, after = stock.Flux2Modulation.split(temb, 2)
    return joint.Side(Stream(x), before + after, first, second, mlp, clips)


def double_block(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb_mod_img: Tensor, temb_mod_txt: Tensor,
    image_rotary_emb: Rotary = None, joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    image, text = joint.double_block(
        self.attn,
        _side(hidden_states, temb_mod_img, self.norm1, self.norm2, self.ff),
        _side(encoder_hidden_states, temb_mod_txt, self.norm1_context, self.norm2_context, self.ff_context, clips=True),
        image_rotary_emb=image_rotary_emb, **joint_attention_kwargs or {},
    )  # fmt: skip
    return text, image


def single_block(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None, temb_mod: Tensor,
    image_rotary_emb: Rotary = None, joint_attention_kwargs: dict[str, Any] | None = None,
    split_hidden_states: bool = False, text_seq_len: int | None = None,
) -> Tensor:  # fmt: skip
    if encoder_hidden_states is not None or split_hidden_states:  # the model itself uses neither
        return NotImplemented
    ((shift, scale, gate),), stream, attn = stock.Flux2Modulation.split(temb_mod, 1), Stream(hidden_states), self.attn
    store = feeding(hidden_states.dtype, attn.to_qkv_mlp_proj) if runs_fused(attn) else {}
    h = stream.normed(self.norm, scale, shift, **store)
    stream.add(attn(hidden_states=h, image_rotary_emb=image_rotary_emb, **joint_attention_kwargs or {}), gate)
    return stream.settled(saturate=hidden_states.dtype == torch.float16)


def _attend(
    attn: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, kv_cache: Any = None,
    kv_cache_mode: str | None = None, num_ref_tokens: int = 0, num_txt_tokens: int = 0,
) -> Tensor:  # fmt: skip
    """The reference tokens follow the text. The first step stores their keys and values, and later ones use them."""
    if kv_cache_mode == "extract" and num_ref_tokens > 0:
        if kv_cache is not None:
            kv_cache.store(*(x.narrow(1, num_txt_tokens, num_ref_tokens).clone() for x in (k, v)))
        kv_cache = None
    elif kv_cache_mode == "cached" and kv_cache is not None:
        num_ref_tokens = 0
    else:
        return shared.attend(attn, q, k, v, mask)
    backend = attn.processor._attention_backend
    out = stock._flux2_kv_causal_attention(q, k, v, num_txt_tokens, num_ref_tokens, kv_cache, backend)
    return out.flatten(2, 3).to(q.dtype)


def _takes(attn: Any, arguments: dict[str, Any]) -> bool:
    return all(name in _CACHE_ARGUMENTS.get(type(attn.processor), ()) for name in arguments)


def double_attention(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None = None, attention_mask: Tensor | None = None,
    image_rotary_emb: Rotary = None, **kwargs: Any,
) -> Any:  # fmt: skip
    text = encoder_hidden_states
    if text is None or self.added_kv_proj_dim is None or not _takes(self, kwargs):
        return NotImplemented
    attend = partial(_attend, self, mask=attention_mask, num_txt_tokens=text.shape[1], **kwargs)
    return joint.double_attention(self, hidden_states, text, joint.text_first_tables(image_rotary_emb, text), attend)


def single_attention(
    self: Any, hidden_states: Tensor, attention_mask: Tensor | None = None, image_rotary_emb: Rotary = None,
    **kwargs: Any,
) -> Tensor:  # fmt: skip
    if not _takes(self, kwargs) or not _is_swiglu(self.mlp_act_fn):
        return NotImplemented

    def attend(qkv: Tensor) -> Tensor:
        q, k, v = shared.split_heads(self, [qkv])
        q, k = norm_and_rotate(self.norm_q, self.norm_k, q, k, shared.repeated_table(image_rotary_emb, q.device))
        return _attend(self, q, k, v, attention_mask, **kwargs)

    x, up, down, width = hidden_states, self.to_qkv_mlp_proj, self.to_out, 3 * self.inner_dim
    if fuses_swiglu_in_rows(up, x):
        attended = attend(project_rows(up, x, 0, width))
        h = project_rows(up, x, width, 2 * self.mlp_hidden_dim, activation="swiglu")
        if is_splittable(down, attended):
            return project_pair(down, attended, h)
        return project(down, activation(h, kind=None, prefix=attended, **feeding(x.dtype, down)))
    product = project(up, x)
    width = product.shape[-1] * width // (width + 2 * self.mlp_hidden_dim)  # tensor parallelism leaves a share of each
    halves = product[..., width:].chunk(2, -1)
    return project(down, activation(*halves, prefix=attend(product[..., :width]), **feeding(x.dtype, down)))


FUSIONS = shared.FUSIONS | {
    stock.Flux2TransformerBlock: Fusion(
        double_block, shared.BLOCK, needs("norm1", "norm2", "norm1_context", "norm2_context"), sensitive=()
    ),
    stock.Flux2SingleTransformerBlock: Fusion(single_block, shared.BLOCK, needs("norm"), sensitive=()),
    stock.Flux2Attention: shared.attention_fusion(
        double_attention, stock.Flux2AttnProcessor, stock.Flux2KVAttnProcessor
    ),
    stock.Flux2ParallelSelfAttention: shared.attention_fusion(
        single_attention, stock.Flux2ParallelSelfAttnProcessor, stock.Flux2KVParallelSelfAttnProcessor, also=", SwiGLU"
    ),
}
