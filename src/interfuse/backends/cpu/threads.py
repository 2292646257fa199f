"""Running a program's steps on torch's threads, with barriers between them."""

import ctypes
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from interfuse.backends.cpu.compiler import compile_function
from interfuse.backends.cpu.memory import LINE, Row, pointer_to
from interfuse.backends.cpu.targets import Target
from interfuse.backends.cpu.vectors import I32, I64, Value, Variable, builder, call, constant, loop, when, where

# A call is these words and then the addresses of its tensors.
# A step is its code, its arguments, and the pieces that its work is worth: with none, the first thread does it all.
# The workspace is a header, the shared bytes, and then each thread's private ones.
# The header's first cache line says that a step failed. Each thread's unclaimed work has one of the others.
THREAD, TEAM, STEPS, STEP_COUNT, SHARED_BYTES, PRIVATE_BYTES, OPENMP, WORKSPACE = range(8)
STEP_WORDS = 3
MOST_THREADS = 512
HEADER_BYTES = LINE * (1 + MOST_THREADS)
ASK_OPENMP = -1  # in place of a thread's number
_OPENMP_CALLS = ("omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier")


def words_at(address: Value) -> Row:
    return Row(pointer_to(address), torch.int64)


def _work(address: Value) -> None:
    """One thread's part. After a failure it skips the steps but not the barriers, so no other is left at one."""
    record = words_at(address)
    steps, openmp, in_team = words_at(record[STEPS]), words_at(record[OPENMP]), record[THREAD].equals(ASK_OPENMP)
    thread, team, failed = Variable(record[THREAD]), Variable(record[TEAM]), words_at(record[WORKSPACE])
    with when(in_team):
        thread.set(call(openmp[0]).to(I32).to(I64))
        team.set(call(openmp[1]).to(I32).to(I64))
    private = record[WORKSPACE] + record[SHARED_BYTES] + thread * record[PRIVATE_BYTES]
    with when(thread.equals(0)):  # the others do not look until they have passed a barrier
        failed[0] = constant(0)
    for number in loop(0, record[STEP_COUNT]):
        step = steps.onward(STEP_WORDS * number)
        solo = step[2].equals(0)
        with when(in_team & (number > 0)), when(~solo | (step[2 - STEP_WORDS] > 0)):
            call(openmp[2])
        with when((~solo | thread.equals(0)) & (number.equals(0) | failed[0].equals(0))):
            sharing = where(solo, 1, team)
            pieces = where(sharing > 1, step[2], 1)
            result = call(step[0], step[1], address + 8 * WORKSPACE, private, thread, sharing, pieces)
            builder().fence("seq_cst")  # for the stores that went past the caches
            with when(result > 0):
                failed[0] = result


@cache
def openmp() -> Any:
    """The OpenMP runtime that torch is linked to, on Linux. Its threads are already awake between torch's own ops."""
    library = Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"
    runtime = ctypes.CDLL(str(library)) if library.exists() else None
    return runtime if hasattr(runtime, "GOMP_parallel") else None


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="interfuse")


def _run_in_pool(work: Callable[[bytes], None], record: bytes, team: int) -> None:
    words = array("q", record)
    first, steps = words[STEPS], words[STEP_COUNT]

    def part(thread: int, step: int) -> bytes:
        words[THREAD], words[STEPS], words[STEP_COUNT] = thread, first + 8 * STEP_WORDS * step, 1
        return words.tobytes()

    for step in range(steps):
        others = [_pool().submit(work, part(thread, step)) for thread in range(1, team)]
        try:
            work(part(0, step))
        finally:  # even an interrupt must not free the tensors under them
            wait(others)
        if ctypes.c_int64.from_address(words[WORKSPACE]).value:
            return


class Launcher(NamedTuple):
    """Both ways of running a call release the GIL."""

    alone: Callable[[bytes], None]
    together: Callable[[bytes, int], None]
    openmp_calls: "array[int]"


@cache
def launcher(target: Target, runtime: Any) -> Launcher:
    worker = compile_function(_work, 1, target)
    work = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(worker)
    if runtime is None:
        return Launcher(work, lambda record, team: _run_in_pool(work, record, team), array("q"))
    parallel = runtime["GOMP_parallel"]
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint], None
    calls = array("q", [ctypes.cast(runtime[name], ctypes.c_void_p).value or 0 for name in _OPENMP_CALLS])
    return Launcher(work, lambda record, team: parallel(worker, record, team, 0), calls)
