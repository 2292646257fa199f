"""Plain and gated activations."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from interfuse.backends.cpu.codes import Store, plan_store, streamed_scales
from interfuse.backends.cpu.memory import Width, cheapest_ways
from interfuse.backends.cpu.operands import Operand, token_layout
from interfuse.backends.cpu.outlet import plan_outlet
from interfuse.backends.cpu.program import Program, planner
from interfuse.backends.cpu.reshaping import by_rows, recut
from interfuse.backends.cpu.shares import Thread
from interfuse.backends.cpu.vectors import F32, I32, Value, fma, maximum, minimum, where

_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves the nearest integer in the low bits, with the bias of an exponent
_LOG2_E = 1 / math.log(2)

# 2**x on [-1/2, 1/2], interpolated at Chebyshev nodes, to 2e-9. The highest power comes first.
_EXP2 = (1.5461445e-4, 1.3400428e-3, 9.6180567e-3, 5.5503272e-2, 0.24022651, 0.69314721, 1.0)
# Formula 7.1.26 of Abramowitz and Stegun: erfc(z) is exp(-z**2) times this in 1 / (1 + p z), to 1.5e-7.
_ERFC, _ERFC_P = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0), 0.3275911


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result: Any = coefficients[0]
    for coefficient in coefficients[1:]:
        result = fma(result, x, coefficient)
    return result


def _exp2(x: Value) -> Value:
    """Zero and infinity beyond the normal numbers."""
    x = maximum(minimum(x, 128), -127)
    shifted = x + _ROUNDER
    return _polynomial(x - (shifted - _ROUNDER), _EXP2) * (shifted.view(I32) << 23).view(F32)


def _gelu(x: Value) -> Value:
    tail = _polynomial(1 / fma(abs(x), _ERFC_P * 0.5**0.5, 1), _ERFC) * _exp2(fma(x * x, -_LOG2_E / 2, -1))
    return x * where(x < 0, tail, 1 - tail)


def _gelu_tanh(x: Value) -> Value:
    slope = -2 * math.sqrt(2 / math.pi) * _LOG2_E
    return x / (1 + _exp2(x * fma(x * x, 0.044715 * slope, slope)))


FUNCTIONS: dict[str | None, Callable[[Value], Value]] = {
    None: lambda x: x,
    "sigmoid": lambda x: 1 / (1 + _exp2(x * -_LOG2_E)),
    "silu": lambda x: x / (1 + _exp2(x * -_LOG2_E)),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
}


def activation_kernel(
    thread: Thread, x: Operand, up: Any, prefix: Any, store: Store, sizes: tuple[Value, ...], width: Width,
    prefix_width: Any, kind: str | None,
) -> None:  # fmt: skip
    """out = cat([prefix, act(x) * up], -1)"""
    for at, token in thread.tokens(sizes):
        rows = [operand and operand.at(*at) for operand in (x, up, prefix)]
        with store.row(at, token) as out:
            if prefix is not None:
                for span in prefix_width.spans():
                    out.store(span, rows[2].load(span))
                out = out.onward(prefix_width.size)
            for span in width.prefetching([operand.after(*at) for operand in (x, up) if operand]):
                y = FUNCTIONS[kind](rows[0].load(span))
                out.store(span, y if up is None else y * rows[1].load(span))


def add_steps(
    program: Program, x: Tensor, up: Tensor | None, prefix: Tensor | None, tensor_scale: Tensor | None,
    out: Tensor | None, scales: Tensor | None, kind: str | None, format: str | None,
) -> None:  # fmt: skip
    elementwise = format is None and prefix is None
    for x_part, up_part, out_part in recut([x, up, out]) if elementwise else [[x, up, out]]:
        inputs = by_rows(program, x_part), by_rows(program, up_part), prefix, tensor_scale
        _add_step(program, *inputs, out_part, scales, kind, format)


def _add_step(
    program: Program, x: Tensor, up: Any, prefix: Any, tensor_scale: Any, out: Any, scales: Any,
    kind: str | None, format: str | None,
) -> None:  # fmt: skip
    shape = x.shape if up is None else np.broadcast_shapes(x.shape, up.shape)
    streams = {"x": x, "up": up, "prefix": prefix, "out": out, "scales": streamed_scales(scales, format)}
    sizes, operands = token_layout(shape, streams)
    ways, before = 1 if format else cheapest_ways(x.dtype), 0 if prefix is None else prefix.shape[-1]
    lanes, outlet = max(16, 2 * program.target.lanes), plan_outlet(program, None if format else out, x, before)
    result = operands.pop("out"), outlet, operands.pop("scales"), scales, tensor_scale, format, x.dtype
    program.add(
        activation_kernel, math.prod(sizes) * (before + 2 * shape[-1]), **operands, sizes=sizes, kind=kind,
        store=plan_store(program, *result, before + shape[-1]), width=Width.of(shape[-1], lanes, ways),
        prefix_width=None if prefix is None else Width.of(before, lanes, ways),
    )  # fmt: skip


plan = planner(add_steps)
