"""Expanding a quantized tensor."""

import math
from typing import Any

import torch
from torch import Tensor

from interfuse.backends.cpu.codes import GROUP, from_minifloat, rotate, scales_of, streamed_scales
from interfuse.backends.cpu.memory import Row, Span, Width
from interfuse.backends.cpu.operands import Operand, operand, token_layout
from interfuse.backends.cpu.program import Program, planner
from interfuse.backends.cpu.shares import Thread
from interfuse.backends.cpu.vectors import F32, I32, Value, clamp, interleave, maximum, where
from interfuse.formats import FORMATS, Format


def _elements(codes: Row, span: Span, element: str) -> Value:
    if element == "e2m1":
        pairs = codes.load(Span(span.start // 2, span.lanes // 2))
        return from_minifloat(interleave(pairs, pairs >> 4), element)
    return codes.load(span).to(F32) if element == "int8" else from_minifloat(codes.load(span), element)


def _scale(stored: Value, format: Format, tensor_scale: Any) -> Value:
    if format.scale == "e4m3":
        return from_minifloat(stored, "e4m3") * tensor_scale
    if format.scale == "e8m0":
        return where(stored.equals(-1), math.nan, maximum(stored.to(I32, signed=False) << 23, 1 << 22).view(F32))
    return stored


def dequantize_kernel(
    thread: Thread, codes: Operand, scales: Any, tensor_scale: Any, out: Operand, rotated: Any,
    sizes: tuple[Value, ...], width: Width, name: str,
) -> None:  # fmt: skip
    format, limit = FORMATS[name], torch.finfo(out.dtype).max  # a code may have been rounded up past it
    overall = tensor_scale and tensor_scale.at()[0]
    for at, token in thread.tokens(sizes):
        row, result = codes.at(*at), out.at(*at)
        if format.rotation:
            for span in width.spans():
                rotated.at().store(span, _elements(row, span, format.element))
            rotate(rotated.at(), width.size, format.rotation)
        for span in width.spans():
            values = (
                rotated.at().load(span) * format.rotation**0.5
                if format.rotation
                else _elements(row, span, format.element)
            )
            block = span.start // format.block if format.block else 0
            scale = (
                overall if scales is None else _scale(scales_of(scales, format, at, token, block)[0], format, overall)
            )
            result.store(span, clamp(values * scale, limit))


def add_steps(
    program: Program, codes: Tensor, scales: Tensor | None, tensor_scale: Tensor | None, out: Tensor,
    format: str, width: int, dtype: torch.dtype,
) -> None:  # fmt: skip
    sizes, operands = token_layout(out.shape, {"codes": codes, "scales": streamed_scales(scales, format), "out": out})
    operands["scales"] = operands["scales"] or operand(scales)
    rotated = program.temporary(width, private=True) if FORMATS[format].rotation else None
    program.add(
        dequantize_kernel, out.numel(), **operands, tensor_scale=operand(tensor_scale), rotated=operand(rotated),
        sizes=sizes, width=Width.of(width, GROUP), name=format,
    )  # fmt: skip


plan = planner(add_steps)
