import oracle
import pytest
import torch
import torch.nn.functional as F
from oracle import DTYPES, assert_rounded, guarded, randn

import interfuse as fuse
from interfuse.ops.linear import _OP

HALF_DTYPES = [torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def own_matmul_at_any_size(backend, monkeypatch):
    if backend == "triton":
        monkeypatch.setattr("interfuse.backends.triton.linear.pays", lambda tiles, programs: True)
    yield
    _OP.forget_plans()


def operands(dtype, shape=(2, 75, 72), width=272):
    return randn(*shape, dtype=dtype), (randn(width, shape[-1]) / shape[-1] ** 0.5).to(dtype), randn(width, dtype=dtype)


def exact(x, weight, bias=None, activation=None, up_first=False):
    product = F.linear(x.double(), weight.double(), oracle.wide(bias))
    if activation == "swiglu":
        return oracle.activation(*product.chunk(2, -1)[:: -1 if up_first else 1])
    return product if activation is None else oracle.activation(product, kind=activation)


def assert_close(actual, expected, dtype):
    """Allows for the rounding of the product, where the epilogue is a second pass."""
    assert_rounded(actual, expected, dtype, noise=max(2e-6, torch.finfo(dtype).eps))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", [None, "silu", "gelu", "gelu_tanh", "swiglu"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_activations(dtype, activation, has_bias):
    x, weight, bias = operands(dtype)
    bias = bias if has_bias else None
    assert_close(fuse.linear(x, weight, bias, activation=activation), exact(x, weight, bias, activation), dtype)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize(("activation", "up_first"), [("swiglu", False), ("swiglu", True), ("gelu_tanh", False)])
def test_no_less_accurate_than_eager(dtype, activation, up_first):
    x, weight, bias = operands(dtype)
    product, expected = F.linear(x, weight, bias), exact(x, weight, bias, activation, up_first)
    gate, up = product.chunk(2, -1)[:: -1 if up_first else 1]
    eager = F.silu(gate) * up if activation == "swiglu" else F.gelu(product, approximate="tanh")
    ours = fuse.linear(x, weight, bias, activation=activation, up_first=up_first)
    assert (ours - expected).abs().mean() <= 1.001 * (eager - expected).abs().mean()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", [None, "silu", "swiglu"])
@pytest.mark.parametrize("rows", [None, "index", [(0, 9, 1), (9, 75, 2)]])
def test_gated_residual(dtype, activation, rows):
    x, weight, bias = operands(dtype)
    branch = exact(x, weight, bias, activation)
    residual, gate = randn(*branch.shape, dtype=dtype), randn(3, 2, branch.shape[-1], dtype=dtype)
    gate, rows = (
        (gate[0, :, None], None) if rows is None else (gate, torch.randint(3, (75,)) if rows == "index" else rows)
    )
    expected = oracle.gated_residual(residual, branch, gate, rows)
    options = {"activation": activation, "residual": residual, "gate": gate, "rows": rows}
    assert_close(fuse.linear(x, weight, bias, **options), expected, dtype)
    assert fuse.linear(x, weight, bias, **options, out=residual) is residual
    assert_close(residual, expected, dtype)


def test_saturation():
    x, weight = torch.full((3, 8), 100.0).half(), torch.full((8, 8), 50.0).half()
    residual = torch.full((3, 8), 60000.0).half()
    assert (fuse.linear(x, weight, residual=residual, saturate=True) == 65504).all()


@pytest.mark.parametrize("activation", [None, "gelu_tanh", "swiglu"])
@pytest.mark.parametrize("shape", [(150, 72), (2, 130, 72), (2, 3, 5, 72), (72,), (9, 13)])
@pytest.mark.parametrize("pad", [8, 3])
def test_slices_in_and_out(activation, shape, pad):
    values, weight, bias = operands(torch.bfloat16, shape)
    x = guarded(shape, values.dtype, pad)[0].copy_(values)
    expected = exact(x, weight, bias, activation)
    out, assert_intact = guarded(expected.shape, x.dtype, pad)
    fuse.linear(x, weight, bias, activation=activation, out=out)
    assert_close(out, expected, x.dtype)
    assert_intact()


def test_a_plan_serves_any_address():
    _, weight, _ = operands(torch.bfloat16)
    buffer = randn(20 * 72 + 1, dtype=torch.bfloat16)
    for x in (buffer[:-1].view(20, 72), buffer[1:].view(20, 72)):
        assert_close(fuse.linear(x, weight, activation="swiglu"), exact(x, weight, None, "swiglu"), x.dtype)
