from functools import partial

import oracle
import pytest
import torch
import torch.nn.functional as F
from oracle import DTYPES, assert_rounded, guarded, randn
from test_quantize import assert_stored
from torch._subclasses import FakeTensorMode

import interfuse as fuse
from interfuse.backends import scaled
from interfuse.formats import FORMATS
from interfuse.ops.linear import _OP, input_format

HALF_DTYPES = [torch.bfloat16, torch.float16]
ON_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
LENGTH = 75 if torch.cuda.is_available() else 11  # Triton's interpreter takes a hundredth of a second for each row


@pytest.fixture(autouse=True)
def own_matmul_at_any_size(backend, monkeypatch):
    if backend == "triton" and ON_HOPPER:
        use_tile(monkeypatch, "HOPPER")
    yield
    _OP.forget_plans()


def use_tile(monkeypatch, name):
    from interfuse.backends.triton import launch, linear, linear_tiles

    if name == "SMALL" and not torch.cuda.is_available():  # so that the interpreter sees both kinds of operand
        monkeypatch.setattr(launch, "has_copy_engine", lambda device: True)
    monkeypatch.setattr(linear, "choose_tile", lambda *call: name and getattr(linear_tiles, name))


@pytest.fixture
def multiply_natively(backend, monkeypatch, device):
    def require(format, tile):
        if device.type == "cpu":
            monkeypatch.setattr(scaled, "has_format", lambda format, device: True)
            monkeypatch.setattr(scaled, "torch_serves", lambda *call: False)
        if not scaled.has_format(format, device) or (tile in ("HOPPER", "MEDIUM", "DEEP") and not ON_HOPPER):
            pytest.skip("not on this GPU")
        if tile == "PAIRED" and (device.type == "cpu" or "int8" not in format):
            pytest.skip("it is for INT8, and only its warps differ from those of LARGE")
        if backend == "triton":
            use_tile(monkeypatch, tile)

    return require


def operands(dtype, shape=(2, LENGTH, 72), width=272):
    return randn(*shape, dtype=dtype), (randn(width, shape[-1]) / shape[-1] ** 0.5).to(dtype), randn(width, dtype=dtype)


def stored(tensor, format):
    """Its codes and their values, by the reference. The interpreter would spend most of a test on them."""
    with fuse.use_backend("reference"):
        codes = fuse.quantize(tensor, format)
        return codes, codes.dequantize(torch.float32)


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
@pytest.mark.parametrize("rows", [None, "one", "index", [(0, 9, 1), (9, LENGTH, 2)]])
def test_gated_residual(dtype, activation, rows):
    x, weight, bias = operands(dtype)
    branch = exact(x, weight, bias, activation)
    residual, gate = randn(*branch.shape, dtype=dtype), randn(3, 2, branch.shape[-1], dtype=dtype)
    if rows in (None, "one"):
        gate, rows = gate[0, 0] if rows else gate[0, :, None], None
    rows = torch.randint(3, (LENGTH,)) if rows == "index" else rows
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


