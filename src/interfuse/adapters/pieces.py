"""Parts of blocks that model families share.

A piece reaches into a child module only while that child is bare. Otherwise it calls the child, so that LoRA,
offloading and foreign quantization keep working.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from interfuse.adapters.patching import is_bare
from interfuse.ops.linear import epilogue, linear


def not_bare(parent: nn.Module, cls: type, *names: str) -> str | None:
    """An obstacle: the first of the named children that is hooked or replaced."""
    for name in names:
        if not is_bare(getattr(parent, name), cls):
            return f"{name} is hooked or replaced"
    return None


def norm_options(norm: Any) -> dict[str, Any]:
    """The keywords that make `adaln` do the work of a bare LayerNorm or RMSNorm of torch's."""
    if isinstance(norm, nn.LayerNorm):
        return {"norm": "layer", "weight": norm.weight, "bias": norm.bias, "eps": norm.eps}
    return {"norm": "rms", "weight": norm.weight, "eps": norm.eps}


def _is_direct(layer: Any, x: Tensor) -> bool:
    """Whether a layer's weights can be multiplied with x as they are."""
    if not is_bare(layer, nn.Linear) or layer.weight.dtype != x.dtype:
        return False
    device = x.device.type
    return not torch.is_autocast_enabled(device) or torch.get_autocast_dtype(device) == x.dtype


def project(layer: Any, x: Tensor, **stages: Any) -> Tensor:
    """`layer(x)`, followed by the given stages of `linear`."""
    if _is_direct(layer, x):
        return linear(x, layer.weight, layer.bias, **stages)
    return epilogue(layer(x), **stages)


def project_streams(layers: Sequence[Any], streams: Sequence[Tensor]) -> Tensor:
    """Each stream through its own layer, written straight into one sequence."""
    if not all(_is_direct(layer, x) for layer, x in zip(layers, streams, strict=True)):
        return torch.cat([layer(x) for layer, x in zip(layers, streams, strict=True)], 1)
    joint, parts = joint_sequence(streams, layers[0].weight.shape[0])
    for layer, x, part in zip(layers, streams, parts, strict=True):
        linear(x, layer.weight, layer.bias, out=part)
    return joint


def project_joined(layer: Any, first: Tensor, second: Tensor) -> Tensor:
    """`layer(cat([first, second], -1))` as two matmuls into one result, so that nothing is copied."""
    if not _is_direct(layer, first) or second.dtype != first.dtype:
        return layer(torch.cat([first, second], -1))
    left, right = layer.weight.split([first.shape[-1], second.shape[-1]], 1)
    out = F.linear(first.flatten(0, -2), left, layer.bias).addmm_(second.flatten(0, -2), right.T)
    return out.unflatten(0, first.shape[:-1])


def split_streams(joint: Tensor, streams: Sequence[Tensor]) -> list[Tensor]:
    """Views of a joint sequence, as long as `streams` are. Unlike those of `split`, they may be written."""
    parts, start = [], 0
    for x in streams:
        parts.append(joint[:, start : start + x.shape[1]])
        start += x.shape[1]
    return parts


def joint_sequence(streams: Sequence[Tensor], width: int) -> tuple[Tensor, list[Tensor]]:
    """An empty sequence with room for all streams, and each one's part of it."""
    joint = streams[0].new_empty(streams[0].shape[0], sum([x.shape[1] for x in streams]), width)
    return joint, split_streams(joint, streams)
