"""Row selection, for modulation and for rotary positions."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from interfuse.backends.cpu.operands import Operand, operand, token_layout
from interfuse.backends.cpu.program import Program
from interfuse.backends.cpu.shares import Thread
from interfuse.backends.cpu.vectors import I64, Value, Variable, constant, loop, where
from interfuse.backends.layout import Ints, broadcast_strides, segment_triples
from interfuse.backends.reference.rows import safe_index

Tensors = Mapping[str, Tensor | None]


class Index(NamedTuple):
    """A tensor that holds each token's row."""

    entries: Operand
    rows: Any

    def asked(self, batch: Value, token: Value) -> tuple[Value, Value]:
        """A token's row, and whether the table lacks it."""
        row = self.entries.at(batch)[token].to(I64, signed=self.entries.dtype != torch.uint8)
        return row, (row < 0) | (row >= self.rows)

    def row(self, batch: Value, token: Value) -> Value:
        row, bad = self.asked(batch, token)
        return where(bad, 0, row)  # it has been checked, but another thread could have written it since


class Segments(NamedTuple):
    """Each one's first token and its row, in token order."""

    runs: tuple[tuple[Any, Any], ...]

    def row(self, batch: Value, token: Value) -> Value:
        row = self.runs[0][1]
        for start, own in self.runs[1:]:
            row = where(token >= start, own, row)
        return row


def _check_kernel(thread: Thread, index: Index, batches: Value, length: Value) -> Value:
    failed = Variable(constant(0))
    for batch in loop(0, batches):
        for token in loop(0, length):
            failed.set(where(index.asked(batch, token)[1], 1, failed))
    return failed


def checked_index(program: Program, name: str, entries: Tensor, rows: int) -> Index:
    """Adds a step that stops the program at a bad entry, before anything is written."""
    *batch, step = broadcast_strides(entries, 2)
    index, position = Index(Operand(entries, entries.dtype, tuple(batch), step), rows), program.position(entries)
    program.add(_check_kernel, 0, index=index, batches=(1, *entries.shape)[-2], length=entries.shape[-1])
    program.explain = lambda tensors: safe_index(name, tensors[position], rows)
    return index


def modulated_layout(
    program: Program, shape: Ints, streams: Tensors, tables: Tensors, index: Tensor | None, segments: Ints | None
) -> tuple[Ints, dict[str, Any], Index | Segments | None]:
    """The token axes, the operands and the choice of rows. With one, a table's coordinates are (batch, token, row)."""
    if index is None and segments is None:
        return *token_layout(shape, {**streams, **tables}), None
    operands = {
        name: t if t is None else operand(t, broadcast_strides(t, 3)) for name, t in {**streams, **tables}.items()
    }
    for name, table in tables.items():
        if table is not None:
            row, batch, step = broadcast_strides(table.unsqueeze(1) if table.dim() == 2 else table, 3)
            operands[name], rows = operand(table, (batch, 0, row, step)), len(table)
    sizes = (1, *shape)[-3:-1]
    if index is not None:
        return sizes, operands, checked_index(program, "rows", index, rows)
    runs = [(start, row) for start, _, row in segment_triples(segments or ())]
    return sizes, operands, Segments((*runs, *runs[-1:] * (-len(runs) % 4)))  # few distinct lengths, few compilations
