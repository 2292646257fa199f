import oracle
import pytest
import torch
from oracle import DTYPES, assert_rounded, guarded, randn

import interfuse as fuse
from interfuse import RopeTable

pytestmark = pytest.mark.usefixtures("backend")
PAIRINGS = ["interleaved", "half", "interleaved_to_half"]


def assert_turned(outputs, inputs, cos, sin, pairing="interleaved"):
    for out, x in zip(outputs, inputs, strict=True):
        assert_rounded(out, oracle.rope(x, cos, sin, pairing))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("across_heads", [False, True])
def test_rms_rope(dtype, pairing, across_heads):
    q, k = randn(2, 5, 11, 64, dtype=dtype), randn(2, 5, 3, 64, dtype=dtype)
    weights = [randn(x.shape[2] * 64 if across_heads else 64, dtype=d) for x, d in ((q, dtype), (k, torch.float32))]
    cos, sin = randn(2, 5, 1, 32)
    options = {"eps": 0.1, "across_heads": across_heads, "weight_offset": 1.0}
    outputs = fuse.rms_rope(q, k, RopeTable(cos, sin), *weights, pairing=pairing, **options)
    assert all(out.dtype == dtype for out in outputs)
    assert_turned(
        outputs, [oracle.head_norm(x, w, **options) for x, w in zip((q, k), weights, strict=True)], cos, sin, pairing
    )


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize(
    ("dim", "rotary"), [(2, 2), (7, 4), (7, 6), (72, 72), (72, 18), (80, 32), (128, 96), (192, 64), (512, 512)]
)
def test_head_sizes_and_partial_rotation(pairing, dim, rotary):
    q, k = randn(2, 1, 3, 2, dim, dtype=torch.bfloat16)
    weight, (cos, sin) = randn(dim), randn(2, 3, 1, rotary // 2)
    table = RopeTable(cos, sin)
    assert_turned(fuse.rope(q, k, table, pairing=pairing), (q, k), cos, sin, pairing)
    normed = oracle.head_norm(q, weight), oracle.head_norm(k, None)
    assert_turned(fuse.rms_rope(q, k, table, weight, None, pairing=pairing), normed, cos, sin, pairing)


@pytest.mark.parametrize("dim", [16, 40, 72, 128])
def test_heads_first_layout_is_kept(dim):
    q, k = (x.transpose(1, 2) for x in randn(2, 2, 3, 5, dim))
    cos, sin = randn(2, 5, 1, dim // 2)
    outputs = fuse.rope(q, k, RopeTable(cos, sin))
    assert_turned(outputs, (q, k), cos, sin)
    assert all(out.transpose(1, 2).is_contiguous() for out in outputs)


@pytest.mark.parametrize("pairing", PAIRINGS)
def test_in_place_in_a_packed_projection(pairing):
    packed = randn(2, 5, 8, 32, dtype=torch.float16)
    before = packed.clone()
    q, k, v = packed.split([4, 2, 2], 2)
    cos, sin = randn(2, 5, 1, 12)
    outputs = fuse.rope(q, k, RopeTable(cos, sin), pairing=pairing, out=(q, k))
    assert outputs[0] is q and outputs[1] is k
    assert_turned(outputs, before.split([4, 2, 2], 2)[:2], cos, sin, pairing)
    assert torch.equal(v, before[:, :, 6:])


@pytest.mark.parametrize("pairing", PAIRINGS)
def test_out_is_a_slice(pairing):
    q, k = randn(2, 5, 3, 20), randn(2, 5, 1, 20)
    (q_out, q_intact), (k_out, k_intact) = guarded(q.shape, q.dtype), guarded(k.shape, k.dtype)
    cos, sin = randn(2, 5, 1, 6)
    fuse.rope(q, k, RopeTable(cos, sin), pairing=pairing, out=(q_out, k_out))
    assert_turned((q_out, k_out), (q, k), cos, sin, pairing)
    q_intact()
    k_intact()


def test_without_k_or_without_a_table():
    q, weight, (cos, sin) = randn(2, 5, 3, 16), randn(48), randn(2, 5, 1, 8)
    turned, nothing = fuse.rope(q, None, RopeTable(cos, sin))
    assert nothing is None
    assert_rounded(turned, oracle.rope(q, cos, sin))
    for pairing in PAIRINGS:
        normed, _ = fuse.rms_rope(q, None, None, weight, None, across_heads=True, pairing=pairing)
        assert_rounded(normed, oracle.head_norm(q, weight, across_heads=True))


def as_matrices(cos, sin):
    return torch.stack((cos, -sin, sin, cos), -1).unflatten(-1, (2, 2))


FORMS = {
    "plain": RopeTable,
    "cache": lambda cos, sin: RopeTable.from_cache(torch.cat((cos, sin), -1)),
    "each twice": lambda cos, sin: RopeTable.from_repeated(*(t.repeat_interleave(2, -1) for t in (cos, sin))),
    "halves repeated": lambda cos, sin: RopeTable.from_repeated(*(torch.cat((t, t), -1) for t in (cos, sin)), "half"),
    "complex": lambda cos, sin: RopeTable.from_complex(torch.complex(cos, sin)),
    "conjugate": lambda cos, sin: RopeTable.from_complex(torch.complex(cos, -sin).conj()),
    "negated view": lambda cos, sin: RopeTable(cos, torch.complex(cos, -sin).conj().imag),
    "matrices": lambda cos, sin: RopeTable.from_matrices(as_matrices(cos, sin)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(5,), (5, 1), (5, 3), (1, 5, 1), (2, 5, 1), (2, 5, 3), (2, 1, 1)])
def test_table_forms(form, shape):
    q, k = randn(2, 2, 5, 3, 16)
    cos, sin = randn(2, *shape, 8)
    outputs = fuse.rope(q, k, FORMS[form](cos, sin))
    assert_turned(outputs, (q, k), *(t[:, None] if len(shape) == 1 else t for t in (cos, sin)))


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize("form", ["cache", "matrices"])
def test_table_dtypes(dtype, form):
    q, (cos, sin) = randn(1, 5, 3, 16, dtype=torch.bfloat16), randn(2, 5, 1, 8, dtype=dtype)
    table = FORMS[form](cos.double(), sin.double()).to(dtype)
    assert table.cos.dtype == dtype
    assert_turned(fuse.rope(q, q, table), (q, q), cos, sin)


def test_table_stored_heads_first():
    q = randn(2, 5, 3, 16)
    cos, sin = (t.transpose(1, 2) for t in randn(2, 2, 3, 5, 8))
    assert_turned(fuse.rope(q, q, RopeTable(cos, sin), pairing="half"), (q, q), cos, sin, "half")


def test_matrices_need_not_be_rotations():
    q, matrices = randn(2, 5, 3, 16), randn(1, 5, 1, 8, 2, 2).mT
    expected = (matrices.double() @ q.double().view(2, 5, 3, 8, 2, 1)).view(q.shape)
    assert_rounded(fuse.rope(q, None, RopeTable.from_matrices(matrices))[0], expected)


def test_tables_are_views():
    cache, matrices, phasors = randn(5, 8), randn(5, 4, 2, 2), torch.randn(5, 4, dtype=torch.complex64)
    tables = RopeTable.from_cache(cache), RopeTable.from_matrices(matrices), RopeTable.from_complex(phasors)
    for table, source in zip(tables, (cache, matrices, phasors), strict=True):
        assert table.sin.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()


def test_built_cache_is_exact_at_far_positions():
    table, q = RopeTable.build(65536, 16, theta=500.0), randn(1, 3, 2, 16)
    for positions in (None, torch.tensor([65535, 0, 40001])):
        rows = torch.arange(3) if positions is None else positions
        angles = rows.double()[:, None, None] / 500.0 ** (torch.arange(8).double() / 8)
        assert_turned(fuse.rope(q, q, table, positions=positions), (q, q), angles.cos(), angles.sin())


@pytest.mark.parametrize("shape", [(5,), (1, 5), (2, 5)])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_positions(shape, dtype):
    q, k, (cos, sin) = randn(2, 5, 20, 128), randn(2, 5, 2, 128), randn(2, 30, 64)
    positions = torch.randint(30, shape, dtype=dtype)
    outputs = fuse.rope(q, k, RopeTable(cos, sin), positions=positions, pairing="half")
    assert_turned(outputs, (q, k), cos[positions][..., None, :], sin[positions][..., None, :], "half")


def test_positions_into_a_table_per_sample():
    q, (cos, sin), positions = randn(2, 5, 3, 16), randn(2, 2, 9, 1, 8), torch.randint(9, (2, 5))
    sample = torch.arange(2)[:, None]
    outputs = fuse.rope(q, q, RopeTable(cos, sin), positions=positions)
    assert_turned(outputs, (q, q), cos[sample, positions], sin[sample, positions])


@pytest.mark.parametrize("bad", [4, -1, 2**40])
def test_bad_position_never_reads_outside_the_table(backend, device, bad):
    q, (cos, sin), positions = randn(1, 3, 2, 16), randn(2, 4, 6), torch.tensor([3, bad, 0])
    if device.type == "cpu" and backend != "triton":
        with pytest.raises(IndexError, match=rf"positions must lie in \[0, 4\), got {bad}"):
            fuse.rope(q, q, RopeTable(cos, sin), positions=positions)
        return
    for out in fuse.rope(q, q, RopeTable(cos, sin), positions=positions):
        assert out[0, 1].isnan().all()
        assert_rounded(out[:, ::2], oracle.rope(q[:, ::2], cos[[3, 0], None], sin[[3, 0], None]))
