"""How threads divide a step's work. Cores differ in speed, by design or by load, so the fast ones help the slow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from interfuse.backends.cpu.memory import LINE, Row
from interfuse.backends.cpu.operands import Coordinates
from interfuse.backends.cpu.vectors import Value, loop, loop_while, maximum, minimum, when


class Thread(NamedTuple):
    number: Value
    team: Value  # how many there are
    pieces: Value  # that the step's work is worth cutting into
    unclaimed: Row  # what is left of each thread's share, a cache line apart. Between steps none is above zero.

    def _claims(self, units: Value) -> Iterator[tuple[Value, Value]]:
        """Halves of what is left of its own share, and then of the others'."""

        def start_of(owner: Value) -> Value:
            return units * owner // self.team

        def counter(owner: Value) -> Row:
            return self.unclaimed.moved(owner * (LINE // 8))

        counter(self.number).atomically("xchg", start_of(self.number + 1) - start_of(self.number))
        fewest = units // self.pieces
        for turn in loop(0, self.team):
            owner = (self.number + turn) % self.team
            for seen in loop_while(counter(owner).read_atomically, lambda seen: seen > 0):
                size = maximum(seen // 2, fewest) | 1  # the matmul rounds its tiles up to an odd number
                left, stop = counter(owner).atomically("sub", size), start_of(owner + 1)
                with when(left > 0):
                    yield stop - left, minimum(stop - left + size, stop)

    def runs(self, outer: Any, inner: Any, grain: int = 1) -> Iterator[tuple[Value, Value, Value]]:
        """This thread's parts of a grid: an outer index, with the start and stop of its inner ones.

        A kernel walks one grid, to its end.
        """
        grains = (inner + grain - 1) // grain
        for first, last in self._claims(outer * grains):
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
