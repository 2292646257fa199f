"""The CPU's own limits, as contenders that take their turns beside the others."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module

import torch

from interfuse.backends.cpu.pages import move_to_huge_pages
from interfuse.bench.timing import Call
from interfuse.bench.turns import interleaved_times

MEMORY, ARITHMETIC = "reading the weights", "FMA peak"
# Streams for each thread, and bytes of prefetch.
READ_PATTERNS = ((1, 0), (1, 4096), (2, 2048), (4, 0), (4, 512), (6, 512), (8, 512))


def ceilings(size: int, copies: int, flops: int) -> dict[str, Sequence[Call]]:
    """Reading `size` bytes, in whichever pattern is fastest here, and doing `flops` in fp32 with no memory at all."""
    kernels = import_module("interfuse.backends.cpu.ceilings")
    buffers = [torch.ones(size, dtype=torch.uint8) for _ in range(copies)]
    for buffer in buffers:  # as the weights are
        move_to_huge_pages(buffer)
    plans = {str(pattern): kernels.plan_read(buffers[0], *pattern) for pattern in READ_PATTERNS}
    reads = {name: [partial(read, (b,), (b.data_ptr(),)) for b in buffers] for name, read in plans.items()}
    times = interleaved_times(reads)
    return {MEMORY: reads[min(times, key=times.__getitem__)], ARITHMETIC: [partial(kernels.plan_fma(flops), (), ())]}
