"""Row selection, for modulation and for rotary positions."""

import triton
import triton.language as tl
from torch import Tensor

from interfuse.backends.layout import Ints, broadcast_strides, sorted_segments
from interfuse.backends.triton.launch import next_power_of_2
from interfuse.backends.triton.tiles import conceal, reveal


def selector(index: Tensor | None, segments: Ints | None, row_count: int) -> Ints | None:
    """What `select_row` needs: an index's two strides and the number of rows, or each segment's start and row."""
    if index is not None:
        return conceal((*broadcast_strides(index, 2), row_count))
    if segments is None:
        return None
    runs = [(start, row) for start, _, row in sorted_segments(segments)]
    runs += runs[-1:] * (max(4, next_power_of_2(len(runs))) - len(runs))  # few distinct lengths, few compilations
    return conceal(number for run in runs for number in run)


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
