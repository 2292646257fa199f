"""Parts of blocks that diffusers' models share."""

from typing import Any

from diffusers.models.activations import GELU, SwiGLU
from diffusers.models.attention import FeedForward
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor, nn

from interfuse.adapters.patching import Fusion, is_bare
from interfuse.adapters.pieces import not_bare, project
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


def split_heads(attn: Any, projections: Any) -> list[Tensor]:
    """The head count comes from the width, which tensor parallelism changes."""
    return [x.unflatten(-1, (-1, attn.head_dim)) for x in projections]


def project_qkv(attn: Any, x: Tensor) -> list[Tensor]:
    if attn.fused_projections:
        return split_heads(attn, attn.to_qkv(x).chunk(3, -1))
    return split_heads(attn, (attn.to_q(x), attn.to_k(x), attn.to_v(x)))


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


def add_feed_forward(x: Tensor, ff: Any, h: Tensor, gate: Tensor | None, **options: Any) -> Tensor:
    """`gated_residual(x, ff(h), gate)`, with the residual offered to the last matmul."""
    if not is_bare(ff, FeedForward) or len(ff.net) != 3:
        return gated_residual(x, ff(h), gate, **options)
    activation, dropout, down = ff.net
    return project(down, dropout(activation(h)), residual=x, gate=gate, **options)


def _gelu(self: Any, hidden_states: Tensor) -> Tensor:
    return project(self.proj, hidden_states, activation="gelu_tanh" if self.approximate == "tanh" else "gelu")


def _swiglu(self: Any, hidden_states: Tensor) -> Tensor:
    return project(self.proj, hidden_states, activation="swiglu", up_first=True)


FEED_FORWARD = {
    GELU: Fusion(_gelu, "projection + GELU"),
    SwiGLU: Fusion(_swiglu, "projection + SwiGLU", lambda module: not_bare(module, nn.SiLU, "activation")),
}
