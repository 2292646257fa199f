"""The formats against their definitions in float64, and the fused stores against quantizing afterwards."""

import math

import pytest
import torch
import torch.nn.functional as F
from oracle import DTYPES, assert_rounded, randn, rounding_error

import interfuse as fuse
from interfuse.formats import FORMATS, SMALLEST_SCALE, STORES
from interfuse.formats.swizzle import unswizzle

pytestmark = pytest.mark.usefixtures("backend")
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
BF16 = torch.bfloat16


def one():
    return torch.ones(())


def e4m3(codes):
    return codes.view(torch.float8_e4m3fn).double()


def swizzled_offset(row, column, columns):
    return (row // 128 * -(-columns // 4) + column // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4


def hadamard(size):
    matrix, h4 = torch.ones(1, 1).double(), 1 - 2 * torch.eye(4).double().flip(0)
    while len(matrix) < size:
        matrix = torch.kron(matrix, h4)
    return matrix / math.sqrt(size)


def rotated(x, size):
    return (x.double().unflatten(-1, (-1, size)) @ hadamard(size)).flatten(-2) if size else x.double()


def elements_and_steps(t):
    """Each code's value and its whole scale, as matrices, read from the bytes as the docs describe them."""
    format, width, codes = FORMATS[t.format], t.shape[-1], t.codes.reshape(-1, t.codes.shape[-1])
    if format.element == "e2m1":
        nibbles = torch.stack((codes % 16, codes // 16), -1).flatten(1).long()[:, :width]
        values = torch.tensor(E2M1 + [-v for v in E2M1]).double()[nibbles]
    else:
        values = e4m3(codes) if format.element == "e4m3" else codes.double()
    steps = torch.ones_like(values) * (1 if t.tensor_scale is None else t.tensor_scale.double())
    block = torch.arange(width) // (format.block or width)
    if format.swizzled:
        found = t.scales.flatten()[swizzled_offset(torch.arange(len(codes))[:, None], block, t.scales.shape[1])]
        steps *= e4m3(found) if format.scale == "e4m3" else 2.0 ** (found.double() - 127)
    elif t.scales is not None:
        steps *= t.scales.reshape(len(codes), -1)[:, block]
    return values, steps


def assert_same(a, b):
    assert (a.format, a.shape, a.dtype) == (b.format, b.shape, b.dtype)
    for mine, theirs in ((a.codes, b.codes), (a.scales, b.scales), (a.tensor_scale, b.tensor_scale)):
        assert mine is theirs is None or torch.equal(mine, theirs)


def assert_stored(result, exact, store, slack=0.0):
    """As `assert_rounded`, or each code is the nearest to such a value and each scale fits its block."""
    if "quantize" not in store:
        assert result is store["out"]
        assert_rounded(result, exact, slack=slack)
        return
    assert result.codes is store["out"].codes and result.scales is store["out"].scales and result.shape == exact.shape
    spec, width, (values, steps) = STORES[store["quantize"]], exact.shape[-1], elements_and_steps(result)
    slack = (rounding_error(exact, result.dtype) + slack).reshape(-1, width)
    if size := spec.rotation:
        slack = slack.unflatten(1, (-1, size)).sum(-1).repeat_interleave(size, 1) / size**0.5
    exact = rotated(exact, size).reshape(-1, width)

    grids = {"int8": torch.arange(128), "e2m1": torch.tensor(E2M1), "e4m3": e4m3(torch.arange(127).byte())}
    grid = grids[spec.element].double()
    nearest = grid[torch.bucketize((exact.abs() / steps).nan_to_num().contiguous(), (grid[1:] + grid[:-1]) / 2)]
    assert ((values * steps - exact).abs() <= (nearest * steps - exact.abs()).abs() + 2 * slack).all()

    group = spec.block or width
    low, high = (
        F.pad(exact.abs() + change, (0, -width % group)).unflatten(1, (-1, group)).amax(-1) / spec.largest
        for change in (-slack, slack)
    )
    if spec.tensor_range and store["tensor_scale"] is None:
        assert low.max() <= result.tensor_scale * spec.tensor_range / spec.largest <= high.max()
    elif spec.tensor_range:
        assert result.tensor_scale == store["tensor_scale"]
    if spec.scale == "e4m3":
        unit = result.tensor_scale.double()
        low, high = low.clamp(max=448 * unit) * 15 / 16 - unit / 1024, high * 17 / 16 + unit / 1024
    if spec.scale is not None:
        found, rounding = steps[:, ::group], 256 if spec.coarse else 2 if spec.scale == "e8m0" else 1
        assert ((low <= found) & (found <= high * rounding + SMALLEST_SCALE)).all()
    if spec.swizzled:
        scales = unswizzle(result.scales)
        assert not scales[len(low) :].any() and not scales[:, low.shape[1] :].any()
    decoded = rotated(values * steps, size).view(result.shape)
    assert_rounded(result.dequantize(), decoded, result.dtype)


def uneven(*shape, dtype=BF16):
    return (randn(*shape) * randn(*shape[:-1], 1).exp() * randn(shape[-1]).exp()).to(dtype)


def width_for(format, width):
    rotation = STORES[format].rotation or 1
    return -(-width // rotation) * rotation


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("shape", "dtype"), [((2, 67, 200), BF16), ((3, 4100), torch.float32), ((7,), torch.float16)])
def test_codes_are_nearest_and_scales_fit(format, shape, dtype):
    x, spec = uneven(*shape[:-1], width_for(format, shape[-1]), dtype=dtype), FORMATS[format]
    t = fuse.quantize(x, format)
    assert (t.shape, t.dtype) == (x.shape, dtype)
    exact, (values, steps) = rotated(x, spec.rotation).view(-1, x.shape[-1]), elements_and_steps(t)

    grid = {"int8": torch.arange(128), "e2m1": torch.tensor(E2M1), "e4m3": e4m3(torch.arange(127, dtype=torch.uint8))}
    scaled = (exact / steps).nan_to_num(0, 0, 0)
    nearest = (scaled.abs()[..., None] - grid[spec.element].double()).abs().amin(-1)
    assert ((scaled - values).abs() <= nearest + 1e-4).all()

    group = spec.block or x.shape[-1]
    peaks = torch.stack([part.abs().amax(-1) for part in exact.split(group, -1)], -1)
    wanted, got = (peaks if spec.scale else peaks.max()) / spec.largest, steps[:, ::group]
    if spec.scale == "e8m0":
        assert ((wanted * (1 - 1e-9) <= got) & (got < wanted * (2 - 1e-6))).all()
    elif spec.scale == "e4m3":
        assert t.tensor_scale.item() == pytest.approx(peaks.max().item() / 2688, rel=1e-6)
        assert ((got - wanted).abs() <= wanted / 16 + t.tensor_scale * 2.0**-10).all()
    else:
        assert ((got - wanted).abs() <= 1e-6 * wanted).all()

    decoded = rotated(values * steps, spec.rotation).view(x.shape)
    assert ((t.dequantize(torch.float32) - decoded).abs() <= 1e-6 * decoded.abs().amax(-1, keepdim=True)).all()
    assert torch.equal(t.dequantize(), t.dequantize(torch.float32).to(dtype))


def test_coarse_scales_are_the_least_of_their_kind_that_fit():
    peaks = torch.tensor([0, 1e-35, 0.109375, 0.11, 1, 28, 28.01, 7168, 3e38, torch.inf, torch.nan])
    x = peaks[:, None] * torch.linspace(-1, 0.3, 128)
    t = fuse.quantize(x.flatten(), "fp8_coarse")
    assert t.format == "fp8_block" and t.scales[:9].log2().tolist() == [-100, -100, -12, -4, -4, -4, 4, 4, 124]
    assert torch.equal(t.codes.view(11, -1)[:9], (x / t.scales[:, None])[:9].to(torch.float8_e4m3fn).view(torch.uint8))
    assert not t.dequantize().view(11, -1)[9:].isfinite().any()


@pytest.mark.parametrize("format", [*FORMATS, "fp8_coarse"])
@pytest.mark.parametrize(
    "width", [512, *(pytest.param(n, marks=pytest.mark.gpu) for n in (24, 1001, 3072, 5376, 14336))]
)
def test_back_ends_agree_to_the_byte(format, width):
    x = uneven(5, width_for(format, width))
    with fuse.use_backend("reference"):
        expected = fuse.quantize(x, format)
    assert_same(fuse.quantize(x, format), expected)


def every_half_float_and_its_neighbours():
    values = torch.arange(-(2**15), 2**15, dtype=torch.int32).short().view(torch.float16).float()
    values = values[values.isfinite()]
    return torch.cat([values, values.nextafter(2 * values), values.nextafter(0 * values)])


def test_every_cast_to_e4m3():
    x = torch.cat([every_half_float_and_its_neighbours(), torch.tensor([torch.inf, -torch.inf, 1e38, 1e-38])])
    codes = fuse.quantize(x, "fp8_tensor", tensor_scale=one()).codes
    assert torch.equal(codes, x.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8))
    t = fuse.quantize(torch.tensor([1.0625001, 1.0625, 1.97, torch.nan]), "fp8_tensor", tensor_scale=one())
    assert t.dequantize()[:3].tolist() == [1.125, 1.0, 2.0] and t.dequantize()[3].isnan()


def test_every_cast_to_e2m1():
    x = every_half_float_and_its_neighbours()
    x = x[x.abs() <= 6.25]
    x = torch.stack([x, torch.full_like(x, 6)], -1)[: len(x) // 8 * 8].view(-1, 16)  # so every block's scale is 1
    distances = (x.double().abs()[..., None] - torch.tensor(E2M1)).abs() + 1e-12 * (torch.arange(8) % 2)
    decoded = fuse.quantize(x, "nvfp4", tensor_scale=one()).dequantize()
    assert torch.equal(decoded, torch.tensor(E2M1)[distances.argmin(-1)].copysign(x))


def test_every_cast_to_int8():
    x = every_half_float_and_its_neighbours()
    x = x[x.abs() <= 127]
    x = torch.cat([x[: len(x) // 1023 * 1023].view(-1, 1023), torch.full((len(x) // 1023, 1), 127.0)], -1)
    t = fuse.quantize(x, "int8")
    assert (t.scales == 1).all() and torch.equal(t.codes.float(), x.round())


def test_every_code_decodes():
    codes = torch.arange(256, dtype=torch.int32).to(torch.uint8)
    decoded = fuse.Quantized("fp8_tensor", (256,), torch.float32, codes, None, one()).dequantize()
    torch.testing.assert_close(decoded.double(), e4m3(codes), rtol=0, atol=0, equal_nan=True)
    assert decoded[[0x38, 0x7E, 0x01, 0xB8]].tolist() == [1, 448, 2**-9, -1]
    scales = torch.zeros(128, 4, dtype=torch.uint8)
    scales[0, 0] = 0x38
    pairs = fuse.Quantized("nvfp4", (16,), BF16, torch.full((8,), 0x27, dtype=torch.uint8), scales, one()).dequantize()
    assert pairs.tolist() == [6, 1] * 8  # the low half of a byte comes first


def test_scales_are_tiled_once():
    x = torch.full((128, 128), 448.0)
    x[1, :32] *= 2
    scales = fuse.quantize(x, "mxfp8").scales.flatten()
    assert (scales != 127).nonzero().tolist() == [[16]] and scales[16] == 128


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize("op", [fuse.quantize, lambda x, format, out: fuse.adaln(x, None, x, quantize=format, out=out)])
def test_padding_is_written(format, op):
    x, out = torch.ones(1, 48, dtype=BF16), fuse.Quantized.empty(format, (1, 48), BF16, one().device)
    out.scales.fill_(0x7F)
    t = op(x, format, out=out)
    assert t.scales is out.scales and (t.scales == 0).sum() == (509 if format == "nvfp4" else 510)
    assert (t.dequantize() == 1).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_zero_tiny_and_huge_rows_stay_finite(format, dtype):
    info, signs = torch.finfo(dtype), randn(256).sign()
    for sizes in ([0, 0], [0, 1], [info.tiny * info.eps, info.tiny], [1, info.max]):
        x = (torch.tensor(sizes, dtype=torch.float64)[:, None] * signs).to(dtype)
        t = fuse.quantize(x, format)
        decoded = t.dequantize()
        assert decoded.isfinite().all() and (decoded[x == 0] == 0).all()
        assert t.scales is None or t.scales.isfinite().all()
        if sizes[1] >= 1:
            assert ((decoded[1].double() / x[1].double() - 1).abs() < 0.1).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("format", FORMATS)
def test_nan_is_not_hidden(format):
    x = randn(2, 256)
    x[1, 3] = torch.nan
    assert fuse.quantize(x, format).dequantize()[1, 3].isnan()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("width", [40, 2304])
def test_fused_equals_quantizing_afterwards(format, width, backend, device):
    if (backend, device.type) == ("triton", "cpu") and FORMATS[format].swizzled:
        width = min(width, 120)  # or the interpreter would take a minute over the rows of padding
    width = width_for(format, width)
    x, branch = uneven(2, 5, width), uneven(2, 5, width)
    gate, scale, shift = randn(3, 3, width, dtype=BF16)
    options = {"norm": "rms", "weight": randn(width), "rows": torch.randint(3, (5,))}
    assert_same(
        fuse.adaln(x, scale, shift, **options, quantize=format),
        fuse.quantize(fuse.adaln(x, scale, shift, **options), format),
    )

    for modulation in ((scale, shift), ()):
        expected_x, h = fuse.residual_adaln(x, branch, gate, *modulation, **options)
        in_place = x.clone()
        new_x, t = fuse.residual_adaln(
            in_place, branch, gate, *modulation, **options, quantize=format, out=(in_place, None)
        )
        assert new_x is in_place and torch.equal(new_x, expected_x)
        assert_same(t, fuse.quantize(h, format))

    assert_same(fuse.activation(x, branch, quantize=format), fuse.quantize(fuse.activation(x, branch), format))
    joined = torch.cat([branch, fuse.activation(x, kind="gelu_tanh")], -1)
    assert torch.equal(fuse.activation(x, kind="gelu_tanh", prefix=branch), joined)
    assert_same(fuse.activation(x, kind="gelu_tanh", prefix=branch, quantize=format), fuse.quantize(joined, format))


@pytest.mark.parametrize("format", [pytest.param("nvfp4", marks=pytest.mark.gpu), "fp8_block"])
def test_rows_too_wide_for_registers(format):
    x, scale = uneven(2, 33000), one() / 100
    fused = fuse.adaln(x, quantize=format, tensor_scale=scale if format == "nvfp4" else None)
    assert_same(fused, fuse.quantize(fuse.adaln(x), format, tensor_scale=fused.tensor_scale))


@pytest.mark.parametrize("format", ["fp8_tensor", "nvfp4"])
def test_a_given_tensor_scale_saturates(format):
    x = torch.tensor([1e6, -1e6] * 8)
    limit = FORMATS[format].tensor_range / 4
    assert fuse.quantize(x, format, tensor_scale=one() / 4).dequantize().tolist() == [limit, -limit] * 8


@pytest.mark.parametrize("format", ["fp8", "fp8_block", "int8_convrot"])
def test_streams_are_quantized_into_one_sequence(format):
    first, second = uneven(2, 3, 256), uneven(2, 6, 256)
    joint = fuse.Quantized.empty(format, (2, 9, 256), BF16, first.device)
    fuse.adaln(first, quantize=format, out=joint.narrow(1, 0, 3))
    fuse.quantize(second, format, out=joint.narrow(1, 3, 6))
    assert_same(joint, fuse.quantize(torch.cat([fuse.adaln(first), second], 1), format))
    torch.testing.assert_close(joint.narrow(1, 3, 6).dequantize(), joint.dequantize()[:, 3:])


@pytest.mark.parametrize("format", FORMATS)
def test_no_tokens(format):
    assert fuse.quantize(torch.ones(0, 256), format).dequantize().shape == (0, 256)
