"""Running a model benchmark: one step, stock, compiled and accelerated."""

import statistics
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn

import interfuse as fuse
from interfuse.bench.model_cases import Step
from interfuse.bench.results import COMPILED, EAGER, OURS, Measurement, Result
from interfuse.bench.timing import wall_time

ROUNDS, STEPS = 3, 5


@contextmanager
def accelerated(model: nn.Module) -> Iterator[None]:
    fuse.accelerate(model)
    try:
        yield
    finally:
        fuse.restore(model)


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


MODES: dict[str, Callable[[nn.Module], AbstractContextManager[object]]] = {
    EAGER: nullcontext,
    COMPILED: compiled,
    OURS: accelerated,
}


def _peak_bytes(step: Step, device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    step.run()
    return torch.cuda.max_memory_allocated(device)


@torch.inference_mode()
def run(step: Step, device: torch.device, skip: Collection[str] = ()) -> Result:
    modes = {name: mode for name, mode in MODES.items() if name not in skip}
    result, stock_output = Result(step.name), step.run().float()
    for name, mode in modes.items():
        with mode(step.model):
            error = (step.run().float() - stock_output).norm() / stock_output.norm()
            result.contenders[name] = Measurement(relative_error=error.item(), peak_bytes=_peak_bytes(step, device))
    # A GPU at its power limit drifts, so the contenders take turns, and each turn starts with a step that is not timed.
    times: dict[str, list[float]] = {name: [] for name in modes}
    for _ in range(ROUNDS):
        for name, mode in modes.items():
            with mode(step.model):
                step.run()
                times[name] += [wall_time(step.run, device, repeats=1) for _ in range(STEPS)]
    for name in modes:
        result.contenders[name].seconds = statistics.median(times[name])
    return result
