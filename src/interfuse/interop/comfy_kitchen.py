"""comfy-kitchen's RoPE and AdaLN calls, and `register`, which makes an installed comfy-kitchen use them.

A table is `[..., d/2, 2, 2]` and broadcasts against x, which is `[B, H, S, d]` or `[B, S, H, d]`. Its matrices need not
be rotations. A name that ends in an underscore works in place.
"""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from interfuse import backends
from interfuse.ops import adaln as adaln_ops
from interfuse.ops import rope as rope_ops
from interfuse.ops.checks import FLOATS, broadcasts
from interfuse.ops.rope_table import RopeTable


def _turn(
    q: Tensor, k: Tensor | None, freqs: Tensor, pairing: str, in_place: bool,
    norm: tuple[Any, Any, float] | None = None, rot_dim: int = 0,
) -> tuple[Tensor, Any]:  # fmt: skip
    """Find the token axis, and call `rope`, or `rms_rope` with the two weights and the eps in `norm`."""
    if not 2 <= q.dim() <= 4 or not 3 <= freqs.dim() <= q.dim() + 2 or 2 * freqs.shape[-3] != (rot_dim or q.shape[-1]):
        raise ValueError(
            f"x must have 2 to 4 axes and freqs_cis one 2x2 matrix for each pair that turns, "
            f"got {tuple(q.shape)} and {tuple(freqs.shape)}"
        )
    table = freqs[(None,) * (6 - freqs.dim())] if freqs.dim() < 6 else freqs
    xs = [x if x is None or x.dim() == 4 else x[(None,) * (4 - x.dim())] for x in (q, k)]
    shape, k_shape = xs[0].shape, xs[k is not None].shape  # type: ignore[union-attr]
    heads_first = q.dim() < 4 or table.shape[2] > table.shape[1] or (table.shape[1] == 1 and shape[1] != k_shape[1])
    if k is not None and (shape[0], shape[1 + heads_first], q.dim()) != (k_shape[0], k_shape[1 + heads_first], k.dim()):
        k_norm = norm and (norm[1], None, norm[2])
        return tuple(_turn(x, None, freqs, pairing, in_place, n, rot_dim)[0] for x, n in ((q, norm), (k, k_norm)))  # type: ignore[return-value]
    if heads_first:
        if pairing == "interleaved" and q.dim() == 4 and 1 < shape[2] < table.shape[2]:
            table = table[:, :, : shape[2]]
        table, xs = table.transpose(1, 2), [x if x is None else x.transpose(1, 2) for x in xs]
    a: Any = xs[0]
    options: dict[str, Any] = {"pairing": pairing, "out": xs if in_place else None}
    if norm is None:
        outs = rope_ops.rope(a, xs[1], RopeTable.from_matrices(table), **options)
    else:
        outs = rope_ops.rms_rope(a, xs[1], RopeTable.from_matrices(table), norm[0], norm[1], eps=norm[2], **options)
    if in_place or not heads_first:
        return (q, k) if in_place else outs
    return tuple(x if x is None else x.transpose(1, 2)[(0,) * (4 - q.dim())] for x in outs)  # type: ignore[return-value]


