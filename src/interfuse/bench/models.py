"""Running a model benchmark: one step, stock, compiled and accelerated, or quantized by us and by torchao."""

import copy
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

import interfuse as fuse
from interfuse.bench.model_cases import Step
from interfuse.bench.results import COMPILED, EAGER, OURS, Measurement, Result
from interfuse.bench.timing import glue_time, in_turns, wall_time

ROUNDS, SETTLING_STEPS, STEPS = 4, 2, 3
TORCHAO = "compiled torchao"


@contextmanager
def accelerated(model: nn.Module) -> Iterator[None]:
    fuse.accelerate(model)
    try:
        yield
    finally:
        fuse.restore(model)


@contextmanager
def eight_bit_attention(model: nn.Module) -> Iterator[None]:
    fuse.accelerate(model, attention="8bit")
    try:
        yield
    finally:
        fuse.accelerate(model, attention="16bit")


@contextmanager
def compiled(model: nn.Module) -> Iterator[None]:
    """What diffusers' `compile_repeated_blocks(fullgraph=True)` does, but undone afterwards."""
    names = getattr(model, "_repeated_blocks", None) or model._no_split_modules
    blocks = [module for module in model.modules() if type(module).__name__ in names]  # type: ignore[operator]
    for block in blocks:
        block.compile(fullgraph=True)
    try:
        yield
    finally:
        for block in blocks:
            block._compiled_call_impl = None


Contender = tuple[Step, Callable[[nn.Module], AbstractContextManager[object]]]


def _twin(step: Step) -> Step:
    """A copy that shares the weights, which quantizing replaces but does not write."""
    return step._replace(model=copy.deepcopy(step.model, {id(weight): weight for weight in step.model.parameters()}))


def _quantized_contenders(step: Step, format: str, device: torch.device, skip: Collection[str]) -> dict[str, Contender]:
    ours = _twin(step)
    fuse.accelerate(ours.model, quantize=format)
    contenders: dict[str, Contender] = {OURS: (ours, nullcontext)}
    if device.type == "cuda" and hasattr(step.model, "set_attention_backend"):
        contenders[f"{OURS}, 8-bit attention"] = ours, eight_bit_attention
    if format != "fp8" or device.type != "cuda" or TORCHAO in skip or not find_spec("torchao"):
        return contenders
    torchao = import_module("torchao.quantization")
    config = torchao.Float8DynamicActivationFloat8WeightConfig(granularity=torchao.PerRow(), set_inductor_config=False)
    same = {name for name, module in ours.model.named_modules() if isinstance(module, fuse.nn.Linear)}
    in_blocks = {
        name
        for name, module in step.model.named_modules()
        if isinstance(module, nn.Linear) and re.search(r"s\.\d+\.", name)
    }
    for label, layers in ((f"{TORCHAO}, our layers", same), (f"{TORCHAO}, all block layers", in_blocks)):
        contenders[label] = _twin(step), compiled
        torchao.quantize_(contenders[label][0].model, config, filter_fn=lambda _, name, layers=layers: name in layers)
    return contenders


def _peak_bytes(step: Step, device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    step.run()
    return torch.cuda.max_memory_allocated(device)


@torch.no_grad()
def run(step: Step, device: torch.device, skip: Collection[str] = (), quantize: str | None = None) -> Result:
    contenders: dict[str, Contender] = {EAGER: (step, nullcontext)}
    if quantize is None:
        contenders |= {COMPILED: (step, compiled), OURS: (step, accelerated)}
    else:
        contenders |= _quantized_contenders(step, quantize, device, skip)
    contenders = {name: contender for name, contender in contenders.items() if name not in skip}
    result, stock_output = Result(step.name + (f", {quantize}" if quantize else "")), step.run().float()
    for name, (own, mode) in contenders.items():
        with mode(own.model):
            error = (own.run().float() - stock_output).norm() / stock_output.norm()
            peak = None if quantize else _peak_bytes(own, device)  # which would count the other contenders' copies
            result.contenders[name] = Measurement(relative_error=error.item(), peak_bytes=peak)

    def read(own: Step, mode: Any) -> float:
        with mode(own.model):
            wall_time(own.run, device, repeats=SETTLING_STEPS)
            return wall_time(own.run, device, repeats=STEPS)

    for name, seconds in in_turns({name: partial(read, *both) for name, both in contenders.items()}, ROUNDS).items():
        result.contenders[name].seconds = seconds
    for name, (own, mode) in contenders.items() if device.type == "cuda" else ():
        with mode(own.model):
            own.run()
            result.contenders[name].glue_seconds = glue_time(own.run)
    return result
