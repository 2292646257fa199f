"""The benchmarks of quantizing stores and of linear layers."""

from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace as Inputs
from typing import Any

import torch
import torch.nn.functional as F

import interfuse as fuse
from interfuse.bench import formulas, peers
from interfuse.bench.op_cases import BF16, Case, activation_case, adaln_case
from interfuse.bench.timing import Call
from interfuse.formats import FORMATS, parts
from interfuse.ops.linear import input_format


def _plain_case(length: int, width: int) -> Case:
    def ours(i: Inputs, quantize: str = "", **store: Any) -> Call:
        return lambda: fuse.quantize(i.x, quantize, **store)

    return Case(
        f"quantize {length} x {width}", 4 * length * width,
        lambda: Inputs(x=torch.randn(length, width, dtype=BF16)), lambda i: i.x, ours,
    )  # fmt: skip


def store_case(base: Case, shape: tuple[int, int], format: str, find_scale: bool = False) -> Case:
    """`base`, whose last result has `shape`, with that result quantized."""
    has_scale = bool(FORMATS[format].tensor_range) and not find_scale

    def draw() -> Inputs:
        return Inputs(**vars(base.draw()), tensor_scale=torch.tensor(32 / max(FORMATS[format].tensor_range, 1)))

    def ours(i: Inputs) -> Call:
        return base.ours(i, quantize=format, tensor_scale=i.tensor_scale if has_scale else None)

    def formula(i: Inputs) -> list[Any]:
        *others, last = formulas.as_list(base.formula(i))
        return [*others, formulas.quantize_rows(last, format)]

    op = base.name.split()[0]
    stored = sum(torch.Size(part.shape).numel() * part.dtype.itemsize for part in parts(FORMATS[format], shape) if part)
    return replace(
        base, name=f"{base.name} into {format}" + ", scale found" * find_scale, draw=draw, ours=ours,
        bytes_moved=base.bytes_moved - 2 * shape[0] * shape[1] + stored, exact=base.formula, wrappers={},
        formula=formula if format in ("fp8", "int8") else None, recast=None,
        peers={} if find_scale else peers.quantizing(op, format, base.formula, base.peers.get("SGLang")),
    )  # fmt: skip


def linear_case(tokens: int, depth: int, rows: int, format: str | None, activation: str | None = None) -> Case:
    """Where the format's activations are quantized too, they arrive so, as they do from a fused producer."""

    def draw() -> Inputs:
        return Inputs(
            x=torch.randn(tokens, depth, dtype=BF16), weight=torch.randn(rows, depth, dtype=BF16) / depth**0.5
        )

    def formula(i: Inputs) -> torch.Tensor:
        product = F.linear(i.x, i.weight)
        return formulas.activate(product[:, : rows // 2], product[:, rows // 2 :], "silu") if activation else product

    def ours(i: Inputs) -> Call:
        weight = fuse.quantize(i.weight, format) if format else i.weight
        meets = (
            input_format(weight.format, weight.shape, weight.device, BF16)
            if isinstance(weight, fuse.Quantized)
            else None
        )
        x = fuse.quantize(i.x, meets) if meets else i.x
        return lambda: fuse.linear(x, weight, activation=activation)

    name = f"linear {tokens} x {depth} x {rows}, {format or 'bf16'}" + (f", {activation}" if activation else "")
    moved = 2 * (tokens * depth + rows * depth + tokens * rows)
    return Case(name, moved, draw, formula, ours, peers.matmul(format, activation), flops=2 * tokens * depth * rows)


def store_cases(shrink: int = 1) -> Iterator[Case]:
    length = 16384 // shrink
    producers = [
        (adaln_case("residual_adaln", length, 5376, None, rms=True), 5376),
        (adaln_case("adaln", length, 5376, None, rms=True), 5376),
        (activation_case("silu", length, 14336, gated=True), 14336),
        (_plain_case(length, 5376), 5376),
    ]
    for base, width in producers:
        yield from (store_case(base, (length, width), format) for format in ("fp8", "int8", "nvfp4"))
    for base, width in producers[::2]:
        yield store_case(base, (length, width), "nvfp4", find_scale=True)
        yield from (store_case(base, (length, width), format) for format in ("int8_convrot", "fp8_block", "mxfp8"))


def linear_cases(shrink: int = 1) -> Iterator[Case]:
    for tokens, depth, rows in ((4608, 3072, 12288), (16384, 5376, 28672)):
        sizes = tokens // shrink, depth, rows // shrink
        for format in (None, "fp8", "int8"):
            yield from (
                linear_case(*sizes, format, activation) for activation in (None, "swiglu") if format or activation
            )
        yield from (linear_case(*sizes, format) for format in ("fp8_block", "nvfp4"))
    yield linear_case(32, 4096, 14336 // shrink, "nvfp4")
