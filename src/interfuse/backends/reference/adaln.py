"""Residual, norm and modulation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from interfuse.backends.reference import planner
from interfuse.backends.reference.codes import encode
from interfuse.backends.reference.rows import gather_rows, safe_index, segment_index


def _normalize(h: Tensor, norm: str | None, weight: Tensor | None, weight_offset: float, eps: float) -> Tensor:
    if norm == "layer":
        h = F.layer_norm(h, h.shape[-1:], eps=eps)
    elif norm == "rms":
        h = F.rms_norm(h, h.shape[-1:], eps=eps)
    return h if weight is None else h * (weight.float() + weight_offset)


def adaln(
    x: Tensor,
    branch: Tensor | None,
    branch_weight: Tensor | None,
    gate: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    index: Tensor | None,
    tensor_scale: Tensor | None,
    segments: tuple[int, ...] | None,
    branch_norm: str | None,
    saturate: bool,
    modulates: bool,
    norm: str | None,
    weight_offset: float,
    eps: float,
    format: str | None,
) -> tuple[Tensor | None, ...]:
    h = x.float()
    if segments is not None:
        index = segment_index(segments, x.device)
    if index is not None:
        row_count = next(len(table) for table in (gate, scale, shift) if table is not None)
        index, bad = safe_index("rows", index, row_count)
        gate, scale, shift = (t if t is None else gather_rows(t, index, bad) for t in (gate, scale, shift))

    residual = None
    if branch is not None:
        update = _normalize(branch.float(), branch_norm, branch_weight, weight_offset, eps)
        h = h + update if gate is None else torch.addcmul(h, gate.float(), update)
        if saturate:
            h = h.clamp(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max)
        residual = h.to(x.dtype)
        if not modulates:
            return residual, None, None
        h = residual.float()

    h = _normalize(h, norm, weight, weight_offset, eps)
    if bias is not None:
        h = h + bias.float()
    if scale is not None:
        h = h * (1 + scale.float())
    if shift is not None:
        h = h + shift.float()
    return residual, *encode(h, x.dtype, format, tensor_scale)


plan = planner(adaln, inputs=10, outputs=3)
