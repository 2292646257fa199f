"""The quantizing store that the kernels share, and the conversions under it."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq, is_cuda

from interfuse.backends.layout import Ints
from interfuse.backends.triton import launch
from interfuse.backends.triton.tiles import conceal, locate, near_inverse, own_strides, reveal, rounded, store
from interfuse.formats import COARSE_CARRY, COARSE_MASK, COARSE_REST, SMALLEST_SCALE, STORES, Format

FLOOR = tl.constexpr(SMALLEST_SCALE)
CARRY, MASK, REST = map(tl.constexpr, (COARSE_CARRY, COARSE_MASK, COARSE_REST))
ROUNDER = tl.constexpr(1.5 * 2**23)  # add it to an fp32, and the low bits hold the nearest integer, ties to even


class Store(NamedTuple):
    """How a kernel writes its result."""

    format: Format | None
    native_fp8: bool  # the GPU has an instruction for it
    padded: bool  # programs also run for the rows that pad the scales
    crowded: bool = False  # the kernel has no register to spare


def store_for(name: str | None, device: torch.device) -> Store:
    format = None if name is None else STORES[name]
    return Store(format, launch.nvidia_arch(device) >= 89, format is not None and format.swizzled)


def scale_strides(strides: Ints | None) -> Ints | None:
    """From bytes to concealed elements, since these strides are about as round as the length is."""
    return None if strides is None else conceal((*(stride // 4 for stride in strides[:-1]), strides[-1]))


def own_scale_strides(scales: torch.Tensor | None, format: Format | None) -> Ints | None:
    """Swizzled scales have none."""
    return None if scales is None or (format and format.swizzled) else scale_strides(own_strides(scales))


def covered(store: Store, sizes: Ints, width: int) -> tuple[int, int]:
    """The tokens and columns that programs must reach."""
    count, format = math.prod(sizes), store.format
    if format is None or not format.swizzled:
        return count, width
    return launch.cdiv(count, 128) * 128, launch.cdiv(width, 4 * format.block) * 4 * format.block


def narrowest_tile(store: Store, width: int) -> int:
    """The fewest columns that one program may hold."""
    format: Any = store.format
    if format is None:
        return 1
    return launch.next_power_of_2(width) if format.per_row else max(1, format.block * (4 if format.swizzled else 1))


@triton.jit
def as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _round_to_e4m3(x: tl.tensor) -> tl.tuple:
    """The nearest code, and its magnitude. Adding a number whose last bit is worth one step does the rounding."""
    size = tl.minimum(tl.abs(x), 448.0)
    binade = tl.maximum(as_bits(size) & 0x7F800000, 121 << 23)  # subnormal codes have the steps of 2**-6
    magic = binade + (20 << 23)
    total = size + as_float(magic)
    code = as_bits(total) - magic + (binade >> 20) - (121 << 3)
    return tl.where(x == x, code | (as_bits(x) >> 24) & 0x80, 0x7F).to(tl.uint8), total - as_float(magic)


@triton.jit
def _cast_to_e4m3(x: tl.tensor) -> tl.tensor:
    """The same codes from the hardware, four to a register. ptxas 12.8 can lose a pair that is used on its own."""
    return tl.inline_asm_elementwise(
        """{ .reg .b16 low, high;
        cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;
        cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
        mov.b32 $0, {low, high}; }""",
        "=r,r,r,r,r", [x], tl.uint8, is_pure=True, pack=4,
    )  # fmt: skip


@triton.jit
def to_e4m3(x: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    return _cast_to_e4m3(x) if NATIVE else _round_to_e4m3(x)[0]


@triton.jit
def to_int8(x: tl.tensor) -> tl.tensor:
    """The sum must not fuse with the product before it, which would skip a rounding."""
    if is_cuda():
        x = tl.inline_asm_elementwise("add.rn.f32 $0, $1, $2;", "=r,r,r", [x, ROUNDER], tl.float32, True, pack=1)
    else:
        x = tl.minimum(x, 127.0) + ROUNDER
    return as_bits(x).to(tl.int8)


@triton.jit
def _to_e2m1(x: tl.tensor) -> tl.tensor:
    """In the low four bits. The code is the least of three lines through the values 0 to 2, 2 to 4 and 4 to 6."""
    size = tl.abs(x)
    code = tl.minimum(size * 2 + ROUNDER, size + (ROUNDER + 2))
    code = tl.minimum(code, tl.minimum(size * 0.5 + (ROUNDER + 4), ROUNDER + 7))
    return as_bits(code) | (as_bits(x) >> 28) & 8


@triton.jit
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    if cuda_capability_geq(8, 9):
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:  # the fields are moved into an fp32, whose larger exponent bias a product then corrects
        size = codes.to(tl.int32) & 0x7F
        value = as_float(size << 20 | (codes.to(tl.int32) & 0x80) << 24) * 2.0**120
        return tl.where(size == 0x7F, float("nan"), value)


@triton.jit
def from_e2m1(codes: tl.tensor) -> tl.tensor:
    return as_float((codes.to(tl.int32) & 7) << 22 | (codes.to(tl.int32) & 8) << 28) * 2.0**126


@triton.jit
def from_e8m0(codes: tl.tensor) -> tl.tensor:
    return tl.where(codes == 255, float("nan"), as_float(tl.maximum(codes.to(tl.int32) << 23, 1 << 22)))


@triton.jit
def swapped(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Along an axis of two. Unlike splitting and joining, a sum leaves the tile in its registers."""
    return as_float(tl.sum(as_bits(x), AXIS, keep_dims=True) - as_bits(x))


