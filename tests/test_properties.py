"""Random shapes, strides, offsets, dtypes and options, against float64, with sentinels around the outputs."""

from contextlib import contextmanager
from functools import partial

import oracle
import pytest
import test_attention
import test_mla
import torch
import torch.nn.functional as F
from drawing import drawing, for_many_seeds
from hypothesis import note
from oracle import DTYPES, assert_rounded, randn, rounding_error
from test_linear import HALF_DTYPES, ON_HOPPER, assert_product, use_tile
from test_linear_rope import exact_heads
from test_quantize import assert_same, assert_stored, width_for

import interfuse as fuse
from interfuse.bench.mla import Sizes
from interfuse.formats import COARSE, FORMATS
from interfuse.ops.linear import _OP as LINEAR
from interfuse.ops.linear import input_format
from interfuse.ops.linear_rope import _OP as LINEAR_ROPE
from interfuse.ops.linear_rope import linear_rope

KINDS = ("silu", "gelu", "gelu_tanh", "sigmoid")


@pytest.fixture
def reach(backend, device):
    """How far sizes go past the small ones. Triton's interpreter would take minutes over large ones."""
    return 1 if (backend, device.type) == ("triton", "cpu") else 8


def token_count(draw, reach):
    return draw.length(1, 6, 6, 5 * reach * reach)


def row_width(draw, reach, format=None):
    width = draw.one_of(draw.number(3, 70), draw.number(3, 70 * reach), 16 * draw.number(1, 8 * reach))
    return width if format is None else width_for(format, width)


@for_many_seeds()
def test_adaln(backend, reach, seed):
    with drawing(seed, backend) as draw:
        format = draw.one_of(None, draw.one_of(*FORMATS))
        shape = batch, length, width = draw.number(1, 3), token_count(draw, reach), row_width(draw, reach, format)
        x, (rows, (scale, shift)) = draw.tensor(*shape), draw.modulation(*shape, 2)
        scale, shift = draw.one_of((scale, shift), (shift, scale))
        options = {"norm": draw.one_of("layer", "rms", None), "weight_offset": draw.one_of(0.0, 1.0), "eps": 0.01}
        options |= {"rows": rows} | {name: draw.tensor(width, optional=True) for name in ("weight", "bias")}
        exact, store = oracle.adaln(x, scale, shift, **options), draw.store((batch, length, width), x.dtype, format)
        if format is None and draw.coin():
            x = store["out"].copy_(x)
        assert_stored(fuse.adaln(x, scale, shift, **options, **store), exact, store)


@for_many_seeds()
def test_residual_adaln(backend, reach, seed):
    with drawing(seed, backend) as draw:
        format = draw.one_of(None, draw.one_of(*FORMATS))
        shape = _, _, width = draw.number(1, 3), token_count(draw, reach), row_width(draw, reach, format)
        x, branch, (rows, (gate, scale, shift)) = draw.tensor(*shape), draw.tensor(*shape), draw.modulation(*shape, 3)
        shared = {"weight_offset": draw.one_of(0.0, 1.0), "eps": 0.01}
        norm, weight = draw.one_of(None, None, "layer", "rms"), draw.tensor(width, optional=True)
        exact = oracle.gated_residual(x, oracle.adaln(branch, norm=norm, weight=weight, **shared), gate, rows)
        stages = {"branch_norm": norm, "branch_weight": weight, "saturate": draw.coin()}
        x_out, shared["rows"] = draw.out(shape, x.dtype), rows
        x = x_out.copy_(x) if draw.coin() else x
        if format is None and draw.one_of(False, False, True):
            fuse.gated_residual(x, branch, gate, **stages, **shared, out=x_out)
        else:
            shared |= {name: draw.tensor(width, optional=True) for name in ("weight", "bias")}
            shared["norm"], store = draw.one_of("layer", "rms", None), draw.store(shape, x.dtype, format)
            outs = store | {"out": (x_out, store["out"])}
            _, h = fuse.residual_adaln(x, branch, gate, scale, shift, **stages, **shared, **outs)
            assert_stored(h, oracle.adaln(x_out, scale, shift, **shared), store)
        assert_rounded(x_out, exact)


