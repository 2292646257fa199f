"""Random shapes, strides, offsets, dtypes and options, against float64, with sentinels around the outputs."""

import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import DTYPES, assert_rounded, guarded, randn

import interfuse as fuse

pytestmark = pytest.mark.usefixtures("backend")


class Draw:
    def __init__(self, data):
        self.data = data
        torch.manual_seed(self.number(0, 999))

    def number(self, low, high):
        return self.data.draw(st.integers(low, high))

    def one_of(self, *choices):
        return choices[self.number(0, len(choices) - 1)]

    def tensor(self, *shape, dtype=None, optional=False):
        """Contiguous, or a padded, stepped and permuted view."""
        if optional and self.one_of(False, True):
            return None
        dtype = dtype or self.one_of(*DTYPES)
        if self.one_of(True, False):
            return randn(*shape, dtype=dtype)
        order = self.data.draw(st.permutations(range(len(shape))))
        start, step = self.one_of(0, 1, 8), self.one_of(1, 1, 2)
        stored = randn(*(start + step * shape[axis] for axis in order), dtype=dtype)
        return stored[(slice(start, None, step),) * len(shape)].permute([order.index(a) for a in range(len(shape))])

    def out(self, like):
        return guarded(like.shape, like.dtype, self.one_of(1, 8))


@given(st.data())
def test_adaln(data):
    draw = Draw(data)
    batch, length, width = (
        draw.number(1, 3),
        draw.number(1, 9),
        draw.one_of(draw.number(3, 70), 8 * draw.number(1, 160)),
    )
    x, branch = draw.tensor(batch, length, width), draw.tensor(batch, length, width)
    split = draw.number(0, length)
    rows = draw.one_of(
        None, torch.randint(3, draw.one_of((length,), (batch, length))), [(0, split, 2), (split, length, 0)]
    )
    if rows is None:
        shapes = [(draw.one_of(1, batch), draw.one_of(1, length), draw.one_of(width, width, 1)) for _ in range(3)]
    else:
        shapes = [draw.one_of((3, width), (3, batch, width)) for _ in range(3)]
    gate, scale, shift = (draw.tensor(*shape, optional=number > 0) for number, shape in enumerate(shapes))
    options = {"norm": draw.one_of("layer", "rms", None), "weight_offset": draw.one_of(0.0, 1.0), "eps": 0.01}
    options |= {"rows": rows} | {name: draw.tensor(width, optional=True) for name in ("weight", "bias")}
    (x_out, x_intact), (h_out, h_intact) = draw.out(x), draw.out(x)
    fuse.residual_adaln(x, branch, gate, scale, shift, **options, out=(x_out, h_out))
    assert_rounded(x_out, oracle.gated_residual(x, branch, gate, rows))
    assert_rounded(h_out, oracle.adaln(x_out, scale, shift, **options))
    x_intact()
    h_intact()


@given(st.data())
def test_rope(data):
    draw = Draw(data)
    batch, length, dim = draw.number(1, 2), draw.number(1, 6), draw.one_of(draw.number(2, 40), 16 * draw.number(1, 10))
    q_heads, pairs = draw.number(1, 20), draw.one_of(dim // 2, draw.number(1, dim // 2))
    k_heads = draw.one_of(q_heads, draw.number(1, 20))
    q, k = draw.tensor(batch, length, q_heads, dim), draw.tensor(batch, length, k_heads, dim)
    table_shape = draw.one_of(1, batch), length, draw.one_of(1, q_heads) if q_heads == k_heads else 1, pairs
    cos, sin = draw.tensor(*table_shape), draw.tensor(*table_shape)
    positions = draw.one_of(None, torch.randint(length, (length,)))
    pairing = draw.one_of("interleaved", "half", "interleaved_to_half")
    (q_out, q_intact), (k_out, k_intact) = draw.out(q), draw.out(k)
    options = {"pairing": pairing, "positions": positions, "out": (q_out, k_out)}
    if draw.one_of(True, False):
        across = draw.one_of(False, True)
        weights = [draw.tensor(heads * dim if across else dim, optional=True) for heads in (q_heads, k_heads)]
        fuse.rms_rope(q, k, fuse.RopeTable(cos, sin), *weights, across_heads=across, **options)
        q, k = (oracle.head_norm(x, weight, across_heads=across) for x, weight in zip((q, k), weights, strict=True))
    else:
        fuse.rope(q, k, fuse.RopeTable(cos, sin), **options)
    if positions is not None:
        cos, sin = cos[:, positions], sin[:, positions]
    assert_rounded(q_out, oracle.rope(q, cos, sin, pairing))
    assert_rounded(k_out, oracle.rope(k, cos, sin, pairing))
    q_intact()
    k_intact()


@given(st.data())
def test_activation(data):
    draw = Draw(data)
    shape = [draw.number(1, 3) for _ in range(draw.number(0, 2))] + [draw.one_of(draw.number(1, 70), 2056)]
    x, up = draw.tensor(*shape), draw.tensor(*(draw.one_of(size, 1) for size in shape), optional=True)
    kind, (out, assert_intact) = draw.one_of("silu", "gelu", "gelu_tanh", "sigmoid"), draw.out(x)
    fuse.activation(x, up, kind=kind, out=out)
    assert_rounded(out, oracle.activation(x, up, kind))
    assert_intact()
