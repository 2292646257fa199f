"""The language that kernels are written in: Python that writes LLVM IR as it runs.

A `Value` stands for a number or a vector of the compiled code. `if` and `range` act while a kernel is traced, so an
absent stage leaves no code and a `range` is unrolled; `when` and `loop` act as it runs. A vector may have any number of
lanes, and LLVM cuts it into the target's registers.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from typing import Any

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, F64, POINTER = ir.HalfType(), ir.FloatType(), ir.DoubleType(), ir.PointerType()
_FLOAT_BITS = {F16: 16, F32: 32, F64: 64}

_builder: ContextVar[Any] = ContextVar("interfuse_builder")
builder = _builder.get


def trace(name: str, body: Callable[..., Any], arguments: int) -> str:
    """The IR of a function of integers that returns one; zero if `body` returns nothing."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(I64, [I64] * arguments), name)
    function.attributes.add("nounwind")
    token = _builder.set(ir.IRBuilder(function.append_basic_block()))
    try:
        result = body(*map(Value, function.args))
        builder().ret(I64(0) if result is None else result.to(I64).ir)
    finally:
        _builder.reset(token)
    return str(module)


def bits_of(element: Any) -> int:
    return _FLOAT_BITS.get(element) or element.width


def vector_type(element: Any, lanes: int | None) -> Any:
    return element if lanes is None else ir.VectorType(element, lanes)


