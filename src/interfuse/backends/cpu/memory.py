"""Reading and writing rows of any dtype, stride and width, a vector at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from interfuse.backends.cpu.vectors import (
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    POINTER,
    Value,
    builder,
    constant,
    instruction,
    interleave,
    intrinsic,
    join,
    loop,
    shuffle,
    stack_cell,
    vector_type,
    when,
    where,
)  # fmt: skip

LINE = 64  # bytes of cache
SENT_BYTES = 32  # the size and the alignment of a store that goes past the caches

ELEMENTS = {
    **{torch.float16: F16, torch.float32: F32, torch.float64: F64, torch.bfloat16: I16},
    **{torch.uint8: I8, torch.int8: I8, torch.int16: I16, torch.int32: I32, torch.int64: I64},
}
_HIGH_HALF = -(1 << 16)


class Fixed(int):
    """An integer that is compiled into a kernel. Plain ones are passed as it runs."""


class Span(NamedTuple):
    """The columns that one vector holds."""

    start: Any
    lanes: int
    count: Any = None  # of them that exist, if not all do. The others read as zero.
    ways: int = 1  # with 2, the even columns come first and then the odd ones, which is the cheap way to widen bf16

    @property
    def whole(self) -> Span:
        """The same place in a padded buffer that holds vectors just as they are."""
        return Span(self.start, self.lanes)

    def columns(self) -> list[int]:
        return [column for first in range(self.ways) for column in range(first, self.lanes, self.ways)]

    def masked(self, vector: Value) -> Value:
        """With zeros in the lanes that do not exist."""
        if self.count is None:
            return vector
        count = self.count.to(I32) if isinstance(self.count, Value) else self.count
        return where(constant(self.columns(), I32) < count, vector, 0)


class Width(NamedTuple):
    """A number of columns, and how they are cut into vectors."""

    size: Any
    lanes: int
    ragged: bool = True  # whether the last vector may be partly filled
    ways: int = 1

    @classmethod
    def of(cls, size: int, lanes: int, ways: int = 1) -> Width:
        return cls(size, Fixed(lanes), size % lanes != 0, Fixed(ways))

    def spans(self) -> Iterator[Span]:
        known, rest = isinstance(self.size, int), self.size % self.lanes
        whole = self.size - rest
        for start in range(0, whole, self.lanes) if known and whole <= 4 * self.lanes else loop(0, whole, self.lanes):
            yield Span(start, self.lanes, None, self.ways)
        if known and rest:
            yield Span(whole, self.lanes, rest, self.ways)
        elif not known and self.ragged:
            with when(rest > 0):
                yield Span(whole, self.lanes, rest, self.ways)

    def prefetching(self, rows: Sequence[Row]) -> Iterator[Span]:
        """The spans, each of which is first asked for in these rows."""
        for span in self.spans():
            for row in rows:
                row.prefetch(span)
            yield span


def _to_bfloat16(high: Value, low: Value) -> Value:
    """The nearest, ties to even, from the halves of fp32 numbers. Working on halves takes half the instructions."""
    carry = intrinsic("usub.sat", low, ~high & 1).shift_in_zeros(15)
    return intrinsic("sadd.sat", intrinsic("umin", high, -2), carry)  # so that no NaN carries over into a zero


def rounded(vector: Value, dtype: torch.dtype) -> Value:
    """Still in fp32."""
    return widen(narrow(vector, dtype), dtype)


def narrow(value: Value, dtype: torch.dtype, ways: int = 1) -> Value:
    """As it is stored, from the order of a `Span`."""
    if ways == 2 and dtype == torch.bfloat16:
        even, odd = value[: value.lanes // 2].view(I32), value[value.lanes // 2 :].view(I32)
        alternately = [lane + lane % 2 * value.lanes for lane in range(value.lanes)]
        high = shuffle(even.shift_in_zeros(16).view(I16), odd.view(I16), alternately)
        return _to_bfloat16(high, shuffle(even.view(I16), (odd << 16).view(I16), alternately))
    value = interleave(value[: value.lanes // 2], value[value.lanes // 2 :]) if ways == 2 else value
    if dtype == torch.bfloat16:
        return _to_bfloat16((value.view(I32) >> 16).to(I16), value.view(I32).to(I16))
    return value.to(ELEMENTS[dtype])


def widen(stored: Value, dtype: torch.dtype, ways: int = 1) -> Value:
    """Floats as fp32, and in the order of a `Span`."""
    if dtype == torch.bfloat16 and ways == 2:
        return join((stored.view(I32) << 16).view(F32), (stored.view(I32) & _HIGH_HALF).view(F32))
    stored = stored if ways == 1 else stored[Span(0, stored.lanes, ways=ways).columns()]
    if dtype == torch.bfloat16:
        return (stored.to(I32, signed=False) << 16).view(F32)
    return stored.to(F32) if dtype.is_floating_point else stored


def cheapest_ways(dtype: torch.dtype) -> int:
    return Fixed(2 if dtype == torch.bfloat16 else 1)


def pointer_to(address: Value) -> Value:
    return Value(builder().inttoptr(address.ir, POINTER))


@dataclass(frozen=True)
class Row:
    """Elements in memory. Floats are loaded as fp32, and rounded once as they are stored."""

    pointer: Value
    dtype: torch.dtype
    step: Any = 1
    precision: torch.dtype | None = None  # that stores round to, if it is less than the dtype's
    sent_to: Any = None  # unless zero, stores are repeated that many bytes further on, past the caches

    def moved(self, elements: Any) -> Row:
        offset = constant(elements) if isinstance(elements, int) else elements
        return replace(self, pointer=Value(builder().gep(self.pointer.ir, [offset.ir], source_etype=self._element)))

    def onward(self, column: Any) -> Row:
        return self.moved(column * self.step)

    def __getitem__(self, column: Any) -> Value:
        return widen(self.onward(column)._read(None), self.dtype)

    def __setitem__(self, column: Any, number: Value) -> None:
        self.onward(column)._write(narrow(number, self.dtype))

    def load(self, span: Span) -> Value:
        return widen(self.load_stored(span), self.dtype, span.ways)

    def store(self, span: Span, vector: Value) -> None:
        vector = vector if self.precision is None else rounded(vector, self.precision)
        self.store_stored(span, narrow(vector, self.dtype, span.ways))

    def load_stored(self, span: Span) -> Value:
        """The elements as they lie in memory. Nothing past the last one is touched."""
        row, count = self.onward(span.start), span.lanes if span.count is None else span.count
        if isinstance(self.step, int) and isinstance(count, int):
            reach = row._read((count - 1) * self.step + 1)
            lanes = [lane * self.step if lane < count else reach.lanes for lane in range(span.lanes)]
            return (
                reach
                if lanes == list(range(reach.lanes))
                else shuffle(reach, constant(0, reach.element, reach.lanes), lanes)
            )
        if self._is_contiguous and self.dtype.itemsize in (2, 4) and span.lanes >= 16:
            return row._read_some(span.lanes, count)
        buffer = self._buffer(constant(0, self._element, span.lanes))
        buffer.copy_from(row, count)
        return buffer._read(span.lanes)

    def store_stored(self, span: Span, vector: Value) -> None:
        row, count = self.onward(span.start), span.lanes if span.count is None else span.count
        if self._is_contiguous and isinstance(count, int):
            row._write(vector if count == span.lanes else vector[:count])
        else:
            row.copy_from(self._buffer(vector), count)

    def copy_from(self, source: Row, count: Any) -> None:
        for column in loop(0, count):
            self.onward(column)._write(source.onward(column)._read(None))

    def prefetch(self, span: Span) -> None:
        """Ask for a span ahead of its use. Any address will do. A row that is not contiguous is left alone."""
        if self._is_contiguous:
            for lane in range(0, span.lanes, LINE // self.dtype.itemsize):
                line = self.moved(span.start + lane).pointer.ir
                instruction("llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(3), I32(1))

    def read_atomically(self) -> Value:
        return Value(builder().load_atomic(self.pointer.ir, "monotonic", self.dtype.itemsize, typ=self._element))

    def atomically(self, operation: str, operand: Value) -> Value:
        """Changes the first element, and returns what it was."""
        return Value(builder().atomic_rmw(operation, self.pointer.ir, operand.ir, "monotonic"))

    @property
    def address(self) -> Value:
        return Value(builder().ptrtoint(self.pointer.ir, I64))

    @property
    def _element(self) -> Any:
        return ELEMENTS[self.dtype]

    @property
    def _is_contiguous(self) -> bool:
        return isinstance(self.step, int) and self.step == 1

    def _read_some(self, lanes: int, count: Any) -> Value:
        """AVX2 can mask words of four bytes. An odd element after them is read on its own.

        Past the end of a row the count is zero or less, and that element is the row's last.
        """
        per_word, numbers = 4 // self.dtype.itemsize, constant(list(range(lanes)), I32)
        exists = numbers[: lanes // per_word] < (count >> (per_word - 1)).to(I32)
        zeros = constant(0, I32, exists.lanes).ir
        name = f"llvm.masked.load.v{exists.lanes}i32.p0"
        vector = instruction(name, zeros.type, self.pointer.ir, I32(1), exists.ir, zeros).view(self._element)
        if per_word == 1:
            return vector
        return where(numbers.equals((count - 1).to(I32)), self.moved(count - 1)._read(None), vector)

    def _read(self, lanes: int | None) -> Value:
        return Value(builder().load(self.pointer.ir, align=1, typ=vector_type(self._element, lanes)))

    def _write(self, value: Value) -> None:
        builder().store(value.ir, self.pointer.ir, align=1)
        if self.sent_to is not None:
            with when(~self.sent_to.equals(0)):
                store = builder().store(value.ir, pointer_to(self.address + self.sent_to).ir, align=1)
                if (value.lanes or 1) * self.dtype.itemsize % SENT_BYTES == 0:
                    store.align = SENT_BYTES
                    store.set_metadata("nontemporal", builder().module.add_metadata([I32(1)]))

    def _buffer(self, vector: Value) -> Row:
        buffer = Row(Value(stack_cell(vector_type(self._element, vector.lanes))), self.dtype)
        buffer._write(vector)
        return buffer
