"""How the CPU's kernels are run: threads, compiling and its cache, and ops that are recorded as one call."""

import ctypes
import gc
import json
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from oracle import randn

import interfuse as fuse
from interfuse import backends
from interfuse.adapters import llama, samples
from interfuse.bench import mla
from interfuse.dispatch import Output, RecordedOp

if reason := backends.why_unavailable("cpu", torch.device("cpu")):
    pytest.skip(reason, allow_module_level=True)

from interfuse.backends import cpu
from interfuse.backends.cpu import compiler, program, threads
from interfuse.backends.cpu.operands import operand
from interfuse.backends.cpu.vectors import constant, loop

BF16 = torch.bfloat16


@pytest.fixture
def thread_count():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def large_call():
    x, weight, rows = randn(40, 512, dtype=BF16), randn(1024, 512, dtype=BF16), torch.randint(3, (40,))
    stages = {"activation": "swiglu", "residual": x, "gate": randn(3, 512), "rows": rows}
    return lambda **changes: fuse.linear(x, weight, **stages | changes)


@pytest.mark.usefixtures("fresh_plans")
@pytest.mark.parametrize("has_openmp", [True, False])
def test_any_number_of_threads(has_openmp, thread_count, monkeypatch):
    teams, launcher = [], threads.launcher

    def watched(*arguments):
        real = launcher(*arguments)
        return real._replace(together=lambda record, team: (teams.append(team), real.together(record, team)))

    monkeypatch.setattr(threads, "launcher", watched)
    if not has_openmp:
        monkeypatch.setattr(threads, "openmp", lambda: None)
    call = large_call()
    thread_count(1)
    expected = call()
    for count in (2, 5):
        thread_count(count)
        assert torch.equal(call(), expected)
        out = torch.zeros_like(expected)
        with pytest.raises(IndexError, match=r"rows must lie in \[0, 3\), got 3"):
            call(rows=torch.arange(40) // 13, out=out)
        assert not out.any()
    assert teams == [2, 2, 5, 5] and torch.get_num_threads() == 5


@pytest.mark.usefixtures("fresh_plans")
@pytest.mark.parametrize("has_openmp", [True, False])
def test_small_steps_between_shared_ones(has_openmp, thread_count, monkeypatch):
    """One token's norms and RoPE are left to one thread, which alone sees a bad position."""
    if not has_openmp:
        monkeypatch.setattr(threads, "openmp", lambda: None)
        monkeypatch.setattr(program, "POOLED_WORK", program.PARALLEL_WORK)
    module, table = mla.projection(mla.draw(mla.Sizes(512, 384, 256, 4, 128, 16), "int8")), fuse.RopeTable.build(9, 16)
    xs, position = randn(4, 1, 512, dtype=BF16), torch.tensor([8])
    thread_count(1)
    expected = [module(x, position, table) for x in xs]
    for count in (2, 3):
        thread_count(count)
        with pytest.raises(IndexError, match="positions must lie"):
            module(xs[0], position + 1, table)
        for x, want in zip(xs, expected, strict=True):
            assert all(map(torch.equal, module(x, position, table), want))


def count_visits(thread, visits, sizes, grain):
    for index, start, stop in thread.runs(*sizes, grain):
        for column in loop(start, stop):
            visits.at(index).moved(column).atomically("add", constant(1))


@pytest.mark.parametrize("has_openmp", [True, False])
@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_threads_that_help_each_other_do_everything_once(count, has_openmp, thread_count, monkeypatch):
    """Steps of unlike sizes follow each other, so that work left over from one would show in the next."""
    if not has_openmp:
        monkeypatch.setattr(threads, "openmp", lambda: None)
    thread_count(count)
    grids = [(1, 50_001, 1), (3, 2, 16), (700, 37, 5), (1, 1, 1), (2, 9_000, 16)]

    @program.planner
    def plan(steps, *tensors):
        for visits, (*sizes, grain) in zip(tensors, grids, strict=True):
            steps.add(count_visits, 1 << 26, visits=operand(visits), sizes=tuple(sizes), grain=grain)

    tensors = [torch.zeros(grid[:2], dtype=torch.int64) for grid in grids]
    kernel = plan(*tensors)
    for _ in range(20):
        kernel(tensors, [visits.data_ptr() for visits in tensors])
    assert all((visits == 20).all() for visits in tensors)


def test_several_python_threads(thread_count):
    thread_count(2)
    calls = [large_call() for _ in range(3)]
    expected = [call() for call in calls]
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda call, want: all(torch.equal(call(), want) for _ in range(8)), calls, expected))


