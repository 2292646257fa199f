import oracle
import pytest
import torch
import torch.nn.functional as F
from oracle import DTYPES, assert_rounded, guarded, randn

import interfuse as fuse

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("norm", ["layer", "rms", None])
def test_every_stage(dtype, norm):
    x, branch = randn(2, 5, 200, dtype=dtype, mean=1), randn(2, 5, 200, dtype=dtype)
    gate, scale, shift = randn(2, 1, 600, dtype=dtype).chunk(3, -1)
    options = {"norm": norm, "weight": randn(200), "bias": randn(200, dtype=dtype), "weight_offset": 1.0, "eps": 0.1}
    new_x, h = fuse.residual_adaln(x, branch, gate, scale, shift, **options)
    assert_rounded(new_x, oracle.gated_residual(x, branch, gate), dtype)
    assert_rounded(h, oracle.adaln(new_x, scale, shift, **options), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("norm", "width"), [("rms", 200), ("layer", 2100), (None, 40000)])
def test_sandwich_norm(dtype, norm, width):
    x, branch = randn(2, 2, 3, width, dtype=dtype, mean=1)
    gate, weight, options = randn(2, 1, width), randn(width), {"weight_offset": 1.0, "eps": 0.1}
    sandwich = {"branch_norm": norm, "branch_weight": weight, **options}
    new_x, h = fuse.residual_adaln(x, branch, gate, gate, **sandwich)
    assert_rounded(new_x, oracle.gated_residual(x, oracle.adaln(branch, norm=norm, weight=weight, **options), gate))
    assert_rounded(h, oracle.adaln(new_x, gate, **options), dtype)
    assert torch.equal(new_x, fuse.gated_residual(x, branch, gate, **sandwich))


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_sandwich_norm_before_a_quantizing_store(format):
    x, branch = randn(2, 3, 64, dtype=torch.bfloat16)
    sandwich = {"branch_norm": "rms", "branch_weight": randn(64)}
    new_x, h = fuse.residual_adaln(x, branch, **sandwich, quantize=format)
    plain_x, plain_h = fuse.residual_adaln(x, branch, **sandwich)
    assert torch.equal(new_x, plain_x) and torch.equal(h.codes, fuse.quantize(plain_h, format).codes)


@pytest.mark.parametrize("stage", [None, "scale", "shift", "weight", "bias"])
def test_one_stage(stage):
    x = randn(3, 7, 48)
    options = {stage: randn(48)} if stage else {}
    assert_rounded(fuse.adaln(x, **options), oracle.adaln(x, **options))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [96, 3072])
def test_residual_adaln_equals_its_halves(dtype, width):
    x, branch = randn(2, 2, 3, width, dtype=dtype)
    gate, scale, shift = randn(3, 2, 1, width, dtype=dtype)
    new_x, h = fuse.residual_adaln(x, branch, gate, scale, shift)
    assert torch.equal(new_x, fuse.gated_residual(x, branch, gate))
    assert torch.equal(h, fuse.adaln(new_x, scale, shift))


@pytest.mark.parametrize("width", [1, 3, 17, 1000, 5376, 16384, 16385, 40000])
@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_any_width(width, norm):
    x, branch = randn(3, width, mean=10) + torch.linspace(0, 5, width), randn(3, width)
    scale = randn(width)
    new_x, h = fuse.residual_adaln(x, branch, None, scale, norm=norm)
    assert_rounded(new_x, oracle.gated_residual(x, branch))
    assert_rounded(h, oracle.adaln(new_x, scale, norm=norm))


ROWS = {
    "index": lambda: torch.randint(3, (9,)),
    "index per sample": lambda: torch.randint(3, (2, 9), dtype=torch.int32),
    "strided index": lambda: torch.randint(3, (9, 4), dtype=torch.uint8).T[::2],
    "one segment": lambda: [(0, 9, 2)],
    "segments": lambda: [(4, 9, 0), (0, 1, 2), (1, 1, 0), (1, 4, 1)],
    "a segment per token": lambda: [(token, token + 1, token % 3) for token in range(9)],
}


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("table_shape", [(3,), (3, 1), (3, 2)])
@pytest.mark.parametrize("width", [40, 2100])
def test_rows(rows, table_shape, width):
    rows = ROWS[rows]()
    x, branch = randn(2, 2, 9, width, dtype=torch.bfloat16)
    gate, scale, shift = randn(*table_shape, 3 * width, dtype=torch.bfloat16).chunk(3, -1)
    new_x, h = fuse.residual_adaln(x, branch, gate, scale, shift, rows=rows)
    assert_rounded(new_x, oracle.gated_residual(x, branch, gate, rows))
    assert_rounded(h, oracle.adaln(new_x, scale, shift, rows=rows))


