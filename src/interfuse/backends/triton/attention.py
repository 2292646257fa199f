"""Attention. The kernel here is for 8 bits, on any GPU that multiplies FP8. Hopper has its own, for 16 bits too."""

import math
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_cuda

from interfuse.backends import Kernel, decline
from interfuse.backends.layout import row_step
from interfuse.backends.triton import attention_codes, fits_attention_kernels, has_hopper_kernels, launch
from interfuse.backends.triton.attention_codes import SHARES, SPREAD_BITS, TILE, as_operand, key_count
from interfuse.backends.triton.codes import as_bits, as_float
from interfuse.backends.triton.launch import cdiv, launcher, run_on
from interfuse.backends.triton.tiles import conceal, own_strides, reveal, store, take_turn
from interfuse.formats import COARSE, STORES

QUERIES = tl.constexpr(64)  # that a group of four warps takes
LARGEST_CODE = tl.constexpr(0x7E)  # 448


@triton.jit
def locate_work(number: tl.tensor, sizes: tl.tuple, rows: tl.tensor) -> tl.tuple:
    """A block's sample, head and first token; that token's row of codes; its head of k and that one's first tile."""
    length, heads, key_length, key_heads = reveal(sizes[0]), reveal(sizes[1]), reveal(sizes[2]), reveal(sizes[3])
    blocks = tl.cdiv(length, rows)
    own, first = number // blocks, number % blocks * rows
    shared = own // (heads // key_heads)
    row = own * tl.cdiv(length, TILE) * TILE + first
    return own // heads, own % heads, first, row, shared, shared * tl.cdiv(key_length, TILE)


@triton.jit
def weigh(scores: tl.tensor, scale: tl.tensor, exists: tl.tensor, state: tl.tuple) -> tl.tuple:
    """The E4M3 codes of a tile's probabilities, the factor that brings earlier sums to their unit, and the new state.

    Codes are nearly logarithms, eight to a power of two, so a score is turned into one with no exponential. The
    arithmetic is on subnormal floats, whose bits are the integers that they stand for, so it needs no casts either.

    The state is each row's highest score, and the score that its sums are relative to. Every tile's own highest score
    gets the largest code, so that the many small probabilities of a long sequence keep their bits.
    """
    highest, unit = state
    top = tl.max(scores if exists is None else tl.where(exists, scores, -(2**30)), 1)
    below, largest = as_float(top[:, None] - scores), as_float(top[:, None] * 0 + LARGEST_CODE)
    codes = as_bits(tl.fma(below, -8 * scale[:, None], largest))
    if exists is not None:
        codes = tl.where(exists, codes, 0)
    peak = top.to(tl.float32) * scale
    highest = tl.maximum(highest, peak, propagate_nan=tl.PropagateNan.ALL)
    # A tile that is lower still counts for nothing either way, and earlier sums must not overflow.
    new_unit = tl.maximum(peak, highest - 64, propagate_nan=tl.PropagateNan.ALL)
    return as_operand(codes), tl.exp2(unit - new_unit), (highest, new_unit)


@triton.jit
def packed(codes: tl.tensor) -> tl.tensor:
    """Integers as the FP8 values that they are the codes of. A negative one is zero."""
    if is_cuda():
        narrow = tl.inline_asm_elementwise(
            "{ .reg .b32 high; cvt.pack.sat.u8.s32.b32 high, $4, $3, 0; cvt.pack.sat.u8.s32.b32 $0, $2, $1, high; }",
            "=r,r,r,r,r", [codes], tl.uint8, is_pure=True, pack=4,
        )  # fmt: skip
    else:
        narrow = tl.minimum(tl.maximum(codes, 0), 255).to(tl.uint8)
    return narrow.to(tl.float8e4nv, bitcast=True)


@triton.jit
def average(
    sums: tl.tensor, total: tl.tensor, v_scales: tl.tensor, work: tl.tuple, column: tl.tensor, count: tl.tensor
) -> tl.tensor:
    """`count` is that of the keys, if there may be none."""
    y = sums * (1 / total)[:, None]
    if v_scales is not None:
        y *= tl.load(v_scales + work[4].to(tl.int64) * sums.shape[1] + column)
    return y if count is None else tl.where(count > 0, y, 0.0)


