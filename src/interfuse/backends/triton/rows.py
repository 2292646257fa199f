"""Row selection, for modulation and for rotary positions."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_cuda

from interfuse.backends.layout import Ints, broadcast_strides, segment_triples
from interfuse.backends.triton.launch import next_power_of_2
from interfuse.backends.triton.tiles import Operands, conceal, load, operand_strides, prefetch, reveal, token_layout

INDEX_AHEAD = tl.constexpr(2048)  # tokens; more than are in flight at once


def selector(index: Tensor | None, segments: Ints | None, row_count: int) -> Ints | None:
    """What `select_row` needs: an index's two strides and the number of rows, or each segment's start and row."""
    if index is not None:
        return conceal((*broadcast_strides(index, 2), row_count))
    if segments is None:
        return None
    runs = [(start, row) for start, _, row in segment_triples(segments)]
    runs += runs[-1:] * (max(4, next_power_of_2(len(runs))) - len(runs))  # few distinct lengths, few compilations
    return conceal(number for run in runs for number in run)


def modulated_layout(
    shape: Ints, streams: Operands, tables: Operands, index: Tensor | None, segments: Ints | None
) -> tuple[Ints, dict[str, Any], Ints | None]:
    """The token axes, each operand's strides and the row selector, for `streams` of `shape` and their modulation."""
    if index is None and segments is None:
        return *token_layout(shape, {**streams, **tables}), None
    strides: dict[str, Any] = dict.fromkeys([*streams, *tables])
    for name, stream in streams.items():
        if stream is not None:
            strides[name] = operand_strides(stream, broadcast_strides(stream, 3))
    for name, table in tables.items():
        if table is not None:  # its coordinates are (batch, token, row)
            row, batch, column = broadcast_strides(table if table.dim() == 3 else table[:, None], 3)
            strides[name], row_count = operand_strides(table, (batch, 0, row, column)), len(table)
    return (1, *shape)[-3:-1], strides, selector(index, segments, row_count)


@triton.jit
def select_row(index: tl.tensor, rows: tl.tuple, batch: tl.tensor, token: tl.tensor, live: tl.tensor) -> tl.tuple:
    """Each token's row, which is always inside the table, and whether it is the row that was asked for."""
    if index is not None:
        offset = batch.to(tl.int64) * reveal(rows[0]) + token.to(tl.int64) * reveal(rows[1])
        row = tl.load(index + offset, live, other=0).to(tl.int64)
        valid = (row >= 0) & (row < reveal(rows[2]))
        row = tl.where(valid, row, 0)
    else:
        row = rows[1]
        for i in tl.static_range(2, len(rows), 2):
            row = tl.where(token >= reveal(rows[i]), rows[i + 1], row)
        row = reveal(row)
        valid = True
    return row, valid


@triton.jit
def prefetch_index(index: tl.tensor, rows: tl.tuple, at: tl.tuple, sizes: tl.tuple) -> None:
    """The programs that share a line of the index run together, so without this all would wait for device memory."""
    if index is not None and is_cuda():
        later = at[1].to(tl.int64) + INDEX_AHEAD
        prefetch(index + at[0].to(tl.int64) * reveal(rows[0]) + later * reveal(rows[1]), later < reveal(sizes[1]))


@triton.jit
def with_row(index: tl.tensor, rows: tl.tuple, at: tl.tuple, live: tl.tensor) -> tl.tuple:
    """A tile's coordinates with its tokens' rows added, and which of those rows exist."""
    valid = True
    if rows is not None:
        row, valid = select_row(index, rows, at[0], at[1], live)
        at = at + (row,)
    return at, valid


@triton.jit
def load_rows(
    table: tl.tensor, strides: tl.tuple, at: tl.tuple, columns: tl.tensor, mask: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    """Modulation for a tile. A row that does not exist reads as NaN, which costs the others nothing."""
    return load(table, strides, at, columns, mask & valid, tl.where(valid, 0.0, float("nan")))