def test_rows_without_a_batch_axis():
    x, scale, rows = randn(9, 40), randn(3, 40), torch.randint(3, (9,))
    assert_rounded(fuse.adaln(x, scale, rows=rows), oracle.adaln(x[None], scale, rows=rows)[0])


@pytest.mark.parametrize("bad", [3, -1, 2**40])
@pytest.mark.parametrize("width", [40, 2100])
def test_bad_row_never_reads_outside_the_table(backend, device, bad, width):
    x, scale, rows = randn(1, 4, width), randn(3, width), torch.tensor([0, bad, 2, 1])
    if device.type == "cpu" and backend != "triton":
        before = x.clone()
        with pytest.raises(IndexError, match=rf"rows must lie in \[0, 3\), got {bad}"):
            fuse.adaln(x, scale, rows=rows, out=x)
        assert torch.equal(x, before)
        return
    new_x, h = fuse.residual_adaln(x, x, torch.ones_like(scale), scale, rows=rows, saturate=True)
    assert new_x[0, 1].isnan().all() and h[0, 1].isnan().all()
    assert fuse.adaln(x, None, scale, rows=rows)[0, 1].isnan().all()
    good = [0, 2, 3]
    assert_rounded(h[:, good], oracle.adaln(2 * x[:, good], scale, rows=rows[good]))


def test_strided_inputs():
    x = randn(2, 40, 7).transpose(1, 2)  # the channel stride is the length
    branch = randn(2, 11, 83)[:, 4:, 1:81:2]
    gate, weight = randn(2, 7, 1), randn(80)[::2]
    new_x, h = fuse.residual_adaln(x, branch, gate, weight=weight)
    assert new_x.is_contiguous() and h.is_contiguous()
    assert_rounded(new_x, oracle.gated_residual(x, branch, gate))
    assert_rounded(h, oracle.adaln(new_x, weight=weight))


@pytest.mark.parametrize(
    ("shape", "modulation"), [((24,), (24,)), ((2, 3, 4, 24), (2, 3, 1, 24)), ((2, 3, 2, 3, 24), (2, 1, 2, 1, 24))]
)
def test_any_rank(shape, modulation):
    x, scale = randn(*shape), randn(*modulation)
    assert_rounded(fuse.adaln(x, scale), oracle.adaln(x, scale))


@pytest.mark.parametrize("width", [50, 20000])
def test_in_place(width):
    x, branch, gate = randn(2, 3, width), randn(2, 3, width), randn(width)
    expected = oracle.gated_residual(x, branch, gate)
    new_x, h = fuse.residual_adaln(x, branch, gate, out=(x, branch))
    assert new_x is x and h is branch
    assert_rounded(x, expected)
    assert_rounded(branch, oracle.adaln(x))


def test_out_is_a_slice_and_inputs_are_kept():
    x, branch = randn(2, 2, 5, 50, dtype=torch.float16)
    before = x.clone(), branch.clone()
    out, assert_intact = guarded(x.shape, x.dtype)
    new_x, _ = fuse.residual_adaln(x, branch, out=(None, out))
    assert_rounded(out, oracle.adaln(new_x))
    assert_intact()
    assert torch.equal(x, before[0]) and torch.equal(branch, before[1])


def test_saturation_clips_infinity_but_not_nan():
    x = torch.tensor([[60000, -60000, 1, torch.nan]], dtype=torch.float16)
    assert fuse.gated_residual(x, x)[0, :3].tolist() == [torch.inf, -torch.inf, 2]
    clipped = fuse.gated_residual(x, x, saturate=True)
    assert clipped[0, :3].tolist() == [65504, -65504, 2] and clipped[0, 3].isnan()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_no_less_accurate_than_eager(dtype):
    x, (scale, shift) = randn(2, 8, 512, dtype=dtype), randn(2, 2, 1, 512, dtype=dtype)
    exact = oracle.adaln(x, scale, shift)
    ours = (fuse.adaln(x, scale, shift) - exact).abs()
    eager = (F.layer_norm(x, (512,), eps=1e-6) * (1 + scale) + shift - exact).abs()
    assert ours.max() <= eager.max() and ours.mean() < eager.mean()
