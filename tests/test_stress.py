"""The Triton back end in a long-lived server: huge offsets, threads and streams, changing lengths, a bad cache."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import oracle
import pytest
import torch
from oracle import assert_rounded, randn
from torch.nn.attention import SDPBackend, sdpa_kernel

import interfuse as fuse
from interfuse.dispatch.op import MAX_PLANS, Op
from interfuse.ops.attention import at_any_size
from interfuse.ops.linear_rope import linear_rope

BF16 = torch.bfloat16
pytest.importorskip("triton")


def far_apart(values):
    """A copy whose last row starts past element 2**31."""
    step = (2**31 // (len(values) - 1) + 128) // 128 * 128
    space = values.new_empty(step * (len(values) - 1) + values[0].numel())
    return space.as_strided(values.shape, (step, *values[0].stride())).copy_(values)


def with_far_codes(packed):
    parts = far_apart(packed.codes), packed.scales, packed.tensor_scale
    return fuse.Quantized(packed.format, packed.shape, packed.dtype, *parts)


@pytest.mark.huge
@pytest.mark.parametrize("format", ["fp8", "fp8_block", "int8_convrot"])
def test_codes_past_32_bit_offsets(format, device):
    x = randn(5, 256, dtype=BF16).to(device)
    near = fuse.quantize(x, format)
    far = with_far_codes(near)
    assert torch.equal(far.dequantize(), near.dequantize())
    far.codes.zero_()
    assert torch.equal(fuse.quantize(far_apart(x), format, out=far).codes, near.codes)


@pytest.mark.huge
@pytest.mark.parametrize(("tokens", "format"), [(1, None), (1, "int8"), (25344, None)])
def test_matmuls_past_32_bit_offsets(tokens, format, device):
    x, weight = randn(tokens, 64, dtype=BF16).to(device), randn(512, 64, dtype=BF16).to(device)
    weight = fuse.quantize(weight, format) if format else weight
    expected = x.double() @ (weight.dequantize(torch.float32) if format else weight).double().T
    far = with_far_codes(weight) if format else far_apart(weight)
    residual = far_apart(torch.zeros_like(expected, dtype=BF16)) if tokens > 1000 else None
    assert_rounded(fuse.linear(x, far, residual=residual, weight_only=True, out=residual), expected, noise=1e-5)


@pytest.mark.huge
def test_attention_past_32_bit_offsets(device):
    x = randn(3, 200, 2, 64, dtype=BF16).to(device)
    far = far_apart(x)
    for precision in ("8bit", "16bit"):
        assert torch.equal(at_any_size(far, far, far, precision), at_any_size(x, x, x, precision))


@pytest.mark.gpu
def test_threads_share_a_plan_on_streams_of_their_own(device):
    """Each input is written late on its stream, so a launch on any other would read zeros."""

    def work(values):
        with torch.cuda.stream(torch.cuda.Stream()):
            x, outs = torch.zeros_like(values), []
            for _ in range(100):
                x.zero_()
                torch.cuda._sleep(20_000)
                outs.append(fuse.adaln(x.copy_(values)))
            return torch.stack(outs).cpu()

    inputs = randn(6, 4, 256).to(device)
    torch.cuda.synchronize()
    with ThreadPoolExecutor(len(inputs)) as pool:
        for values, outs in zip(inputs.cpu(), pool.map(work, inputs), strict=True):
            assert_rounded(outs, oracle.adaln(values).expand_as(outs))


@pytest.mark.gpu
@torch.inference_mode()
def test_changing_lengths_compile_nothing_and_leak_nothing(device):
    from interfuse.backends.triton.replay import _function

    with device:
        block = fuse.nn.DiTBlock(256, 2, 128, 512, 64, dtype=BF16).quantize("fp8")
        x, temb, table = randn(1, 3000, 256, dtype=BF16), randn(1, 64), fuse.RopeTable.build(3000, 96)

    def footprint_after(lengths):
        for n in lengths:
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # cuDNN would build a kernel for each length
                block(x[:, :n], temb, [(0, n // 3, 1), (n // 3, n, 0)], fuse.RopeTable(table.cos[:n], table.sin[:n]))
        for op in (op for op in gc.get_objects() if type(op) is Op):
            assert sum(map(len, op.plans.values())) <= MAX_PLANS
            op.forget_plans()  # how many it holds rises and falls
        gc.collect()
        return _function.cache_info().currsize, torch.cuda.memory_allocated(), len(gc.get_objects())

    first = footprint_after([2999, 2048, 1024, 1023, 200])  # each of our tiles, with scales for blocks and for rows
    objects = [footprint_after(range(start, start + MAX_PLANS))[2] for start in (201, 201 + MAX_PLANS)]
    assert footprint_after([200])[:2] == first[:2]
    assert objects[1] < 1.01 * objects[0]


@pytest.mark.parametrize("fault", ["damaged", "unwritable"])
def test_a_bad_cache_is_named(fault, tmp_path):
    def compile_one(cache):
        script = "from offline import *\nwith compiling_for('sm_90'): fuse.activation(torch.ones(8))"
        options = {"cwd": Path(__file__).parent, "env": os.environ | {"TRITON_CACHE_DIR": str(cache)}}
        return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, **options)

    cache = tmp_path / "cache"
    if fault == "damaged":
        assert compile_one(cache).returncode == 0
        for path in cache.rglob("activation_kernel.json"):
            path.write_text("")
    else:
        cache.touch()  # permissions would not stop root
    assert f"Triton's cache in {cache} is damaged or cannot be written" in compile_one(cache).stderr


@pytest.mark.gpu
def test_results_hold_while_another_process_shares_the_gpu(device):
    """The GPU then puts a kernel aside midway, and later restores its registers, shared memory and barriers."""
    rival = (
        "import torch; x = torch.ones(4096, 4096, device='cuda'); print(flush=True)\nwhile True: (x @ x).sum().item()"
    )
    x, weight = (torch.randn(rows, 1536, dtype=torch.bfloat16, device=device) for rows in (32760, 1536))
    q, codes = x[None, :8000].unflatten(2, (12, 128)), [fuse.quantize(t, "fp8") for t in (x, weight)]
    calls = [partial(fuse.linear, *codes, weight[0], residual=residual) for residual in (None, x)]
    calls += [partial(fuse.attention, q, q, q, precision=precision) for precision in ("16bit", "8bit")]
    calls += [lambda: fuse.linear(fuse.linear(*codes, activation="gelu_tanh", quantize="fp8_coarse"), codes[1])]
    tokens, table = fuse.quantize(x[None], "fp8"), fuse.RopeTable.build(len(x), 128, device=device)
    calls += [partial(linear_rope, tokens, codes[1], None, table, x[0, :128], x[1, :128], (4, 4), eps=1e-6)]
    expected = [call() for call in calls]
    with subprocess.Popen([sys.executable, "-c", rival], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            for call, result in zip(calls, expected, strict=True):
                assert not sum((call() != result).any() for _ in range(500))
        finally:
            process.kill()