def _family(pairing: str, in_place: bool) -> tuple[Callable[..., Any], ...]:
    def apply_rope(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
        return _turn(xq, xk, freqs_cis, pairing, in_place)

    def apply_rope1(x: Tensor, freqs_cis: Tensor) -> Tensor:
        return _turn(x, None, freqs_cis, pairing, in_place)[0]

    def rms_rope(
        q: Tensor, k: Tensor, freqs_cis: Tensor, q_scale: Tensor, k_scale: Tensor | None = None, epsilon: float = 1e-6,
        rot_dim: int = 0,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        norm = q_scale, q_scale if k_scale is None else k_scale, epsilon
        return _turn(q, k, freqs_cis, pairing, in_place, norm, rot_dim)

    def rms_rope1(x: Tensor, freqs_cis: Tensor, scale: Tensor, epsilon: float = 1e-6) -> Tensor:
        return _turn(x, None, freqs_cis, pairing, in_place, (scale, None, epsilon))[0]

    return apply_rope, apply_rope1, rms_rope, rms_rope1


apply_rope, apply_rope1, rms_rope, rms_rope1 = _family("interleaved", False)
apply_rope_, apply_rope1_, rms_rope_, rms_rope1_ = _family("interleaved", True)
apply_rope_split_half, apply_rope_split_half1, rms_rope_split_half, rms_rope_split_half1 = _family("half", False)
apply_rope_split_half_, apply_rope_split_half1_, rms_rope_split_half_, rms_rope_split_half1_ = _family("half", True)


def _like(x: Tensor) -> Tensor | None:
    """comfy-kitchen promises torch.compile a result with the strides of x."""
    return None if x.is_contiguous() else torch.empty_like(x)


def adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float = 1e-6) -> Tensor:
    return adaln_ops.adaln(x, scale, shift, eps=eps, out=_like(x))


def rms_adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float = 1e-6) -> Tensor:
    return adaln_ops.adaln(x, scale, shift, norm="rms", eps=eps, out=_like(x))


def rms_gated_residual(
    activation: Tensor, norm_weight: Tensor, residual: Tensor, gate: Tensor, eps: float = 1e-5
) -> Tensor:
    return adaln_ops.gated_residual(residual, activation, gate, branch_norm="rms", branch_weight=norm_weight, eps=eps)


def _two_segments(x: Tensor, split: int) -> list[tuple[int, int, int]]:
    if x.dim() != 3 or not 0 <= split <= x.shape[1]:
        raise ValueError(f"x must be [B, L, D] and split lie in [0, L], got {tuple(x.shape)} and {split}")
    return [(0, split, 0), (split, x.shape[1], 1)]


def adaln_segmented(
    x: Tensor, scale: Tensor, shift: Tensor, split: int, eps: float = 1e-6, rms_weight: Tensor | None = None,
    rms_weight_offset: float = 0.0,
) -> Tensor:  # fmt: skip
    """Tokens before `split` use row 0 of scale and shift, `[2, B or 1, D]`, and the rest row 1.

    The norm is a LayerNorm with no weight, or an RMSNorm if `rms_weight` is given.
    """
    norm, rows = "layer" if rms_weight is None else "rms", _two_segments(x, split)
    return adaln_ops.adaln(
        x, scale, shift, norm=norm, weight=rms_weight, weight_offset=rms_weight_offset, eps=eps, rows=rows
    )


def gated_residual_segmented(x: Tensor, branch: Tensor, gate: Tensor, split: int) -> Tensor:
    return adaln_ops.gated_residual(x, branch, gate, rows=_two_segments(x, split))


def _serves(arguments: Mapping[str, Any]) -> bool:
    """Whether a call is one for our kernels. comfy-kitchen's other back ends take the rest."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    x, freqs = next(iter(tensors.values())), tensors.get("freqs_cis")
    if backends.choose(x.device) == "reference":
        return False
    for tensor in tensors.values():
        if tensor.dtype not in FLOATS or (tensor.requires_grad and torch.is_grad_enabled()):
            return False
    if freqs is not None:
        return 2 <= x.dim() <= 4 and 3 <= freqs.dim() <= x.dim() + 2 and freqs.shape[-3] > 1
    x = tensors.get("residual", x)
    return x.dim() > 0 and all(broadcasts(tensor.shape, x.shape) for tensor in tensors.values())


def register() -> None:
    """Make interfuse the first back end of the installed comfy-kitchen, and so of ComfyUI."""
    constraints, registry = import_module("comfy_kitchen.constraints"), import_module("comfy_kitchen").registry
    served, refused = constraints.ValidationResult.ok(), constraints.ValidationResult.fail("x", "not for interfuse")
    accepts = constraints.FunctionConstraints(call_rules=(lambda arguments: served if _serves(arguments) else refused,))
    module = sys.modules[__name__]
    names = [name for name in vars(module) if name.startswith(("apply_rope", "rms_")) or name == "adaln"]
    registry.register("interfuse", module, dict.fromkeys(names, accepts))
    registry.set_priority(["interfuse", *(name for name in registry.selection_state()[0] if name != "interfuse")])
