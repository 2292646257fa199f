"""What this CPU can do at best, for the benchmarks to compare with."""

import torch
from torch import Tensor

from interfuse.backends.cpu.memory import LINE, Fixed, Span
from interfuse.backends.cpu.operands import Operand, operand
from interfuse.backends.cpu.program import Program, planner
from interfuse.backends.cpu.shares import Thread
from interfuse.backends.cpu.vectors import F32, I8, Value, Variable, constant, fma, loop

CHAINS = 12  # of dependent FMAs, enough to cover their latency


def _read_kernel(thread: Thread, memory: Operand, sink: Operand, size: Value, streams: int, ahead: int) -> None:
    for _, start, stop in thread.runs(1, size, LINE * streams):
        length, seen = (stop - start) // (LINE * streams) * LINE, Variable(constant(0, I8, LINE))
        for offset in loop(start, start + length, LINE):
            for stream in range(streams):
                if ahead:
                    memory.at().prefetch(Span(offset + stream * length + ahead, LINE))
                seen.set(seen ^ memory.at().load(Span(offset + stream * length, LINE)))
        sink.at().store(Span(0, LINE), seen)


def _fma_kernel(thread: Thread, sink: Operand, rounds: Value, lanes: int) -> None:
    spans = [Span(chain * lanes, lanes) for chain in range(CHAINS)]
    for _, start, stop in thread.runs(1, rounds):
        sums = [Variable(constant(chain, F32, lanes)) for chain in range(CHAINS)]
        for _ in loop(start, stop):
            for total in sums:
                total.set(fma(total, 0.5, 1))
        for span, total in zip(spans, sums, strict=True):
            sink.at().store(span, total)


@planner
def plan_read(program: Program, memory: Tensor, streams: int, ahead: int) -> None:
    """Reads contiguous memory, in some streams for each thread, asking for it `ahead` bytes early if that is not 0."""
    sink, flat = program.temporary(LINE, dtype=torch.uint8, private=True), memory.view(-1).view(torch.uint8)
    options = {"size": len(flat), "streams": Fixed(streams), "ahead": Fixed(ahead)}
    program.add(_read_kernel, len(flat), memory=operand(flat), sink=operand(sink), **options)


@planner
def plan_fma(program: Program, flops: int) -> None:
    """Does that many operations in fp32, on registers alone."""
    lanes = program.target.lanes
    sink = operand(program.temporary(CHAINS * lanes, private=True))
    program.add(_fma_kernel, flops, sink=sink, rounds=flops // (2 * CHAINS * lanes), lanes=Fixed(lanes))
