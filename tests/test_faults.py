"""Inputs on which other kernel libraries have failed, each with its right value."""

import pytest
import torch
from oracle import SENTINEL

import interfuse as fuse

pytestmark = pytest.mark.usefixtures("backend")
BF16 = torch.bfloat16


def quarter_turn(pairs):
    return fuse.RopeTable(torch.zeros(1, 1, 1, pairs), torch.ones(1, 1, 1, pairs))


@pytest.mark.huge
@pytest.mark.parametrize(("rows", "stride"), [(3, 2**30), (2, 2**31)])
def test_offsets_past_32_bits_in_a_small_view(rows, stride):
    buffer = torch.empty(2**31 + 128, dtype=BF16)
    x = buffer.as_strided((rows, 128), (stride, 1))
    values = torch.tensor([1, 2, -3], dtype=BF16)[:rows, None].expand(rows, 128)
    x.copy_(values)
    assert torch.equal(fuse.adaln(x, norm="rms"), values.sign())
    assert torch.equal(fuse.activation(x, x), fuse.activation(values, values))
    assert torch.equal(fuse.adaln(values, None, x, norm=None, rows=torch.arange(rows)), 2 * values)
    assert torch.equal(fuse.gated_residual(x.T, x.T), 2 * values.T)
    for view in (x[:, None, None], x[None, :, None], x[None, None]):
        x.copy_(values)
        fuse.rms_rope(view, None, None, None, None, out=(view, None))
        assert torch.equal(x, values.sign())


@pytest.mark.huge
def test_more_than_2_to_the_31_elements(backend):
    if backend == "reference":
        pytest.skip("its fp32 copies would take 40 GB")
    x = torch.ones(2**19 + 1, 4096, dtype=BF16)
    heads = x.view(1, -1, 32, 128)
    fuse.rope(heads, None, quarter_turn(64), out=(heads, None))
    fuse.residual_adaln(x, x, norm="rms", out=(x, None))
    fuse.activation(torch.zeros(1, dtype=BF16), x, kind="sigmoid", out=x)
    assert (x[:, 0::2] == -1).all() and (x[:, 1::2] == 1).all()


@pytest.mark.parametrize("shape", [(1, 65536, 1, 8), (65536, 1, 1, 8), (1, 1, 65536, 8)])
def test_more_than_65535_on_any_axis(shape, backend, device):
    if (backend, device.type) == ("triton", "cpu"):
        pytest.skip("the interpreter has no limit on its grid")
    q, _ = fuse.rms_rope(torch.ones(shape, dtype=BF16), None, quarter_turn(4), torch.ones(8), None)
    assert (q[..., 0::2] == -1).all() and (q[..., 1::2] == 1).all()


def test_no_tokens():
    x, heads = torch.ones(0, 256, dtype=BF16), torch.ones(1, 0, 2, 8)
    assert fuse.activation(*x.chunk(2, -1)).shape == (0, 128)
    assert fuse.adaln(x, torch.ones(1, 256), rows=[]).shape == (0, 256)
    assert fuse.rope(heads, heads, quarter_turn(4))[1].shape == (1, 0, 2, 8)
    assert fuse.linear(x, x.new_ones(16, 256), activation="swiglu").shape == (0, 8)
    assert fuse.activation(torch.zeros(1, 2), kind="sigmoid").tolist() == [[0.5, 0.5]]


def test_no_heads_in_one_of_q_and_k():
    some, none = torch.ones(1, 3, 2, 2), torch.ones(1, 3, 0, 2)
    assert (fuse.rope(some, none, quarter_turn(1))[0] == torch.tensor([-1, 1])).all()
    assert (fuse.rope(none, some, quarter_turn(1))[1] == torch.tensor([-1, 1])).all()


def test_k_has_its_own_geometry():
    head, around_k = torch.tensor([1.0, 2, 3, 4]), torch.full((3, 3, 1, 4), SENTINEL)
    q, k = head.repeat(1, 3, 4, 1), around_k[1:2].copy_(head)
    fuse.rope(q, k, quarter_turn(2), out=(q, k))
    assert (q == torch.tensor([-2, 1, -4, 3])).all() and (k == torch.tensor([-2, 1, -4, 3])).all()
    assert (around_k[::2] == SENTINEL).all()


def test_modulation_per_frame():
    scale = torch.arange(4.0).view(2, 2, 1, 1).expand(2, 2, 1, 2)
    h = fuse.adaln(torch.ones(2, 4, 2).view(2, 2, 2, 2), scale, 10 * scale, norm=None).view(2, 4, 2)
    assert h[..., 0].tolist() == h[..., 1].tolist() == [[1, 1, 12, 12], [23, 23, 34, 34]]


def test_padding_lanes_stay_out_of_the_variance():
    assert fuse.adaln(torch.tensor([1.0, 2, 3])).tolist() == pytest.approx([-1.2247, 0, 1.2247], abs=1e-4)
    x = torch.tensor([9.0, 11.0]).repeat(1536)
    assert fuse.adaln(x).tolist() == pytest.approx([-1, 1] * 1536, abs=1e-5)


def test_the_rotary_width_comes_from_the_table():
    q, _ = fuse.rope(torch.arange(1.0, 9).view(1, 1, 1, 8), None, quarter_turn(2), pairing="half")
    assert q.flatten().tolist() == [-3, -4, 1, 2, 5, 6, 7, 8]


def test_one_rounding():
    x, scale = torch.tensor([3], dtype=BF16), torch.tensor([2**-8], dtype=BF16)
    assert fuse.adaln(x, scale, torch.zeros_like(x), norm=None).item() == 3.015625


def test_a_weight_is_read_in_its_own_dtype():
    assert fuse.adaln(torch.ones(1, 4, dtype=BF16), norm="rms", weight=torch.ones(4)).tolist() == [[1, 1, 1, 1]]


def test_a_residual_keeps_its_input():
    x = torch.ones(1, 2, 4)
    assert (fuse.gated_residual(x, torch.full_like(x, 3), torch.full((4,), 2.0)) - x == 6).all()


@pytest.mark.parametrize("width", [128, 136])
def test_the_first_call_in_place_runs_once(width):
    x, ones = torch.zeros(4, width), torch.ones(4, width)
    assert (fuse.gated_residual(x, ones, ones, out=x) == 1).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_tensors_device_is_used_not_the_current_one():
    for _ in range(2):
        y = fuse.activation(torch.zeros(2, 128, device="cuda:1"), kind="sigmoid")
        assert y.device == torch.device("cuda:1") and (y == 0.5).all() and torch.cuda.current_device() == 0


def test_compiled_strides_agree_at_a_new_length(device):
    def turn(q):
        return fuse.rope(q.transpose(1, 2), None, table)[0].transpose(1, 2)

    table = fuse.RopeTable.build(64, 128)
    torch.compiler.reset()
    compiled = torch.compile(turn, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    for length in (20, 23):
        q = torch.randn(1, length, 12, 128).transpose(1, 2)
        assert torch.equal(compiled(q), turn(q)) and compiled(q).stride() == turn(q).stride() == q.stride()
