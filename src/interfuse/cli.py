"""The `interfuse` command."""

import argparse
import platform
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from interfuse import backends
from interfuse.backends.cpu import target
from interfuse.bench import (
    attention,
    check,
    cpu,
    mla,
    model_cases,
    models,
    op_cases,
    ops,
    output,
    peers,
    quantized_cases,
    sweep,
)
from interfuse.bench.results import CEILING, COMPILED, EAGER, Result
from interfuse.formats import FORMATS

SUITES = ("ops", "tiny", "stores", "linears", "mla", "cpu", "attention", "random", "sweep", "models")
CPU_SHRINK = 16
PACKAGES = (
    "interfuse",
    "torch",
    "triton",
    "llvmlite",
    "diffusers",
    "transformers",
    "comfy-kitchen",
    "flashinfer-python",
    "sglang",
    "torchao",
)


def devices() -> list[torch.device]:
    """The accelerators, and then the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    found = [torch.device(accelerator.type, i) for i in range(torch.accelerator.device_count())] if accelerator else []
    return [*found, torch.device("cpu")]


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()}, {torch.get_num_threads()} threads" if device.type == "cpu" else device.type


def versions() -> dict[str, str]:
    installed = {dist.name.lower().replace("_", "-"): dist.version for dist in metadata.distributions() if dist.name}
    return {"python": platform.python_version()} | {name: installed[name] for name in PACKAGES if name in installed}


def run_info(arguments: argparse.Namespace) -> int:
    print(", ".join(f"{name} {version}" for name, version in versions().items()))
    for device in devices():
        print(f"{device} ({device_name(device)})")
        for name in backends.NAMES:
            reason = backends.why_unavailable(name, device)
            state = f"unavailable: {reason}" if reason else "used" if name == backends.choose(device) else "available"
            print(f"  {name:10} {state}" + (f", with {target().name}" if name == "cpu" and not reason else ""))
    return 0


def run_check(arguments: argparse.Namespace) -> int:
    outcomes = []
    for device in [arguments.device] if arguments.device else devices():
        backend = backends.choose(device)
        print(f"{device} ({device_name(device)}), {backend} back end")
        for outcome in check.run(device, backend):
            print(f"  {'FAIL' if outcome.failure else 'ok':4}  {outcome.name:36} {outcome.failure or ''}".rstrip())
            outcomes.append(outcome)
    failed = sum(outcome.failure is not None for outcome in outcomes)
    print(f"{len(outcomes) - failed} passed, {failed} failed")
    return 1 if failed else 0


def _jobs(arguments: argparse.Namespace, device: torch.device) -> Iterator[tuple[str, Callable[[], Result]]]:
    shrink = arguments.shrink or (CPU_SHRINK if device.type == "cpu" else 1)
    full_if_named = arguments.shrink or (1 if arguments.suites else shrink)  # for suites that are meant for CPUs too
    suites = {
        "ops": op_cases.standard_cases(shrink),
        "tiny": op_cases.tiny_cases(),
        "stores": quantized_cases.store_cases(shrink),
        "linears": quantized_cases.linear_cases(shrink),
        "random": op_cases.random_cases(arguments.count, arguments.seed, shrink),
    }

    def run_model(name: str) -> Result:
        dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        return models.run(model_cases.build(name, device, dtype, shrink), device, arguments.skip, arguments.quantize)

    for suite in arguments.suites or [name for name in SUITES if name not in ("random", "sweep")]:
        if suite == "models":
            yield from ((name, partial(run_model, name)) for name in model_cases.MODELS)
        elif suite == "attention":
            yield from attention.jobs(device, shrink)
        elif suite == "sweep":
            yield from sweep.jobs(arguments.count, arguments.seed, shrink, device, arguments.accuracy, arguments.skip)
        elif suite == "cpu":
            yield from cpu.jobs(full_if_named, arguments.skip) if device.type == "cpu" else ()
        elif suite == "mla":
            yield from mla.jobs(device, full_if_named, arguments.accuracy, arguments.skip)
        else:
            yield from (
                (c.name, partial(ops.run, c, device, arguments.accuracy, arguments.skip)) for c in suites[suite]
            )


def run_bench(arguments: argparse.Namespace) -> int:
    device = arguments.device or devices()[0]
    jobs = [(name, job) for name, job in _jobs(arguments, device) if arguments.filter.search(name)]
    if not jobs:
        raise SystemExit(f"interfuse: no benchmark matches {arguments.filter.pattern!r}")
    needed = [
        "matplotlib",
        *(
            ["diffusers", "transformers"]
            if any(name in model_cases.MODELS or "block" in name for name, _ in jobs)
            else []
        ),
    ]
    if missing := [name for name in needed if find_spec(name) is None]:
        raise SystemExit(f"interfuse: this needs {', '.join(missing)}; install interfuse with its [bench] extra")
    arguments.output.mkdir(parents=True, exist_ok=True)
    if device.type != "cpu" and device.index is not None:
        torch.accelerator.set_device_index(device.index)

    machine = {"device": device_name(device), "backend": backends.choose(device)} | versions()
    results = []
    columns = MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=len(jobs))
        for number, (name, job) in enumerate(jobs):
            progress.update(task, description=name, completed=number, refresh=True)
            if not progress.console.is_terminal:
                progress.console.out(f"{number + 1}/{len(jobs)} {name}", highlight=False)
            results.append(job())
            output.write_json(arguments.output / "results.json", results, machine)  # kept even if a later case fails

    console = Console(highlight=False) if Console().is_terminal else Console(width=170)
    console.print(output.table(results))
    for result in results:
        for name, found in result.contenders.items():
            if found.failure:
                print(f"{name} failed on {result.name}: {found.failure}")
    output.write_chart(arguments.output / "results.png", results, f"interfuse on {machine['device']}")
    print(f"Wrote results.json and results.png to {arguments.output}")
    return 0


def _device(text: str) -> torch.device:
    for device in devices():
        if text in (str(device), device.type):
            return device
    raise argparse.ArgumentTypeError(f"expected one of {', '.join(map(str, devices()))}, got {text!r}")


def _suite(text: str) -> str:
    if text not in SUITES:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(SUITES)}, got {text!r}")
    return text


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"not a regular expression: {error}") from None


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="interfuse", description=import_module("interfuse").__doc__)
    commands = root.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help="list devices and back ends").set_defaults(run=run_info)

    command = commands.add_parser("check", help="compare every kernel with the reference on this machine")
    command.add_argument("--device", type=_device, help="default: every device")
    command.set_defaults(run=run_check)

    command = commands.add_parser("bench", help="time ops and models beside eager, torch.compile and installed peers")
    add = command.add_argument
    add(
        "suites",
        nargs="*",
        type=_suite,
        metavar="suite",
        help=f"{', '.join(SUITES)} (default: all but the random ones)",
    )
    add("-k", "--filter", type=_pattern, default="", metavar="REGEX", help="only the cases whose names match")
    add("--quantize", choices=FORMATS, metavar="FORMAT", help="quantize the models; fp8 runs beside torchao")
    add("--accuracy", action="store_true", help="add each op contender's error against float64")
    add(
        "--skip",
        action="append",
        default=[],
        choices=[EAGER, COMPILED, CEILING, models.TORCHAO, *peers.PACKAGES],
        help="a contender",
    )
    add("--device", type=_device, help="default: the first GPU, or else the CPU")
    add("--shrink", type=int, choices=[1, 2, 4, 8, 16, 32, 64], help=f"divide sizes (default: {CPU_SHRINK} on a CPU)")
    add("--count", type=int, default=28, help="of random or sweep cases (default: 28)")
    add("--seed", type=int, default=0, help="of those cases")
    add("--output", type=Path, default=Path("bench-results"), metavar="FOLDER", help="default: bench-results")
    command.set_defaults(run=run_bench)
    return root


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except OSError as error:
        raise SystemExit(f"interfuse: {error}") from None
