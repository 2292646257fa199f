"""Refusing an `out` that shares memory with anything a kernel still has to read or write."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from interfuse.backends.layout import broadcast_strides


class Footprint(NamedTuple):
    """The bytes that a tensor covers, counted from its first element."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Footprint":
        size = tensor.element_size()
        return cls(tuple(tensor.shape), tuple(size * step for step in broadcast_strides(tensor, tensor.dim())), size)

    @property
    def span(self) -> int:
        return self.itemsize + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))

    def at(self, address: int) -> Any:
        """An array that is never read: NumPy only solves for common addresses."""
        interface = {
            "data": (address, True),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def overlaps_itself(self) -> bool:
        reach = self.itemsize
        for step, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and step < reach:
                return True
            reach += (size - 1) * step
        return False


def overlap_check(
    tensors: Sequence[Tensor | None], names: Sequence[str], written: Mapping[int, Sequence[str]]
) -> Callable[[tuple[int, ...]], None]:
    """A check of addresses, for calls with tensors laid out like these.

    `written` maps the position of each output that the caller gave to the names of the inputs it may be.
    """
    footprints = {slot: Footprint.of(t) for slot, t in enumerate(tensors) if t is not None and t.numel()}
    pairs = []
    for out in written.keys() & footprints.keys():
        if footprints[out].overlaps_itself():
            raise ValueError(f"{names[out]} must not overlap itself, got strides {tensors[out].stride()}")  # type: ignore[union-attr]
        for other in range(out):
            if other in footprints:
                in_place = names[other] in written[out] and footprints[other] == footprints[out]
                harmless = {0} if in_place else set()  # distances; slices of one packed buffer add theirs
                pairs.append((out, other, -footprints[out].span, footprints[other].span, harmless))

    @lru_cache(maxsize=8)  # the allocator hands out the same addresses again and again
    def check(addresses: tuple[int, ...]) -> None:
        for out, other, low, high, harmless in pairs:
            distance = addresses[out] - addresses[other]
            if low < distance < high and distance not in harmless:
                if np.shares_memory(footprints[out].at(addresses[out]), footprints[other].at(addresses[other])):
                    raise ValueError(
                        f"{names[out]} overlaps {names[other]}; it must be separate memory"
                        + "".join(f", or exactly {name}" for name in written[out])
                    )
                harmless.add(distance)

    return check
