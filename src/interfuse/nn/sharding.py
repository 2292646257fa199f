"""Cutting a linear layer, plain or quantized, for tensor parallelism."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from interfuse.formats import FORMATS
from interfuse.formats.swizzle import swizzle, unswizzle
from interfuse.nn.bare import is_bare
from interfuse.nn.linear import Linear
from interfuse.ops.quantized import Quantized


def check_cuttable(name: str, layer: nn.Module) -> None:
    if not is_bare(layer, nn.Linear) and not is_bare(layer, Linear):
        raise ValueError(f"{name} is hooked, or wrapped by a LoRA or another library, so it cannot be cut")


def column_step(layer: nn.Module) -> int:
    """The columns that share a scale or a rotation, and so must stay together."""
    return max(1, FORMATS[layer.format].block, FORMATS[layer.format].rotation) if isinstance(layer, Linear) else 1


def _share(size: int, rank: int, ranks: int, start: int = 0) -> slice:
    return slice(start + size // ranks * rank, start + size // ranks * (rank + 1))


def keep_rows(layer: Any, rank: int, ranks: int, halves: bool = False) -> nn.Linear:
    """One rank's outputs. With `halves` it gets the same share of each half, as SwiGLU needs."""
    size = layer.out_features // (1 + halves)
    shares = [_share(size, rank, ranks, start) for start in range(0, layer.out_features, size)]
    return _cut(layer, shares, slice(0, layer.in_features))


def keep_columns(layer: Any, rank: int, ranks: int) -> nn.Linear:
    """One rank's inputs. The ranks' results add up to the layer's, which must have no bias."""
    return _cut(layer, [slice(0, layer.out_features)], _share(layer.in_features, rank, ranks))


def _cut(layer: Any, rows: Sequence[slice], columns: slice) -> nn.Linear:
    def taken(tensor: Tensor, step: int | None = None) -> Tensor:
        """A copy, so that the whole can be freed. A column of `tensor` stands for `step` of the weight's."""
        own = (
            ...
            if step is None or columns.stop - columns.start == layer.in_features
            else slice(columns.start // step, columns.stop // step)
        )
        return torch.cat([tensor.detach()[share, own] for share in rows])

    bias = None if layer.bias is None else taken(layer.bias)
    shape = sum(share.stop - share.start for share in rows), columns.stop - columns.start
    if not isinstance(layer, Linear):
        cut = nn.Linear(shape[1], shape[0], bias=False, device="meta")
        cut.weight = nn.Parameter(taken(layer.weight, 1), requires_grad=False)
        cut.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))
        return cut
    weight: Quantized = layer.weight
    format, scales = FORMATS[weight.format], weight.scales
    if scales is not None:
        scales = taken(unswizzle(scales) if format.swizzled else scales, format.block or None)
        scales = swizzle(scales) if format.swizzled else scales
    codes = taken(weight.codes, 2 if format.element == "e2m1" else 1)
    return Linear(replace(weight, shape=shape, codes=codes, scales=scales), bias, layer.input_scale, layer.weight_only)
