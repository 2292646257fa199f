"""Compile the kernels for a GPU that is not there: `python tests/offline.py TARGET` prints what came out, as JSON.

Real calls are planned on CPU tensors, and each launch is turned into a compilation. It needs a process of its own,
because the interpreter cannot be switched off again.
"""

import itertools
import json
import os
import re
import sys
from contextlib import contextmanager
from unittest import mock

os.environ["TRITON_INTERPRET"] = "0"

import torch
import triton
from triton.backends.compiler import GPUTarget

import interfuse as fuse
from interfuse import backends
from interfuse.backends import scaled
from interfuse.backends.triton import TARGETS, launch, replay
from interfuse.bench.check import calls
from interfuse.dispatch import Op

# Every call for all twelve targets would take CI too long.
IN_FULL = TARGETS if os.environ.get("INTERFUSE_EVERY_KERNEL") else ("sm_80", "sm_90", "gfx942")
SAMPLE = (  # between them they launch each kernel
    *("residual_adaln, indexed", "rope, positions", "rms_rope, matrices", "activation, gelu_tanh"),
    *("attention in 8bit", "linear in int8", "linear of blocks in fp8", "linear, MLA"),
    *("linear, one token in nvfp4", "linear, weight alone in fp8_block"),
)
SHARED_KB = {"sm_80": 163, "sm_90": 227, "sm_100": 227, "gfx950": 160}  # else 99 for NVIDIA and 64 for AMD


class AbsentGPU:
    def __init__(self, name):
        self.name = name

    def get_current_target(self):
        if self.name.startswith("sm_"):
            return GPUTarget("cuda", int(self.name[3:]), 32)
        return GPUTarget("hip", self.name, 64 if self.name.startswith("gfx9") else 32)

    def get_current_device(self):
        return self.name  # Triton keeps one cache of kernels per device

    def get_current_stream(self, device):
        return 0


def assert_replayable(kernel, arguments):
    """The driver would be handed as many parameters as the PTX declares, and room for each."""
    driver = mock.Mock(**{"cuTensorMapEncodeTiled.return_value": 0})
    with mock.patch.multiple(replay, _driver=lambda: driver, _function=lambda *call: None):
        first = sum(1 for _ in itertools.takewhile(lambda a: not isinstance(a, (int, float, tuple, str)), arguments))
        replay.record(kernel, 0, 1, arguments[:first], arguments[first:])(0, [0] * first)
    places = list(driver.cuLaunchKernelEx.call_args.args[2])
    declared = re.findall(r"\.param .*", kernel.asm["ptx"].partition(".entry")[2].partition(")")[0])
    assert len(places) == len(declared), (kernel.name, declared)
    for place, parameter in zip(places, declared, strict=True):
        room = min((other - place for other in places if other > place), default=8)
        assert room >= (128 if "[128]" in parameter else 8), (kernel.name, parameter)
    assert not kernel.metadata.global_scratch_size and not kernel.metadata.profile_scratch_size


@contextmanager
def compiling_for(target):
    """Yields the list that collects the compiled kernel of each launch."""
    kernels, own_matmul = (
        [],
        ["int8", "int8_convrot", *["fp8", "fp8_tensor"] * (target in ("sm_90", "gfx950", "gfx1201"))],
    )
    run, plan_and_run = triton.JITFunction.run, Op._plan_and_run  # its plans are filed under a key never seen again

    def compile_only(self, *args, warmup, **kwargs):
        kernels.append(run(self, *args, warmup=True, **kwargs))
        room = SHARED_KB.get(target, 99 if target.startswith("sm_") else 64) << 10
        assert kernels[-1].metadata.shared <= room, (kernels[-1].name, kernels[-1].metadata.shared)
        if target.startswith("sm_"):
            assert_replayable(kernels[-1], args)

    triton.runtime.driver.set_active(AbsentGPU(target))
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(launch, "target_of", lambda device: target),
        mock.patch.object(backends, "why_unavailable", lambda name, device: None),
        mock.patch.object(scaled, "has_format", lambda format, device: format in own_matmul),
        mock.patch.object(scaled, "decoded_tokens", lambda format, device: 128),
        mock.patch.object(scaled, "torch_serves", lambda *call: False),
        mock.patch.object(Op, "_plan_and_run", lambda self, _, *call: plan_and_run(self, object(), *call)),
        fuse.use_backend("triton"),
    ):
        yield kernels


def is_compiled(name, dtype, target):
    if dtype != torch.bfloat16:  # the quantizing stores see fp32 whatever was loaded
        return not re.search(" in(to)? ", name)
    return target in IN_FULL or name in SAMPLE


def assembly(target):
    listing = {}
    for dtype in (torch.bfloat16, *[torch.float16, torch.float32] * (target in IN_FULL)):
        for name, call in calls(dtype, torch.device("cpu")).items():
            if not is_compiled(name, dtype, target):
                continue
            with compiling_for(target) as kernels:
                call()
            listing[f"{name}, {dtype}"] = "".join(
                k.asm["ptx" if target.startswith("sm_") else "amdgcn"] for k in kernels
            )
    return listing


def binaries_for_many_lengths(target):
    """How many kernels three ops compile, over lengths and batch sizes that Triton would specialise on."""
    table, rows = fuse.RopeTable.build(300, 64), torch.ones(2, 2, 128)
    with compiling_for(target) as kernels:
        for batch, length in itertools.product((1, 2), (1, 2, 16, *range(17, 217, 7))):
            x, index = torch.ones(batch, length, 2, 64, dtype=torch.bfloat16), torch.zeros(batch, length).long()
            fuse.rope(x, x, table, positions=index)
            fuse.adaln(x.flatten(2), rows[:, :batch], rows=[(0, length // 2, 0), (length // 2, length, 1)])
            fuse.activation(x, rows[0, :batch, None, None, :64], quantize="fp8")
    return len({kernel.hash for kernel in kernels})


if __name__ == "__main__":
    json.dump({"assembly": assembly(sys.argv[1]), "binaries": binaries_for_many_lengths(sys.argv[1])}, sys.stdout)