@for_many_seeds()
def test_rope(backend, reach, seed):
    with drawing(seed, backend) as draw:
        batch, length = draw.number(1, 2), draw.length(6, 6 * reach)
        dim, q_heads = draw.one_of(draw.number(2, 40), 16 * draw.number(1, 10)), draw.number(1, 20)
        pairs, k_heads = draw.one_of(dim // 2, draw.number(1, dim // 2)), draw.one_of(q_heads, draw.number(1, 20))
        given = [draw.tensor(batch, length, heads, dim) for heads in (q_heads, k_heads)]
        table_shape = draw.one_of(1, batch), length, draw.one_of(1, q_heads) if q_heads == k_heads else 1, pairs
        cos, sin = draw.tensor(*table_shape), draw.tensor(*table_shape)
        table, positions = fuse.RopeTable(cos, sin), draw.one_of(None, draw.index(length, length))
        if draw.one_of(False, False, True):
            matrices = torch.stack([t.float() for t in (cos, -sin, sin, cos)], -1).unflatten(-1, (2, 2))
            table = fuse.RopeTable.from_matrices(draw.view(matrices))
        pairing, outs = (
            draw.one_of("interleaved", "half", "interleaved_to_half"),
            [draw.out(x.shape, x.dtype) for x in given],
        )
        q, k = [out.copy_(x) for out, x in zip(outs, given, strict=True)] if draw.coin() else given
        options = {"pairing": pairing, "positions": positions, "out": tuple(outs)}
        if draw.coin():
            norm = {"across_heads": draw.coin(), "weight_offset": draw.one_of(0.0, 1.0)}
            weights = [draw.tensor(x[0, 0].numel() if norm["across_heads"] else dim, optional=True) for x in given]
            fuse.rms_rope(q, k, table, *weights, **norm, **options)
            given = [oracle.head_norm(x, weight, **norm) for x, weight in zip(given, weights, strict=True)]
        else:
            fuse.rope(q, k, table, **options)
        if positions is not None:
            cos, sin = cos[:, positions], sin[:, positions]
        for out, x in zip(outs, given, strict=True):
            assert_rounded(out, oracle.rope(x, cos, sin, pairing))


@for_many_seeds()
def test_activation_and_quantize(backend, reach, seed):
    with drawing(seed, backend) as draw:
        format, kind = draw.one_of(None, *[draw.one_of(*FORMATS)] * 2), draw.one_of(*KINDS, None)
        tokens = [draw.number(1, 3), token_count(draw, reach)][draw.number(0, 2) :]
        width = row_width(draw, reach, format) if format else draw.one_of(row_width(draw, reach), 2056)
        before = draw.one_of(0, 0, draw.number(1, width - 1))
        shape, prefix = (*tokens, width - before), draw.tensor(*tokens, before) if before else None
        x, up = draw.tensor(*shape), draw.tensor(*(draw.one_of(size, size, 1) for size in shape), optional=True)
        exact = oracle.activation(x, up, kind) if kind else x.double() * oracle.wide(up, 1)
        exact, store = (
            torch.cat([prefix.double(), exact], -1) if before else exact,
            draw.store((*tokens, width), x.dtype, format),
        )
        if format is None and not before and draw.coin():
            x = store["out"].copy_(x)
        assert_stored(fuse.activation(x, up, kind=kind, prefix=prefix, **store), exact, store)


def values_of(operand):
    return (operand.dequantize(torch.float32) if isinstance(operand, fuse.Quantized) else operand).double()


def product_and_slack(x, weight, bias, weight_only):
    """In float64, and how far the roundings that `linear` is allowed could move each element."""
    is_quantized, eps = isinstance(weight, fuse.Quantized), torch.finfo(x.dtype).eps
    if is_quantized and not weight_only and torch.is_tensor(x):
        meets = input_format(weight.format, weight.shape, weight.device, x.dtype)
        x = x if meets is None else fuse.quantize(x, meets)
    left, right = values_of(x), values_of(weight)
    product, spread = F.linear(left, right, oracle.wide(bias)), F.linear(left.square(), right.square()).sqrt()
    # A decoded operand may be rounded, and tensor cores may keep fewer bits of their sums.
    slack = spread * (1e-5 + 3 * eps * (is_quantized or not torch.is_tensor(x) or left.is_cuda))
    if left.is_cuda and is_quantized and not weight_only and weight.format in ("fp8", "fp8_tensor"):
        depth = left.shape[-1]  # whatever the dtype, these cut each term, and the sum after every 32, to 13 bits
        slack = slack.maximum((spread + F.linear(left, right).abs()) * 2**-13 * (depth**0.5 + depth / 32))
    return product, slack + rounding_error(product, x.dtype)


@contextmanager
def largest_tile(is_forced):
    """These sizes would never choose it."""
    with pytest.MonkeyPatch.context() as patch:
        if is_forced:
            use_tile(patch, "HOPPER")
        yield
    LINEAR.forget_plans()
    LINEAR_ROPE.forget_plans()


@pytest.fixture
def whole_sums():
    """By default, cuBLAS may split a sum and round after each part."""
    cublas = torch.backends.cuda.matmul
    cublas.allow_bf16_reduced_precision_reduction = cublas.allow_fp16_reduced_precision_reduction = False
    yield
    cublas.allow_bf16_reduced_precision_reduction = cublas.allow_fp16_reduced_precision_reduction = True


@pytest.mark.usefixtures("whole_sums")
@for_many_seeds()
def test_linear(backend, reach, seed):
    with drawing(seed, backend) as draw, largest_tile(backend == "triton" and ON_HOPPER and draw.coin()):
        format, dtype = draw.one_of(None, *[draw.one_of(*FORMATS)] * 2), draw.one_of(*DTYPES, torch.bfloat16)
        tidy = draw.coin()  # as in a model, which is all that the fastest kernels take
        batch, length = draw.one_of(1, 1, 2), token_count(draw, reach)
        width, depth = (16 * draw.number(1, 4 * reach) if tidy else draw.number(1, 40 * reach) for _ in range(2))
        width = 128 * (width // 128 + 1) if tidy and draw.coin() else width
        depth = width_for(format, depth * draw.one_of(1, 1, 8 if tidy else 1)) if format else depth
        activation = draw.one_of(None, None, "swiglu", draw.one_of(*KINDS))
        outputs = 2 * width if activation == "swiglu" else width
        x = randn(batch, length, depth, dtype=dtype)
        weight = (randn(outputs, depth) * (0.5 + torch.rand(outputs, 1)) / depth**0.5).to(dtype)
        x_format = draw.one_of(None, None, draw.one_of(format, "fp8_block") if format == "fp8" else format)
        x = draw.quantized(x, x_format, tidy) if x_format else draw.view(x, tidy)
        weight = draw.quantized(weight, format, tidy) if format else draw.view(weight, tidy)
        bias = draw.tensor(outputs, dtype=dtype, optional=True)
        options = {"activation": activation, "up_first": draw.coin(), "weight_only": draw.one_of(False, False, True)}
        note(f"{x!r:.80} by {format}, {options}")

        exact, slack = product_and_slack(x, weight, bias, options["weight_only"])
        if activation == "swiglu":
            order = -1 if options["up_first"] else 1
            (gate, up), (gate_slack, up_slack) = (t.chunk(2, -1)[::order] for t in (exact, slack))
            exact, slack = oracle.activation(gate, up), 1.2 * gate_slack * (up.abs() + up_slack) + gate.abs() * up_slack
        elif activation is not None:
            exact, slack = oracle.activation(exact, kind=activation), 1.2 * slack  # the steepest that any of them is
        stored = draw.one_of(None, None, None, draw.one_of(COARSE, draw.one_of(*FORMATS)))
        if stored and width == width_for(stored, width):
            store = draw.store(exact.shape, dtype, stored)
            assert_stored(fuse.linear(x, weight, bias, **options, **store), exact, store, slack)
            return
        out = draw.out(exact.shape, dtype, contiguous=tidy)
        if draw.coin():
            rows, (gate,) = draw.one_of(
                (None, [None]), *[draw.modulation(*exact.shape, 1, dtype if tidy else None)] * 3
            )
            residual = draw.tensor(*exact.shape, dtype=dtype)
            size = oracle.wide(oracle.per_token(gate, rows, batch, length), torch.ones(())).abs()
            exact, slack = (
                oracle.gated_residual(residual, exact, gate, rows),
                size * (slack + rounding_error(exact, dtype)),
            )
            residual = out.copy_(residual) if draw.coin() else residual
            options |= {"residual": residual, "gate": gate, "rows": rows, "saturate": draw.coin()}
        assert fuse.linear(x, weight, bias, **options, out=out) is out
        assert_rounded(out, exact, slack=slack)


@for_many_seeds(share=0.2)
def test_linear_rope(backend, reach, seed):
    with drawing(seed, backend) as draw, largest_tile(backend == "triton" and ON_HOPPER):
        format, dtype = draw.one_of("fp8", "fp8", "int8", "fp8_tensor"), draw.one_of(*HALF_DTYPES)
        tidy, size = draw.one_of(False, True, True), draw.one_of(128, 128, 128, 40)
        batch, length, depth = draw.one_of(1, 1, 2), token_count(draw, reach), 16 * draw.number(1, 4 * reach)
        heads = draw.length(reach), draw.length(reach)
        width = size * sum(heads) + 16 * draw.number(0, 3 * reach)
        x, weight = randn(batch, length, depth, dtype=dtype), (randn(width, depth) / depth**0.5).to(dtype)
        x, weight = (draw.quantized(t, format, tidy) for t in (x, weight))
        angles = 3 * randn(*draw.one_of((length + 2,), (length, 1), (batch, length, 1)), size // 2)
        table = fuse.RopeTable(draw.view(angles.cos()), draw.view(angles.sin()))
        bias = draw.tensor(width, dtype=dtype, optional=True)
        operands = x, weight, bias, table, draw.tensor(size), draw.tensor(size)
        options = {"eps": 0.01, "weight_offset": draw.one_of(0.0, 1.0)}
        out = draw.out((batch, length, width), dtype, contiguous=tidy)
        assert linear_rope(*operands, heads, **options, out=out) is out
        assert_product(out, exact_heads(*operands, heads, **options))


@pytest.mark.gpu
@for_many_seeds(share=0.2)
def test_our_attention(backend, seed):
    if backend != "triton" or not ON_HOPPER:
        pytest.skip("it would be torch's")
    with drawing(seed, backend) as draw, pytest.MonkeyPatch.context() as patch:
        patch.setattr("interfuse.ops.attention.pays", lambda *call: True)
        dim, dtype, tidy = draw.one_of(64, 128, 128), draw.one_of(torch.bfloat16, torch.float16), draw.one_of(0, 1, 1)
        batch, heads, group = draw.length(3), draw.length(4), draw.length(1, 3)
        length, keys = draw.length(6, 200, 2000), 127 + draw.length(3, 900)
        q = draw.view(randn(batch, length, heads * group, dim, dtype=dtype), tidy)
        k, v = (draw.view(randn(batch, keys, heads, dim, dtype=dtype), tidy) for _ in range(2))
        key_mask = draw.view(torch.rand(batch, keys) < 0.7, plain=True) if draw.coin() else None
        attend = partial(fuse.attention, q, k, v, precision=draw.one_of("16bit", "8bit"), key_mask=key_mask)
        out = attend(out=draw.out(q.shape, dtype))
        if attend.keywords["precision"] == "16bit":
            test_attention.assert_within_rounding(out, q, k, v, key_mask)
        else:
            exact = test_attention.exact(q, k, v, key_mask)
            assert ((out - exact).norm(dim=-1) <= 0.12 * exact.norm(dim=-1)).all()
        if draw.coin():
            store = draw.store(out.flatten(2).shape, dtype, COARSE)
            assert_same(attend(**store), fuse.quantize(out.flatten(2), COARSE))


@for_many_seeds(share=0.2)
def test_mla_projection(backend, reach, seed):
    with drawing(seed, backend) as draw:
        format, dtype, tidy = draw.one_of(None, "int8", "fp8_block"), draw.one_of(*DTYPES, torch.bfloat16), draw.coin()
        hidden, q_rank, rank, plain = (
            16 * draw.number(1, 3 * reach) if tidy else draw.number(8, 36 * reach) for _ in range(4)
        )
        sizes = Sizes(hidden, q_rank, rank, draw.number(1, 3), plain, 2 * draw.one_of(8, 32, draw.number(1, 20)))
        module = fuse.nn.MLAProjection(*test_mla.parts(sizes, dtype), quantize=format)
        tokens = token_count(draw, reach)
        x, positions = draw.tensor(tokens, hidden, dtype=dtype), draw.index(50, tokens)
        table = fuse.RopeTable.build(50, sizes.rotary).to(draw.one_of(*DTYPES))

        first, second = module.qkv_a_proj.weight, module.q_b_proj.weight
        cut = (lambda t: (t, None)) if draw.coin() else (lambda t: (t[:q_rank], t[q_rank:]))
        weights = (*cut(first.codes), second.codes) if format else (*cut(first), second)
        scales = (*cut(first.scales), second.scales) if format else (None,) * 3
        held = [draw.view(t, tidy) for t in (*weights, module.w_kc, module.q_norm, module.kv_norm, *scales)]
        outs = [draw.out((tokens, heads, rank + sizes.rotary), dtype, contiguous=tidy) for heads in (sizes.heads, 1)]
        note(f"{sizes} in {format}")
        # Only the registered op can be given its outputs.
        torch.ops.interfuse.mla(x, positions, draw.view(table.cos), draw.view(table.sin), *held, *outs, format, 1e-6)

        exact, staged = (test_mla.exact(module, x, positions, table, rounds) for rounds in (False, True))
        for out, want, rounded in zip(outs, exact, staged, strict=True):
            assert_rounded(out, want, noise=5e-6 + torch.finfo(dtype).eps, slack=3 * (rounded - want).abs().max())
