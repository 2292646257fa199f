"""The clocks. Each returns the median of its repeats, in seconds."""

import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import torch

Call = Callable[[], object]

CPU_CACHE_BYTES = 32 << 20
# Inductor names its own kernels after the ops beside them, so those that start with "triton_" are never matched.
MATMULS = re.compile("(?!triton_).*(gemm|gemv|nvjet|cutlass|cublas|sdpa|flash|fmha|(linear|matvec|attention)_kernel)")


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def input_sets(bytes_moved: int, device: torch.device) -> int:
    """How many sets of inputs to take in turn, so that none is still cached when its turn comes again."""
    cache = torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else CPU_CACHE_BYTES
    return min(max(2, -(-8 * cache // bytes_moved)), 24)


def wall_time(call: Call, device: torch.device, calls: int = 1, repeats: int = 5) -> float:
    """Per call, the host's share included."""
    times = []
    for _ in range(repeats):
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize(device)
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)


def device_clock(calls: Sequence[Call], device: torch.device) -> Callable[[], float]:
    """Reads the time per call, taking `calls` in turn. A GPU replays them from a graph, so the host is not timed."""
    held: list[object] = [call() for call in calls]  # outputs stay alive, so they rotate as the inputs do

    def take_turns() -> None:
        for turn, call in enumerate(calls):
            held[turn] = call()

    if device.type != "cuda":
        return lambda: wall_time(take_turns, device, repeats=2) / len(calls)
    rounds = -(-16 // len(calls)) if wall_time(take_turns, device, repeats=1) < 2e-3 else 1
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(rounds):
            take_turns()

    def read() -> float:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
        for event in events:
            graph.replay()
            event.record()
        synchronize(device)
        milliseconds = statistics.median(start.elapsed_time(end) for start, end in pairwise(events))
        return milliseconds / 1e3 / (rounds * len(held))

    read.inputs = calls  # type: ignore[attr-defined]  # the graph holds only their addresses
    return read


def glue_time(call: Call) -> float:
    """On a GPU, in kernels that are neither matmuls nor attention. Each counts from the end of the one before it."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    kernels = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    microseconds, last = 0.0, 0.0
    for kernel in sorted(kernels, key=lambda event: event.time_range.end):
        if not MATMULS.match(kernel.name):
            microseconds += kernel.time_range.end - max(last, kernel.time_range.start)
        last = kernel.time_range.end
    return microseconds / 1e6


def in_turns(clocks: Mapping[str, Callable[[], float]], rounds: int = 4, rest: float = 0.0) -> dict[str, float]:
    """A GPU at its power limit drifts, and is briefly faster after a lighter load. So the turns go in both orders.

    After `rest` seconds of idling, every turn starts with the same power in reserve.
    """
    readings: dict[str, list[float]] = {name: [] for name in clocks}
    for number in range(rounds):
        for name in list(clocks)[:: -1 if number % 2 else 1]:
            time.sleep(rest)
            readings[name].append(clocks[name]())
    return {name: statistics.median(found) for name, found in readings.items()}


def device_time(calls: Sequence[Call], device: torch.device) -> float:
    return in_turns({"": device_clock(calls, device)})[""]
