"""The `rows` argument: which row of `scale`, `shift` and `gate` a token uses."""

from collections.abc import Mapping, Sequence
from numbers import Integral

import torch
from torch import Tensor

from interfuse.backends.layout import segment_triples
from interfuse.ops.checks import broadcasts, check_dtype, check_token_index

Rows = Tensor | Sequence[tuple[int, int, int]] | None

MAX_SEGMENTS = 64  # they travel as kernel arguments, and each costs every token a comparison


def split_rows(rows: Rows) -> tuple[Tensor | None, tuple[int, ...] | None]:
    """An index tensor, or segments as one flat tuple."""
    if rows is None or isinstance(rows, Tensor):
        return rows, None
    try:
        return None, tuple([number for start, stop, row in rows for number in (start, stop, row)])
    except (TypeError, ValueError):
        raise TypeError(f"rows must be an integer tensor or a list of (start, stop, row), got {rows!r:.80}") from None


def join_rows(index: Tensor | None, segments: Sequence[int] | None) -> Rows:
    return index if segments is None else segment_triples(segments)


def token_count(rows: Rows) -> int:
    index, segments = split_rows(rows)
    if not segments and (index is None or index.dim() == 0):
        raise ValueError(f"rows must be an index or segments that cover every token, got {rows!r:.80}")
    return max(segments[1::3]) if segments else index.shape[-1]  # type: ignore[union-attr]


def narrow_rows(rows: Rows, start: int, length: int) -> Rows:
    """For a run of the tokens."""
    if rows is None or isinstance(rows, Tensor):
        return rows if rows is None else rows.narrow(-1, start, length)
    return [(min(max(first - start, 0), length), min(max(stop - start, 0), length), row) for first, stop, row in rows]


def check_rows(
    shape: Sequence[int], tables: Mapping[str, Tensor | None], index: Tensor | None, segments: Sequence[int] | None
) -> None:
    """Check modulation tables, and the way their rows are chosen, against an input of `shape`."""
    given = {name: table for name, table in tables.items() if table is not None}
    for name, table in given.items():
        check_dtype(name, table)
    if index is None and segments is None:
        for name, table in given.items():
            if not broadcasts(table.shape, shape):
                raise ValueError(f"{name} must broadcast to {tuple(shape)} as rows is None, got {tuple(table.shape)}")
        return

    if not given:
        raise ValueError(f"rows was given, but there is no {' or '.join(tables)} to pick rows from")
    if len(shape) not in (2, 3):
        raise ValueError(f"with rows, x must be [S, D] or [B, S, D], got {tuple(shape)}")
    first = next(iter(given))
    for name, table in given.items():
        fits = table.dim() in (2, 3) and table.shape[-1] == shape[-1] and broadcasts(table.shape[1:-1], shape[:-2])
        if not fits or table.shape[0] == 0:
            raise ValueError(
                f"with rows, {name} must be [R, D] or [R, B, D] with R > 0 for x {tuple(shape)}, "
                f"got {tuple(table.shape)}"
            )
        if table.shape[0] != given[first].shape[0]:
            raise ValueError(f"{name} must have {given[first].shape[0]} rows as {first} does, got {table.shape[0]}")
    if index is not None:
        check_token_index("rows", index, shape[:-2], shape[-2])
    elif segments is not None and not torch.compiler.is_compiling():  # a compiled call checks them as it runs
        _check_segments(segments, shape[-2], given[first].shape[0])


def _check_segments(segments: Sequence[int], length: int, row_count: int) -> None:
    if len(segments) > 3 * MAX_SEGMENTS:
        raise ValueError(f"rows may hold {MAX_SEGMENTS} segments, got {len(segments) // 3}; pass an index tensor")
    for number in segments:
        if not isinstance(number, Integral):
            raise TypeError(f"the segments in rows must hold integers, got {type(number).__name__}")
    covered = 0
    for start, stop, row in segment_triples(segments):
        if start != covered or stop < start:
            raise ValueError(
                f"the segments in rows must cover each token once: expected one from {covered}, got {start}:{stop}"
            )
        if not 0 <= row < row_count:
            raise IndexError(f"rows must lie in [0, {row_count}), got {row} for tokens {start}:{stop}")
        covered = stop
    if covered != length:
        raise ValueError(f"the segments in rows must end at the last token, {length}, got {covered}")
