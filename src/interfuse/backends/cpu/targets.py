"""The instruction sets that kernels are generated for."""

from contextlib import suppress
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm


class Target(NamedTuple):
    name: str
    architecture: str
    features: tuple[str, ...]  # as LLVM names them. Code uses no others.
    lanes: int  # of fp32 in a register
    registers: int
    int8_dot: str | None  # LLVM's name for the instruction that sums products of integers
    bf16_dot: str | None = None
    emulated: bool = False  # those two are spelled out in plain IR, so that any host can test their data layouts

    @property
    def looks_up_bytes(self) -> bool:
        """Whether FP8 is decoded by table, for the bf16 dot product."""
        return self.bf16_dot == _DPBF16

    @property
    def is_proven(self) -> bool:
        """Whether the tests have passed on real hardware."""
        return self.architecture == "x86_64" and not self.emulated


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_VNNI, _DPBF16 = "x86.avx512.vpdpbusd.512", "x86.avx512bf16.dpbf16ps.512"
_SDOT, _BFDOT = "aarch64.neon.sdot.v4i32.v16i8", "aarch64.neon.bfdot.v4f32.v8bf16"

# Each architecture's best comes first.
TARGETS = {
    target.name: target
    for target in (
        Target("avx512-bf16", "x86_64", (*_AVX512, "avx512vnni", "avx512bf16", "avx512vbmi"), 16, 32, _VNNI, _DPBF16),
        Target("avx512-vnni", "x86_64", (*_AVX512, "avx512vnni"), 16, 32, _VNNI),
        Target("avx512", "x86_64", _AVX512, 16, 32, "x86.avx512.pmaddw.d.512"),
        Target("avx2-vnni", "x86_64", (*_AVX2, "avxvnni"), 8, 16, "x86.avx512.vpdpbusd.256"),
        Target("avx2", "x86_64", _AVX2, 8, 16, "x86.avx2.pmadd.wd"),
        Target("neon-bf16", "aarch64", ("dotprod", "bf16"), 4, 32, _SDOT, _BFDOT),
        Target("neon-dotprod", "aarch64", ("dotprod",), 4, 32, _SDOT),
        Target("neon", "aarch64", (), 4, 32, None),
    )
}


def host_architecture() -> str:
    return llvm.get_process_triple().partition("-")[0].replace("arm64", "aarch64")


@cache
def host_features() -> frozenset[str]:
    with suppress(RuntimeError):  # LLVM cannot tell on every system
        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    return frozenset()


def supported() -> list[Target]:
    """Those that this CPU has, best first."""
    ours = (target for target in TARGETS.values() if target.architecture == host_architecture())
    return [target for target in ours if host_features().issuperset(target.features)]
