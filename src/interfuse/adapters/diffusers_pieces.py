"""Parts of blocks that diffusers' models share."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models.activations import GELU, SwiGLU
from diffusers.models.attention import FeedForward
from diffusers.models.attention_dispatch import (
    _AttentionBackendRegistry,
    _templated_context_parallel_attention,
    dispatch_attention_fn,
)
from diffusers.models.normalization import AdaLayerNormContinuous, FP32LayerNorm, RMSNorm
from torch import Tensor, nn

from interfuse.adapters.describing import RUNS_FOREIGN_CODE
from interfuse.adapters.patching import PRECISION, Fusion, runs_fused
from interfuse.backends.triton.rehearsal import is_rehearsing
from interfuse.nn.bare import is_bare
from interfuse.nn.pieces import Activations, feeding, feeding_from_heads, project, project_all
from interfuse.nn.stacking import together
from interfuse.nn.stream import (
    MLP,
    NORMS,
    Stream,
    is_bare_norm,
    layer_norm,
    needs,
    norm_and_rotate,
    norm_options,
    project_and_rotate,
    rms_norm,
    rotates_inside,
)
from interfuse.ops.attention import attention, pays
from interfuse.ops.linear import epilogue
from interfuse.ops.rope_table import RopeTable

NORMS[FP32LayerNorm] = layer_norm
NORMS[RMSNorm] = lambda norm: rms_norm(norm) | ({} if norm.bias is None else {"bias": norm.bias})


def attention_fusion(forward: Any, *processors: type, also: str = "", in_block: bool = False) -> Fusion:
    """It needs one of these processors, and norms of q and k that a single kernel can apply."""

    def obstacle(attn: Any) -> str | None:
        if type(attn.processor) not in processors:
            return f"its processor is {type(attn.processor).__name__}"
        children, eps = attn._modules, None
        for name in ("norm_q", "norm_k", "norm_added_q", "norm_added_k"):
            if (norm := children.get(name)) is None and "added" in name:
                continue
            if not is_bare_norm(norm):
                return f"{name} is absent, hooked or replaced"
            options = norm_options(norm)
            if options["norm"] != "rms" or "bias" in options or eps not in (None, options["eps"]):
                return f"{name} is not an RMSNorm like the others"
            eps = options["eps"]
        return None

    RUNS_FOREIGN_CODE.update(dict.fromkeys(processors, _runs_foreign_code))
    return Fusion(forward, f"QK norm + RoPE{also}", obstacle, attends=True, in_block=in_block)


def qkv_layers(attn: Any, text: bool = False, fusable: bool = True) -> list[nn.Module]:
    """One fused layer or three, of the main stream or of the added one. Not every processor uses fused layers."""
    if fusable and attn.fused_projections:
        return [attn.to_added_qkv if text else attn.to_qkv]
    return [attn.add_q_proj, attn.add_k_proj, attn.add_v_proj] if text else [attn.to_q, attn.to_k, attn.to_v]


def feeding_attention(x: Tensor, attn: nn.Module, fusable: bool = True) -> dict[str, Any]:
    """`feeding` for an attention's projections of x, if nothing but they will see it."""
    return feeding(x.dtype, *qkv_layers(attn, fusable=fusable)) if runs_fused(attn) else {}


def head_size(attn: Any) -> int:
    """Heads are counted from the tensors' widths, which tensor parallelism changes."""
    return attn.head_dim if hasattr(attn, "head_dim") else attn.inner_dim // attn.heads


def split_heads(attn: Any, projections: Sequence[Tensor], parts: int = 3) -> list[Tensor]:
    """From one fused projection, or one for each part."""
    size = head_size(attn)
    if len(projections) < parts:
        whole = torch.unflatten(projections[0], -1, (parts, -1, size))
        return [whole.select(-3, part) for part in range(parts)]
    return [torch.unflatten(x, -1, (-1, size)) for x in projections]


def project_heads(attn: Any, layers: Sequence[nn.Module], x: Activations, parts: int = 3) -> list[Tensor]:
    return split_heads(attn, project_all(layers, x), parts)


def rotated_heads(attn: Any, layers: Sequence[Any], x: Activations, table: RopeTable | None) -> list[Tensor]:
    """`project_heads`, with q and k normed and turned."""
    if rotates_inside(joined := together(layers), x, attn.norm_q, attn.norm_k):
        widths = [layer.out_features for layer in layers] if len(layers) > 1 else []
        product = project_and_rotate(joined[0], x, attn.norm_q, attn.norm_k, table, widths)
        return split_heads(attn, product.split(widths, -1) if widths else [product])
    q, k, *others = project_heads(attn, layers, x)
    return [*norm_and_rotate(attn.norm_q, attn.norm_k, q, k, table), *others]


def repeated_table(rotary: Any, device: torch.device, pairing: str = "interleaved") -> RopeTable | None:
    """`rotary` is None, or cos and sin with each value twice. They are never a cache, so their length must fit."""
    if rotary is None:
        return None
    cos, sin = (table.to(device) if table.dim() > 2 else table.to(device)[:, None] for table in rotary)
    return RopeTable.from_repeated(cos, sin, pairing)


