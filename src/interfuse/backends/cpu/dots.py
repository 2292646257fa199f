"""How each kind of weight meets the activations: all that differs between instruction sets.

Every instruction here gives a lane the products of four bytes of each side. Those are neighbouring columns of one row,
so weights are stored in plain rows on every CPU.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from interfuse.backends.cpu.codes import e4m3_as_half
from interfuse.backends.cpu.memory import ELEMENTS, Fixed, Row, Span, widen
from interfuse.backends.cpu.targets import Target
from interfuse.backends.cpu.vectors import (
    F32,
    I8,
    I16,
    I32,
    Value,
    Variable,
    builder,
    constant,
    fence,
    fma,
    instruction,
    interleave,
    intrinsic,
    join,
    minimum,
    vector_type,
)

SHIFTED_CODES = 32  # that `_shifted_e4m3` takes
SHIFTED_EXPONENT = -120  # of what `_shifted_e4m3` multiplies by
UNSIGNED_OFFSET = 128  # VNNI multiplies unsigned bytes by signed ones, so this is added to the weights


class _BFloat(ir.Type):
    """llvmlite has no name for it."""

    def _to_string(self) -> str:
        return "bfloat"


_BF16 = _BFloat()


class Dot(NamedTuple):
    factor: torch.dtype  # of both sides, as they are multiplied
    lanes: int  # factors in a register
    parts: int  # registers that one load of a weight fills
    instruction: str | None = None
    emulated: bool = False
    ways: int = 1  # the order of a load's columns; see `Span`

    @property
    def columns(self) -> int:
        return self.lanes * self.parts

    @property
    def in_word(self) -> int:
        """Factors in the four bytes of a lane."""
        return 4 // self.factor.itemsize

    @property
    def element(self) -> Any:
        return ELEMENTS[self.factor]

    @property
    def sums(self) -> tuple[Any, int]:
        """The type and the lanes of an accumulator."""
        return F32 if self.factor.is_floating_point else I32, self.lanes // self.in_word

    @property
    def offsets_weights(self) -> bool:
        return "vpdpbusd" in (self.instruction or "")

    @property
    def shifts_codes(self) -> bool:
        return self.ways == 4

    def factors(self, stored: Value, dtype: torch.dtype, ways: int) -> Value:
        """Of either side, in the order of a `Span`. E4M3 comes out too small by a power of two."""
        if dtype == torch.uint8 and self.factor == torch.bfloat16:
            return _e4m3_as_bfloat16(stored) if self.emulated else _e4m3_by_table(stored)
        if dtype == torch.uint8:
            return _shifted_e4m3(stored) if self.shifts_codes else e4m3_as_half(widen(stored, dtype, ways)).to(F32)
        return stored if dtype == self.factor and ways == 1 else widen(stored, dtype, ways).to(self.element)

    def pieces(self, span: Span) -> Iterator[Span]:
        """A span cut into single loads."""
        for first in range(0, span.lanes, self.columns):
            lanes = min(span.lanes, self.columns)
            yield Span(
                span.start + first, lanes, None if span.count is None else minimum(span.count - first, lanes), span.ways
            )

    def load(self, row: Row, span: Span) -> Value:
        return self.factors(row.load_stored(span), row.dtype, span.ways)

    def words(self, stored: Value, dtype: torch.dtype) -> list[Value]:
        """From four stored bytes of a row in each lane: the registers of factors that they become, in turn."""
        parts = self.factor.itemsize // dtype.itemsize
        if self.factor == torch.int16:
            return [stored.view(I16)[part::2].view(I8).to(I16) for part in range(parts)]
        factors = self.factors(stored.view(ELEMENTS[dtype]), dtype, parts)
        if self.factor == torch.bfloat16:
            return [factors.view(I32)[part::parts] for part in range(parts)]
        return [factors[part * self.lanes : (part + 1) * self.lanes] for part in range(parts)]

    def accumulate(self, sums: Value, weights: Value, x: Value) -> Value:
        if self.factor == torch.float32:
            return fma(weights, x, sums)
        weights = weights ^ -UNSIGNED_OFFSET if self.offsets_weights else weights
        if self.instruction is None or self.emulated:
            return self._spelled_out(sums, weights, x)
        name, operands = f"llvm.{self.instruction}", [weights.ir, x.ir]
        if self.factor == torch.int16:
            return sums + instruction(name, sums.ir.type, *operands)
        if self.factor == torch.bfloat16:
            operands = [builder().bitcast(operand, vector_type(_BF16, self.lanes)) for operand in operands]
        return instruction(name, sums.ir.type, sums.ir, *operands)

    def _spelled_out(self, sums: Value, weights: Value, x: Value) -> Value:
        """Each lane gains the products of the factors that lie in its four bytes."""
        ways = self.in_word
        for first in range(ways):
            a, b = weights[first::ways].to(I32, signed=not self.offsets_weights), x[first::ways].to(I32)
            sums = sums + ((a << 16).view(F32) * (b << 16).view(F32) if sums.is_float else a * b)
        return sums


def _shifted_e4m3(codes: Value) -> Value:
    """Codes moved into the low exponents of fp32, so divided by 2**120. On Zen 3, fp16 takes 60% longer.

    The two NaN codes come out as 480 and -480, so a `NanWatch` must see them too.
    """
    even = instruction("llvm.x86.avx2.pmadd.ub.sw", vector_type(I16, 16), constant([16, 0] * 16, I8).ir, codes.ir)
    pairs = [half.view(I32) for half in (even, codes.view(I16) >> 4)]
    return (join(*(pair << 16 for pair in pairs), *pairs) & -0x78100000).view(F32)


def _e4m3_as_bfloat16(codes: Value) -> Value:
    return e4m3_as_half(codes).to(F32).view(I16)[1::2]


def _e4m3_by_table(codes: Value) -> Value:
    """The same for 64 codes, with each byte looked up in two registers. A dot product would flush shifted ones."""
    sizes = _e4m3_as_bfloat16(constant(list(range(128)), I8)).view(I8)  # which LLVM works out as it compiles
    low, high = (
        instruction("llvm.x86.avx512.vpermi2var.qi.512", codes.ir.type, table[:64].ir, codes.ir, table[64:].ir)
        for table in (sizes[0::2], sizes[1::2])
    )
    return interleave(low, high | (codes & -0x80)).view(I16)


class NanWatch:
    """Whether any code that it has seen is NaN. With the sign bit set, that is the largest byte."""

    def __init__(self) -> None:
        self.largest = Variable(constant(0, I8, SHIFTED_CODES))

    def see(self, codes: Value) -> None:
        self.largest.set(intrinsic("umax", self.largest, codes | -0x80))
        fence(self.largest)  # or LLVM would keep the codes until the end of the loop

    def found(self) -> Value:
        return self.largest.fold(partial(intrinsic, "umax")).equals(-1)


def choose_dot(target: Target, x: torch.dtype, weight: torch.dtype, packs: bool, full_range: bool) -> Dot:
    """Sums of integers are exact. Codes of E4M3 are uint8; `full_range` says that few of them are subnormal."""

    def dot(factor: torch.dtype, parts: int = 1, instruction: str | None = None, ways: int = 1) -> Dot:
        return Dot(
            factor, Fixed(4 * target.lanes // factor.itemsize), Fixed(parts), instruction, target.emulated, Fixed(ways)
        )

    if x == torch.int8:
        takes_bytes = target.int8_dot is not None and "pmadd" not in target.int8_dot
        return dot(torch.int8 if takes_bytes else torch.int16, 1, target.int8_dot)
    if weight == torch.bfloat16:
        return (
            dot(torch.bfloat16, 1, target.bf16_dot)
            if target.bf16_dot
            else dot(torch.float32, 2, ways=1 if packs else 2)
        )
    if weight == torch.uint8 and x == torch.bfloat16 and target.looks_up_bytes:
        return dot(torch.bfloat16, 2, target.bf16_dot)
    if weight == torch.uint8:
        shifts = target.lanes == 8 and full_range and not packs  # Intel's CPUs are slow on a subnormal fp32
        return dot(torch.float32, 4, ways=4) if shifts else dot(torch.float32, 2)
    return dot(torch.float32)
