"""Attention against float64. The 8-bit one is lossy, so every row is held to a bound and the whole to a tighter one."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from oracle import DTYPES, assert_rounded, guarded, randn
from test_quantize import assert_same

import interfuse as fuse
from interfuse.backends import scaled
from interfuse.ops.attention import _OP

BF16 = torch.bfloat16
ON_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


@pytest.fixture(params=["portable", "hopper"])
def kernel(request, device, monkeypatch, attention_at_any_size):
    """Each 8-bit kernel, at any length."""
    attention = pytest.importorskip("interfuse.backends.triton.attention")
    has_fp8 = device.type == "cpu" or scaled.has_format("fp8", device)
    if not (ON_HOPPER if request.param == "hopper" else has_fp8):
        pytest.skip("not on this GPU")
    monkeypatch.setattr(attention, "choose_kernel", lambda target: request.param)
    with fuse.use_backend("triton"), device:
        yield
    _OP.forget_plans()


def exact(q, k, v, key_mask=None, scale=None):
    outs = []
    for head in range(q.shape[2]):
        shared = head // (q.shape[2] // k.shape[2])
        scores = q[:, :, head].double() @ k[:, :, shared].double().mT * (scale or q.shape[3] ** -0.5)
        scores = scores if key_mask is None else scores.masked_fill(~key_mask[:, None], -torch.inf)
        outs.append(scores.softmax(-1).nan_to_num(0) @ v[:, :, shared].double())
    return torch.stack(outs, 2)


def assert_close(actual, expected, row_bound=0.12):
    error = (actual - expected).norm() / expected.norm()
    cosine = F.cosine_similarity(actual.double().flatten(), expected.flatten(), 0, 0)
    print(f"relative error {error:.4f}, cosine {cosine:.5f}")
    assert 0 < error <= 0.045 and cosine >= 0.999
    assert ((actual - expected).norm(dim=-1) <= row_bound * expected.norm(dim=-1)).all()


def eight_bit(*arguments, **options):
    return fuse.attention(*arguments, precision="8bit", **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("precision", ["exact", "16bit", "8bit"])
@pytest.mark.parametrize("masked", [False, True])
def test_exact_and_where_the_others_cannot_serve(dtype, precision, masked, backend):
    q, (k, v) = randn(3, 9, 6, 24, dtype=dtype), randn(2, 3, 11, 2, 24, dtype=dtype)
    key_mask = torch.rand(3, 11) < torch.tensor([[0.6], [0], [1]]) if masked else None
    out = fuse.attention(q, k, v, precision=precision, key_mask=key_mask, scale=0.3)
    assert_rounded(out, exact(q, k, v, key_mask, 0.3), dtype, noise=max(torch.finfo(dtype).eps, 2e-6))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("pad", [(0, 1), (1, 7)])
def test_heads_at_odd_addresses(masked, pad, device):
    q, k, v = F.pad(randn(3, 1, 701, 3, 64, dtype=BF16).to(device), pad)[..., pad[0] : pad[0] + 64]
    key_mask = torch.rand(1, 701, device=device) < 0.7 if masked else None
    assert_rounded(fuse.attention(q, k, v, key_mask=key_mask), exact(q, k, v, key_mask), noise=torch.finfo(BF16).eps)


@pytest.mark.parametrize(("dim", "dtype"), [(64, torch.float16), (128, BF16)])
@pytest.mark.parametrize(("length", "keys"), [(1, 1), (70, 128), (193, 129), (5, 700)])
def test_any_lengths_with_grouped_keys(dim, dtype, length, keys, kernel):
    q, (k, v) = randn(1, 4, length, dim, dtype=dtype).transpose(1, 2), randn(1, keys, 2, 2, dim, dtype=dtype).unbind(2)
    out, assert_intact = guarded(q.shape, dtype, 8)
    eight_bit(q, k, v, out=out)
    if keys == 1:
        assert_rounded(out, exact(q, k, v), noise=1e-3)
    else:
        assert_close(out, exact(q, k, v))
    assert_intact()


def test_keys_with_large_offsets_and_values_of_any_size(kernel):
    (q, k, v), sizes = randn(3, 2, 300, 1, 128), torch.logspace(-12, 12, 128)
    q, k, v = q[:, :40].to(BF16), (k + 30 * randn(128)).to(BF16), (v * sizes).to(BF16)
    out, expected = eight_bit(q, k, v, scale=0.1), exact(q, k, v, scale=0.1)
    assert_close(out / sizes, expected / sizes)


def test_masked_keys_have_no_effect(kernel):
    q, (k, v) = randn(3, 20, 2, 64, dtype=BF16), randn(2, 3, 400, 1, 64, dtype=BF16)
    key_mask = torch.tensor([[0.7], [0.0], [0.05]]) > torch.rand(400, 3).T
    expected = exact(q, k, v, key_mask)
    k[~key_mask], v[~key_mask] = torch.nan, torch.inf
    out = eight_bit(q, k, v, key_mask=key_mask)
    assert_close(out, expected)
    assert not out[1].any()


def test_a_sink_does_not_erase_a_long_tail(kernel):
    """Beside the sink, each other key's probability is below FP8's smallest number. Their values are large."""
    q, k, v = (torch.zeros(1, n, 1, 64, dtype=BF16) for n in (3, 1024, 1024))
    q[..., 0], k[0, -1, 0, 0], v[0, :-128] = 8, 15, 1000
    assert_rounded(eight_bit(q, k, v), exact(q, k, v), noise=0.02)


def test_zeros_stay_finite_and_nan_is_not_hidden(kernel):
    zeros, ones = torch.zeros(1, 130, 1, 64, dtype=BF16), torch.ones(1, 130, 1, 64, dtype=BF16)
    assert not eight_bit(zeros, zeros, zeros).any() and (eight_bit(zeros, zeros, ones) == 1).all()
    for place in range(3):
        operands = [randn(1, 130, 1, 64, dtype=BF16) for _ in range(3)]
        operands[place][0, 77, 0, 5] = torch.nan
        assert eight_bit(*operands)[0, 77, 0, 5].isnan()


@pytest.mark.hub
def test_on_a_real_models_activations(kernel, device, monkeypatch):
    import perplexity

    captured, real = [], F.scaled_dot_product_attention
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *x, **options: captured.append(x[:3]) or real(*x, **options)
    )
    with torch.device("cpu"), fuse.use_backend("reference"):
        perplexity.of_smollm.__wrapped__()
    assert len(captured) >= 30
    for layer in captured[-30 :: 1 if device.type == "cuda" else 14]:
        q, k, v = (x.transpose(1, 2).to(device, BF16) for x in layer)
        q = q if device.type == "cuda" else q[:, :64]
        assert_close(eight_bit(q, k, v), exact(q, k, v), row_bound=0.6)


@pytest.mark.gpu
def test_running_again_shows_no_race(kernel):
    q, k, v = randn(3, 2, 4099, 12, 128, dtype=BF16)
    out = eight_bit(q, k, v)
    assert_close(out, exact(q, k, v))
    assert all(torch.equal(eight_bit(q, k, v), out) for _ in range(10))


@pytest.mark.huge
@pytest.mark.parametrize("length", [110_000, 200_000])
def test_long_sequences(length, device):
    """q, k and v are slices of one projection, whose offsets pass 2**31. Values with a mean show truncated sums."""
    q, k, v = torch.randn(1, length, 3, 56, 128, dtype=BF16, device=device)[:, :, :, ::14].unbind(2)
    v[:, :, 0] += 1
    rows = torch.linspace(0, length - 1, 200, device=device).long()
    out, expected = eight_bit(q, k, v)[:, rows], exact(q[:, rows], k, v)
    assert_close(out[:, :, 1:], expected[:, :, 1:])
    assert (out[:, :, 0] - expected[:, :, 0]).abs().max() < 0.01
    assert_within_rounding(fuse.attention(q, k, v, precision="16bit")[:, rows], q[:, rows], k, v)


@pytest.fixture
def sixteen_bit(device, monkeypatch, attention_at_any_size):
    """Hopper's kernel at any size. Falling back to torch's is an error."""
    if not ON_HOPPER:
        pytest.skip("not on this GPU")
    monkeypatch.setattr("interfuse.ops.attention._exact", None)
    with device:
        yield partial(fuse.attention, precision="16bit")


def assert_within_rounding(actual, q, k, v, key_mask=None, scale=None):
    """Each weight and the result are rounded once."""
    bound = torch.finfo(q.dtype).eps * exact(q, k, v.abs(), key_mask, scale)
    assert ((actual - exact(q, k, v, key_mask, scale)).abs() <= bound).all()


LAYOUTS = {
    "tokens first": lambda x: x,
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "packed": lambda x: torch.stack((x * torch.nan, x, x * torch.nan), 2)[:, :, 1],
    "cut from a longer one": lambda x: F.pad(x, (0, 0, 0, 0, 3, 200), value=torch.nan)[:, 3:-200],
}


@pytest.mark.parametrize(("dim", "dtype"), [(64, torch.float16), (128, BF16)])
@pytest.mark.parametrize(("length", "keys"), [(2, 128), (193, 129), (70, 700), (2100, 256)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_16_bits_at_any_lengths(dim, dtype, length, keys, layout, sixteen_bit):
    q, k, v = (LAYOUTS[layout](randn(3, n, heads, dim, dtype=dtype)) for n, heads in ((length, 6), *[(keys, 2)] * 2))
    out, assert_intact = guarded(q.shape, dtype, 8)
    assert_within_rounding(sixteen_bit(q, k, v, out=out), q, k, v)
    assert_intact()


@pytest.mark.parametrize(("dim", "dtype"), [(64, torch.float16), (128, BF16)])
@pytest.mark.parametrize("height", [30, 78, 84, 90, 3000])
def test_16_bits_with_late_scores_far_above_the_first(dim, dtype, height, sixteen_bit):
    """Scattered queries have them, so that each group of a program overflows in another block, or in none."""
    q, (k, v) = randn(2, 5000, 12, dim, dtype=dtype), randn(2, 2, 600, 12, dim, dtype=dtype)
    q[..., 0], k[..., 0], k[:, 450, :, 0] = height * (torch.rand(2, 5000, 12) < 0.004), 0, 8
    out = sixteen_bit(q, k, v, scale=1 / 8)
    assert_within_rounding(out, q, k, v, scale=1 / 8)
    assert torch.equal(sixteen_bit(q, k, v, scale=1 / 8, out=q), out)


def test_16_bits_are_as_accurate_as_torch_on_normal_inputs(sixteen_bit):
    q, k, v = randn(3, 1, 4099, 4, 128, dtype=BF16)
    expected, theirs = exact(q, k, v), F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)))
    assert (sixteen_bit(q, k, v) - expected).norm() <= 1.05 * (theirs.transpose(1, 2) - expected).norm()


def test_16_bits_keep_nan_where_it_belongs(sixteen_bit):
    q, (k, v) = randn(4, 20, 2, 128, dtype=BF16), randn(2, 4, 400, 1, 128, dtype=BF16)
    key_mask = torch.tensor([[0.7], [0.0], [0.05], [1.0]]) > torch.rand(400, 4).T
    bad_k, bad_v = (x.where(key_mask[:, :, None, None], torch.nan) for x in (k, v))
    bad_k[3, 300] = torch.nan
    out = sixteen_bit(q, bad_k, bad_v, key_mask=key_mask)
    assert_within_rounding(out[:3], q[:3], k[:3], v[:3], key_mask[:3])
    assert out[3].isnan().all()


@pytest.mark.parametrize("format", ["fp8_coarse", "int8", "nvfp4"])
@pytest.mark.parametrize("precision", ["exact", "16bit", "8bit"])
@pytest.mark.parametrize(("dim", "dtype"), [(64, BF16), (128, BF16), (128, torch.float16)])
def test_a_quantized_result_equals_quantizing_the_plain_one(format, precision, dim, dtype, kernel, device):
    if device.type == "cpu" and precision == "8bit" and (format, dim, dtype) != ("fp8_coarse", 128, BF16):
        pytest.skip("slow in the interpreter, and no different")
    length = 2500 if device.type == "cuda" else 9
    q, (k, v) = randn(2, length, 6, dim, dtype=dtype), randn(2, 2, 130, 2, dim, dtype=dtype)
    attend = partial(fuse.attention, q, k, v, precision=precision)
    expected = fuse.quantize(attend().flatten(2), format)
    assert_same(attend(quantize=format), expected)
    if format == "fp8_coarse":
        joint = fuse.quantize(randn(2, length, 6 * dim + 256, dtype=dtype), format)
        before = joint.dequantize()
        attend(quantize=format, out=joint.narrow(2, 128, 6 * dim))
        before[..., 128:-128] = expected.dequantize()
        assert torch.equal(joint.dequantize(), before)


def test_bad_arguments():
    q = randn(2, 5, 4, 8)
    for arguments, options, message in (
        ((q, q[:, :, :3], q[:, :, :3]), {}, "heads of k must divide the 4 of q, got 3"),
        ((q, q, q[:, :4]), {}, "v must have shape"),
        ((q, q.half(), q), {}, "k must have one of the dtypes float32"),
        ((q[0], q, q), {}, r"q must be \[B, S, H, d\]"),
        ((q, q, q), {"key_mask": torch.ones(2, 5)}, "key_mask must have one of the dtypes bool"),
        ((q, q, q), {"precision": "4bit"}, "precision must be one of 'exact', '16bit', '8bit'"),
    ):
        for precision in ("exact", "8bit"):
            with pytest.raises((TypeError, ValueError), match=message):
                fuse.attention(*arguments, **{"precision": precision} | options)