@triton.jit
def rotate(tile: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The Hadamard rotation of each group of SIZE columns, over sqrt(SIZE) so that it cannot overflow.

    It takes one base-4 digit of the index at a time. It must not permute: Triton 3.6 can lose a permutation of bytes.
    """
    x = tile * (1 / SIZE)
    for digit in tl.static_range(4):
        if 4**digit < SIZE:
            x = tl.reshape(x, (tile.numel // 4 ** (digit + 1), 2, 2, 4**digit))
            neighbour = swapped(x, 2)
            x = (x + neighbour) + swapped(x - neighbour, 1)
    return tl.reshape(x, tile.shape)


@triton.jit
def locate_scales(
    scales: tl.tensor, strides: tl.tuple, at: tl.tuple, token: tl.tensor, blocks: tl.tensor, FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Pointers to the scales of some blocks of some tokens, and which of those blocks have one."""
    if FORMAT.swizzled:
        TILES: tl.constexpr = (WIDTH + 4 * FORMAT.block - 1) // (4 * FORMAT.block)
        row = (token // 128).to(tl.int64) * (TILES * 512) + token % 32 * 16 + token % 128 // 32 * 4
        return scales + row + (blocks // 4 * 512 + blocks % 4), blocks < 4 * TILES
    else:
        for axis in tl.static_range(len(strides) - 1):
            scales = scales + at[axis].to(tl.int64) * reveal(strides[axis])
        return scales + blocks.to(tl.int64) * reveal(strides[len(strides) - 1]), blocks * FORMAT.block < WIDTH


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """As bits, among which NaN is the largest."""
    return as_bits(x) & 0x7FFFFFFF


@triton.jit
def peak_of(x: tl.tensor, AXIS: tl.constexpr, IN_FLOATS: tl.constexpr = False) -> tl.tensor:
    """The largest `magnitude`, so NaN reaches the scale. Floats take half the instructions and two registers more."""
    return as_bits(tl.reduce(tl.abs(x), AXIS, _larger)) if IN_FLOATS else tl.max(magnitude(x), AXIS)


@triton.jit
def _block_peaks(x: tl.tensor, RUN: tl.constexpr, IN_RUNS: tl.constexpr) -> tl.tensor:
    if is_cuda() and IN_RUNS:  # floats within a thread's run, and integers between threads
        return tl.max(peak_of(tl.reshape(x, (x.shape[0], x.shape[1], x.shape[2] // RUN, RUN)), 3, True), 2)
    else:
        return peak_of(x, 2)


@triton.jit
def scale_for(peak: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    return _larger(as_float(peak) * (1 / LARGEST), FLOOR)


@triton.jit
def _inverse(scale: tl.tensor) -> tl.tensor:
    """Correctly rounded. NVIDIA's division calls a routine for sizes that no scale has, which costs registers."""
    if is_cuda():
        near = near_inverse(scale)
        return tl.where(near == 0, near, tl.fma(near, tl.fma(-scale, near, 1.0), near))
    else:
        return tl.div_rn(1.0, scale)


@triton.jit
def block_scales(peak: tl.tensor, tensor_scale: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    """From the bits of each block's largest magnitude: its scale as stored, and what its values are multiplied by."""
    if FORMAT.scale == "e8m0":  # the least power of two that brings the peak down to 448, which is 1.75 * 2**8
        code = tl.where(peak < 0x7F800000, tl.maximum(((peak + 0x1FFFFF) >> 23) - 8, 0), 255)
        return code.to(tl.uint8), as_float((254 - code) << 23)
    elif FORMAT.scale == "e4m3":
        overall = tl.maximum(tl.load(tensor_scale), FLOOR)
        code, scale = _round_to_e4m3(as_float(peak) * tl.div_rn(1.0, overall * FORMAT.largest))
        return code, tl.where(scale == 0, 0.0, tl.div_rn(1.0, tl.where(scale == 0, 1.0, scale * overall)))
    else:
        scale = scale_for(peak, FORMAT.largest)
        if FORMAT.coarse:
            scale = tl.where(scale < float("inf"), as_float((as_bits(scale) + CARRY) & MASK | REST), scale)
        return scale * (FORMAT.rotation**0.5 if FORMAT.rotation > 0 else 1.0), _inverse(scale)


@triton.jit
def store_result(
    out: tl.tensor, strides: tl.tuple, scales: tl.tensor, scale_strides: tl.tuple, tensor_scale: tl.tensor,
    at: tl.tuple, token: tl.tensor, count: tl.tensor, live: tl.tensor, start: tl.tensor, tile: tl.tensor,
    DTYPE: tl.constexpr, STORE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Round a tile whose first column is `start` to DTYPE, quantize that if there is a format, and write it."""
    FORMAT: tl.constexpr = STORE.format
    TOKENS: tl.constexpr = tile.shape[0]
    BLOCK: tl.constexpr = tile.shape[1]
    RUN: tl.constexpr = 128 // DTYPE.primitive_bitwidth  # values that a thread loads together
    columns = start + tl.arange(0, BLOCK)[None, :]
    mask = (columns < WIDTH) & live
    if FORMAT is None:
        store(out, strides, at, columns, mask, tile)
    else:
        x = tl.where(mask, rounded(tile, DTYPE), 0.0)
        if FORMAT.rotation > 0:
            x = rotate(x, FORMAT.rotation)
        if FORMAT.scale is None:
            x *= tl.div_rn(1.0, tl.maximum(tl.load(tensor_scale), FLOOR))
        else:
            GROUP: tl.constexpr = FORMAT.block if FORMAT.block > 0 else BLOCK
            x = tl.reshape(x, (TOKENS, BLOCK // GROUP, GROUP))
            peaks = _block_peaks(x, min(RUN, GROUP), WIDTH % RUN == 0 and not STORE.crowded)  # odd rows have no runs
            scale, inverse = block_scales(peaks, tensor_scale, FORMAT)
            blocks = start // GROUP + tl.arange(0, BLOCK // GROUP)[None, :]
            where, exists = locate_scales(scales, scale_strides, at, token, blocks, FORMAT, WIDTH)
            tl.store(where, scale, exists & (token < (count + 127) // 128 * 128 if FORMAT.swizzled else live))
            x = tl.reshape(x * inverse[:, :, None], (TOKENS, BLOCK))

        # A thread stores as many codes as it loaded values. With more, Triton would spread the loads, and so the sums
        # of a norm, differently from the kernel that does not quantize.
        if FORMAT.element == "e2m1":
            low, high = tl.split(tl.reshape(_to_e2m1(x), (TOKENS, BLOCK // 2, 2)))
            pairs = start // 2 + tl.max_contiguous(tl.arange(0, BLOCK // 2), RUN // 2)[None, :]
            exists = (pairs < (WIDTH + 15) // 16 * 8) & live
            tl.store(locate(out, strides, at, pairs), (low | high << 4).to(tl.uint8), exists)
        elif out is not None:
            where = locate(out, strides, at, start + tl.max_contiguous(tl.arange(0, BLOCK), RUN)[None, :])
            if FORMAT.element == "e4m3":
                tl.store(where, to_e4m3(x, STORE.native_fp8), mask)
            else:
                tl.store(where, to_int8(x), mask)
