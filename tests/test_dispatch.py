"""Plans, back-end choice, and life under torch.compile and CUDA graphs."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import oracle
import pytest
import torch
from oracle import assert_rounded, randn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import interfuse as fuse
from interfuse import backends
from interfuse.backends import triton as triton_backend
from interfuse.bench.check import calls
from interfuse.dispatch.op import MAX_PLANS
from interfuse.ops.activation import _OP as ACTIVATION

CALLS = list(calls(torch.float32, torch.device("cpu")))


def tensors_of(outputs):
    if isinstance(outputs, fuse.Quantized):
        outputs = outputs.codes, outputs.scales, outputs.tensor_scale
    return [t for t in tree_leaves(outputs) if t is not None]


def assert_same(actual, expected):
    for a, b in zip(tensors_of(actual), tensors_of(expected), strict=True):
        assert torch.equal(a, b) and a.stride() == b.stride()


def test_a_plan_is_not_reused_for_other_tensors(backend):
    buffer, scale = randn(2, 1000), randn(48)
    x = buffer[0, :288].view(6, 48)
    variants = [
        (x, scale, None),
        (x, None, scale),
        (x, scale, scale),
        (x, x, x),
        (x, scale.half(), None),
        (x.bfloat16(), scale, None),
        (buffer[1, 1:289].view(6, 48), scale, None),  # not aligned
        (buffer[1, :288].view(48, 6).T, scale, None),
        (x.view(2, 3, 48), scale, None),
        (x.view(12, 24), scale[:24], None),
        (x, scale[:1].expand(48), None),
    ]
    for arguments in variants * 3:
        assert_rounded(fuse.adaln(*arguments), oracle.adaln(*arguments))


def test_checks_hold_for_a_repeated_call(backend):
    buffer, weight = torch.zeros(64), torch.nn.Parameter(torch.ones(32))
    for _ in range(2):
        fuse.activation(buffer[:32], out=buffer[32:])
        with torch.no_grad():
            fuse.adaln(buffer[:32], weight=weight)
    with pytest.raises(ValueError, match="out overlaps x"):
        fuse.activation(buffer[:32], out=buffer[4:36])
    with pytest.raises(RuntimeError, match="weight requires grad"):
        fuse.adaln(buffer[:32], weight=weight)


def test_autograd_notices_a_write(backend):
    for _ in range(2):
        saved, weight = torch.ones(4), torch.ones(4, requires_grad=True)
        loss = (saved * weight).sum()
        fuse.activation(saved, out=saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_plans_are_bounded_and_hold_no_tensors():
    for length in range(1, MAX_PLANS + 50):
        x = torch.ones(length)
        references = sys.getrefcount(x)
        fuse.activation(x, out=x)
        assert sys.getrefcount(x) == references
    assert sum(map(len, ACTIVATION.plans.values())) <= MAX_PLANS


def test_threads_keep_their_own_back_end(device):
    x = randn(3, 64).to(device)

    def work(scale):
        return [fuse.adaln(x, torch.full((64,), float(scale), device=device)) for _ in range(50)][-1]

    with fuse.use_backend("triton"), ThreadPoolExecutor(4) as pool:  # which the workers do not inherit
        for scale, h in enumerate(pool.map(work, range(8))):
            assert_rounded(h, oracle.adaln(x) * (1 + scale))


def test_meta_fake_and_traced_tensors():
    assert fuse.adaln(torch.ones(2, 8, device="meta")).shape == (2, 8)
    with FakeTensorMode():
        assert fuse.activation(torch.ones(2, 8)).shape == (2, 8)
    x = randn(2, 8)
    expected = fuse.adaln(x)
    graph = make_fx(lambda x: fuse.adaln(x))(torch.ones(2, 8))
    assert "interfuse.adaln" in graph.code and torch.equal(graph(x), expected)


def test_registration_passes_opcheck(device):
    x, table = randn(2, 3, 2, 8).to(device), randn(3, 4).to(device)
    out = torch.empty_like(x)
    torch.library.opcheck(torch.ops.interfuse.activation, (x, None, None, None, out, None, "silu", None))
    torch.library.opcheck(
        torch.ops.interfuse.adaln, (x, x, *[None] * 8, out, *[None] * 4, False, False, None, 0.0, 0.0, None)
    )
    torch.library.opcheck(
        torch.ops.interfuse.rope, (x, None, table, table, *[None] * 4, out, None, "half", None, 0.0, 0.0)
    )


@pytest.mark.parametrize(("name", "dynamic"), [(name, False) for name in CALLS] + [(name, True) for name in CALLS[:16]])
def test_compiles_as_one_graph(name, dynamic, device):
    call = calls(torch.bfloat16, device)[name]
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(lambda *a, **k: call.func(*a, **k), fullgraph=True, dynamic=dynamic, backend=backend)
    assert_same(compiled(*call.args, **call.keywords), call())


def test_in_place_under_inductor(device):
    def step(packed, x):
        q, k, _ = packed.unbind(2)
        fuse.rope(q, k, fuse.RopeTable.from_cache(cache), out=(q, k))
        fuse.gated_residual(x, packed[:, :, 0].flatten(2), out=x)
        return x + 1

    cache, inputs = randn(5, 16).to(device), (randn(2, 5, 3, 2, 16).to(device), randn(2, 5, 32).to(device))
    copies = [t.clone() for t in inputs]
    torch.compiler.reset()
    assert_same((torch.compile(step, fullgraph=True)(*inputs), inputs), (step(*copies), copies))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_replays_in_a_cuda_graph(name, backend, device):
    call, graph = calls(torch.bfloat16, device)[name], torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph):  # on a side stream, where any host synchronisation is an error
        outputs = call()
    call.args[0].normal_()
    graph.replay()
    assert_same(outputs, call())


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in CALLS if not re.search("linear|attention|fp8_tensor|nvfp4", name)])
def test_allocates_only_its_outputs(name, device):
    call = calls(torch.bfloat16, device)[name]
    for _ in range(2):
        before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
        outputs = call()
        requested = torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before
        assert requested == sum(t.nbytes for t in tensors_of(outputs))


def test_a_forced_back_end_never_falls_back(monkeypatch):
    monkeypatch.setattr(backends, "why_unavailable", lambda name, device: "no such luck" if name == "triton" else None)
    with fuse.use_backend("triton"), pytest.raises(RuntimeError, match="forced but cannot run on cpu: no such luck"):
        fuse.adaln(torch.ones(1, 77, device="cpu"))


def test_reasons_for_falling_back(monkeypatch):
    triton, gpu = pytest.importorskip("triton"), torch.device("cuda", 0)

    class Broken:
        def get_current_target(self):
            raise RuntimeError("Failed to find C compiler")

    assert triton_backend.why_unavailable(torch.device("mps")) == "it needs an NVIDIA or AMD GPU"
    monkeypatch.setattr(triton_backend, "target_name", lambda device: "gfx1030")
    assert triton_backend.why_unavailable(gpu) == "the kernels are not compile-tested for gfx1030"
    monkeypatch.setattr(triton_backend, "target_name", lambda device: "sm_90")
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=Broken()))
    assert triton_backend.why_unavailable(gpu) == "Triton cannot start (Failed to find C compiler)"
    monkeypatch.setattr(triton, "__version__", "3.5.1")
    assert triton_backend.why_unavailable(gpu) == "Triton 3.6 or later is needed, found 3.5.1"
    monkeypatch.setitem(sys.modules, "triton", None)
    assert triton_backend.why_unavailable(gpu).startswith("Triton cannot be imported")


@torch._inductor.config.patch(fx_graph_cache=False)
def test_a_compiled_op_writes_a_view_at_a_symbolic_offset(device):
    def write_after(x, lead):
        joint = torch.zeros(2, lead.shape[1] + x.shape[1], 32, device=device).unflatten(-1, (2, 16))
        fuse.adaln(x, out=joint.narrow(1, lead.shape[1], x.shape[1]))
        return joint * 2

    torch.compiler.reset()
    x, lead = torch.randn(2, 15, 2, 16, device=device), torch.randn(2, 7, device=device)
    assert torch.equal(torch.compile(write_after, dynamic=True, fullgraph=True)(x, lead), write_after(x, lead))