def test_the_cache_on_disk(tmp_path, monkeypatch):
    lowered, lower = [], compiler.lower
    monkeypatch.setattr(compiler, "lower", lambda *arguments: lowered.append(1) or lower(*arguments))
    monkeypatch.setenv("INTERFUSE_CACHE", str(tmp_path / "kernels"))

    def in_a_new_engine(increment):
        monkeypatch.setattr(compiler, "_engine", cache(new_engine))
        address = compiler.compile_function(lambda x: x + increment, 1, cpu.target())
        return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)(40), len(lowered)

    new_engine = compiler._engine.__wrapped__
    assert in_a_new_engine(2) == in_a_new_engine(2) == (42, 1)
    (stored,) = (tmp_path / "kernels").iterdir()
    assert in_a_new_engine(3) == (43, 2)  # the same Python function, with other code
    stored.write_bytes(stored.read_bytes()[:-9])
    assert in_a_new_engine(2) == in_a_new_engine(2) == (42, 3)
    monkeypatch.setenv("INTERFUSE_CACHE", str(stored / "not a folder"))
    assert in_a_new_engine(2) == (42, 4)


def test_a_new_length_compiles_nothing():
    def run(length):
        x = randn(1, length, 2, 64, dtype=BF16)
        fuse.rms_rope(fuse.activation(fuse.adaln(x, x[0, 0])), None, table, None, None)
        fuse.linear(x, x[0, 0])

    table = fuse.RopeTable.build(400, 64)
    run(30)
    before = program._compiled.cache_info().misses
    for length in (11, 64, 129, 333):
        run(length)
    assert program._compiled.cache_info().misses == before


def test_memory_is_flat_as_the_length_changes(fresh_plans):
    """All that a plan holds is Python's or NumPy's memory, and compiled code is counted."""

    def held_after(lengths):
        for length in lengths:
            x = randn(length, 32, dtype=BF16)
            fuse.linear(fuse.adaln(x, quantize="int8"), weight, activation="silu", residual=x)
        fresh_plans()  # as an op does when it is full, but at the same point each time
        gc.collect()
        return tracemalloc.get_traced_memory()[0], program._compiled.cache_info().currsize

    weight = fuse.quantize(randn(32, 32, dtype=BF16), "int8")
    held_after((1, 2, 3, 400))
    tracemalloc.start()
    try:
        (before, compiled), after = held_after(range(1, 20)), held_after(range(20, 220))
    finally:
        tracemalloc.stop()
    assert after[0] < before + 20_000 and after[1] == compiled


@pytest.mark.parametrize("format", [None, "int8", "fp8_block", "mxfp8"])
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@torch.no_grad()
def test_a_layer_in_two_calls_equals_its_ops(format, dtype, monkeypatch):
    model, inputs = samples.build("llama")
    fuse.accelerate(model.to(dtype), quantize=format)
    calls, before = [], llama.before_attention
    monkeypatch.setattr(llama, "before_attention", lambda *args: calls.append(1) or before(*args))
    short = [samples.predict(model, inputs) for _ in range(2)]
    assert len(calls) == 2 * len(model.model.layers)
    with model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *call: calls.clear()):
        samples.predict(model, inputs)
    assert len(calls) == len(model.model.layers) - 1
    monkeypatch.setattr(llama, "FEW_TOKENS", 0)
    assert all(torch.equal(result, samples.predict(model, inputs)) for result in short)


def test_the_benchmarks_run(tmp_path):
    options = ["-k", "residual_adaln.*rms|SmolLM2", "--shrink", "64", "--skip", "torch.compile"]
    command = [sys.executable, "-m", "interfuse", "bench", "cpu", "--device", "cpu", *options, "--output", tmp_path]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})  # apart, as it sets malloc's options
    rows, model = json.loads((tmp_path / "results.json").read_text())["results"]
    assert rows["contenders"].keys() == {"interfuse", "copy ceiling", "eager"}
    assert model["contenders"].keys() == {"interfuse", "interfuse, int8", "eager"}


def test_a_recording_with_torchs_arithmetic_in_it_is_not_replayed():
    def composite(x, out, detour):
        h = fuse.adaln(x)
        detours = {"none": lambda: h, "product": lambda: h * 2, "copy": lambda: h.T.reshape(h.shape)}
        fuse.activation(detours[detour](), out=out)

    op = RecordedOp(
        "recorded_in_a_test", ("x",), ("out",), "str detour", lambda x, _: (Output(x, None, ()),), composite
    )
    for detour in ("none", "product", "copy") * 2:
        x, expected = randn(4, 8), torch.empty(4, 8)
        composite(x, expected, detour)
        assert torch.equal(op.run((x, None), (detour,))[0], expected)
