"""Tensors as kernels see them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from interfuse.backends.cpu.memory import Fixed, Row
from interfuse.backends.cpu.vectors import dot
from interfuse.backends.layout import Ints, broadcast_strides, merge_axes

Coordinates = tuple[Any, ...]

LANES = 32  # of the row kernels' vectors: enough registers that a sum's additions do not wait for each other


class Operand(NamedTuple):
    pointer: Any  # a tensor while planning
    dtype: torch.dtype
    strides: tuple[Any, ...]  # of the leading axes
    step: Any  # from column to column

    def at(self, *coordinates: Any) -> Row:
        """Coordinates past those of its own axes are ignored."""
        return Row(self.pointer, self.dtype, self.step).moved(dot(self.strides, coordinates))

    def after(self, *coordinates: Any) -> Row:
        """The next token's row, to prefetch. It need not exist."""
        return self.at(*coordinates[:-1], coordinates[-1] + 1)

    def along(self, axis: int, *coordinates: Any) -> Operand:
        """The rows along one axis, from a starting point."""
        return self._replace(pointer=self.at(*coordinates).pointer, strides=(self.strides[axis],))


def operand(tensor: Tensor | None, strides: Sequence[int] | None = None) -> Any:
    """By default with the tensor's own strides. The last one is the step."""
    if tensor is None:
        return None
    *leading, step = broadcast_strides(tensor, max(tensor.dim(), 1)) if strides is None else strides
    return Operand(tensor, tensor.dtype, tuple(leading), Fixed(step) if step in (0, 1, 2, 4) else step)


def token_layout(shape: Sequence[int], tensors: Mapping[str, Tensor | None]) -> tuple[Ints, dict[str, Any]]:
    """As few token axes as describe all of the tensors, which broadcast to `shape`, and their operands."""
    given = {name: broadcast_strides(t, len(shape)) for name, t in tensors.items() if t is not None}
    sizes, merged = merge_axes(shape[:-1], list(given.values()))
    strides = {name: (*leading, own[-1]) for (name, own), leading in zip(given.items(), merged, strict=True)}
    return sizes, {name: operand(tensor, strides.get(name)) for name, tensor in tensors.items()}
