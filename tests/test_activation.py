import oracle
import pytest
import torch
from oracle import DTYPES, assert_rounded, guarded, randn

import interfuse as fuse

pytestmark = pytest.mark.usefixtures("backend")
KINDS = ["silu", "gelu", "gelu_tanh", "sigmoid"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_plain_and_gated(dtype, kind):
    up, x = (3 * randn(2, 3, 2 * 2100, dtype=dtype)).chunk(2, -1)
    assert_rounded(fuse.activation(x, kind=kind), oracle.activation(x, kind=kind), dtype, noise=2e-7)
    assert_rounded(fuse.activation(x, up, kind=kind), oracle.activation(x, up, kind), dtype, noise=2e-7)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("kind", KINDS)
def test_extreme_inputs_stay_finite(kind):
    x = torch.tensor([-1e30, -1e4, -100, 0, 100, 1e4, 1e30])
    expected = [0, 0, 0, 0.5, 1, 1, 1] if kind == "sigmoid" else x.clamp(min=0).tolist()
    assert fuse.activation(x, kind=kind).tolist() == pytest.approx(expected, rel=1e-6, abs=1e-30)


def test_either_side_broadcasts():
    per_head, values = randn(2, 5, 3, 1), randn(2, 5, 3, 16)
    assert_rounded(fuse.activation(per_head, values, kind="sigmoid"), oracle.activation(per_head, values, "sigmoid"))
    assert_rounded(fuse.activation(values, per_head), oracle.activation(values, per_head))


def test_in_place_in_a_packed_projection():
    x, up = randn(4, 100).chunk(2, -1)
    expected, before = oracle.activation(x, up), up.clone()
    assert fuse.activation(x, up, out=x) is x
    assert_rounded(x, expected)
    assert torch.equal(up, before)


def test_out_is_a_slice():
    x = randn(2, 37, 5, dtype=torch.bfloat16).mT
    out, assert_intact = guarded(x.shape, x.dtype)
    fuse.activation(x, kind="gelu", out=out)
    assert_rounded(out, oracle.activation(x, kind="gelu"))
    assert_intact()
