"""What is particular to the CPU back end. The op tests cover its arithmetic."""

import ctypes
import dataclasses
import gc
import itertools
import json
import mmap
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace

import oracle
import pytest
import torch
from drawing import spread_out
from hypothesis import given
from hypothesis import strategies as st
from oracle import DTYPES, assert_rounded, guarded, randn

import interfuse as fuse
from interfuse import backends
from interfuse.adapters import llama, samples
from interfuse.bench import mla
from interfuse.dispatch import Op, Output, RecordedOp
from interfuse.ops.head_linear import head_linear

if reason := backends.why_unavailable("cpu", torch.device("cpu")):
    pytest.skip(reason, allow_module_level=True)

from interfuse.backends import cpu
from interfuse.backends.cpu import compiler, matmul, outlet, pages, program, selfcheck, targets, threads
from interfuse.backends.cpu.targets import TARGETS

BF16 = torch.bfloat16
WEIGHTS = [
    (BF16, None),
    (torch.float16, None),
    (torch.float32, None),
    (BF16, "int8"),
    (BF16, "fp8_block"),
    (torch.float16, "fp8_tensor"),
]


def forget_plans():
    for module in list(sys.modules.values()):
        if getattr(module, "__name__", "").startswith("interfuse.ops"):
            for op in vars(module).values():
                if isinstance(op, Op):
                    op.forget_plans()


@pytest.fixture
def fresh_plans():
    forget_plans()
    yield
    forget_plans()


@pytest.fixture
def thread_count():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def assert_linear(tokens, rows, depth, dtype, format, place=lambda tensor: tensor):
    x, weight, bias = (
        place(randn(tokens, depth, dtype=dtype)),
        randn(rows, depth, dtype=dtype),
        randn(rows, dtype=dtype),
    )
    if format is None:
        weight, seen = place(weight), (x, weight)
    else:
        weight = fuse.quantize(weight * randn(rows, 1).exp(), format)
        weight.codes, weight.scales = (
            place(weight.codes),
            weight.scales if weight.scales is None else place(weight.scales),
        )
        seen = (
            fuse.quantize(x, format).dequantize(torch.float32) if format == "int8" else x,
            weight.dequantize(torch.float32),
        )
    out, assert_intact = guarded((tokens, rows), dtype)
    fuse.linear(x, weight, place(bias), out=out)
    assert_rounded(out, seen[0].double() @ seen[1].double().T + bias)
    assert_intact()


@given(st.sampled_from([1, 2, 3, 9, 21, 50, 263]), st.integers(1, 230), st.integers(1, 300), st.sampled_from(WEIGHTS))
def test_matmul_of_any_size(tokens, rows, depth, weight):
    assert_linear(tokens, rows, depth, *weight)


@pytest.mark.parametrize(("dtype", "format"), WEIGHTS)
@pytest.mark.parametrize(("tokens", "rows", "depth"), [(1, 9000, 40), (7, 2100, 64), (53, 420, 4300), (130, 420, 150)])
def test_matmul_of_several_blocks(dtype, format, tokens, rows, depth):
    assert_linear(tokens, rows, depth, dtype, format)


@pytest.mark.parametrize("tokens", [1, 60])
def test_integer_sums_are_exact(tokens):
    """An instruction that saturates at 16 bits, or a sum in fp32, would lose the 1."""
    x, weight = (torch.full((rows, 4097), -128, dtype=torch.int8) for rows in (tokens, 3))
    weight[:, 2048:], x[:, -1], weight[:, -1] = 127, 1, 1
    x, weight = (fuse.Quantized("int8", t.shape, BF16, t, torch.ones(len(t), 1)) for t in (x, weight))
    assert (fuse.linear(x, weight, torch.full((3,), -2048.0 * 128, dtype=BF16)) == 1).all()


@pytest.mark.parametrize("tokens", [1, 30])
@pytest.mark.parametrize("size", [2.0**-100, 1.0, 2.0**100])
def test_every_fp8_weight_meets_any_activation(tokens, size):
    codes = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)
    weight = fuse.Quantized("fp8", (254, 254), BF16, codes.diag(), torch.ones(254, 1))
    out = fuse.linear(torch.full((tokens, 254), size, dtype=BF16), weight)
    assert (out.double() == codes.view(torch.float8_e4m3fn).double() * size).all()


