"""Tensors as kernels see them, and the walk over a thread's share of their tokens."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from interfuse.backends.cpu.memory import Fixed, Row
from interfuse.backends.cpu.vectors import Value, dot, loop, maximum, minimum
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


class Thread(NamedTuple):
    number: Value
    team: Value  # how many there are

    def runs(self, outer: Any, inner: Any, grain: int = 1) -> Iterator[tuple[Value, Value, Value]]:
        """This thread's share of a grid: each outer index, with the start and stop of its inner ones."""
        grains = (inner + grain - 1) // grain
        first, last = (outer * grains * number // self.team for number in (self.number, self.number + 1))
        for index in loop(first // grains, (last + grains - 1) // grains):
            before = index * grains
            yield index, maximum(first - before, 0) * grain, minimum((last - before) * grain, inner)

    def tokens(self, sizes: Sequence[Value]) -> Iterator[tuple[Coordinates, Value]]:
        """The coordinates and the number of each of this thread's tokens."""
        count = sizes[0]
        for size in sizes[1:-1]:
            count = count * size
        for outer, start, stop in self.runs(count, sizes[-1]):
            leading: Coordinates = (outer,)
            for size in reversed(sizes[1:-1]):
                leading = (leading[0] // size, leading[0] % size, *leading[1:])
            for token in loop(start, stop):
                yield (*leading, token), outer * sizes[-1] + token