def assert_product(actual, expected):
    """FP8 tensor cores keep fewer bits of their sums than fp32 does."""
    assert_rounded(actual, expected, noise=2 * torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_quantized_weight(format, dtype, monkeypatch, backend):
    if backend == "triton":
        monkeypatch.undo()  # the usual choice of matmul
    x, weight, bias = operands(dtype, (2, 37, 256), 128)
    x[0, 1] = 0
    packed = fuse.quantize(weight, format)
    out, meets = fuse.linear(x, packed, bias), input_format(format, packed.shape, packed.device, dtype)
    seen = x if meets is None else fuse.quantize(x, meets).dequantize(torch.float32)
    assert out.dtype == dtype and torch.equal(out[0, 1], bias)
    assert_product(out, exact(seen, packed.dequantize(torch.float32), bias))
    if meets is None and backend == "cpu" and scaled.decoded_tokens(format, packed.device) > 74:  # nothing is rounded
        assert_rounded(out, exact(x, packed.dequantize(torch.float32), bias))
    elif meets is None and backend == "triton" and dtype in HALF_DTYPES and not FORMATS[format].rotation:
        assert_rounded(out, exact(x, packed.dequantize(), bias))  # the decoding matmul sums in an order of its own
    elif meets is None:  # no loss beyond the weight's
        assert torch.equal(out, fuse.linear(x, packed.dequantize(), bias))
    given = fuse.quantize(x, format)
    assert_product(fuse.linear(given, packed), exact(given.dequantize(torch.float32), packed.dequantize(torch.float32)))
    assert torch.equal(fuse.linear(given, weight), fuse.linear(given.dequantize(), weight))


@pytest.mark.parametrize("format", [None, *FORMATS])
@pytest.mark.parametrize(("tokens", "depth"), [((), 768), ((3, 1), 2304), ((1,), 40), ((5,), 1304), ((2, 64), 768)])
def test_few_tokens_meet_a_weight_as_it_is_stored(format, tokens, depth, backend, monkeypatch):
    if format and depth % max(FORMATS[format].rotation, 1):
        pytest.skip("the rotation does not divide this width")
    if backend == "triton":
        monkeypatch.setattr(scaled, "decoded_tokens", lambda format, device: 128)
    values, weight, bias = operands(torch.bfloat16, (*tokens, depth), 37)
    x = guarded(values.shape, values.dtype, 8)[0].copy_(values)
    weight, weight_values = stored(weight, format) if format else (weight, weight)
    expected = exact(x, weight_values, bias)
    out, assert_intact = guarded(expected.shape, x.dtype)
    fuse.linear(x, weight, bias, weight_only=True, out=out)
    assert_rounded(out, expected, noise=2e-6 if backend == "triton" and tokens in ((), (1,)) else 8e-3)
    assert_intact()


@pytest.mark.parametrize("shape", [(2304,), (3, 1, 384)])
def test_few_tokens_with_block_scales(shape, backend, monkeypatch):
    if backend != "triton":
        pytest.skip("the others would expand both")
    monkeypatch.setattr(scaled, "has_format", lambda format, device: True)
    x, weight, bias = operands(torch.bfloat16, shape, 48)
    x, weight = (fuse.quantize(t * torch.logspace(-2, 1, shape[-1]).to(t), "fp8_block") for t in (x, weight))
    expected = exact(x.dequantize(torch.float32), weight.dequantize(torch.float32), bias)
    out, assert_intact = guarded(expected.shape, x.dtype)
    assert_rounded(fuse.linear(x, weight, bias, out=out), expected)
    assert_intact()


@pytest.mark.parametrize(
    ("x_format", "format"),
    [
        *[("fp8", "fp8"), ("fp8", "fp8_tensor"), ("fp8_tensor", "fp8"), ("fp8_block", "fp8")],
        *[("int8_convrot16",) * 2, ("fp8_block",) * 2],
    ],
)
@pytest.mark.parametrize("tile", ["HOPPER", "LARGE", "PAIRED", "SMALL", "MEDIUM", "DEEP", None])
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_quantized_epilogues(x_format, format, tile, activation, multiply_natively):
    multiply_natively(format, tile)
    length = 75 if tile else LENGTH  # more than a tile
    x, weight, bias = operands(torch.bfloat16, (2, length, 384 if format == "fp8_block" else 272), 288)
    x, x_values = stored(x * randn(2, length, 1).to(x), x_format)
    weight, weight_values = stored(weight * randn(288, 1).to(weight), format)
    branch = exact(x_values, weight_values, bias, activation)
    out, assert_intact = guarded(branch.shape, x.dtype, 8)
    assert_product(fuse.linear(x, weight, bias, activation=activation, out=out), branch)
    assert_intact()
    residual, gate, rows = randn(*branch.shape, dtype=x.dtype), randn(3, branch.shape[-1]), torch.randint(3, (length,))
    for gates in (gate, gate.to(x.dtype)):
        out = fuse.linear(x, weight, bias, activation=activation, residual=residual, gate=gates, rows=rows)
        assert_product(out, oracle.gated_residual(residual, branch, gates, rows))


@pytest.mark.parametrize(("store", "format"), [("fp8_coarse", "fp8"), ("fp8_block", "fp8_tensor")])
@pytest.mark.parametrize("tile", ["HOPPER", "SMALL"])
def test_blocks_of_any_sizes_meet_a_weight_with_row_scales(store, format, tile, multiply_natively):
    """The blocks of a row lie up to 48 powers of ten apart, in any order, and some are zero."""
    multiply_natively(format, tile)
    x, weight, _ = operands(torch.bfloat16, (200, 9, 128), 64)
    weight, sizes = fuse.quantize(randn(64, 9 * 128, dtype=x.dtype), format), 10 ** (48 * torch.rand(200, 9, 1) - 24)
    x = (x * sizes * (torch.rand(200, 9, 1) < 0.7)).to(x.dtype).flatten(1)
    x[0], x[1, 300] = 0, torch.nan
    x = fuse.quantize(x, store)
    out, expected = fuse.linear(x, weight), exact(x.dequantize(torch.float32), weight.dequantize(torch.float32))
    assert not out[0].any() and out[1].isnan().all()
    size = expected[2:].abs().amax(1, keepdim=True).clamp(min=1e-30)
    assert_product((out[2:] / size).to(out.dtype), expected[2:] / size)


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "fp8", "int8"])
@pytest.mark.parametrize("activation", [None, "gelu_tanh", "swiglu"])
@pytest.mark.parametrize(("tokens", "dtype"), [(70, torch.float16), (5000, torch.bfloat16)])
def test_a_matmul_that_quantizes_stores_the_nearest_codes(format, activation, tokens, dtype, backend):
    if backend != "triton" or not ON_HOPPER:
        pytest.skip("elsewhere they are two steps")
    x, weight, bias = operands(dtype, (tokens, 272), 17 * 128 * (2 if activation == "swiglu" else 1))
    x[1], x[2], bias[:128] = 0, x[2] * 30, 0
    x, weight = (fuse.quantize(t, format) if format else t for t in (x, weight))
    (codes, codes_intact), (scales, scales_intact) = (
        guarded((tokens, 17 * 128), torch.uint8, 16),
        guarded((tokens, 17), torch.float32),
    )
    store = {"quantize": "fp8_coarse", "out": fuse.Quantized("fp8_block", codes.shape, dtype, codes, scales)}
    multiply = partial(fuse.linear, x, weight, bias, activation=activation)
    assert_stored(multiply(**store), multiply().double(), store)
    codes_intact(), scales_intact()


