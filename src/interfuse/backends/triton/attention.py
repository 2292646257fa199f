"""8-bit attention. The kernel here runs on any GPU that multiplies FP8. Hopper has its own, with the same steps."""

import math
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from interfuse.backends import Kernel, decline
from interfuse.backends.triton import attention_codes, has_hopper_kernels, launch
from interfuse.backends.triton.attention_codes import SHARES, SPREAD, TILE, as_operand, key_count
from interfuse.backends.triton.codes import to_e4m3
from interfuse.backends.triton.launch import cdiv, launcher
from interfuse.backends.triton.tiles import conceal, own_strides, reveal, store, take_turn

QUERIES = tl.constexpr(64)  # that a group of four warps takes


@triton.jit
def locate_work(number: tl.tensor, sizes: tl.tuple, ROWS: tl.constexpr) -> tl.tuple:
    """A block's sample, head and first token; that token's row of codes; its head of k and that one's first tile."""
    length, heads, key_length, key_heads = reveal(sizes[0]), reveal(sizes[1]), reveal(sizes[2]), reveal(sizes[3])
    blocks = tl.cdiv(length, ROWS)
    own, first = number // blocks, number % blocks * ROWS
    shared = own // (heads // key_heads)
    row = own * tl.cdiv(length, TILE) * TILE + first
    return own // heads, own % heads, first, row, shared, shared * tl.cdiv(key_length, TILE)


@triton.jit
def weigh(scores: tl.tensor, scale: tl.tensor, exists: tl.tensor, state: tl.tuple) -> tl.tuple:
    """A tile's probabilities, the factor that brings earlier sums to their unit, and the new state.

    The state is each row's highest score, and the score that its sums are relative to. Every tile is scaled by its own
    highest score, so that the many small probabilities of a long sequence keep their bits.
    """
    highest, unit = state
    peak = tl.max(scores if exists is None else tl.where(exists, scores, -(2**30)), 1).to(tl.float32) * scale
    highest = tl.maximum(highest, peak)
    new_unit = tl.maximum(peak, highest - 40) - 8  # earlier sums grow by at most 2**40, and the tile's peak is 256
    weights = tl.exp2(scores.to(tl.float32) * scale[:, None] - new_unit[:, None])
    if exists is not None:
        weights = tl.where(exists, weights, 0.0)
    return as_operand(weights), tl.exp2(unit - new_unit), (highest, new_unit)


@triton.jit
def finish(
    sums: tl.tensor, total: tl.tensor, v_scales: tl.tensor, out: tl.tensor, strides: tl.tuple, sizes: tl.tuple,
    work: tl.tuple, token: tl.tensor, column: tl.tensor, count: tl.tensor,
) -> None:  # fmt: skip
    y = sums * (1 / total)[:, None] * tl.load(v_scales + work[4].to(tl.int64) * sums.shape[1] + column)
    store(out, strides, (work[0], token, work[1]), column, token < reveal(sizes[0]), tl.where(count > 0, y, 0.0))


@triton.jit
def attention_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_scales: tl.tensor, k_scales: tl.tensor, v_scales: tl.tensor,
    counts: tl.tensor, out: tl.tensor, strides: tl.tuple, sizes: tl.tuple, DIM: tl.constexpr, NATIVE_FP8: tl.constexpr,
) -> None:  # fmt: skip
    """FP8 tensor cores keep few bits of a sum, so each tile's product is added to the others' in fp32."""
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
        codes = to_e4m3(weights, NATIVE_FP8).to(tl.float8e4nv, bitcast=True)
        sums = tl.fma(sums, carry[:, None], tl.dot(codes, values.to(tl.float8e4nv, bitcast=True)))
        total = total * carry + tl.sum(weights, 1)
    finish(sums, total, v_scales, out, strides, sizes, work, (work[2] + query)[:, None], column[None, :], count)


def choose_kernel(target: str) -> str | None:
    """None where torch's exact attention is the faster. On sm_100 cuDNN's is beyond Triton's reach."""
    return "hopper" if has_hopper_kernels(target) else "portable" if target in ("sm_89", "sm_120", "sm_121") else None


