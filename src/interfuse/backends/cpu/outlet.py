"""Writing a large result past the caches. An ordinary store first reads from memory the line that it replaces."""

from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from interfuse.backends.cpu.memory import LINE, SENT_BYTES, Row
from interfuse.backends.cpu.operands import operand
from interfuse.backends.cpu.program import Program
from interfuse.backends.cpu.vectors import where

LARGE_BYTES = 16 << 20  # with its input, such a result overflows the L3, so its reader would not find it there
LONGEST_ROW = 64 << 10  # bytes that a buffer may take


class Outlet(NamedTuple):
    """Rows that start on a cache line are sent straight to memory, and kept in a buffer."""

    buffer: Any = None  # None for a result that is stored as usual
    out: Any = None
    source: Any = None  # in place, the lines have been read anyway

    def row(self, row: Row) -> Row:
        """What stands for a row of the result. It can be read until the next one is written."""
        if self.buffer is None:
            return row
        sends = (row.address % LINE).equals(0) & ~self.out.equals(self.source)
        kept = replace(row, pointer=where(sends, self.buffer.pointer, row.pointer))
        return replace(kept, sent_to=row.address - kept.address)


def plan_outlet(program: Program, out: Tensor | None, source: Tensor, cut: int = 0) -> Outlet:
    """A kernel's runs of vectors start at column zero, or at a multiple of `cut`."""
    if out is None or out.nbytes < LARGE_BYTES or out.stride(-1) != 1 or program.target.architecture != "x86_64":
        return Outlet()
    size = out.shape[-1] * out.itemsize
    if size > LONGEST_ROW or size % LINE or cut * out.itemsize % SENT_BYTES:
        return Outlet()
    return Outlet(operand(program.temporary(out.shape[-1], dtype=out.dtype, private=True)), out, source)
