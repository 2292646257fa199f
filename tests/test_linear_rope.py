"""The projection that norms and turns q and k."""

import oracle
import pytest
import torch
from oracle import assert_rounded, guarded, randn
from test_linear import HALF_DTYPES, ON_HOPPER, assert_product, exact, operands

import interfuse as fuse
from interfuse.backends import INTERCEPTOR
from interfuse.ops.linear_rope import linear_rope


def exact_heads(x, weight, bias, table, q_weight, k_weight, heads, eps, weight_offset=0.0):
    out, start = exact(x.dequantize(torch.float32), weight.dequantize(torch.float32), bias), 0
    for count, norm in zip(heads, (q_weight, k_weight), strict=True):
        part = out[..., start : (start := start + count * len(norm))].unflatten(-1, (count, -1))
        part.copy_(oracle.head_norm(part, norm, eps, weight_offset=weight_offset))
        if table is not None:
            turns = (t[: x.shape[1], None] if t.dim() == 2 else t for t in (table.cos, table.sin))
            part.copy_(oracle.rope(part, *turns))
    return out


def arguments(shape, width, format="fp8", dtype=torch.bfloat16, size=128):
    x, weight, bias = operands(dtype, shape, width)
    x, weight = (fuse.quantize(t * randn(*t.shape[:-1], 1).to(t), format) for t in (x, weight))
    return [x, weight, bias, fuse.RopeTable.build(shape[1], size), randn(size, mean=1), randn(size, dtype=dtype)]


@pytest.mark.parametrize("format", ["fp8", "int8_convrot16", "fp8_block", "nvfp4"])
@pytest.mark.parametrize(("size", "has_table"), [(128, True), (128, False), (24, True)])
def test_any_format_and_heads(format, size, has_table, backend):
    given = arguments((2, 9, 128), 6 * size, format, size=size)
    given[3] = given[3] if has_table else None
    assert_product(linear_rope(*given, (3, 1), eps=0.1), exact_heads(*given, (3, 1), 0.1))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "int8"])
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize(("heads", "others"), [((11, 11), 11 * 128), ((21, 3), 0), ((2, 2), 4016)])
def test_many_tiles_for_each_processor(format, dtype, heads, others, backend):
    """Tiles with a table and without take turns in the same buffers. Running again shows a race."""
    if backend != "triton" or not ON_HOPPER:
        pytest.skip("elsewhere they are two steps")
    given, launched = arguments((2, 2501, 400), 128 * sum(heads) + others, format, dtype), []
    expected, options = exact_heads(*given, heads, 1e-6, 1.0), {"eps": 1e-6, "weight_offset": 1.0}
    buffer, assert_intact = guarded((2 * 2501, expected.shape[2]), dtype, 8)
    out = linear_rope(*given, heads, **options, out=buffer.unflatten(0, (2, -1)))
    assert_product(out, expected) if format == "fp8" else assert_rounded(out, expected, noise=2**-11)
    assert_intact()
    assert all(torch.equal(linear_rope(*given, heads, **options), out) for _ in range(20))
    token = INTERCEPTOR.set(lambda kernel, tensors, addresses: launched.append(len(tensors)))
    linear_rope(*given, heads, **options)
    INTERCEPTOR.reset(token)
    assert launched == [6, 12]  # the tensors of the table's packing, and of a matmul that takes it


@pytest.mark.parametrize(
    ("slot", "change", "message"),
    [
        (3, lambda table: table.narrow(0, 5), "the table must have at least 9 rows"),
        (3, lambda table: fuse.RopeTable.from_matrices(torch.ones(9, 64, 2, 2)), "table must hold cosines and sines"),
        (5, lambda weight: weight[:64], "k_weight must have shape"),
        (1, lambda weight: weight.narrow(0, 0, 256), "weight must have rows for 2 . 1 heads of 128"),
    ],
)
def test_bad_arguments(slot, change, message):
    given = arguments((1, 9, 32), 512)
    given[2], given[slot] = None, change(given[slot])
    with pytest.raises(ValueError, match=message):
        linear_rope(*given, (2, 1), eps=1e-6)