@pytest.mark.parametrize("tokens", [1, 2, 7, 30])
@pytest.mark.parametrize("format", ["fp8", "fp8_block"])
def test_a_nan_code_makes_its_row_nan_and_no_other(tokens, format):
    """Both NaN codes, each alone in a weight, at the ends of a vector, of a row and of the weight."""
    x, clean = randn(tokens, 203, dtype=BF16), fuse.quantize(randn(71, 203, dtype=BF16), format)
    x[:, 0] = 0  # which does not cancel it
    for code, (row, column) in itertools.product((0x7F, 0xFF), ((0, 0), (17, 31), (40, 130), (70, 202))):
        weight, expected = dataclasses.replace(clean, codes=clean.codes.clone()), fuse.linear(x, clean)
        weight.codes[row, column], expected[:, row] = code, torch.nan
        torch.testing.assert_close(fuse.linear(x, weight), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("step", [1, 2])
def test_every_rounding_to_bfloat16(step):
    low = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    values = (torch.arange(-(2**15), 2**15)[:, None] << 16 | low).int().view(torch.float32).view(-1, 64)
    out = torch.empty(len(values), 64 * step, dtype=BF16)[:, ::step]
    fuse.activation(torch.ones(1, dtype=BF16), values, kind=None, out=out)
    torch.testing.assert_close(out, values.to(BF16), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_awkward_rows(dtype):
    for shape in ((9001,), (3001, 3), (8192 * 2,)):
        x, up = randn(2, *shape, dtype=dtype)
        assert_rounded(fuse.activation(x, up), oracle.activation(x, up))
    x, branch = randn(2, 2, 90, 411, dtype=dtype).mT
    new_x, h = fuse.residual_adaln(x, branch)
    assert_rounded(new_x, oracle.gated_residual(x, branch))
    assert_rounded(h, oracle.adaln(new_x))


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize(("width", "step", "start"), [(128, 128, 0), (96, 104, 0), (128, 192, 1), (72, 96, 0)])
def test_results_that_go_past_the_caches(dtype, width, step, start, monkeypatch, fresh_plans):
    """All rows fill whole cache lines, some do, or none; between them lies memory that must not change."""
    monkeypatch.setattr(outlet, "LARGE_BYTES", 0)
    (x, branch), (gate, scale) = randn(2, 2, 70, 3, width, dtype=dtype), randn(2, width, dtype=dtype)
    memory = torch.full((4, 2, 70, 3, step), 7.0, dtype=dtype)
    new_x, h, gated, normed = memory[..., start : start + width]
    fuse.residual_adaln(x, branch, gate, scale, out=(new_x, h))
    fuse.activation(x, branch, out=gated)
    fuse.rms_rope(x, None, None, scale, None, out=(normed, None))
    assert_rounded(new_x, oracle.gated_residual(x, branch, gate))
    assert_rounded(h, oracle.adaln(new_x, scale))
    assert_rounded(gated, oracle.activation(x, branch))
    assert_rounded(normed, oracle.head_norm(x, scale))
    assert (memory[..., :start] == 7).all() and (memory[..., start + width :] == 7).all()
    assert torch.equal(fuse.adaln(new_x, scale, out=new_x), h)


@pytest.mark.parametrize("cut", [3, 8, 16, 48])
def test_results_that_go_past_the_caches_in_parts(cut, monkeypatch, fresh_plans):
    """Such a store faults unless it starts on 32 bytes."""
    x, table = randn(1, 9, 2, 128, dtype=BF16), fuse.RopeTable.build(9, 2 * cut)

    def results():
        turned = [fuse.rope(x, None, table, pairing=way)[0] for way in ("half", "interleaved", "interleaved_to_half")]
        return torch.stack([*turned, fuse.activation(x[..., cut:], prefix=x[..., :cut])])

    expected = results()
    monkeypatch.setattr(outlet, "LARGE_BYTES", 0)
    forget_plans()
    assert torch.equal(results(), expected)


def test_offsets_past_32_bits():
    x = torch.empty(2**31 + 128, dtype=BF16).as_strided((3, 128), (2**30, 1))  # of which three pages are touched
    values = x.copy_(torch.tensor([1, 2, -3])[:, None]).clone()
    assert torch.equal(fuse.linear(x, x), 128 * values[:, :1] * values[:, 0])
    assert torch.equal(fuse.adaln(x, norm="rms"), values.sign())
    assert torch.equal(fuse.rms_rope(x[None, None], None, None, None, None)[0][0, 0], values.sign())


@pytest.mark.skipif(sys.platform != "linux", reason="needs memory that is not reserved")
@pytest.mark.parametrize("format", [None, "fp8", "nvfp4"])
@pytest.mark.parametrize("backend_name", ["cpu", "reference"])
def test_columns_past_32_bits_in_torchs_matmul(format, backend_name):
    x, weight = spread_out((4, 21), BF16, 1).copy_(randn(4, 21)), randn(21, 542, dtype=BF16).T
    held = weight if format is None else fuse.quantize(weight, format)
    with fuse.use_backend(backend_name):
        assert_rounded(head_linear(x[:, None], weight[None])[:, 0], x.double() @ weight.double().T)
        assert torch.equal(*(fuse.linear(own, held, weight_only=True) for own in (x, x.contiguous())))


def before_a_wall(tensor):
    """A copy whose last byte is followed by a page that cannot be read."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return pages[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize(("dtype", "format"), WEIGHTS)
def test_nothing_past_a_tensor_is_read(dtype, format):
    for tokens in (1, 3, 50):
        assert_linear(tokens, 19, 131, dtype, format, before_a_wall)
    x, scale, matrices = (before_a_wall(randn(*shape, dtype=dtype)) for shape in ((1, 3, 2, 38), (38,), (3, 19, 2, 2)))
    assert_rounded(fuse.adaln(x, scale), oracle.adaln(x, scale))
    table = fuse.RopeTable.from_matrices(matrices)
    expected = (matrices.double()[:, None] @ oracle.head_norm(x, scale).view(3, 2, 19, 2, 1)).view(x.shape)
    assert_rounded(fuse.rms_rope(x, None, table, scale, None)[0], expected)


@pytest.mark.skipif(not 0 < pages.huge_page_bytes() <= 2**21, reason="needs huge pages")
def test_only_a_tensors_own_pages_are_made_huge(monkeypatch):
    asked, page, madvise = [], pages.huge_page_bytes(), ctypes.CDLL(None).madvise
    library = SimpleNamespace(madvise=lambda *call: (asked.append((call[0].value, call[1].value)), madvise(*call)))
    monkeypatch.setattr(pages, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": lambda _: library}))
    memory = torch.arange(4 * page // 8).view(torch.uint8)
    first, before = -memory.data_ptr() % page, memory.clone()
    for part in (memory[first + 1 : first + 2 * page - 1], memory[::2], memory.to("meta"), memory[:0]):
        pages.move_to_huge_pages(part)
    assert not asked
    pages.move_to_huge_pages(memory[first + 1 : first + 3 * page - 1])
    assert asked == [(memory.data_ptr() + first + page, page)] and torch.equal(memory, before)

    x = torch.ones(1, 4096).expand(pages.FRESH_BYTES // 4096 // 4, -1)
    small, large = ([fuse.activation(rows, kind=None) for _ in range(2)][1] for rows in (x[1:], x))
    assert len(asked) == 2 and small.all() and large.all()
    assert large.data_ptr() <= asked[1][0] < sum(asked[1]) <= large.data_ptr() + large.nbytes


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
        forget_plans()  # as an op does when it is full, but at the same point each time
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


INSTRUCTIONS = {
    "avx512-bf16": ["vdpbf16ps %zmm", "vpdpbusd %zmm", "2b %zmm", "vmovnt"],
    "avx512-vnni": ["vpdpbusd %zmm", "vfmadd231ps %zmm"],
    "avx512": ["vpmaddwd %zmm", "vfmadd231ps %zmm", "vcvtph2ps %ymm"],
    "avx2-vnni": ["{vex} vpdpbusd %ymm", "vfmadd231ps %ymm"],
    "avx2": ["vpmaddwd %ymm", "vpmaddubsw %ymm", "vfmadd231ps %ymm"],
    "neon-bf16": ["bfdot v", "sdot v"],
    "neon-dotprod": ["sdot v", "fmla v"],
    "neon": ["mlal", "fmla v", "fcvtl"],
}


@pytest.mark.parametrize("name", TARGETS)
def test_compiles_for_each_instruction_set(name, monkeypatch, fresh_plans):
    listings = []

    def cross_compile(body, arguments, target):
        listings.append(compiler.lower(compiler.trace("kernel", body, arguments), target, assembly=True))
        return 0

    monkeypatch.setattr(program, "_compiled", cache(program._compiled.__wrapped__))
    monkeypatch.setattr(program, "compile_function", cross_compile)
    monkeypatch.setattr(program.Program, "kernel", lambda self: lambda tensors, addresses: None)
    monkeypatch.setattr(cpu, "target", lambda: TARGETS[name])
    monkeypatch.setattr(outlet, "LARGE_BYTES", 0)
    fuse.adaln(torch.zeros(2, 64))
    x, weight = torch.zeros(50, 100, dtype=BF16), torch.zeros(40, 100, dtype=BF16)
    for held in (weight, fuse.quantize(weight, "int8"), fuse.quantize(weight, "fp8")):
        fuse.linear(x[:1], held), fuse.linear(x, held)
    fuse.rms_rope(x.half()[None, None], None, fuse.RopeTable.build(1, 100).to(torch.float64), None, None)
    fuse.residual_adaln(x, x, x, x, x, quantize="nvfp4")[1].dequantize(), fuse.activation(x, kind="gelu")
    text = " ".join(" ".join(listings).split())
    assert [wanted for wanted in INSTRUCTIONS[name] if wanted not in text] == []
    assert not any(call in text for call in ("call", " bl ", " blr "))  # nothing would link a library's routine


def emulated(name):
    if TARGETS[name].lanes == 8 and cpu.target().architecture != "x86_64":
        pytest.skip("its FP8 needs AVX2")
    return TARGETS[name]._replace(architecture=cpu.target().architecture, features=cpu.target().features, emulated=True)


@pytest.mark.parametrize("name", ["avx512-bf16", "avx512", "avx2-vnni", "neon-bf16", "neon"])
def test_data_layouts_in_emulation(name, monkeypatch, fresh_plans):
    target = emulated(name)
    monkeypatch.setattr(cpu, "target", lambda: target)
    for sizes in ((3, 71, 203), (50, 71, 203), (130, 420, 2203)):  # the last has several blocks each way
        for format in (None, "int8", "fp8_block"):
            assert_linear(*sizes, BF16, format)


@pytest.mark.parametrize("target", targets.supported()[1:], ids=lambda target: target.name)
def test_the_other_instruction_sets_of_this_cpu(target, monkeypatch, fresh_plans):
    monkeypatch.setattr(cpu, "target", lambda: target)
    for tokens, format in itertools.product((3, 50), (None, "int8", "fp8_block")):
        assert_linear(tokens, 71, 203, BF16, format)


def test_a_target_that_fails_its_self_check_is_passed_over(monkeypatch):
    good = emulated("neon-dotprod")
    broken = emulated("avx2-vnni")
    monkeypatch.setattr(matmul, "UNSIGNED_OFFSET", 127)
    monkeypatch.setattr(program, "_compiled", cache(program._compiled.__wrapped__))
    monkeypatch.setattr(selfcheck, "supported", lambda: [broken, good])
    with pytest.warns(UserWarning, match="avx2-vnni kernels failed their self-check"), torch.device("meta"):
        assert selfcheck.best_target() == good


def test_features_are_checked_before_anything_is_compiled(monkeypatch):
    monkeypatch.setattr(targets, "host_architecture", lambda: "x86_64")
    partly_avx512 = frozenset({*TARGETS["avx2"].features, "avx512f", "avx512vnni"})
    monkeypatch.setattr(targets, "host_features", lambda: partly_avx512)
    assert targets.supported() == [TARGETS["avx2"]]
    monkeypatch.setattr(targets, "host_features", lambda: frozenset({"avx", "avx2"}))
    monkeypatch.setattr(cpu, "target", selfcheck.best_target)
    assert cpu.why_unavailable(torch.device("cpu")) == "it needs AVX2 or NEON"
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    assert cpu.why_unavailable(torch.device("cpu")).startswith("llvmlite cannot be imported")


@pytest.mark.usefixtures("fresh_plans")
@pytest.mark.parametrize(("tokens", "by_torch"), [(4, False), (64, True)])
def test_with_amx_large_batches_go_to_torch(tokens, by_torch, monkeypatch):
    calls, mm = [], torch.mm
    monkeypatch.setattr(matmul, "host_features", lambda: frozenset({"amx-bf16"}))
    monkeypatch.setattr(torch, "mm", lambda *args, **kwargs: calls.append(mm(*args, **kwargs)))
    x, weight = randn(tokens, 64, dtype=BF16), randn(48, 64, dtype=BF16)
    assert_rounded(fuse.linear(x, weight), x.double() @ weight.double().T)
    assert bool(calls) == by_torch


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