@triton.jit
def attention_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_scales: tl.tensor, k_scales: tl.tensor, v_scales: tl.tensor,
    counts: tl.tensor, out: tl.tensor, _: tl.tensor, strides: tl.tuple, sizes: tl.tuple, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """FP8 tensor cores keep few bits of a sum, so each tile's product is added to the others' in fp32.

    The blank stands for the scales that only Hopper's kernel writes.
    """
    work = locate_work(tl.program_id(0), sizes, QUERIES)
    query, key, column = tl.arange(0, QUERIES), tl.arange(0, TILE), tl.arange(0, DIM)
    take_turn()
    count, row = key_count(counts, work[0], reveal(sizes[2])), work[3].to(tl.int64) + query
    queries, q_scale = tl.load(q + row[:, None] * DIM + column[None, :]), tl.load(q_scales + row)
    lowest = tl.full((QUERIES,), float("-inf"), tl.float32)
    state, total, sums = (lowest, lowest), tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, DIM), tl.float32)
    for start in range(0, count, TILE):
        tile = (work[5] + start // TILE).to(tl.int64)
        scores = tl.dot(queries, tl.load(k + tile * (TILE * DIM) + key[None, :] * DIM + column[:, None]))
        exists = (start + key < count)[None, :]
        weights, carry, state = weigh(scores, q_scale * tl.load(k_scales + tile), exists, state)
        values = tl.load(v + tile * (TILE * DIM) + column[None, :] * TILE + key[:, None])
        codes = packed(weights)
        sums = tl.fma(sums, carry[:, None], tl.dot(codes, values.to(tl.float8e4nv, bitcast=True)))
        total = total * carry + tl.sum(codes.to(tl.float32), 1)
    token, y = (work[2] + query)[:, None], average(sums, total, v_scales, work, column[None, :], count)
    store(out, strides, (work[0], token, work[1]), column[None, :], token < reveal(sizes[0]), y)


def choose_kernel(target: str) -> str | None:
    """None where torch's exact attention is the faster. On sm_100 cuDNN's is beyond Triton's reach."""
    return "hopper" if has_hopper_kernels(target) else "portable" if target in ("sm_89", "sm_120", "sm_121") else None


def plan(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, out: Tensor, scales: Tensor | None,
    precision: str, scale: float | None, store: str | None,
) -> Kernel:  # fmt: skip
    choice, dim = choose_kernel(launch.target_of(q.device)), q.shape[3]
    rows = max(x.shape[0] * x.shape[2] * cdiv(x.shape[1], TILE.value) * TILE.value for x in (q, k))
    serves = fits_attention_kernels(q) and rows < 2**31 - 256 and k.shape[1] > 0
    if precision == "exact" or choice is None or not serves:
        return decline
    if scales is not None and (choice != "hopper" or dim != STORES[COARSE].block or row_step(scales) is None):
        return decline
    if precision == "8bit":
        return _in_8_bits(q, k, v, out, scales, scale or dim**-0.5, choice)
    if choice != "hopper" or k.shape[1] < TILE.value:
        return decline
    return _in_16_bits(q, k, v, key_mask, out, scales, scale or dim**-0.5)


def _hopper() -> Any:
    return import_module("interfuse.backends.triton.hopper_attention")


def _kept_first(key_mask: Tensor) -> tuple[Tensor, Tensor]:
    """An order of each sample's keys, and how many of them the mask keeps."""
    return key_mask.logical_not().contiguous().argsort(dim=1, stable=True), key_mask.sum(1)


def _in_16_bits(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, out: Tensor, scales: Tensor | None, scale: float
) -> Kernel:
    if key_mask is not None:
        k = v = torch.empty(k.shape, dtype=k.dtype, device="meta")
    if (attend := _hopper().launcher_for_operands(q, k, v, out, scales, scale)) is None:
        return decline

    def kernel(tensors: Sequence[Any], addresses: Sequence[int]) -> object:
        (q, k, v, key_mask, *outs), counts = tensors, None
        if math.gcd(16, *addresses[:3]) != 16:
            return NotImplemented
        if key_mask is not None:
            order, counts = _kept_first(key_mask)
            order = order.where(key_mask.gather(1, order), order[:, :1])  # a tile may reach past the keys that are kept
            k, v = (_gathered(x, order) for x in (k, v))
        return run_on(attend, q, k, v, None, None, None, counts, *outs)

    return kernel


def _gathered(x: Tensor, order: Tensor) -> Tensor:
    """A contiguous copy, with each sample's tokens in its own order."""
    result = x.new_empty(x.shape)
    for sample, own_order, own_result in zip(x, order, result, strict=True):
        torch.index_select(sample.flatten(1), 0, own_order, out=own_result.flatten(1))
    return result


def _in_8_bits(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, scales: Tensor | None, scale: float, choice: str
) -> Kernel:
    (batch, length, heads, dim), (key_length, key_heads), device = q.shape, k.shape[1:3], q.device
    q_tiles, k_tiles = batch * heads * cdiv(length, TILE.value), batch * key_heads * cdiv(key_length, TILE.value)
    k_strides, v_strides, four, eight = own_strides(k), own_strides(v), {"num_warps": 4}, {"num_warps": 8}
    keys: dict[str, Any] = {"sizes": conceal(k.shape[1:3]), "DIM": dim}
    factor = scale * math.log2(math.e) / 2**SPREAD_BITS.value  # which the Hadamard matrices multiply scores by
    survey = launcher(
        attention_codes.survey_kernel, batch * key_heads * (SHARES.value + 1), device, four,
        k_strides=k_strides, v_strides=v_strides, **keys,
    )  # fmt: skip
    quantize_queries = launcher(
        attention_codes.int8_kernel, q_tiles, device, eight,
        strides=own_strides(q), sizes=conceal(q.shape[1:3]), factor=factor, DIM=dim,
    )  # fmt: skip
    quantize_keys = launcher(attention_codes.int8_kernel, k_tiles, device, eight, strides=k_strides, factor=1.0, **keys)
    quantize_values = launcher(
        attention_codes.values_kernel, k_tiles, device, four,
        strides=v_strides, NATIVE_FP8=launch.nvidia_arch(device) >= 89, **keys,
    )  # fmt: skip
    if choice == "hopper":
        attend = _hopper().launcher_for_codes(q, k.shape, out, scales)
    else:
        attend = launcher(
            attention_kernel, batch * heads * cdiv(length, QUERIES.value), device, four | {"num_stages": 2},
            strides=own_strides(out), sizes=conceal((length, heads, key_length, key_heads)), DIM=dim,
        )  # fmt: skip

    def kernel(tensors: Sequence[Any], addresses: Sequence[int]) -> None:
        q, k, v, key_mask, *outs = tensors
        order, counts = (None, None) if key_mask is None else _kept_first(key_mask)
        floats, integers = (partial(q.new_empty, dtype=dtype) for dtype in (torch.float32, torch.int8))
        surveys, v_scales = floats(batch * key_heads, SHARES.value + 1, dim), floats(batch * key_heads, dim)
        q_codes, q_scales = integers(q_tiles * TILE.value, dim), floats(q_tiles * TILE.value)
        k_codes, k_scales = integers(k_tiles * TILE.value, dim), floats(k_tiles)
        v_codes = q.new_empty(k_tiles * dim, TILE.value, dtype=torch.uint8)
        run_on(quantize_queries, q, None, None, None, q_codes, q_scales)
        run_on(survey, k, v, order, counts, surveys)
        run_on(quantize_values, v, order, counts, surveys, v_codes, v_scales)
        run_on(quantize_keys, k, order, counts, surveys, k_codes, k_scales)
        run_on(attend, q_codes, k_codes, v_codes, q_scales, k_scales, v_scales, counts, *outs)

    return kernel
