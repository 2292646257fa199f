"""Timing on a CPU, whose memory speed drifts with the machine's other work."""

import statistics
import time
from collections.abc import Mapping, Sequence
from itertools import cycle

from interfuse.bench.timing import Call

ROUNDS, TURN_SECONDS, PATIENCE_SECONDS = 15, 0.03, 3.0


def interleaved_times(contenders: Mapping[str, Sequence[Call]]) -> dict[str, float]:
    """The median seconds of a call. Contenders take short turns, and each takes its own calls in rotation.

    One that has used up its seconds sits the other rounds out.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    rotations = {name: cycle(calls) for name, calls in contenders.items()}
    for _ in range(ROUNDS):
        for name, calls in rotations.items():
            end = time.perf_counter() + TURN_SECONDS
            while sum(times[name]) < PATIENCE_SECONDS and (start := time.perf_counter()) < end:
                next(calls)()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(found) for name, found in times.items()}
