"""Writing a large result past the caches. An ordinary store first reads from memory the line that it replaces."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from interfuse.backends.cpu.memory import LINE, Row, Span
from interfuse.backends.cpu.operands import operand
from interfuse.backends.cpu.program import Program
from interfuse.backends.cpu.vectors import Value, loop, when, where

LARGE_BYTES = 16 << 20  # with its input, such a result overflows the L3, so its reader would not find it there
LONGEST_ROW = 64 << 10  # bytes that a buffer may take


class Outlet(NamedTuple):
    """A large result's rows are made in a buffer and sent from there, if they fill whole cache lines."""

    buffer: Any  # None where that is never done
    width: Any  # zero for a small result
    out: Any
    source: Any  # in place, the lines have been read anyway

    def sends(self, row: Row) -> Value:
        is_aligned = ((row.address | self.width * row.dtype.itemsize) % LINE).equals(0)
        return is_aligned & (self.width > 0) & ~self.out.equals(self.source)

    def stand_in(self, row: Row) -> Row:
        """Where the stores to a row will go."""
        if self.buffer is None:
            return row
        return replace(row, pointer=where(self.sends(row), self.buffer.pointer, row.pointer))

    @contextmanager
    def row(self, row: Row) -> Iterator[Row]:
        """What it yields can be read until the next row is written."""
        yield self.stand_in(row)
        if self.buffer is not None:
            with when(self.sends(row)):
                lanes = LINE // row.dtype.itemsize
                for start in loop(0, self.width, lanes):
                    row.moved(start).send_line(self.buffer.at().load_stored(Span(start, lanes)))


def plan_outlet(program: Program, out: Tensor | None, source: Tensor) -> Outlet:
    if out is None or out.stride(-1) != 1 or program.target.architecture != "x86_64":
        return Outlet(None, None, None, None)
    is_large = out.nbytes >= LARGE_BYTES and out.shape[-1] * out.itemsize <= LONGEST_ROW
    width = out.shape[-1] if is_large else 0
    return Outlet(operand(program.temporary(width, dtype=out.dtype, private=True)), width, out, source)
