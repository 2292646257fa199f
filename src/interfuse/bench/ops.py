"""Running an op benchmark: ours, the copy ceiling, eager, torch.compile and the installed peers."""

from collections.abc import Callable, Collection
from functools import partial
from types import SimpleNamespace as Inputs
from typing import Any

import torch
from torch import Tensor

from interfuse import Quantized
from interfuse.bench import peers
from interfuse.bench.formulas import as_list
from interfuse.bench.op_cases import Case
from interfuse.bench.results import CEILING, COMPILED, EAGER, OURS, Measurement, Result
from interfuse.bench.timing import Call, device_clock, in_turns, input_sets, wall_time

ONE_LAUNCH = "torch.mul"  # beside the wall times of small cases: what the simplest launch costs on this host
SMALL_BYTES = 10**7


def _contenders(case: Case, device: torch.device) -> dict[str, Callable[[Inputs], Call]]:
    def ceiling(_: Inputs) -> Call:
        # Multiplying is faster than clone(), so it is the harder bar.
        return partial(torch.mul, torch.randn(case.bytes_moved // 4, dtype=torch.bfloat16, device=device), 2)

    def compiled(formula: Any, inputs: Inputs) -> Call:
        return partial(torch.compile(formula, fullgraph=True, dynamic=False), inputs)

    contenders = {OURS: case.ours} | {f"{OURS}, {name}": bind for name, bind in case.wrappers.items()}
    if case.flops is None:
        contenders[ONE_LAUNCH if case.wall and case.bytes_moved < SMALL_BYTES else CEILING] = ceiling
    if case.formula is not None:
        contenders |= {EAGER: lambda inputs: partial(case.formula, inputs), COMPILED: partial(compiled, case.formula)}
    if (recast := case.recast) is not None and not case.wall:
        contenders[f"{COMPILED}, second form"] = lambda inputs: compiled(*recast(inputs))
    return contenders | {
        name: bind for name, bind in case.peers.items() if device.type == "cuda" and peers.installed(name)
    }


def _draw(case: Case, device: torch.device, seed: int) -> Inputs:
    torch.manual_seed(seed)
    with device:
        return case.draw()


def _expanded(out: Any) -> Tensor:
    """A result that may be quantized, by us or as a pair of codes and scales."""
    if isinstance(out, Quantized):
        return out.dequantize(torch.float32)
    return out[0].float() * out[1] if isinstance(out, tuple) else out


def _tensors(outputs: Any) -> list[Tensor]:
    return [_expanded(out) for out in as_list(outputs)]


def _errors(case: Case, call: Call, inputs: Inputs) -> tuple[float, float]:
    """The largest and the mean distance from the formula in float64."""
    wide = {name: v.double() if torch.is_tensor(v) and v.is_floating_point() else v for name, v in vars(inputs).items()}
    exact = _tensors((case.exact or case.formula)(Inputs(**wide)))  # first, as the call may work in place
    errors = [(out.reshape(want.shape) - want).abs() for out, want in zip(_tensors(call()), exact, strict=True)]
    return max(e.max().item() for e in errors), sum(e.sum().item() for e in errors) / sum(e.numel() for e in errors)


def _prepare(
    case: Case, bind: Callable[[Inputs], Call], device: torch.device, accuracy: bool
) -> tuple[Measurement, Callable[[], float]]:
    measurement = Measurement()
    sets = [_draw(case, device, seed) for seed in range(1 if case.wall else input_sets(case.bytes_moved, device))]
    calls = [bind(inputs) for inputs in sets]
    if accuracy and not hasattr(calls[0], peers.DIFFERENT_JOB):
        measurement.max_error, measurement.mean_error = _errors(case, calls[0], sets[0])
    if not case.wall:
        return measurement, device_clock(calls, device)
    count = min(500, 1 + int(0.02 / min(wall_time(calls[0], device, repeats=1) for _ in range(2))))
    return measurement, partial(wall_time, calls[0], device, calls=count, repeats=3)


@torch.inference_mode()
def run(case: Case, device: torch.device, accuracy: bool = False, skip: Collection[str] = ()) -> Result:
    streams = not case.flops and not (case.wall and case.bytes_moved < SMALL_BYTES)
    result, clocks = Result(case.name, case.bytes_moved if streams else None, case.flops), {}
    torch.compiler.reset()  # cases share their formulas' code, and would use up its recompile limit
    for name, bind in _contenders(case, device).items():
        if name.partition(",")[0] in skip:
            continue
        try:
            checked = accuracy and name not in (CEILING, ONE_LAUNCH)
            result.contenders[name], clocks[name] = _prepare(case, bind, device, checked)
        except Exception as error:
            if name.startswith(OURS):
                raise
            result.contenders[name] = Measurement(failure=f"{type(error).__name__}: {error}"[:300])
    for name, seconds in in_turns(clocks, rest=0.1 if case.flops else 0.0).items():
        result.contenders[name].seconds = seconds
    return result
