"""RMSNorm and rotary embedding of q and k."""

import torch
import torch.nn.functional as F
from torch import Tensor

from interfuse.backends.layout import table_view
from interfuse.backends.reference import planner
from interfuse.backends.reference.rows import safe_index


def _token_rows(table: Tensor, positions: Tensor | None, tokens: int) -> Tensor:
    """Each token's row of a [B, P, H, r/2] table, in fp32."""
    if positions is None:
        return table[:, :tokens].float()
    return table[torch.arange(len(table), device=table.device)[:, None], positions].float()


def _rotate(x: Tensor, entries: list[Tensor], pairing: str) -> Tensor:
    m00, m01, m10, m11 = entries
    width = 2 * m00.shape[-1]
    a, b = x[..., :width].chunk(2, -1) if pairing == "half" else (x[..., 0:width:2], x[..., 1:width:2])
    turned = torch.stack((a * m00 + b * m01, a * m10 + b * m11), -1 if pairing == "interleaved" else -2).flatten(-2)
    return turned if width == x.shape[-1] else torch.cat((turned, x[..., width:]), -1)


def rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    matrices: Tensor | None,
    positions: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    pairing: str,
    norm: str | None,
    weight_offset: float,
    eps: float,
) -> tuple[Tensor, Tensor | None]:
    entries = [table_view(table) for table in (cos, sin) if table is not None]
    if matrices is not None:
        entries = list(table_view(matrices, trailing=3).flatten(-2).unbind(-1))
    bad = None
    if positions is not None:
        positions, bad = safe_index("positions", positions, entries[0].shape[1])
    entries = [_token_rows(table, positions, q.shape[1]) for table in entries]
    if matrices is None and entries:
        entries = [entries[0], -entries[1], entries[1], entries[0]]

    def transform(x: Tensor, weight: Tensor | None) -> Tensor:
        x = x.float()
        if norm is not None:
            shape = x.shape[-2:] if norm == "across_heads" else x.shape[-1:]
            x = F.rms_norm(x, shape, None if weight is None else weight.float().view(shape) + weight_offset, eps)
        if entries:
            x = _rotate(x, entries, pairing)
        return x if bad is None else x.masked_fill(bad[..., None, None], torch.nan)

    return transform(q, q_weight), None if k is None else transform(k, k_weight)


plan = planner(rope, inputs=8, outputs=2)
