"""Quantized layers that read one input, as one matmul.

Each layer keeps its own tensors, so that state dicts, LoRA and offloading see nothing new, but these lie one after
another in memory. Whatever moves them apart, as `.to()` does, only leaves the layers to run one by one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from interfuse.formats import FORMATS
from interfuse.nn.bare import is_bare
from interfuse.nn.linear import Linear
from interfuse.ops.linear import linear
from interfuse.ops.quantized import Quantized


class Stack(NamedTuple):
    """Stands in for some layers, with their outputs side by side, or for some of one layer's outputs."""

    weight: Any
    bias: Tensor | None
    out_features: int

    def forward(self, x: Any, **stages: Any) -> Tensor:
        return linear(x, self.weight, None if self.bias is None else self.bias.to(x.dtype), **stages)


def some_rows(layer: Any, start: int, length: int) -> Stack:
    bias = None if layer.bias is None else layer.bias.narrow(0, start, length)
    return Stack(layer.weight.narrow(0, start, length), bias, length)


def _parts(layers: Sequence[Any]) -> list[list[Any]] | None:
    """The layers' codes, scales and any biases, if one layer could hold them all."""
    first = layers[0]
    for layer in layers:
        if not is_bare(layer, Linear) or layer.weight_only:
            return None
        if (layer.format, layer.in_features) != (first.format, first.in_features):
            return None
    if FORMATS[first.format].swizzled or FORMATS[first.format].tensor_range:
        return None
    biases = [layer._parameters["bias"] for layer in layers if layer._parameters["bias"] is not None]
    parts = [[layer._parameters["codes"] for layer in layers], [layer._buffers["scales"] for layer in layers]]
    return parts if not biases else [*parts, biases] if len(biases) == len(layers) else None


def _as_one(tensors: Sequence[Tensor]) -> Tensor | None:
    first, rows = tensors[0], 0
    storage, steps, start = first.untyped_storage(), first.stride(), first.storage_offset()
    for tensor in tensors:
        if tensor.untyped_storage() is not storage or tensor.storage_offset() != start + rows * steps[0]:
            return None
        rows += tensor.shape[0]
    return first.as_strided((rows, *first.shape[1:]), steps)


def stack(layers: Sequence[nn.Module]) -> None:
    """Move the layers' tensors together, if they can be."""
    for tensors in _parts(layers) or ():
        if len({(tensor.device, tensor.dtype) for tensor in tensors}) == 1 and _as_one(tensors) is None:
            for tensor, part in zip(tensors, torch.cat(tensors).split([len(t) for t in tensors]), strict=True):
                tensor.data = part


def together(layers: Sequence[Any]) -> Sequence[Any]:
    """One `Stack` if the layers lie together, or else the layers."""
    if len(layers) < 2 or type(layers[0]) is not Linear or torch.compiler.is_compiling():
        return layers
    wholes: list[Any] = [_as_one(tensors) for tensors in _parts(layers) or ()]
    if not wholes or any(whole is None for whole in wholes):
        return layers
    codes, scales, bias = wholes[0], wholes[1], wholes[2] if len(wholes) == 3 else None
    weight = Quantized(layers[0].format, tuple(codes.shape), layers[0].compute_dtype, codes, scales)
    return (Stack(weight, bias, len(codes)),)
