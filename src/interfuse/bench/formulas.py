"""Each op as model code writes it. These are the eager and compiled contenders and, given float64, the exact result."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Segments = list[tuple[int, int, int]]


def rotate(x: Tensor, cos: Tensor, sin: Tensor, pairing: str) -> Tensor:
    width = 2 * cos.shape[-1]
    part = x[..., :width].to(torch.promote_types(x.dtype, torch.float32))
    if pairing == "interleaved":
        a, b = part.unflatten(-1, (-1, 2)).unbind(-1)
        part = torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2)
    else:
        a, b = part.chunk(2, -1)
        part = torch.cat((a * cos - b * sin, a * sin + b * cos), -1)
    return part.to(x.dtype) if width == x.shape[-1] else torch.cat((part.to(x.dtype), x[..., width:]), -1)


def rotate_full_width(x: Tensor, cos: Tensor, sin: Tensor, pairing: str) -> Tensor:
    """As diffusers and transformers write it, with tables that hold each value twice."""
    width = cos.shape[-1]
    part = x[..., :width].to(torch.promote_types(x.dtype, torch.float32))
    if pairing == "interleaved":
        a, b = part.unflatten(-1, (-1, 2)).unbind(-1)
        partner = torch.stack((-b, a), -1).flatten(-2)
    else:
        a, b = part.chunk(2, -1)
        partner = torch.cat((-b, a), -1)
    part = (part * cos + partner * sin).to(x.dtype)
    return part if width == x.shape[-1] else torch.cat((part, x[..., width:]), -1)


def repeated(table: Tensor, pairing: str) -> Tensor:
    return table.repeat_interleave(2, -1) if pairing == "interleaved" else torch.cat((table, table), -1)


def head_norm(x: Tensor, weight: Tensor) -> Tensor:
    """Per head, or across heads if the weight is that wide."""
    rows = x if len(weight) == x.shape[-1] else x.flatten(2)
    return F.rms_norm(rows, weight.shape, weight, 1e-6).reshape(x.shape)


def normalize(x: Tensor, weight: Tensor | None) -> Tensor:
    """LayerNorm without a weight, RMSNorm with one."""
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) if weight is None else F.rms_norm(x, x.shape[-1:], weight, 1e-6)


def modulate(h: Tensor, scale: Tensor, shift: Tensor, rows: Tensor | Segments) -> Tensor:
    if isinstance(rows, Tensor):
        return h * (1 + scale[rows]) + shift[rows]
    return torch.cat([h[:, start:stop] * (1 + scale[row]) + shift[row] for start, stop, row in rows], 1)


def add_gated(x: Tensor, branch: Tensor, gate: Tensor, rows: Tensor | Segments) -> Tensor:
    if isinstance(rows, Tensor):
        return x + gate[rows] * branch
    return x + torch.cat([gate[row] * branch[:, start:stop] for start, stop, row in rows], 1)


def activate(x: Tensor, up: Tensor | None, kind: str) -> Tensor:
    y = F.silu(x) if kind == "silu" else F.gelu(x, approximate="tanh")
    return y if up is None else y * up


def quantize_rows(x: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """Codes and a scale per row, in "fp8" or "int8"."""
    largest = 448 if format == "fp8" else 127
    scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / largest
    scaled = (x.float() / scales).clamp(-largest, largest)
    return scaled.to(torch.float8_e4m3fn) if format == "fp8" else scaled.round().to(torch.int8), scales


def as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, (list, tuple)) else [results]
