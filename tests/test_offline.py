"""The kernels compile for every target, into the instructions that make it fast."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from interfuse.backends.triton import TARGETS

pytest.importorskip("triton")


@pytest.mark.parametrize("target", TARGETS)
def test_compiles(target):
    command = [sys.executable, Path(__file__).with_name("offline.py"), target]
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert run.returncode == 0, run.stderr[-3000:]
    found = json.loads(run.stdout)
    assert all(found["assembly"][name] for name in found["assembly"] if not name.startswith(("linear", "attention")))
    assert found["binaries"] == 3

    if target.startswith("sm_"):
        wide_moves = ["ld.global.v4", "st.global.v4"]
    else:
        wide_moves = ["_load_dwordx4", "_store_dwordx4"] if target.startswith("gfx9") else ["_load_b128", "_store_b128"]
    for name in ("residual_adaln, indexed", "rope, positions", "rms_rope, matrices", "activation, gelu_tanh"):
        assert all(move in found["assembly"][f"{name}, torch.bfloat16"] for move in wide_moves), name
    assert not re.search(
        r"ld\.global\.b8|_load_(d16_)?([ui]8|[us]byte)", found["assembly"]["linear in int8, torch.bfloat16"]
    )
    eight_bit = found["assembly"]["attention in 8bit, torch.bfloat16"]
    assert (".s8.s8" in eight_bit and ".e4m3.e4m3" in eight_bit) == (target in ("sm_89", "sm_90", "sm_120", "sm_121"))
    if target == "sm_90":
        for name in ("linear, swiglu", "linear, gated residual"):
            assert all(op in found["assembly"][f"{name}, torch.bfloat16"] for op in ("wgmma", "cp.async.bulk.tensor"))
        for name in ("attention in 16bit", "linear of blocks in fp8"):
            assert "wgmma" in found["assembly"][f"{name}, torch.bfloat16"]
        for name in ("attention in 16bit, into fp8_coarse", "matmul into fp8_coarse"):  # with no second kernel
            assembly = found["assembly"][f"{name}, torch.bfloat16"]
            assert "wgmma" in assembly and "e4m3x2" in assembly and assembly.count(".entry") == 1
        assert found["assembly"]["linear with RoPE in fp8, torch.bfloat16"].count(".entry pack_kernel") == 1
        # Those of the ring alone: the GPU would overwrite what took the place of an unused barrier.
        assert found["assembly"]["linear, swiglu, torch.bfloat16"].count("mbarrier.init") == 6
