"""Turning values into codes and scales, and back. The bytes are those of the reference."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from interfuse.backends.cpu.memory import Row, Span, Width
from interfuse.backends.cpu.operands import Coordinates, Operand, operand
from interfuse.backends.cpu.outlet import Outlet
from interfuse.backends.cpu.program import Program
from interfuse.backends.cpu.shares import Thread
from interfuse.backends.cpu.vectors import (
    F16,
    F32,
    I8,
    I16,
    I32,
    Value,
    Variable,
    constant,
    intrinsic,
    join,
    loop,
    maximum,
    where,
)  # fmt: skip
from interfuse.backends.reference.codes import E4M3_NAN, MINIFLOATS
from interfuse.formats import COARSE_CARRY, COARSE_MASK, COARSE_REST, SMALLEST_SCALE, STORES, Format

GROUP = 16  # columns of a vector here: every block is made of whole ones
SCALE_RUN = 4  # scales that lie side by side when they are swizzled
E4M3_IN_HALF = 256.0  # what `e4m3_as_half` divides by


def power_of_two(exponent: Value) -> Value:
    return ((exponent + 127) << 23).view(F32)


def to_minifloat(x: Value, element: str) -> Value:
    """The code of the nearest value, ties to even, saturating."""
    mantissa, lowest, largest, sign = MINIFLOATS[element]
    size = where(abs(x) < largest, abs(x), largest)
    exponent = maximum((size.view(I32) >> 23) - 127, lowest)
    code = ((exponent - lowest) << mantissa) + intrinsic("rint", size * power_of_two(mantissa - exponent)).to(I32)
    code = code | ((x.view(I32) >> 31) & sign)
    return where(x.is_nan(), E4M3_NAN, code) if element == "e4m3" else code


def e4m3_as_half(codes: Value) -> Value:
    """Moved into the bits of fp16, which the hardware widens, subnormals included."""
    bits = codes.to(I16) << 7  # with the sign twice, once at the top of the exponent
    return (bits ^ ((bits + 0x80) & 0x4000)).view(F16)  # which leaves that bit set only for NaN


def from_minifloat(codes: Value, element: str) -> Value:
    if element == "e4m3":
        return e4m3_as_half(codes.to(I8)).to(F32) * E4M3_IN_HALF
    return (((codes.to(I16) & 7) << 9) | ((codes.to(I16) & 8) << 12)).view(F16).to(F32) * 2.0**14


def _butterfly(a: Value, b: Value, c: Value, d: Value) -> list[Value]:
    return [(a + b) + (c - d), (a + b) - (c - d), (a - b) + (c + d), (c + d) - (a - b)]


def rotate(row: Row, width: Any, size: int) -> None:
    """Each group of `size` times `hadamard_signs(size) / size`, in place."""
    for start in loop(0, width, size):
        spans = [Span(start + column, GROUP) for column in range(0, size, GROUP)]
        vectors = [row.load(span) * (1 / size) for span in spans]
        for _ in range(2):
            vectors = [join(*_butterfly(*(vector[lane::4] for lane in range(4)))) for vector in vectors]
        for _ in range(len(vectors).bit_length() // 2):
            mixed = [_butterfly(*vectors[first : first + 4]) for first in range(0, len(vectors), 4)]
            vectors = [four[part] for part in range(4) for four in mixed]
        for span, vector in zip(spans, vectors, strict=True):
            row.store(span, vector)


def scales_of(scales: Operand, format: Format, at: Coordinates, token: Value, block: Any) -> Row:
    """A token's scales from `block` on. Swizzled ones run to the next multiple of four."""
    if not format.swizzled:
        return scales.at(*at).onward(block)
    within = token % 32 * 16 + token % 128 // 32 * 4 + block % 4
    return scales.at(token // 128 * 128).moved(block // 4 * 512 + within)


def _scale_and_inverse(peak: Value, format: Format, tensor_scale: Any) -> tuple[Value, Value]:
    if format.scale == "e8m0":
        scale = where(peak < float("inf"), maximum(((peak.view(I32) + 0x1FFFFF) >> 23) - 8, 0), 255)
        return scale, power_of_two(127 - scale)
    if format.scale == "e4m3":
        scale = to_minifloat(peak * (1 / (tensor_scale * format.largest)), "e4m3")
        return scale, where(scale.equals(0), 0, 1 / (from_minifloat(scale, "e4m3") * tensor_scale))
    scale = maximum(peak * (1 / format.largest), SMALLEST_SCALE)
    if format.coarse:
        coarse = (scale.view(I32) + COARSE_CARRY) & COARSE_MASK | COARSE_REST
        scale = where(scale < float("inf"), coarse.view(F32), scale)
    return scale * max(format.rotation, 1) ** 0.5, 1 / scale


def _encode(x: Value, element: str) -> Value:
    if element == "int8":
        return intrinsic("rint", where(x.is_nan(), 0, x)).to(I32)
    codes = to_minifloat(x, element)
    return codes[0::2] | (codes[1::2] << 4) if element == "e2m1" else codes


class Store(NamedTuple):
    """The store that kernels share: a row rounded to its dtype and then, if a format is named, quantized."""

    out: Any
    outlet: Any
    format: str | None = None
    dtype: torch.dtype | None = None
    width: Any = None
    scales: Any = None
    tensor_scale: Any = None
    values: Any = None  # a row's, until its scales are known
    factors: Any = None  # each block's peak, and then the inverse of its scale

    @contextmanager
    def row(self, at: Coordinates, token: Value) -> Iterator[Row]:
        """Where a kernel writes a token's result."""
        if self.format is None:
            yield self.outlet.row(self.out.at(*at))
            return
        format, values, width = STORES[self.format], self.values.at(), self.width.size
        block = format.block or (width + GROUP - 1) // GROUP * GROUP
        blocks = (width + block - 1) // block if format.block else 1
        for column in loop(width // GROUP * GROUP, block * blocks, GROUP):
            values.store(Span(column, GROUP), constant(0, F32, GROUP))
        yield replace(values, precision=self.dtype)

        if format.rotation:
            rotate(values, width, format.rotation)
        tensor_scale = self.tensor_scale and maximum(self.tensor_scale.at()[0], SMALLEST_SCALE)
        if format.scale is None:
            self.factors.at()[0] = 1 / tensor_scale
        else:
            self._find_scales(format, block, blocks, tensor_scale, at, token)
        if self.out is not None:
            self._write_codes(format, self.out.at(*at))

    def _find_scales(
        self, format: Format, block: Any, blocks: Any, tensor_scale: Any, at: Coordinates, token: Value
    ) -> None:
        values, factors = self.values.at(), self.factors.at()
        for number in loop(0, blocks):
            peak = Variable(constant(0, I32, GROUP))  # compared as integers, among which NaN is the largest
            for column in loop(0, block, GROUP):
                peak.set(maximum(peak, abs(values.load(Span(number * block + column, GROUP))).view(I32)))
            factors[number] = peak.fold(maximum).view(F32)
        for span in Width(blocks, SCALE_RUN).spans():
            whole = Span(span.start, SCALE_RUN)
            scale, inverse = _scale_and_inverse(factors.load(whole), format, tensor_scale)
            scales_of(self.scales, format, at, token, span.start).store(span._replace(start=0), scale)
            factors.store(whole, inverse)

    def _write_codes(self, format: Format, out: Row) -> None:
        paired = format.element == "e2m1"  # and padded to whole blocks
        for span in (Width(self.width.size + GROUP - 1, GROUP, False) if paired else self.width).spans():
            inverse = self.factors.at()[span.start // format.block if format.block else 0]
            codes = _encode(self.values.at().load(span._replace(count=None)) * inverse, format.element)
            out.store(Span(span.start // 2, GROUP // 2) if paired else span, codes)


def _zero_kernel(thread: Thread, out: Operand, size: Value) -> None:
    for _, start, stop in thread.runs(1, size, GROUP):
        for column in loop(start, stop, GROUP):
            out.at().store(Span(column, GROUP), constant(0, I8, GROUP))


def streamed_scales(scales: Tensor | None, format: str | None) -> Tensor | None:
    """The scales, if they have the token axes of the codes."""
    return None if format is None or STORES[format].swizzled else scales


def plan_store(
    program: Program, out: Any, outlet: Outlet, by_token: Any, scales: Tensor | None, tensor_scale: Tensor | None,
    format: str | None, dtype: torch.dtype, width: int,
) -> Store:  # fmt: skip
    """`out` and `by_token` are the operands of the result and of its `streamed_scales`."""
    if format is None:
        return Store(out, outlet)
    if scales is not None and STORES[format].swizzled:  # its padding
        program.add(_zero_kernel, scales.numel(), out=operand(scales.view(-1)), size=scales.numel())
    values, factors = (program.temporary(size, private=True) for size in (width + 128, width // GROUP + 2 * SCALE_RUN))
    parts = by_token or operand(scales), operand(tensor_scale), operand(values), operand(factors)
    return Store(out, outlet, format, dtype, Width.of(width, GROUP), *parts)
