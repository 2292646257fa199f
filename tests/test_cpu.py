"""The corners of the CPU's kernels, and the memory that they touch. The op tests cover their arithmetic."""

import ctypes
import dataclasses
import itertools
import mmap
import sys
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
from interfuse.ops.head_linear import head_linear

if reason := backends.why_unavailable("cpu", torch.device("cpu")):
    pytest.skip(reason, allow_module_level=True)

from interfuse.backends.cpu import outlet, pages

BF16 = torch.bfloat16
WEIGHTS = [
    (BF16, None),
    (torch.float16, None),
    (torch.float32, None),
    (BF16, "int8"),
    (BF16, "fp8_block"),
    (torch.float16, "fp8_tensor"),
]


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
    fresh_plans()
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