def test_bad_stores():
    x, weight, _ = operands(torch.bfloat16)
    for options, message in (
        ({"quantize": "fp8_coarse", "residual": x}, "quantize does not go with residual"),
        ({"quantize": "fp8_coarse", "out": x}, "out must be a Quantized in that format"),
        ({"quantize": "fp7"}, "quantize must be one of"),
        ({"quantize": "fp8", "activation": "relu"}, "activation must be one of"),
        ({"tensor_scale": torch.ones(())}, "tensor_scale was given, but quantize is None"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            fuse.linear(x, weight, **options)


@pytest.mark.huge
def test_an_int8_output_past_32_bit_offsets(backend):
    if backend == "reference":
        pytest.skip("its fp32 product would take 9 GB")
    x, weight = (
        fuse.Quantized("int8", (n, 16), torch.bfloat16, torch.ones(n, 16, dtype=torch.int8), torch.ones(n, 1))
        for n in (32769, 65536)
    )
    assert (fuse.linear(x, weight) == 16).all()


@pytest.mark.parametrize("format", ["fp8", "fp8_tensor", "fp8_block", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("tokens", [4, 200])
def test_operands_meet_the_shape_rules_of_torchs_scaled_matmul(format, tokens, monkeypatch, device):
    """The only check of the Blackwell formats that other hardware can make."""
    operands = [fuse.quantize(randn(rows, 384), format) for rows in (tokens, 144)]
    checked, matmul = [], torch._scaled_mm_v2
    monkeypatch.setattr(torch, "_scaled_mm_v2", lambda *args, out: checked.append(matmul(*args).shape))
    with FakeTensorMode() as mode:
        x, weight = (
            [t if t is None else mode.from_tensor(t) for t in (q.codes, q.scales, q.tensor_scale)] for q in operands
        )
        scaled.scaled_matmul(format, x, weight, None, torch.empty(tokens, 144, dtype=torch.bfloat16))
    assert checked == [(tokens, 144)]


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "fp8", "int8", "fp8_coarse"])
@pytest.mark.parametrize("stage", [None, "swiglu", "residual"])
def test_many_tiles_for_each_processor(format, stage):
    """So that every ring of buffers wraps, forwards and backwards. Running again shows a race."""
    x, weight, bias = operands(torch.bfloat16, (5000, 656), 4112)
    if format:
        x = fuse.quantize(x * torch.logspace(-1.65, 0, 656).to(x), format)  # some rows' first block has a finer scale
        weight = fuse.quantize(weight, format.removesuffix("_coarse"))
    wide = [t.dequantize(torch.float32) if format else t for t in (x, weight)]
    expected, stages = exact(*wide, bias, stage if stage == "swiglu" else None), {"activation": stage}
    if stage == "residual":
        stages = {"residual": randn(5000, 4112, dtype=torch.bfloat16), "gate": randn(4112, dtype=torch.bfloat16)}
        expected = oracle.gated_residual(stages["residual"], expected, stages["gate"])
    out = fuse.linear(x, weight, bias, **stages)
    assert_product(out, expected)
    assert all(torch.equal(fuse.linear(x, weight, bias, **stages), out) for _ in range(20))
