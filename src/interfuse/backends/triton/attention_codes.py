"""Quantizing q, k and v for 8-bit attention.

The method is SageAttention 2's. Before q and k become INT8, k loses its mean, and both are turned by Hadamard matrices,
which spread a large channel over its neighbours. Neither changes the softmax. v becomes FP8 with a scale per channel.

Keys come in tiles of TILE, with those that the mask keeps moved to the front. A tile of v is stored transposed, and in
the order in which a tensor core's threads hold the scores.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from interfuse.backends.triton.codes import as_float, magnitude, peak_of, scale_for, swapped, to_e4m3, to_int8
from interfuse.backends.triton.tiles import locate, prefetch, reveal, take_turn, widen

TILE = tl.constexpr(128)
SPREAD_BITS = tl.constexpr(5)  # a Hadamard matrix mixes 32 channels
AHEAD = tl.constexpr(256)  # tiles between a prefetch and its load
SHARES = tl.constexpr(16)  # programs that survey one head's values
SAMPLED = tl.constexpr(256)  # keys that a head's mean is taken over, since any mean will do


@triton.jit
def key_count(counts: tl.tensor, sample: tl.tensor, length: tl.tensor) -> tl.tensor:
    return length if counts is None else tl.load(counts + sample).to(tl.int32)


@triton.jit
def as_operand(x: tl.tensor) -> tl.tensor:
    """Reorder the last axis, which runs over a tile's keys, so that each thread's scores are its next operand's."""
    return tl.reshape(tl.permute(tl.reshape(x, (x.shape[0], TILE // 16, 2, 4, 2)), (0, 1, 3, 2, 4)), x.shape)


@triton.jit
def _load_tile(
    x: tl.tensor, strides: tl.tuple, order: tl.tensor, sample: tl.tensor, head: tl.tensor, token: tl.tensor,
    length: tl.tensor, count: tl.tensor, DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Zeros past `count`."""
    live = token < count
    if order is not None:
        token = tl.load(order + sample.to(tl.int64) * length + token, live, other=0)
    return tl.load(locate(x, strides, (sample, token, head), tl.arange(0, DIM)[None, :]), live, other=0)


@triton.jit
def _turned(tile: tl.tensor) -> tl.tensor:
    """Each run of channels times a Hadamard matrix of ones and minus ones."""
    x, sign = tile, (1.0 - 2.0 * tl.arange(0, 2))[None, :, None]
    for bit in tl.static_range(SPREAD_BITS):
        x = tl.reshape(x, (tile.numel // 2 ** (bit + 1), 2, 2**bit))
        x = swapped(x, 1) + sign * x
    return tl.reshape(x, tile.shape)


@triton.jit
def _survey(surveys: tl.tensor, head: tl.tensor, share: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Pointers to shares of v's peaks, or to k's mean, which follows them. `head` counts through all samples."""
    return surveys + (head.to(tl.int64) * (SHARES + 1) + share) * DIM + tl.arange(0, DIM)[None, :]


@triton.jit
def survey_kernel(
    k: tl.tensor, v: tl.tensor, order: tl.tensor, counts: tl.tensor, surveys: tl.tensor,
    k_strides: tl.tuple, v_strides: tl.tuple, sizes: tl.tuple, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """A share of each channel's peak in v, or k's mean."""
    STEP: tl.constexpr = 64
    length, heads = reveal(sizes[0]), reveal(sizes[1])
    head, rest = tl.program_id(0) % heads, tl.program_id(0) // heads
    sample, share = rest // (SHARES + 1), rest % (SHARES + 1)
    take_turn()
    count, token = key_count(counts, sample, length), tl.arange(0, STEP)[:, None]
    if share < SHARES:
        peaks = tl.zeros((STEP, DIM), tl.int32)
        for start in range(share * STEP, count, SHARES * STEP):
            values = widen(_load_tile(v, v_strides, order, sample, head, start + token, length, count, DIM))
            peaks = tl.maximum(peaks, magnitude(values))
        found = as_float(tl.max(peaks, 0))
    else:
        sums = tl.zeros((STEP, DIM), tl.float32)
        for start in range(0, SAMPLED, STEP):
            picked = ((start + token).to(tl.int64) * count // SAMPLED).to(tl.int32)
            sums += widen(_load_tile(k, k_strides, order, sample, head, picked, length, count, DIM))
        found = tl.sum(sums, 0) * (1 / SAMPLED)
    tl.store(_survey(surveys, sample * heads + head, share, DIM), found[None, :])


@triton.jit
def _own_tile(
    x: tl.tensor, order: tl.tensor, counts: tl.tensor, strides: tl.tuple, sizes: tl.tuple, DIM: tl.constexpr
) -> tl.tuple:  # fmt: skip
    """A program's tile, which of its tokens exist, its head through all samples, and its number among all tiles.

    Neighbouring programs read the same tokens.
    """
    length, heads = reveal(sizes[0]), reveal(sizes[1])
    tiles, head, rest = tl.cdiv(length, TILE), tl.program_id(0) % heads, tl.program_id(0) // heads
    sample, token = rest // tiles, rest % tiles * TILE + tl.arange(0, TILE)[:, None]
    take_turn()
    count, own = key_count(counts, sample, length), sample * heads + head
    if order is None and is_cuda():  # registers hold too few tiles to cover the latency of device memory
        later, lines = token + TILE * tl.cdiv(AHEAD, heads), tl.arange(0, DIM // 64)[None, :] * 64
        prefetch(locate(x, strides, (sample, later, head), lines), later + 0 * lines < length)
    tile = _load_tile(x, strides, order, sample, head, token, length, count, DIM)
    return tile, token < count, own, (own * tiles + rest % tiles).to(tl.int64)


@triton.jit
def int8_kernel(
    x: tl.tensor, order: tl.tensor, counts: tl.tensor, surveys: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    strides: tl.tuple, sizes: tl.tuple, factor: tl.tensor, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """q with a scale for each token, or k, which has surveys, with one for each tile. Scales are times `factor`."""
    tile, exists, head, number = _own_tile(x, order, counts, strides, sizes, DIM)
    token, y = tl.arange(0, TILE), widen(tile)
    if surveys is None:
        y = _turned(y)
        scale = scale_for(peak_of(y, 1), 127.0)
        tl.store(scales + number * TILE + token, scale * factor)
        y *= (1 / scale)[:, None]
    else:
        mean = tl.load(_survey(surveys, head, SHARES, DIM))
        y = _turned(tl.where(exists, y - mean, 0.0))
        scale = scale_for(peak_of(tl.reshape(y, (TILE * DIM,)), 0), 127.0)
        tl.store(scales + number, scale * factor)
        y *= 1 / scale
    column = tl.max_contiguous(tl.arange(0, DIM), 8)  # a thread stores as many codes as it loaded values
    tl.store(codes + number * (TILE * DIM) + token[:, None] * DIM + column[None, :], to_int8(y))


@triton.jit
def values_kernel(
    v: tl.tensor, order: tl.tensor, counts: tl.tensor, surveys: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    strides: tl.tuple, sizes: tl.tuple, DIM: tl.constexpr, NATIVE_FP8: tl.constexpr,
) -> None:  # fmt: skip
    tile, _, head, number = _own_tile(v, order, counts, strides, sizes, DIM)
    column = tl.arange(0, DIM)
    scale = scale_for(peak_of(tl.load(_survey(surveys, head, tl.arange(0, SHARES)[:, None], DIM)), 0), 448.0)
    tl.store(scales + head.to(tl.int64) * DIM + column, scale)  # each of a head's tiles stores the same
    y = to_e4m3(as_operand(tl.trans(tile)).to(tl.float32) * (1 / scale)[:, None], NATIVE_FP8)
    tl.store(codes + number * (TILE * DIM) + column[:, None] * TILE + tl.arange(0, TILE)[None, :], y)
