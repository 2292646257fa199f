"""Running a program's steps on torch's threads, with a barrier after each."""

import ctypes
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from pathlib import Path
from typing import Any

import torch

from interfuse.backends.cpu.compiler import compile_function
from interfuse.backends.cpu.memory import Row, pointer_to
from interfuse.backends.cpu.targets import Target
from interfuse.backends.cpu.vectors import I32, I64, Value, Variable, call, constant, loop, when

# A call is an array of these words and then the addresses of its tensors. A step is two: its code and its arguments.
FAILED, THREAD, THREADS, STEPS, STEP_COUNT, PRIVATE, PRIVATE_BYTES, OPENMP, ADDRESSES = range(9)
_OPENMP_CALLS = ("omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier")

Launcher = Callable[["array[int]"], None]


def words_at(address: Value) -> Row:
    return Row(pointer_to(address), torch.int64)


def _work(address: Value) -> None:
    """One thread's part. A step that fails does so on every thread, so none is left at a barrier."""
    record = words_at(address)
    steps, openmp, in_team = words_at(record[STEPS]), words_at(record[OPENMP]), record[OPENMP] > 0
    thread, threads, failed = Variable(record[THREAD]), Variable(record[THREADS]), Variable(constant(0))
    with when(in_team):
        thread.set(call(openmp[0]).to(I32).to(I64))
        threads.set(call(openmp[1]).to(I32).to(I64))
    private = record[PRIVATE] + thread * record[PRIVATE_BYTES]
    for step in loop(0, record[STEP_COUNT]):
        with when(failed.equals(0)):
            with when(in_team & (step > 0)):
                call(openmp[2])
            failed.set(call(steps[2 * step], steps[2 * step + 1], address + 8 * ADDRESSES, private, thread, threads))
    with when(thread.equals(0)):
        record[FAILED] = failed


@cache
def openmp() -> Any:
    """The OpenMP runtime that torch is linked to, on Linux. Its threads are already awake between torch's own ops."""
    library = Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"
    runtime = ctypes.CDLL(str(library)) if library.exists() else None
    return runtime if hasattr(runtime, "GOMP_parallel") else None


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="interfuse")


@cache
def launcher(target: Target, runtime: Any) -> Launcher:
    """Runs a call, without the GIL."""
    worker = compile_function(_work, 1, target)
    work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(worker)

    def run_here(record: "array[int]") -> None:
        work(record.buffer_info()[0])

    def run_in_pool(record: "array[int]") -> None:
        parts = [record[:] for _ in range(record[THREADS])]
        for step in range(record[STEP_COUNT]):
            for thread, part in enumerate(parts):
                part[THREAD], part[STEPS], part[STEP_COUNT] = thread, record[STEPS] + 16 * step, 1
            others = [_pool().submit(run_here, part) for part in parts[1:]]
            try:
                run_here(parts[0])
            finally:  # even an interrupt must not free the tensors under them
                wait(others)
            if parts[0][FAILED]:
                record[FAILED] = 1
                return

    if runtime is None:
        return lambda record: (run_here if record[THREADS] == 1 else run_in_pool)(record)

    calls = array("q", [ctypes.cast(runtime[name], ctypes.c_void_p).value or 0 for name in _OPENMP_CALLS])
    parallel = runtime["GOMP_parallel"]
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None

    def run(record: "array[int]") -> None:
        if record[THREADS] == 1:
            work(record.buffer_info()[0])
        else:
            record[OPENMP] = calls.buffer_info()[0]
            parallel(worker, record.buffer_info()[0], record[THREADS], 0)

    return run
