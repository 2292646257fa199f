"""RMSNorm and rotary embedding. A few tokens' rows of the table are widened once, and serve all of their heads."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from interfuse.backends.cpu.adaln import inverse_deviation, sums_of
from interfuse.backends.cpu.memory import Fixed, Row, Span, Width, cheapest_ways
from interfuse.backends.cpu.operands import LANES, Operand, operand
from interfuse.backends.cpu.outlet import Outlet, plan_outlet
from interfuse.backends.cpu.program import Program, planner
from interfuse.backends.cpu.rows import checked_index
from interfuse.backends.cpu.shares import Thread
from interfuse.backends.cpu.vectors import F32, Value, Variable, constant, fma, join, loop, minimum, transposed, where
from interfuse.backends.layout import table_view

PAIRS = 16  # in a vector
RUN_BYTES = 3072  # that are read in one piece where a head's tokens lie together


class Head(NamedTuple):
    """A head's channels are three parts: the first of each pair, the second, and those that pass through.

    Widened weights and tables keep each vector as it was loaded, in whole vectors, so reading them needs no shuffle.
    """

    dim: int
    pairs: int
    pairing: str
    ways: int

    def pair_spans(self) -> Iterator[Span]:
        return Width(self.pairs, PAIRS, ways=self.ways if self.pairing == "half" else 1).spans()

    def other_spans(self) -> Iterator[Span]:
        return Width(self.dim - 2 * self.pairs, LANES, ways=self.ways).spans()

    def load_pairs(self, row: Row, span: Span) -> tuple[Value, Value]:
        if self.pairing == "half":
            return row.load(span), row.onward(self.pairs).load(span)
        both = row.load(_adjacent(span))
        return both[: span.lanes], both[span.lanes :]

    def store_pairs(self, row: Row, span: Span, a: Value, b: Value) -> None:
        if self.pairing == "interleaved":
            row.store(_adjacent(span), join(a, b))
        else:
            row.store(span, a)
            row.onward(self.pairs).store(span, b)

    def widen(self, row: Row, parts: list[Row], offset: Value | None = None) -> None:
        def keep(part: Row, span: Span, vector: Value) -> None:
            part.store(span.whole, vector if offset is None else vector + offset)

        for span in self.pair_spans():
            for part, vector in zip(parts, self.load_pairs(row, span), strict=False):
                keep(part, span, vector)
        for span in self.other_spans():
            keep(parts[2], span, row.onward(2 * self.pairs).load(span))


def _adjacent(span: Span) -> Span:
    return Span(2 * span.start, 2 * span.lanes, span.count and 2 * span.count, ways=2)


def _parts(wide: Any, number: Any = 0, count: int = 3) -> list[Row]:
    return wide and [wide.at(number, part) for part in range(count)]


def _load_matrices(table: list[Row], span: Span) -> list[Value]:
    """Each pair's four entries, row by row: from a cosine and a sine, from four rows, or from one that has them all."""
    if len(table) == 1:
        pairs = [span.start + min(pair, (span.count or span.lanes) - 1) for pair in span.columns()]
        return transposed([table[0].load(Span(4 * pair, 4)) for pair in pairs])
    entries = [row.load(span) for row in table]
    return entries if len(table) == 4 else [entries[0], -entries[1], entries[1], entries[0]]


def _turn(head: Head, x: Row, out: Row, matrices: list[Row], weight: list[Any], inverse: Any, copy: list[Row]) -> None:
    def scaled(vector: Value, part: int, span: Span) -> Value:
        vector = vector if inverse is None else vector * inverse
        return vector if weight[part] is None else vector * weight[part].load(span.whole)

    if copy:  # in place, this pairing would overwrite channels that it has yet to read
        head.widen(x, copy)
    for span in head.pair_spans():
        a, b = [part.load(span.whole) for part in copy[:2]] if copy else head.load_pairs(x, span)
        a, b = scaled(a, 0, span), scaled(b, 1, span)
        m00, m01, m10, m11 = (entry.load(span.whole) for entry in matrices)
        head.store_pairs(out, span, fma(b, m01, a * m00), fma(b, m11, a * m10))
    for span in head.other_spans():
        out.onward(2 * head.pairs).store(span, scaled(x.onward(2 * head.pairs).load(span), 2, span))