def _binary(integer: str, floating: str = "", swapped: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        a, b = _alike(other, self) if swapped else _alike(self, other)
        return Value(getattr(builder(), floating if a.is_float else integer)(a.ir, b.ir))

    return apply


def _comparison(sign: str) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        a, b = _alike(self, other)
        return Value((builder().fcmp_ordered if a.is_float else builder().icmp_signed)(sign, a.ir, b.ir))

    return apply


class Value:
    """Integers are signed. A number that meets a vector is repeated in every lane."""

    def __init__(self, node: Any) -> None:
        self._node = node
        self.element: Any = getattr(node.type, "element", node.type)
        self.lanes: Any = getattr(node.type, "count", None)  # None for a single number

    @property
    def ir(self) -> Any:
        return self._node

    @property
    def is_float(self) -> bool:
        return self.element in _FLOAT_BITS

    __add__ = __radd__ = _binary("add", "fadd")
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _binary("", "fdiv"), _binary("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _binary("udiv"), _binary("urem")  # of counts, which are never negative
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")
    __lshift__, __rshift__, shift_in_zeros = _binary("shl"), _binary("ashr"), _binary("lshr")
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, ("<", "<=", ">", ">=", "=="))

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known until the kernel runs; use when() or where()")

    def __neg__(self) -> Value:
        return Value(builder().fneg(self.ir)) if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return intrinsic("fabs", self)

    def __getitem__(self, lanes: int | slice | Iterable[int]) -> Value:
        """One lane, or a vector of some."""
        if isinstance(lanes, int):
            return Value(builder().extract_element(self.ir, I32(lanes)))
        return shuffle(self, self, range(self.lanes)[lanes] if isinstance(lanes, slice) else lanes)

    def is_nan(self) -> Value:
        return Value(builder().fcmp_unordered("uno", self.ir, self.ir))

    def to(self, element: Any, signed: bool = True) -> Value:
        """The same number in another type. A float is cut toward zero to become an integer."""
        if element == self.element:
            return self
        wider = bits_of(element) > bits_of(self.element)
        if self.is_float:
            cast = "fptosi" if element not in _FLOAT_BITS else "fpext" if wider else "fptrunc"
        else:
            cast = "sitofp" if element in _FLOAT_BITS else "trunc" if not wider else "sext" if signed else "zext"
        return Value(getattr(builder(), cast)(self.ir, vector_type(element, self.lanes)))

    def view(self, element: Any) -> Value:
        """The same bits as another type."""
        lanes = self.lanes and self.lanes * bits_of(self.element) // bits_of(element)
        return Value(builder().bitcast(self.ir, vector_type(element, lanes)))

    def spread(self, lanes: int | None) -> Value:
        if self.lanes or not lanes:
            return self
        single = builder().insert_element(ir.VectorType(self.element, 1)(None), self.ir, I32(0))
        return Value(single)[[0] * lanes]

    def halved(self, lanes: int, combine: Callable[[Value, Value], Value] = operator.add) -> Value:
        """Its two halves combined, until that many lanes are left."""
        half = self.lanes // 2
        return combine(self[:half], self[half:]).halved(lanes, combine) if half >= lanes else self

    def fold(self, combine: Callable[[Value, Value], Value] = operator.add) -> Value:
        """All lanes combined into one number."""
        return self.halved(1, combine)[0]


class Variable(Value):
    """A value that changes in a loop."""

    def __init__(self, first: Value) -> None:
        super().__init__(first.ir)
        self.cell = stack_cell(self._node.type)
        self.set(first)

    @property
    def ir(self) -> Any:
        return builder().load(self.cell, typ=self._node.type)

    def set(self, value: Value) -> None:
        builder().store(value.ir, self.cell)


def stack_cell(kind: Any) -> Any:
    with builder().goto_entry_block():
        cell = builder().alloca(kind)
    cell.type = POINTER
    return cell


def constant(number: Any, element: Any = I64, lanes: int | None = None) -> Value:
    """A number, a vector that repeats one, or a vector of a list's."""
    if isinstance(number, list):
        return Value(ir.VectorType(element, len(number))(number))
    number = float(number) if element in _FLOAT_BITS else int(number)
    return Value(element(number)) if lanes is None else constant([number] * lanes, element)


def _alike(*operands: Any, lanes: int | None = None) -> list[Value]:
    values = [operand for operand in operands if isinstance(operand, Value)]
    element = values[0].element if values else I64
    lanes = next((value.lanes for value in values if value.lanes), lanes)
    return [o.spread(lanes) if isinstance(o, Value) else constant(o, element, lanes) for o in operands]


def shuffle(a: Value, b: Value, lanes: Iterable[int]) -> Value:
    """The given lanes of a followed by b."""
    return Value(builder().shuffle_vector(a.ir, b.ir, constant(list(lanes), I32).ir))


def join(*parts: Value) -> Value:
    """A power of two of like vectors, end to end."""
    if len(parts) == 1:
        return parts[0]
    a, b = join(*parts[: len(parts) // 2]), join(*parts[len(parts) // 2 :])
    return shuffle(a, b, range(2 * a.lanes))


def interleave(a: Value, b: Value) -> Value:
    return shuffle(a, b, (lane // 2 + lane % 2 * a.lanes for lane in range(2 * a.lanes)))


def zip_quads(vectors: Sequence[Value], step: int) -> list[tuple[Value, Value]]:
    """Each two vectors interleaved, `step` lanes at a time and within groups of four: the low halves, and the high."""
    lanes = vectors[0].lanes
    picks = [
        lane // 4 * 4 + lane // step % 2 * lanes + (lane % 4 // 2 if step == 1 else lane % 2) for lane in range(lanes)
    ]
    return [
        (shuffle(a, b, picks), shuffle(a, b, (pick + 2 for pick in picks)))
        for a, b in zip(vectors[::2], vectors[1::2], strict=True)
    ]


def transposed(rows: Sequence[Value]) -> list[Value]:
    """A vector for each of their lanes, which come in fours, with a lane for each of them."""
    columns: list[Value] = []
    for quads in zip(*(_transposed_quads(rows[number::4]) for number in range(4)), strict=True):
        lows, highs = zip(*zip_quads(quads, 1), strict=True)
        columns += [half for pair in zip_quads(lows + highs, 2) for half in pair]
    return columns


def _transposed_quads(rows: Sequence[Value]) -> list[Value]:
    """The same, with four lanes in the place of each one."""
    if rows[0].lanes == 4:
        return [join(*rows)]
    evens = [lane for lane in range(2 * rows[0].lanes) if lane % 8 < 4]
    for _ in range(len(rows).bit_length() - 1):
        pairs = list(zip(rows[::2], rows[1::2], strict=True))
        rows = [shuffle(a, b, (lane + odd for lane in evens)) for odd in (0, 4) for a, b in pairs]
    return list(rows)


def where(condition: Value, yes: Any, no: Any) -> Value:
    yes, no = _alike(yes, no, lanes=condition.lanes)
    return Value(builder().select(condition.ir, yes.ir, no.ir))


def minimum(a: Value, b: Any) -> Value:
    """A NaN in `a` is kept."""
    return where(a > b, b, a)


def maximum(a: Value, b: Any) -> Value:
    """A NaN in `a` is kept."""
    return where(a < b, b, a)


def clamp(x: Value, limit: float) -> Value:
    return maximum(minimum(x, limit), -limit)


def instruction(name: str, result: Any, *operands: Any) -> Value:
    """An LLVM intrinsic by its full name, on raw operands. One that the target lacks aborts the process."""
    module, kind = builder().module, ir.FunctionType(result, [operand.type for operand in operands])
    return Value(builder().call(module.globals.get(name) or ir.Function(module, kind, name), operands))


def intrinsic(name: str, *operands: Any) -> Value:
    """One that every target has, lane by lane."""
    first, *_ = values = _alike(*operands)
    suffix = f"{f'v{first.lanes}' if first.lanes else ''}{'f' if first.is_float else 'i'}{bits_of(first.element)}"
    return instruction(f"llvm.{name}.{suffix}", vector_type(first.element, first.lanes), *(v.ir for v in values))


def fma(a: Any, b: Any, c: Any) -> Value:
    return intrinsic("fma", a, b, c)


def dot(a: Iterable[Any], b: Iterable[Any]) -> Any:
    return reduce(operator.add, map(operator.mul, a, b), 0)


def call(address: Value, *arguments: Any) -> Value:
    """A function of integers, by its address."""
    kind = ir.FunctionType(I64, [I64] * len(arguments))
    return Value(builder().call(builder().inttoptr(address.ir, kind.as_pointer()), [a.ir for a in _alike(*arguments)]))


def fence(*vectors: Value) -> None:
    """Has LLVM finish these vectors here, in AVX2's registers, and move no load past them. It emits nothing."""
    size = 256 // bits_of(vectors[0].element)
    held = [vector[first : first + size].ir for vector in vectors for first in range(0, vector.lanes, size)]
    kind = ir.FunctionType(ir.VoidType(), [register.type for register in held])
    builder().asm(kind, "", "x," * len(held) + "~{memory}", held, side_effect=True)


def loop(start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
    """A `range` of the compiled code. Python runs the body once, to trace it."""
    index = Variable(_alike(start)[0])
    for current in loop_while(lambda: Value(index.ir), lambda current: current < stop):
        yield current
        index.set(current + step)


def loop_while(read: Callable[[], Value], holds: Callable[[Value], Value]) -> Iterator[Value]:
    """What `read` gives, again and again until `holds` is false of it."""
    code = builder()
    head, body, end = (code.append_basic_block() for _ in range(3))
    code.branch(head)
    code.position_at_end(head)
    current = read()
    code.cbranch(holds(current).ir, body, end)
    code.position_at_end(body)
    yield current
    code.branch(head)
    code.position_at_end(end)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder().if_then(condition.ir):
        yield
