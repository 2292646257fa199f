"""Residual, norm and modulation. A row is read from memory once, and from the L1 cache after that."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from interfuse.backends.cpu.codes import plan_store, streamed_scales
from interfuse.backends.cpu.memory import Row, Span, Width, cheapest_ways
from interfuse.backends.cpu.operands import LANES, Coordinates, Operand, operand
from interfuse.backends.cpu.outlet import Outlet, plan_outlet
from interfuse.backends.cpu.program import Program, planner
from interfuse.backends.cpu.reshaping import by_rows
from interfuse.backends.cpu.rows import modulated_layout
from interfuse.backends.cpu.shares import Thread
from interfuse.backends.cpu.vectors import F32, Value, Variable, clamp, constant, dot, fma, intrinsic, when
from interfuse.backends.layout import Ints


def sums_of(row: Row, width: Width, centre: Value | None = None) -> tuple[Value, Value]:
    """Of a row and of its squares."""
    total, squares = (Variable(constant(0, F32, width.lanes)) for _ in range(2))
    for span in width.spans():
        values = row.load(span) if centre is None else span.masked(row.load(span) - centre)
        total.set(total + values)
        squares.set(fma(values, values, squares))
    return total.fold(), squares.fold()


def inverse_deviation(variance: Value, eps: Value) -> Value:
    return 1 / intrinsic("sqrt", variance + eps)


def _normalizer(row: Row, width: Width, norm: str | None, eps: Value) -> Callable[[Span], Value]:
    """Takes a row's statistics, and returns what loads it normalised."""
    if norm is None:
        return row.load
    count = width.size.to(F32)
    total, squares = sums_of(row, width)
    if norm == "rms":
        inverse = inverse_deviation(squares / count, eps)
        return lambda span: row.load(span) * inverse
    mean = total / count
    variance = Variable(squares / count - mean * mean)
    with when(~(variance > 4 * mean * mean)):  # that difference has lost bits, so the row is centred first
        variance.set(sums_of(row, width, mean)[1] / count)
    inverse = inverse_deviation(variance, eps)
    return lambda span: (row.load(span) - mean) * inverse


class Affine(NamedTuple):
    """`(h * (weight + weight_offset) + bias) * (1 + scale) + shift`, as one factor and one term."""

    weight: Any
    weight_offset: Any
    bias: Any = None
    scale: Any = None
    shift: Any = None
    kept: Any = None  # the factors and terms of the last row of modulation, which most tokens share with the next

    def _parts(self, at: Coordinates, span: Span) -> tuple[Any, Any]:
        tables = self.weight, self.bias, self.scale, self.shift
        factor, term, scale, shift = (table and table.at(*at).load(span) for table in tables)
        if factor is not None and self.weight_offset is not None:
            factor = factor + self.weight_offset
        if scale is not None:
            factor = 1 + scale if factor is None else fma(factor, scale, factor)
            term = None if term is None else fma(term, scale, term)
        return factor, term if shift is None else shift if term is None else term + shift

    def for_token(self, at: Coordinates, width: Width, places: list[Variable]) -> Callable[[Value, Span], Value]:
        """`places` remembers where in the scale and the shift the kept row lies."""

        def apply(h: Value, span: Span) -> Value:
            if self.kept is not None:
                return fma(h, *(self.kept.at(index).load(span.whole) for index in range(2)))
            factor, term = self._parts(at, span)
            h = h if factor is None else h * factor
            return h if term is None else h + term

        if self.kept is not None:
            now = [constant(0) if table is None else dot(table.strides, at) for table in (self.scale, self.shift)]
            with when(~(places[0].equals(now[0]) & places[1].equals(now[1]))):
                for place, offset in zip(places, now, strict=True):
                    place.set(offset)
                for span in width.spans():
                    for index, part in enumerate(self._parts(at, span)):
                        neutral = constant(1 - index, F32, span.lanes)
                        self.kept.at(index).store(span.whole, neutral if part is None else part)
        return apply


def adaln_kernel(
    thread: Thread, x: Operand, branch: Any, gate: Any, x_out: Any, store: Any, branch_affine: Affine, affine: Affine,
    outlet: Outlet, rows: Any, sizes: tuple[Value, ...], width: Width, eps: Value, branch_norm: str | None,
    norm: str | None, saturate: bool,
) -> None:  # fmt: skip
    """x_out = x + gate * affine(norm(branch)); h_out = affine(norm(x_out))."""
    places = [Variable(constant(-1)) for _ in range(2)]
    for at, token in thread.tokens(sizes):
        picked = at if rows is None else (*at, rows.row(*at))
        stream, coming = x.at(*at), [t.after(*at) for t in (x, branch) if t is not None]
        if branch is not None:
            normalized = _normalizer(branch.at(*at), width, branch_norm, eps)
            weighted = branch_affine.for_token(picked, width, [])
            gates, total = gate and gate.at(*picked), outlet.row(x_out.at(*at))
            for span in width.prefetching(coming if store is None else coming[:1]):
                update, h = weighted(normalized(span), span), stream.load(span)
                h = h + update if gate is None else fma(gates.load(span), update, h)
                total.store(span, clamp(h, torch.finfo(x.dtype).max) if saturate else h)
            # The rest is asked for in the second pass, so that memory is busy in both.
            stream, coming = total, [coming[1], outlet.row(x_out.after(*at))]
        if store is not None:
            normalized, modulated = _normalizer(stream, width, norm, eps), affine.for_token(picked, width, places)
            with store.row(at, token) as out:
                for span in width.prefetching(coming):
                    out.store(span, modulated(normalized(span), span))


def add_steps(
    program: Program, x: Tensor, branch: Tensor | None = None, branch_weight: Tensor | None = None,
    gate: Tensor | None = None, scale: Tensor | None = None, shift: Tensor | None = None, weight: Tensor | None = None,
    bias: Tensor | None = None, index: Tensor | None = None, tensor_scale: Tensor | None = None,
    x_out: Tensor | None = None, h_out: Tensor | None = None, scales: Tensor | None = None,
    segments: Ints | None = None, branch_norm: str | None = None, saturate: bool = False, modulates: bool = True,
    norm: str | None = None, weight_offset: float = 0.0, eps: float = 0.0, format: str | None = None,
) -> None:  # fmt: skip
    x, branch = by_rows(program, x), by_rows(program, branch)
    streams = {"x": x, "branch": branch, "x_out": x_out, "h_out": h_out, "scales": streamed_scales(scales, format)}
    tables, width, offset = {"gate": gate, "scale": scale, "shift": shift}, x.shape[-1], float(weight_offset) or None
    sizes, operands, rows = modulated_layout(program, x.shape, streams, tables, index, segments)
    outlet = plan_outlet(program, None if format else h_out, x)
    result = operands.pop("h_out"), outlet, operands.pop("scales"), scales, tensor_scale, format, x.dtype, width
    kept = None if scale is None and shift is None else program.temporary(2, width + LANES, private=True)
    affine = Affine(operand(weight), offset, operand(bias), operands.pop("scale"), operands.pop("shift"), operand(kept))
    program.add(
        adaln_kernel, x.numel(), **operands, store=plan_store(program, *result) if modulates else None,
        branch_affine=Affine(operand(branch_weight), offset), affine=affine, rows=rows, sizes=tuple(sizes),
        width=Width.of(width, LANES, cheapest_ways(x.dtype)), eps=float(eps), branch_norm=branch_norm, norm=norm,
        outlet=plan_outlet(program, x_out, x), saturate=bool(saturate),
    )  # fmt: skip


plan = planner(add_steps)