def rope_kernel(
    thread: Thread, x: Operand, out: Operand, outlet: Outlet, table: tuple[Operand, ...], positions: Any, weight: Any,
    wide_table: Any, wide_weight: Any, copy: Any, inverses: Any, sizes: tuple[Value, ...], run: Any,
    weight_offset: Value, eps: Value, head: Head, norm: str | None, table_per_head: bool,
) -> None:  # fmt: skip
    """out = rotate(rms_norm(x) * (weight + weight_offset)), a group of heads that lie together at a time.

    A group is one head of `run` tokens or, if that is None, every head of one token.
    """
    (batches, length, heads), reach = sizes, min(head.dim, 512)  # channels that are prefetched
    early = 0 if run is None or norm is None else reach // 2  # those of a result that are asked for during the sums
    folds = weight is not None and norm == "per_head"  # the weight into the table, which all heads share
    if weight is not None:
        for number in loop(0, heads if norm == "across_heads" else 1):
            head.widen(weight.at(number), _parts(wide_weight, number), weight_offset)

    def widen_table(batch: Value, token: Value, number: Any, place: Any) -> None:
        row = token if positions is None else positions.row(batch, token)
        for span in head.pair_spans():
            entries = _load_matrices([entry.at(batch, row, number) for entry in table], span)
            for index, (entry, wide) in enumerate(zip(entries, _parts(wide_table, place, 4), strict=True)):
                wide.store(span.whole, entry * wide_weight.at(0, index % 2).load(span.whole) if folds else entry)

    def following(first: Value, number: Value) -> tuple[Value, Value]:
        more = number + 1 < heads
        return first + where(more, 0, run), where(more, number + 1, 0)

    def to_prefetch(tensor: Operand, batch: Value, first: Value, number: Any, size: Value) -> Callable[[Value], Row]:
        """The next group's rows. Of runs, half of each of the next two in turns: two streams draw more from memory."""
        if run is None:
            return tensor.along(2, batch, first + 1, 0).at
        token, own = following(first, number)
        soon, late = tensor.along(1, batch, token + size // 2, own), tensor.along(1, batch, *following(token, own))
        return lambda index: soon._replace(pointer=where((index & 1) > 0, late.pointer, soon.pointer)).at(index // 2)

    def turn_group(batch: Value, first: Value, number: Any, size: Value) -> None:
        axis = 2 if run is None else 1
        xs, outs = x.along(axis, batch, first, number), out.along(axis, batch, first, number)
        coming, coming_out = (to_prefetch(tensor, batch, first, number, size) for tensor in (x, out))
        if norm is not None:  # all of them first, so that no head waits for its square root
            squares, total = inverses.at(), Variable(constant(0, F32))
            for index in loop(0, size):
                outlet.row(outs.at(index)).prefetch(Span(0, early))
                squares[index] = own = sums_of(xs.at(index), Width(head.dim, LANES, ways=head.ways))[1]
                total.set(total + own)
            for index in loop(0, size, 8):
                mean = squares.load(Span(index, 8)) if norm == "per_head" else (total / size.to(F32)).spread(8)
                squares.store(Span(index, 8), inverse_deviation(mean / head.dim, eps))
        for index in loop(0, size):
            token, own_head, place = (first, index, 0) if run is None else (first + index, number, index)
            coming(index).prefetch(Span(0, reach))
            outlet.row(coming_out(index)).prefetch(Span(early, reach - early))
            if table_per_head:
                widen_table(batch, token, own_head, place)
            weights: list[Any] = [None] * 3 if weight is None else _parts(wide_weight, 0 if folds else own_head)
            weights = [None, None, weights[2]] if folds else weights
            inverse = norm and inverses.at()[index]
            result = outlet.row(outs.at(index))
            _turn(head, xs.at(index), result, _parts(wide_table, place, 4), weights, inverse, _parts(copy))

    for batch, start, stop in thread.runs(batches, length):
        for first in loop(start, stop, 1 if run is None else run):
            count = constant(1) if run is None else minimum(stop - first, run)
            if table and not table_per_head:
                for index in loop(0, count):
                    widen_table(batch, first + index, 0, index)
            if run is None:
                turn_group(batch, first, 0, heads)
            else:
                for number in loop(0, heads):
                    turn_group(batch, first, number, count)


def add_steps(
    program: Program, q: Tensor, k: Tensor | None, cos: Tensor | None, sin: Tensor | None, matrices: Tensor | None,
    positions: Tensor | None, q_weight: Tensor | None, k_weight: Tensor | None, q_out: Tensor, k_out: Tensor | None,
    pairing: str, norm: str | None, weight_offset: float, eps: float,
) -> None:  # fmt: skip
    entries = [table_view(entry) for entry in (cos, sin) if entry is not None]
    if matrices is not None:
        entries = [table_view(matrices, trailing=3)[..., row, column] for row in (0, 1) for column in (0, 1)]
    _, rows, table_heads, pairs = entries[0].shape if entries else (0, 0, 0, 0)
    if matrices is not None and matrices.stride()[-3:] == (4, 2, 1):
        entries = [table_view(matrices, trailing=3).flatten(-3)]
    index = None if positions is None else checked_index(program, "positions", positions, rows)

    def private(*shape: int) -> Operand:
        """Its strides follow from the head's size, which is compiled in."""
        buffer = program.temporary(*shape[:-1], -(-shape[-1] // LANES) * LANES, private=True)
        return Operand(buffer, buffer.dtype, tuple(map(Fixed, buffer.stride()[:-1])), Fixed(1))

    for x, weight, out in ((q, q_weight, q_out), (k, k_weight, k_out)):
        if x is None or not x.numel():
            continue
        *sizes, dim = x.shape
        tokens_together = x.stride(1) < x.stride(2) and norm != "across_heads"
        run = max(RUN_BYTES // (dim * x.element_size()), 1) if tokens_together else None
        program.add(
            rope_kernel, x.numel(), x=operand(x), out=operand(out), table=tuple(map(operand, entries)), positions=index,
            weight=None if weight is None else operand(weight.view(-1, dim)),
            wide_table=private(run or 1, 4, pairs) if entries else None,
            wide_weight=None if weight is None else private(len(weight) // dim, 3, dim),
            copy=private(1, 3, dim) if pairing == "interleaved_to_half" else None,
            inverses=norm and private(run or sizes[2]), table_per_head=table_heads > 1,
            sizes=tuple(sizes), run=run, weight_offset=float(weight_offset), eps=float(eps),
            head=Head(Fixed(dim), Fixed(pairs), pairing, cheapest_ways(x.dtype)), norm=norm,
            outlet=plan_outlet(program, out, x, pairs),
        )  # fmt: skip


plan = planner(add_steps)
