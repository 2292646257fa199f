"""Flux.2, and Klein with its cache of the reference images' keys and values."""

from functools import partial
from typing import Any

import torch
from diffusers.models.transformers import transformer_flux2 as stock
from torch import Tensor, nn

from interfuse.adapters import diffusers_pieces as shared
from interfuse.adapters import joint, positions
from interfuse.adapters.flux import Rotary
from interfuse.adapters.patching import Fusion, runs_fused
from interfuse.nn.bare import is_bare
from interfuse.nn.pieces import Activations, feeding, fuses_swiglu_in_rows, project, project_beside
from interfuse.nn.stacking import some_rows
from interfuse.nn.stream import MLP, Stream, needs, norm_and_rotate
from interfuse.ops.activation import activation
from interfuse.ops.linear import epilogue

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
    ((shift, scale, gate),), x, attn = stock.Flux2Modulation.split(temb_mod, 1), hidden_states, self.attn
    direct, arguments = runs_fused(attn), joint_attention_kwargs or {}
    h = Stream(x).normed(self.norm, scale, shift, **feeding(x.dtype, attn.to_qkv_mlp_proj) if direct else {})
    residual = {"residual": x, "gate": gate, "saturate": x.dtype == torch.float16}
    if direct and _is_parallel(attn, arguments):
        return _side_by_side(attn, h, None, image_rotary_emb, arguments, **residual)
    return epilogue(attn(hidden_states=h, image_rotary_emb=image_rotary_emb, **arguments), **residual)


def _attend(
    attn: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, kv_cache: Any = None,
    kv_cache_mode: str | None = None, num_ref_tokens: int = 0, num_txt_tokens: int = 0, **store: Any,
) -> Any:  # fmt: skip
    """The reference tokens follow the text. The first step stores their keys and values, and later ones use them."""
    if kv_cache_mode == "extract" and num_ref_tokens > 0:
        if kv_cache is not None:
            kv_cache.store(*(x.narrow(1, num_txt_tokens, num_ref_tokens).clone() for x in (k, v)))
        kv_cache = None
    elif kv_cache_mode == "cached" and kv_cache is not None:
        num_ref_tokens = 0
    else:
        return shared.attend(attn, q, k, v, mask, **store)
    backend = attn.processor._attention_backend
    out = stock._flux2_kv_causal_attention(q, k, v, num_txt_tokens, num_ref_tokens, kv_cache, backend)
    return epilogue(out.flatten(2, 3).to(q.dtype), **store)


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


def _is_parallel(attn: Any, arguments: dict[str, Any]) -> bool:
    return _takes(attn, arguments) and _is_swiglu(attn.mlp_act_fn)


def _side_by_side(
    attn: Any, x: Activations, mask: Tensor | None, rotary: Rotary, arguments: dict[str, Any], **residual: Any
) -> Tensor:
    """A single block's attention and SwiGLU, and their one projection. `residual` is as in `MLP.run`."""
    up, down, width = attn.to_qkv_mlp_proj, attn.to_out, 3 * attn.inner_dim
    table = shared.repeated_table(rotary, x.device)
    if fuses_swiglu_in_rows(up, x):

        def attend(**store: Any) -> Any:
            q, k, v = shared.rotated_heads(attn, [some_rows(up, 0, width)], x, table)
            return _attend(attn, q, k, v, mask, **arguments, **store)

        mlp = partial(project, some_rows(up, width, 2 * attn.mlp_hidden_dim), x)
        return project_beside(down, x, attn.inner_dim, attend, mlp, "swiglu", **residual)
    product = project(up, x)
    width = product.shape[-1] * width // (width + 2 * attn.mlp_hidden_dim)  # tensor parallelism leaves a share of each
    q, k, v = shared.split_heads(attn, [product[..., :width]])
    attended = _attend(attn, *norm_and_rotate(attn.norm_q, attn.norm_k, q, k, table), v, mask, **arguments)
    halves = product[..., width:].chunk(2, -1)
    return project(down, activation(*halves, prefix=attended, **feeding(x.dtype, down)), **residual)


def single_attention(
    self: Any, hidden_states: Tensor, attention_mask: Tensor | None = None, image_rotary_emb: Rotary = None,
    **kwargs: Any,
) -> Tensor:  # fmt: skip
    if not _is_parallel(self, kwargs):
        return NotImplemented
    return _side_by_side(self, hidden_states, attention_mask, image_rotary_emb, kwargs)


FUSIONS = shared.FUSIONS | {
    stock.Flux2TransformerBlock: Fusion(
        double_block, shared.BLOCK, needs("norm1", "norm2", "norm1_context", "norm2_context"), sensitive=()
    ),
    stock.Flux2SingleTransformerBlock: Fusion(single_block, shared.BLOCK, needs("norm"), sensitive=()),
    stock.Flux2PosEmbed: positions.FUSION,
    stock.Flux2Attention: shared.attention_fusion(
        double_attention, stock.Flux2AttnProcessor, stock.Flux2KVAttnProcessor
    ),
    stock.Flux2ParallelSelfAttention: shared.attention_fusion(
        single_attention, stock.Flux2ParallelSelfAttnProcessor, stock.Flux2KVParallelSelfAttnProcessor, also=", SwiGLU"
    ),
}