def norm_across_heads(norm: Any, x: Tensor, table: RopeTable | None = None, pairing: str = "interleaved") -> Tensor:
    """For a q or k that has a length of its own."""
    return norm_and_rotate(norm, None, x, None, table, across_heads=True, pairing=pairing)[0]


@torch.compiler.assume_constant_result
def _torch_is_as_it_came() -> bool:
    """People replace torch's attention with another library's, or confine it to one of its kernels."""
    is_own = torch.nn.functional.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention
    return is_own and torch.backends.cuda.flash_sdp_enabled() and torch.backends.cuda.cudnn_sdp_enabled()


def _is_left_to_torch(processor: Any) -> bool:
    backend = processor._attention_backend or _AttentionBackendRegistry._active_backend
    return backend == "native" and _torch_is_as_it_came()


def _runs_foreign_code(processor: Any) -> bool:
    return processor._parallel_config is not None or not _is_left_to_torch(processor)


def attend(attn: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sharded: bool = True, **store: Any) -> Any:
    """With the parallelism that is set on the processor right now. Only 8 bits override a back end that was chosen.

    `store` may hold `quantize` and `out`, for the result with its heads side by side.
    """
    processor, precision = attn.processor, vars(attn).get(PRECISION, "16bit")
    backend, parallel = processor._attention_backend, processor._parallel_config if sharded else None
    context = parallel and parallel.context_parallel_config
    masks_keys = mask is None or (mask.dtype == torch.bool and mask.dim() == 4 and mask.shape[1:3] == (1, 1))
    is_ours = precision == "8bit" or (pays(precision, q, k) and _is_left_to_torch(processor))
    is_ours = is_ours and masks_keys and not (context and context.ring_degree > 1)
    if is_rehearsing() and (context or not is_ours):  # other libraries' attention may count its calls
        out = torch.empty_like(q)
    elif not is_ours:
        out = dispatch_attention_fn(q, k, v, attn_mask=mask, backend=backend, parallel_config=parallel)
    elif context:

        def own(_: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *args: Any, **kwargs: Any) -> Tensor:
            return _own_attention(precision, q, k, v, mask)

        out = _templated_context_parallel_attention(
            q, k, v, mask, forward_op=own, backward_op=None, _parallel_config=parallel
        )
    elif "quantize" in store:
        return _own_attention(precision, q, k, v, mask, **store)
    else:
        return _own_attention(precision, q, k, v, mask, out=store["out"].view(q.shape) if store else None).flatten(2)
    return epilogue(out.flatten(2, 3).to(q.dtype), **store)


def _own_attention(precision: str, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **store: Any) -> Any:
    key_mask = None if mask is None else mask[:, 0, 0].expand(len(k), -1)
    return attention(q, k.to(q.dtype), v.to(q.dtype), precision=precision, key_mask=key_mask, **store)


def attend_and_project(attn: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    return project_out(attn, attend(attn, q, k, v, mask, **feeding_from_heads(q, attn.to_out[0])))


def project_out(attn: Any, attended: Activations) -> Tensor:
    layer, dropout = attn.to_out
    out = project(layer, attended)
    return out if _is_idle(dropout) else dropout(out)


def _is_idle(dropout: Any) -> bool:
    return is_bare(dropout, nn.Dropout) and not (dropout.training and dropout.p)


def _activation_of(module: Any) -> dict[str, Any]:
    if isinstance(module, SwiGLU):
        return {"activation": "swiglu", "up_first": True}
    return {"activation": "gelu_tanh" if module.approximate == "tanh" else "gelu"}


def feed_forward(ff: Any) -> MLP:
    if not is_bare(ff, FeedForward) or len(ff.net) != 3:
        return MLP(ff)
    first, dropout, down = ff.net
    known = is_bare(first, GELU) or (is_bare(first, SwiGLU) and is_bare(first.activation, nn.SiLU))
    return MLP(ff, (first.proj,), down, **_activation_of(first)) if known and _is_idle(dropout) else MLP(ff)


def _activated(self: Any, hidden_states: Tensor) -> Tensor:
    return project(self.proj, hidden_states, **_activation_of(self))


def _final_norm(self: Any, x: Tensor, conditioning_embedding: Tensor) -> Tensor:
    scale, shift = self.linear(self.silu(conditioning_embedding).to(x.dtype))[:, None].chunk(2, -1)
    return Stream(x).normed(self.norm, scale, shift)


FUSIONS = {
    GELU: Fusion(_activated, "projection + GELU"),
    SwiGLU: Fusion(_activated, "projection + SwiGLU", needs(activation=nn.SiLU)),
    AdaLayerNormContinuous: Fusion(_final_norm, "norm + modulation", needs("norm")),
}
BLOCK = "norms + modulation + gated residuals"
