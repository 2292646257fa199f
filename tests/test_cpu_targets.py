"""The CPU's instruction sets: each is compiled, run or emulated, and chosen."""

import sys
from functools import cache

import pytest
import torch
from oracle import assert_rounded, randn
from test_cpu import assert_linear

import interfuse as fuse
from interfuse import backends

if reason := backends.why_unavailable("cpu", torch.device("cpu")):
    pytest.skip(reason, allow_module_level=True)

from interfuse.backends import cpu
from interfuse.backends.cpu import compiler, matmul, outlet, program, selfcheck, targets
from interfuse.backends.cpu.targets import TARGETS

BF16 = torch.bfloat16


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


def assert_matmuls_on(target, monkeypatch):
    monkeypatch.setattr(cpu, "target", lambda: target)
    for sizes in ((3, 71, 203), (50, 71, 203), (130, 420, 2203)):  # the last has several blocks each way
        for format in (None, "int8", "fp8_block"):
            assert_linear(*sizes, BF16, format)


@pytest.mark.parametrize("name", ["avx512-bf16", "avx512", "avx2-vnni", "neon-bf16", "neon"])
def test_data_layouts_in_emulation(name, monkeypatch, fresh_plans):
    assert_matmuls_on(emulated(name), monkeypatch)


@pytest.mark.parametrize("target", targets.supported()[1:], ids=lambda target: target.name)
def test_the_other_instruction_sets_of_this_cpu(target, monkeypatch, fresh_plans):
    assert_matmuls_on(target, monkeypatch)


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
