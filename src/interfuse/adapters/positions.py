"""The rotary table of Flux and its kin, from positions along several axes.

Stock code takes fourteen launches for each axis, at the start of a step, when the GPU has nothing else to do.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from interfuse.adapters.patching import Fusion


@cache
def _channels(theta: float, widths: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """The axis and the frequency of each."""
    axes = [axis for axis, width in enumerate(widths) for _ in range(width)]
    frequencies = [1 / theta ** (channel // 2 * 2 / width) for width in widths for channel in range(width)]
    with torch.inference_mode(False):
        return torch.tensor(axes, device=device), torch.tensor(frequencies, dtype=torch.float64, device=device)


def _table(self: Any, ids: Tensor) -> Any:
    if torch.compiler.is_compiling() or ids.shape[1:] != (len(self.axes_dim),):
        return NotImplemented
    if not (ids.is_cpu or (ids.is_cuda and not torch.cuda.is_current_stream_capturing())):
        return NotImplemented
    axes, frequencies = _channels(self.theta, tuple(self.axes_dim), ids.device)
    angles = ids.float().index_select(1, axes) * frequencies
    return angles.cos().float(), angles.sin().float()


FUSION = Fusion(_table, "all axes at once")
