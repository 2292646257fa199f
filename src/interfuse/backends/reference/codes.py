"""Turning values into codes and scales, and back."""

import torch
import torch.nn.functional as F
from torch import Tensor

from interfuse.formats import COARSE_CARRY, COARSE_MASK, COARSE_REST, SMALLEST_SCALE, STORES, Format
from interfuse.formats.swizzle import swizzle, unswizzle

# Bits of mantissa, exponent of the smallest normal number, largest number, and sign bit.
MINIFLOATS = {"e4m3": (3, -6, 448.0, 0x80), "e2m1": (1, 0, 6.0, 0x8)}
E4M3_NAN = 0x7F
ROWS_AT_ONCE = 256  # so that the fp32 temporaries stay small beside a large weight


def _power_of_two(exponent: Tensor) -> Tensor:
    return ((exponent + 127) << 23).view(torch.float32)


def to_minifloat(x: Tensor, element: str) -> Tensor:
    """The code of the nearest value, ties to even, saturating."""
    mantissa, lowest, largest, sign = MINIFLOATS[element]
    size = x.abs().nan_to_num(largest).clamp(max=largest)
    exponent = ((size.view(torch.int32) >> 23) - 127).clamp(min=lowest)
    code = ((exponent - lowest) << mantissa) + (size * _power_of_two(mantissa - exponent)).round().int()
    code = code + sign * x.signbit()
    return (code.masked_fill(x.isnan(), E4M3_NAN) if element == "e4m3" else code).to(torch.uint8)


def from_minifloat(codes: Tensor, element: str) -> Tensor:
    mantissa, lowest, _, sign = MINIFLOATS[element]
    code = torch.arange(2 * sign, dtype=torch.int32, device=codes.device)
    binade = (((code % sign) >> mantissa) - 1).clamp(min=0)
    values = (code % sign - (binade << mantissa)) * _power_of_two(binade + lowest - mantissa)
    values = torch.where(code >= sign, -values, values)
    return (values.masked_fill(code % sign == E4M3_NAN, torch.nan) if element == "e4m3" else values)[codes.int()]


def hadamard_signs(size: int, device: torch.device) -> Tensor:
    """A Kronecker power of the 4x4 matrix of ones with a negative anti-diagonal. Its square is `size` times I."""
    signs = four = 1 - 2 * torch.eye(4, dtype=torch.float32, device=device).flip(0)
    while len(signs) < size:
        signs = torch.kron(signs, four)
    return signs


def _rotate(x: Tensor, size: int) -> Tensor:
    """Groups of `size` times `hadamard_signs(size) / size`, which cannot overflow, summed as the kernels sum them."""
    groups = x.reshape(-1, size) / size
    for _ in range(size.bit_length() // 2):
        a, b, c, d = groups.view(-1, size // 4, 4).unbind(-1)
        groups = torch.cat(((a + b) + (c - d), (a + b) - (c - d), (a - b) + (c + d), (c + d) - (a - b)), -1)
    return groups.view(x.shape)


def _encode_rows(x: Tensor, format: Format, tensor_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    width, block = x.shape[1], format.block or x.shape[1]
    x = _rotate(x, format.rotation) if format.rotation else x
    x = F.pad(x, (0, -width % block)).unflatten(1, (-1, block))
    peak = x.abs().amax(-1)
    if format.scale == "e8m0":  # the least power of two that brings the peak down to 448, which is 1.75 * 2**8
        scales = (((peak.view(torch.int32) + 0x1FFFFF) >> 23) - 8).clamp(min=0).masked_fill(~peak.isfinite(), 255)
        inverse, scales = _power_of_two(127 - scales), scales.to(torch.uint8)
    elif tensor_scale is None:
        scales = (peak * (1 / format.largest)).clamp(min=SMALLEST_SCALE)
        if format.coarse:
            coarse = (scales.view(torch.int32) + COARSE_CARRY) & COARSE_MASK | COARSE_REST
            scales = coarse.view(torch.float32).where(scales.isfinite(), scales)
        scales, inverse = scales * max(format.rotation, 1) ** 0.5, scales.reciprocal()
    elif format.scale is None:
        scales, inverse = peak, tensor_scale.clamp(min=SMALLEST_SCALE).reciprocal()
    else:
        tensor_scale = tensor_scale.clamp(min=SMALLEST_SCALE)
        scales = to_minifloat(peak * (tensor_scale * format.largest).reciprocal(), "e4m3")
        inverse = (from_minifloat(scales, "e4m3") * tensor_scale).reciprocal().masked_fill(scales == 0, 0)

    x = (x * inverse[..., None]).flatten(1)
    if format.element == "e2m1":
        codes = to_minifloat(x, "e2m1")
        return codes[:, 0::2] | codes[:, 1::2] << 4, scales
    if format.element == "e4m3":
        return to_minifloat(x[:, :width], "e4m3"), scales
    return x[:, :width].nan_to_num(0).round().to(torch.int8), scales


def encode(
    x: Tensor, dtype: torch.dtype, name: str | None, tensor_scale: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The store that ops share: x rounded to `dtype` and then, if a format is named, quantized."""
    if name is None:
        return x, None
    format, chunks = STORES[name], x.reshape(-1, x.shape[-1]).split(ROWS_AT_ONCE)
    encoded = [_encode_rows(rows.to(dtype).float(), format, tensor_scale) for rows in chunks]
    codes, scales = (torch.cat(part) for part in zip(*encoded, strict=True))
    return codes.view(*x.shape[:-1], -1), swizzle(scales) if format.swizzled else scales.view(*x.shape[:-1], -1)


def decode(codes: Tensor, scales: Tensor | None, tensor_scale: Tensor | None, format: Format, width: int) -> Tensor:
    """In fp32. The two scales are multiplied first."""
    if format.element == "e2m1":
        codes = torch.stack((codes & 15, codes >> 4), -1).flatten(-2)[..., :width]
    x = codes.float() if format.element == "int8" else from_minifloat(codes, format.element)
    if scales is None:
        return x * tensor_scale  # type: ignore[operator]
    if format.swizzled:
        scales = unswizzle(scales)[: x.shape[:-1].numel()].reshape(*x.shape[:-1], -1)
    if format.scale == "e4m3":
        scales = from_minifloat(scales, "e4m3") * tensor_scale  # type: ignore[operator]
    elif format.scale == "e8m0":
        scales = (scales.int() << 23).clamp(min=1 << 22).view(torch.float32).masked_fill(scales == 255, torch.nan)
    if size := format.rotation:  # powers of two keep the sums finite, and change no bit
        groups = (x * (scales * size**-1.5)).unflatten(-1, (-1, size))
        with torch.autocast(x.device.type, enabled=False):
            return (groups @ hadamard_signs(size, x.device)).flatten(-2) * size
    return x * (scales.repeat_interleave(format.block, -1)[..., :width] if format.block else scales)
