"""Parts of blocks that diffusers' models share."""

from typing import Any

import torch
from diffusers.models.activations import GELU, SwiGLU
from diffusers.models.attention import FeedForward
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor, nn

from interfuse.adapters.patching import Fusion, is_bare
from interfuse.adapters.pieces import Activations, feeding, not_bare, project, project_for
from interfuse.ops.adaln import gated_residual
from interfuse.ops.rope import rms_rope
from interfuse.ops.rope_table import RopeTable


def attention_obstacle(attn: Any, processor: type, *norms: tuple[str, str]) -> str | None:
    """`norms` names each pair of q and k norms."""
    if type(attn.processor) is not processor:
        return f"its processor is {type(attn.processor).__name__}"
    for q_name, k_name in norms:
        if obstacle := not_bare(attn, nn.RMSNorm, q_name, k_name):
            return obstacle
        if getattr(attn, q_name).eps is None or getattr(attn, q_name).eps != getattr(attn, k_name).eps:
            return f"{q_name} and {k_name} do not share one eps"
    return None


def split_heads(attn: Any, projections: list[Tensor]) -> list[Tensor]:
    """q, k and v from one projection or three. Heads are counted from the width, which tensor parallelism changes."""
    parts = projections[0].chunk(3, -1) if len(projections) == 1 else projections
    return [torch.unflatten(x, -1, (-1, attn.head_dim)) for x in parts]


def project_qkv(attn: Any, x: Activations) -> list[Tensor]:
    return split_heads(attn, [project(layer, x) for layer in qkv_layers(attn)])


def qkv_layers(attn: Any, text: bool = False) -> list[nn.Module]:
    """One fused layer or three, of the main stream or of the added one."""
    if attn.fused_projections:
        return [attn.to_added_qkv if text else attn.to_qkv]
    return [attn.add_q_proj, attn.add_k_proj, attn.add_v_proj] if text else [attn.to_q, attn.to_k, attn.to_v]


def feeding_attention(
    dtype: torch.dtype, attn: Any, cls: Any, *others: nn.Module, text: bool = False
) -> dict[str, Any]:
    """`feeding` for an attention's projections, if nothing but they will see its input."""
    if not is_bare(attn, cls) or type(attn.processor) is not cls._default_processor_cls:
        return {}
    return feeding(dtype, *qkv_layers(attn, text), *others)


def norm_and_rotate(
    norm_q: Any, norm_k: Any, q: Tensor, k: Tensor, rotary: Any, pairing: str, in_place: bool = False
) -> tuple[Tensor, Tensor]:
    """`rotary` is None, or cos and sin `[S, r]` with each value twice."""
    table = None if rotary is None else RopeTable.from_repeated(rotary[0].to(q.device), rotary[1].to(q.device), pairing)
    out = (q, k) if in_place else None
    return rms_rope(q, k, table, norm_q.weight, norm_k.weight, eps=norm_q.eps, pairing=pairing, out=out)


def attend(attn: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Through diffusers' dispatcher, with the back end and parallelism that are set on the processor right now."""
    backend, parallel = attn.processor._attention_backend, attn.processor._parallel_config
    out = dispatch_attention_fn(q, k, v, attn_mask=mask, backend=backend, parallel_config=parallel)
    return out.flatten(2, 3).to(q.dtype)


def _activation_of(module: Any) -> dict[str, Any]:
    if isinstance(module, SwiGLU):
        return {"activation": "swiglu", "up_first": True}
    return {"activation": "gelu_tanh" if module.approximate == "tanh" else "gelu"}


def _is_bare_feed_forward(ff: Any) -> bool:
    if not is_bare(ff, FeedForward) or len(ff.net) != 3:
        return False
    first, dropout, _ = ff.net
    known = is_bare(first, GELU) or (is_bare(first, SwiGLU) and is_bare(first.activation, nn.SiLU))
    return known and is_bare(dropout, nn.Dropout) and not (dropout.training and dropout.p)


def feeding_feed_forward(dtype: torch.dtype, ff: Any) -> dict[str, Any]:
    return feeding(dtype, ff.net[0].proj) if _is_bare_feed_forward(ff) else {}


def add_feed_forward(x: Tensor, ff: Any, h: Activations, gate: Tensor | None, **options: Any) -> Tensor:
    """`gated_residual(x, ff(h), gate)`, with the residual offered to the last matmul."""
    if not _is_bare_feed_forward(ff):
        return gated_residual(x, ff(h), gate, **options)
    first, _, down = ff.net
    return project(down, project_for(down, first.proj, h, **_activation_of(first)), residual=x, gate=gate, **options)


def _activated(self: Any, hidden_states: Tensor) -> Tensor:
    return project(self.proj, hidden_states, **_activation_of(self))


FEED_FORWARD = {
    GELU: Fusion(_activated, "projection + GELU"),
    SwiGLU: Fusion(_activated, "projection + SwiGLU", lambda module: not_bare(module, nn.SiLU, "activation")),
}