def plan(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, out: Tensor, precision: str, scale: float | None
) -> Kernel:
    (batch, length, heads, dim), (key_length, key_heads), device = q.shape, k.shape[1:3], q.device
    q_tiles, k_tiles = batch * heads * cdiv(length, TILE.value), batch * key_heads * cdiv(key_length, TILE.value)
    choice = choose_kernel(launch.target_of(device))
    serves = dim in (64, 128) and q.element_size() == 2 and max(q_tiles, k_tiles) * TILE.value < 2**31 - 256
    if precision == "exact" or choice is None or not serves or key_length == 0:
        return decline

    native, warps = launch.nvidia_arch(device) >= 89, {"num_warps": 4}
    k_strides, v_strides = own_strides(k), own_strides(v)
    keys: dict[str, Any] = {"sizes": conceal(k.shape[1:3]), "DIM": dim}
    factor = (scale or dim**-0.5) * math.log2(math.e) / SPREAD.value  # which the Hadamard matrices multiply scores by
    survey = launcher(
        attention_codes.survey_kernel, batch * key_heads * SHARES.value, device, warps,
        k_strides=k_strides, v_strides=v_strides, **keys,
    )  # fmt: skip
    quantize_queries = launcher(
        attention_codes.int8_kernel, q_tiles, device, warps,
        strides=own_strides(q), sizes=conceal(q.shape[1:3]), factor=factor, DIM=dim,
    )  # fmt: skip
    quantize_keys = launcher(attention_codes.int8_kernel, k_tiles, device, warps, strides=k_strides, factor=1.0, **keys)
    quantize_values = launcher(
        attention_codes.values_kernel, k_tiles, device, warps, strides=v_strides, NATIVE_FP8=native, **keys
    )
    result: dict[str, Any] = {"strides": own_strides(out), "sizes": conceal((length, heads, key_length, key_heads))}
    if choice == "hopper":
        hopper = import_module("interfuse.backends.triton.hopper_attention")
        blocks = batch * heads * cdiv(length, hopper.ROWS)
        attend = launcher(
            hopper.attention_kernel, min(blocks, launch.processors(device)), device, launch.HOPPER_OPTIONS,
            hopper.describe, **result, blocks=blocks,
        )  # fmt: skip
    else:
        attend = launcher(
            attention_kernel, batch * heads * cdiv(length, QUERIES.value), device, warps | {"num_stages": 2},
            **result, DIM=dim, NATIVE_FP8=native,
        )  # fmt: skip

    def kernel(tensors: Sequence[Any], addresses: Sequence[int]) -> None:
        q, k, v, key_mask, out = tensors
        order = counts = None
        if key_mask is not None:
            order, counts = key_mask.logical_not().contiguous().argsort(dim=1, stable=True), key_mask.sum(1)
        floats, integers = (partial(q.new_empty, dtype=dtype) for dtype in (torch.float32, torch.int8))
        surveys, v_scales = floats(batch * key_heads, 2, SHARES.value, dim), floats(batch * key_heads, dim)
        q_codes, q_scales = integers(q_tiles * TILE.value, dim), floats(q_tiles * TILE.value)
        k_codes, k_scales = integers(k_tiles * TILE.value, dim), floats(k_tiles)
        v_codes = q.new_empty(k_tiles * dim, TILE.value, dtype=torch.uint8)
        _run(survey, k, v, order, counts, surveys)
        _run(quantize_values, v, order, counts, surveys, v_codes, v_scales)
        _run(quantize_keys, k, order, counts, surveys, k_codes, k_scales)
        _run(quantize_queries, q, None, None, None, q_codes, q_scales)
        _run(attend, q_codes, k_codes, v_codes, q_scales, k_scales, v_scales, counts, out)

    return kernel


def _run(kernel: Kernel, *tensors: Tensor | None) -> None:
    kernel(tensors, [0 if tensor is None else tensor.data_ptr() for tensor in tensors])
