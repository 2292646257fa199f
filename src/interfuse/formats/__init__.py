"""Quantized formats and their byte layouts.

A value is `code * scale * tensor_scale`, where a format has one scale or both. Blocks run along the last axis. Codes
and 8-bit scales are kept as bytes, since not every device has an FP8 dtype.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from interfuse.formats.swizzle import swizzled_shape

# No scale is smaller, so that its reciprocal is finite and zeros come back as zeros.
SMALLEST_SCALE = 2.0**-100
MAX_ROW_WIDTH = 32768  # that a kernel holds in registers, as it must to find a row's scale in one pass


class Format(NamedTuple):
    element: str  # "e4m3", "e2m1" (two to a byte, the even one in the low half) or "int8"
    largest: float  # element
    block: int = 0  # elements that share a scale; 0 is a whole row
    scale: str | None = "fp32"  # or "e4m3" or "e8m0", which are swizzled; None if there is only a tensor scale
    tensor_range: float = 0.0  # the tensor scale is the largest magnitude over this; 0 if there is none
    rotation: int = 0  # elements that go through one Hadamard matrix first
    swizzled: bool = False
    coarse: bool = False  # its fp32 scales are rounded up to 2**-4 times a power of 256

    @property
    def per_row(self) -> bool:
        return self.scale is not None and self.block == 0


FORMATS = {
    "fp8": Format("e4m3", 448.0),
    "fp8_tensor": Format("e4m3", 448.0, scale=None, tensor_range=448.0),
    "fp8_block": Format("e4m3", 448.0, block=128),
    "int8": Format("int8", 127.0),
    "int8_convrot": Format("int8", 127.0, rotation=256),
    "int8_convrot64": Format("int8", 127.0, rotation=64),
    "int8_convrot16": Format("int8", 127.0, rotation=16),
    "mxfp8": Format("e4m3", 448.0, block=32, scale="e8m0", swizzled=True),
    "nvfp4": Format("e2m1", 6.0, block=16, scale="e4m3", tensor_range=6.0 * 448.0, swizzled=True),
}

# Not a format but a way to fill "fp8_block", with scales that seldom change along a row. A matmul or attention can
# write it, though none of their programs holds a whole row, and a matmul reads it nearly as fast as row scales.
COARSE = "fp8_coarse"
COARSE_CARRY, COARSE_MASK, COARSE_REST = (5 << 23) - 1, 0x7C000000, 3 << 23  # (bits + carry) & mask | rest
# Nor is this, the first pass of those with a tensor scale: it stores each row's largest magnitude and no codes.
ROW_MAX = "row_max"
STORES = FORMATS | {COARSE: FORMATS["fp8_block"]._replace(coarse=True), ROW_MAX: Format("none", 1.0)}


def format_of(store: str) -> str:
    return "fp8_block" if store == COARSE else store


def fitting_format(name: str, width: int) -> str:
    """A rotation that does not divide a layer's width gives way to the largest one that does."""
    if not FORMATS[name].rotation:
        return name
    smaller = [other for other, format in FORMATS.items() if 0 < format.rotation <= FORMATS[name].rotation]
    return next((other for other in smaller if width % FORMATS[other].rotation == 0), "int8")


class Part(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def parts(format: Format, shape: Sequence[int]) -> tuple[Part | None, Part | None]:
    """The codes and the scales of a tensor of `shape`."""
    *rows, width = shape
    blocks = (width + format.block - 1) // format.block if format.block else 1
    codes = Part(tuple(shape), torch.int8 if format.element == "int8" else torch.uint8)
    if format.element == "e2m1":  # padded to whole blocks
        codes = Part((*rows, blocks * format.block // 2), torch.uint8)
    scales = Part((*rows, blocks), torch.float32)
    if format.swizzled:
        scales = Part(swizzled_shape(math.prod(rows), blocks), torch.uint8)
    return None if format.element == "none" else codes, None if format.scale is None else scales
