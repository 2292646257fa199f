"""Giving the row kernels rows that suit them: contiguous, and neither very short nor too few to share."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from interfuse.backends.cpu.operands import LANES, Operand, operand
from interfuse.backends.cpu.program import PARALLEL_WORK, Program
from interfuse.backends.cpu.shares import Thread
from interfuse.backends.cpu.vectors import Value, loop, minimum

PIECE = 4096  # columns of the rows that `recut` makes
TOKENS = 32  # that are transposed together, so that whole cache lines are read


def recut(tensors: Sequence[Tensor | None]) -> list[list[Any]]:
    """For work on single elements: the tensors, or if they are alike and their rows are awkward, parts of them."""
    given = [tensor for tensor in tensors if tensor is not None]
    shape, size = given[0].shape, given[0].numel()
    awkward = size > 2 * PIECE and (size == shape[-1] or shape[-1] % LANES != 0)
    if not awkward or not all(tensor.shape == shape and tensor.is_contiguous() for tensor in given):
        return [list(tensors)]
    cut = size - size % PIECE
    parts = [(slice(cut), PIECE)] + ([(slice(cut, size), size - cut)] if cut < size else [])
    return [[t if t is None else t.view(-1)[part].view(-1, width) for t in tensors] for part, width in parts]


def _transpose_kernel(thread: Thread, x: Operand, out: Operand, sizes: tuple[Value, ...]) -> None:
    batches, length, width = sizes
    for batch, start, stop in thread.runs(batches, length, TOKENS):
        for first in loop(start, stop, TOKENS):
            for column in loop(0, width):
                out.at(batch, column).onward(first).copy_from(
                    x.at(batch, column).onward(first), minimum(stop - first, TOKENS)
                )


def by_rows(program: Program, x: Any) -> Any:
    """x, or a contiguous copy if it is large and stored channels first, as a patch embedding leaves it."""
    if x is None or x.dim() not in (2, 3) or x.numel() < PARALLEL_WORK or not x.stride(-2) == 1 < x.stride(-1):
        return x
    copy = program.temporary(*x.shape, dtype=x.dtype)
    source, out = (operand((t.unsqueeze(0) if t.dim() == 2 else t).mT) for t in (x, copy))
    program.add(_transpose_kernel, x.numel(), x=source, out=out, sizes=(1, *x.shape)[-3:])
    return copy
