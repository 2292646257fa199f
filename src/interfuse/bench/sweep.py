"""Seeded random cases, to find slow corners: any size, odd widths, views, each dtype and each way of calling."""

import math
import random
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from types import SimpleNamespace as Inputs
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import interfuse as fuse
from interfuse.bench import attention, mla, model_cases, models, op_cases, ops, peers, quantized_cases
from interfuse.bench.op_cases import BF16, FP32, Case
from interfuse.bench.results import COMPILED, Result
from interfuse.bench.timing import Call

MOST_ELEMENTS = 10 * 16384 * 3072  # of one operand: ten times a long clip's
OPS = ("rms_rope", "rope", "adaln", "residual_adaln", "gated_residual", "activation", "store", "Linear")
LARGER = ("attention", "MLAProjection", "DiTBlock", "model")  # one of these follows each round of the ops
STREAMS = ("x", "branch", "up", "q", "k")

VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "": lambda x: x,
    "sliced": lambda x: F.pad(x, (32, 32))[..., 32:-32],
    "stepped": lambda x: torch.stack((x, x), -2)[..., 0, :],
}


def _count(rng: random.Random, low: int, high: int) -> int:
    """Each decade is as likely as the next."""
    return round(math.exp(rng.uniform(math.log(low), math.log(max(high, low)))))


def _tokens(rng: random.Random, width: int, shrink: int) -> int:
    """Half of the cases are large, since only those can be held to the ceiling."""
    most = max(MOST_ELEMENTS // shrink**2 // width, 1)
    return _count(rng, rng.choice([1, max(most // 20, 1)]), most)


def _layer_case(tokens: int, depth: int, rows: int, format: str) -> Case:
    def ours(i: Inputs) -> Call:
        return partial(fuse.nn.Linear(fuse.quantize(i.weight, format)), i.x)

    case = quantized_cases.linear_case(tokens, depth, rows, format)
    return replace(case, name=f"nn.Linear {tokens} x {depth} x {rows}, {format}", ours=ours)


def _op_case(op: str, rng: random.Random, shrink: int) -> Case:
    width, pairing = 128 * rng.randrange(3, 65) + rng.choice([0, 0, 0, 8, 1]), rng.choice(["interleaved", "half"])
    heads, dim, length = rng.randrange(2, 65), rng.choice([40, 64, 72, 96, 128, 128, 256]), _tokens(rng, width, shrink)
    if op == "rms_rope":
        batch, layout = rng.choice([1, 1, 2, 3]), rng.choice(["BHND", "BNHD"])
        length = _tokens(rng, 2 * batch * heads * dim, shrink)
        shape = (batch, heads, length, dim) if layout == "BHND" else (batch, length, heads, dim)
        return op_cases.rms_rope_case(layout, shape, pairing, FP32, matrices=rng.random() < 0.5)
    if op == "rope":
        group = heads, rng.choice([1, 2, 8, heads])
        length = min(_tokens(rng, 128 * sum(group), shrink), op_cases.CACHE_ROWS)
        return op_cases.cached_rope_case(length, pairing, rng.random() < 0.5, group)
    if op == "activation":
        return op_cases.activation_case(rng.choice(["silu", "gelu_tanh"]), length, width, rng.random() < 0.7)
    if op == "Linear":
        depth, rows = (256 * rng.randrange(4, 33) for _ in range(2))
        format = rng.choice(["fp8", "int8", "int8_convrot", "fp8_block"])
        return _layer_case(_tokens(rng, 4 * (depth + rows), shrink), depth, rows, format)
    split, rms = rng.choice([None, length // 3]), rng.random() < 0.5
    if op != "store":
        return op_cases.adaln_case(op, length, width, split, rms)
    producer = rng.choice(["adaln", "residual_adaln", None])
    if producer is None:
        base = op_cases.activation_case("silu", length, width, gated=True)
    else:
        base = op_cases.adaln_case(producer, length, width, split, rms)
    return quantized_cases.store_case(base, (length, width), rng.choice(["fp8", "int8"]))


def _varied(case: Case, rng: random.Random) -> Case:
    """With other dtypes and strides, and called from a graph, from eager code or from compiled code."""
    dtype = rng.choice([BF16, BF16, torch.float16, *[FP32] * (case.flops is None and " into " not in case.name)])
    view, caller = rng.choice(["", *VIEWS]), rng.choice(["graph", "graph", "eager", "compiled"])

    def vary(name: str, value: Any) -> Any:
        value = value.to(dtype) if isinstance(value, Tensor) and value.dtype == BF16 else value
        return VIEWS[view](value) if name in STREAMS and value is not None else value

    def draw() -> Inputs:
        return Inputs(**{name: vary(name, value) for name, value in vars(case.draw()).items()})

    def compiled(i: Inputs) -> Call:
        call = case.ours(i)
        return torch.compile(lambda: call(), fullgraph=True)

    return replace(
        case, name=", ".join(filter(None, (case.name, str(dtype).removeprefix("torch."), view, caller))), draw=draw,
        bytes_moved=case.bytes_moved * dtype.itemsize // 2, wall=caller != "graph",
        ours=compiled if caller == "compiled" else case.ours, wrappers={} if caller == "compiled" else case.wrappers,
    )  # fmt: skip


def _larger_job(
    kind: str, rng: random.Random, shrink: int, device: torch.device, skip: Collection[str]
) -> tuple[str, Callable[[], Result]]:
    if kind == "attention":
        return attention.attention_job(_count(rng, 256, 65536) // shrink, rng.randrange(2, 33), 128, device)
    if kind == "DiTBlock":
        return attention.block_job(_count(rng, 256, 32768) // shrink, shrink, device)
    if kind == "MLAProjection":
        sizes = mla.Sizes(hidden=128 * rng.randrange(8, 57), heads=rng.randrange(4, 65))
        mode, tokens = rng.choice(mla.MODES), _count(rng, 1, 16384 // shrink)
        name = f"mla {mode}, {tokens} x {sizes.hidden}, {sizes.heads} heads"
        return name, partial(mla.run, name, sizes, mode, tokens, device, False, skip)
    family, smaller = rng.choice(list(model_cases.MODELS)), min(shrink * rng.choice([2, 4, 8]), 64)
    return f"{family}, shrunk {smaller}", lambda: models.run(
        model_cases.build(family, device, BF16, smaller), device, skip
    )


def jobs(
    count: int, seed: int, shrink: int, device: torch.device, accuracy: bool, skip: Collection[str]
) -> Iterator[tuple[str, Callable[[], Result]]]:
    """Beside eager PyTorch and the copy ceiling alone."""
    rng, skip = random.Random(seed), {*skip, COMPILED, *peers.PACKAGES}
    for number in range(count):
        turn, place = divmod(number, len(OPS) + 1)
        if place == len(OPS):
            yield _larger_job(LARGER[turn % len(LARGER)], rng, shrink, device, skip)
        else:
            case = _varied(_op_case(OPS[place], rng, shrink), rng)
            yield case.name, partial(ops.run, case, device, accuracy, skip)
