"""Row selection, for modulation and for rotary positions."""

import torch
from torch import Tensor

from interfuse.backends.layout import segment_triples


def safe_index(name: str, index: Tensor, count: int) -> tuple[Tensor, Tensor | None]:
    """An index that stays inside a table of `count` rows, and on a GPU the mask of tokens whose own index did not."""
    index = index.long()
    bad = (index < 0) | (index >= count)
    if index.device.type != "cpu":
        return index.masked_fill(bad, 0), bad
    if bad.any():
        raise IndexError(f"{name} must lie in [0, {count}), got {index[bad][0].item()}")
    return index, None


def segment_index(segments: tuple[int, ...], device: torch.device) -> Tensor:
    # Filled on the device: a copy from the host would not be allowed in a CUDA graph.
    runs = [torch.full((stop - start,), row, device=device) for start, stop, row in segment_triples(segments)]
    return torch.cat(runs)


def gather_rows(table: Tensor, index: Tensor, bad: Tensor | None) -> Tensor:
    """Pick from [R, D] or [R, B, D] by an index [S] or [B, S]. The `bad` tokens get NaN."""
    if table.dim() == 2 or table.shape[1] == 1:
        picked = table.flatten(1)[index]
    else:
        picked = table[index, torch.arange(table.shape[1], device=table.device)[:, None]]
    return picked if bad is None else picked.masked_fill(bad[..., None], torch.nan)
