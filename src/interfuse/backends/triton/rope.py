"""RMSNorm and rotary embedding of q and k. A program takes some tokens, and a share of the heads of both."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from interfuse.backends import Kernel
from interfuse.backends.layout import Ints, broadcast_strides, table_view
from interfuse.backends.triton.launch import cdiv, launcher, next_power_of_2, warps_for
from interfuse.backends.triton.rows import select_row, selector
from interfuse.backends.triton.tiles import (
    conceal,
    load,
    operand_strides,
    own_strides,
    store,
    take_turn,
    token_numbers,
    token_tile,
)


class Strides(NamedTuple):
    """Of q or of k."""

    x: Ints
    weight: Ints | None
    out: Ints


class TableStrides(NamedTuple):
    """An axis for heads is present only where the table differs between them."""

    cos: Ints | None
    sin: Ints | None
    matrices: Ints | None  # led by the strides within a matrix


class Head(NamedTuple):
    """What is known of a head at compile time."""

    dim: int
    pairs: int  # that turn
    interleaved: bool  # as it is read
    separated: bool  # the pairs that turn are written split-half, though read interleaved
    block: int  # pairs in a tile
    run: int  # of split-half channels that are sure to be adjacent and aligned


@triton.jit
def _half_columns(HEAD: tl.constexpr) -> tl.tuple:
    """The two channels of each split-half pair, and which exist.

    Channels past the rotary width pair up among themselves, so that a partly turned head still fills two equal tiles.
    """
    HALF: tl.constexpr = (HEAD.dim + 1) // 2
    pair = tl.arange(0, HEAD.block)
    if HEAD.pairs == HALF or HEAD.pairs == 0:
        first, second = pair, pair + HALF
    else:
        RUN: tl.constexpr = HEAD.run
        first = tl.where(pair < HEAD.pairs, pair, pair + HEAD.pairs)
        second = tl.where(pair < HEAD.pairs, pair + HEAD.pairs, pair + HALF)
        first = tl.max_contiguous(tl.multiple_of(first, RUN), RUN)
        second = tl.max_contiguous(tl.multiple_of(second, RUN), RUN)
    pair = pair[None, None, :]
    return first[None, None, :], second[None, None, :], pair < HALF, pair < HEAD.dim // 2


@triton.jit
def _load_pairs(pointer: tl.tensor, strides: tl.tuple, at: tl.tuple, mask: tl.tensor, HEAD: tl.constexpr) -> tl.tuple:
    """The first and the second channel of each pair, as [tokens, heads, pairs]."""
    if HEAD.interleaved:
        columns = tl.arange(0, 2 * HEAD.block)[None, None, :]
        tile = load(pointer, strides, at, columns, mask & (columns < HEAD.dim))
        return tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1], HEAD.block, 2)))
    else:
        first, second, has_first, has_second = _half_columns(HEAD)
        a = load(pointer, strides, at, first, mask & has_first)
        return a, load(pointer, strides, at, second, mask & has_second)


@triton.jit
def _store_pairs(
    pointer: tl.tensor, strides: tl.tuple, at: tl.tuple, mask: tl.tensor, a: tl.tensor, b: tl.tensor, HEAD: tl.constexpr
) -> None:
    if HEAD.separated:
        tl.debug_barrier()  # in place, a thread overwrites channels that others read
        pair = tl.arange(0, HEAD.block)[None, None, :]
        first, second = pair, pair + HEAD.pairs
        if 2 * HEAD.pairs < HEAD.dim:
            turns = pair < HEAD.pairs
            first, second = tl.where(turns, first, 2 * pair), tl.where(turns, second, 2 * pair + 1)
        store(pointer, strides, at, first, mask & (pair < (HEAD.dim + 1) // 2), a)
        store(pointer, strides, at, second, mask & (pair < HEAD.dim // 2), b)
    elif HEAD.interleaved:
        columns = tl.arange(0, 2 * HEAD.block)[None, None, :]
        store(pointer, strides, at, columns, mask & (columns < HEAD.dim), tl.interleave(a, b))
    else:
        first, second, has_first, has_second = _half_columns(HEAD)
        store(pointer, strides, at, first, mask & has_first, a)
        store(pointer, strides, at, second, mask & has_second, b)


@triton.jit
def _load_matrices(
    cos: tl.tensor, sin: tl.tensor, matrices: tl.tensor, strides: tl.tuple, at: tl.tuple, pair: tl.tensor,
    mask: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """The four entries of each pair's 2x2 matrix, row by row."""
    if matrices is None:
        c, s = load(cos, strides.cos, at, pair, mask), load(sin, strides.sin, at, pair, mask)
        return c, -s, s, c
    else:
        return (
            load(matrices, strides.matrices, (0, 0) + at, pair, mask),
            load(matrices, strides.matrices, (0, 1) + at, pair, mask),
            load(matrices, strides.matrices, (1, 0) + at, pair, mask),
            load(matrices, strides.matrices, (1, 1) + at, pair, mask),
        )


@triton.jit
def _load_heads(
    x: tl.tensor, weight: tl.tensor, strides: tl.tuple, at: tl.tuple, live: tl.tensor, weight_offset: tl.tensor,
    COUNT: tl.constexpr, HEAD: tl.constexpr, NORM: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The pairs of some heads, and their norm weights."""
    exists = at[2] < COUNT
    a_weight, b_weight = 1.0, 1.0
    if weight is not None:
        a_weight, b_weight = _load_pairs(
            weight, strides.weight, (at[2],), exists if NORM == "across_heads" else True, HEAD
        )
        a_weight, b_weight = a_weight + weight_offset, b_weight + weight_offset
    # Triton computes in the register layout of the last load. Any other would send x through shared memory.
    a, b = _load_pairs(x, strides.x, at, exists & live, HEAD)
    return a, b, a_weight, b_weight


@triton.jit
def _finish_heads(
    loaded: tl.tuple, matrix: tl.tuple, valid: tl.tensor, out: tl.tensor, strides: tl.tuple, at: tl.tuple,
    live: tl.tensor, eps: tl.tensor, COUNT: tl.constexpr, HEAD: tl.constexpr, NORM: tl.constexpr,
) -> None:  # fmt: skip
    a, b, a_weight, b_weight = loaded
    if NORM is not None:
        squares = tl.sum(a * a + b * b, 2, keep_dims=True) * (1 / HEAD.dim)
        if NORM == "across_heads":
            squares = tl.sum(squares, 1, keep_dims=True) / COUNT
        inverse = tl.rsqrt(squares + eps)
        a, b = a * inverse * a_weight, b * inverse * b_weight
    if HEAD.pairs > 0:
        turns = tl.arange(0, HEAD.block)[None, None, :] < HEAD.pairs
        a, b = tl.where(turns, a * matrix[0] + b * matrix[1], a), tl.where(turns, a * matrix[2] + b * matrix[3], b)
    a, b = tl.where(valid, a, float("nan")), tl.where(valid, b, float("nan"))
    _store_pairs(out, strides.out, at, (at[2] < COUNT) & live, a, b, HEAD)


@triton.jit(do_not_specialize=["count"])
def rope_kernel(
    q: tl.tensor, k: tl.tensor, cos: tl.tensor, sin: tl.tensor, matrices: tl.tensor, positions: tl.tensor,
    q_weight: tl.tensor, k_weight: tl.tensor, q_out: tl.tensor, k_out: tl.tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, table: tl.tuple, rows: tl.tuple, sizes: tl.tuple, count: tl.tensor,
    weight_offset: tl.tensor, eps: tl.tensor,
    Q_COUNT: tl.constexpr, K_COUNT: tl.constexpr, HEAD: tl.constexpr, NORM: tl.constexpr, PER_HEAD: tl.constexpr,
    TOKENS: tl.constexpr, Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """out = rotate(rms_norm(x) * (weight + weight_offset)), for x = q and x = k."""
    q_strides, k_strides, table = q_strides, k_strides, table
    # Neighbouring programs share their tokens, so the table leaves device memory once.
    group = tl.program_id(0) % GROUPS
    at, live = token_tile(token_numbers(tl.program_id(0) // GROUPS, count, TOKENS), count, sizes, TOKENS > 1)
    batch, token = at
    if TOKENS > 1:
        batch, token, live = batch[:, :, None], token[:, :, None], live[:, :, None]
    q_at = (batch, token, group * Q_HEADS + tl.arange(0, Q_HEADS)[None, :, None])
    k_at = (batch, token, group * K_HEADS + tl.arange(0, K_HEADS)[None, :, None])

    take_turn()
    row, valid, matrix = token, True, None
    if positions is not None:
        row, valid = select_row(positions, rows, batch, token, live)
    if HEAD.pairs > 0:
        pair = tl.arange(0, HEAD.block)[None, None, :]
        mask = (pair < HEAD.pairs) & live
        if PER_HEAD:
            mask &= q_at[2] < Q_COUNT
        matrix = _load_matrices(cos, sin, matrices, table, (batch, row, q_at[2]), pair, mask)

    # Both are loaded before either is stored, so that their loads are in flight together.
    q_tile = _load_heads(q, q_weight, q_strides, q_at, live, weight_offset, Q_COUNT, HEAD, NORM)
    if k is not None:
        k_tile = _load_heads(k, k_weight, k_strides, k_at, live, weight_offset, K_COUNT, HEAD, NORM)
    _finish_heads(q_tile, matrix, valid, q_out, q_strides, q_at, live, eps, Q_COUNT, HEAD, NORM)
    if k is not None:
        _finish_heads(k_tile, matrix, valid, k_out, k_strides, k_at, live, eps, K_COUNT, HEAD, NORM)


def tile_shape(count: int, dim: int, across_heads: bool, heads_first: bool, device: torch.device) -> Ints:
    """Tokens and heads of a program's tile, and its warps, for `count` heads of `dim` channels.

    Small programs are fastest on an H100: 512 pairs on two warps, with as many heads as can share a row of the table.
    """
    heads, block = next_power_of_2(count), next_power_of_2(cdiv(dim, 2))
    if not across_heads and heads_first and dim < 64:  # one token of a head fills no line of memory
        heads = min(heads, 2)
        return 512 // (heads * block), heads, warps_for(1024, 16, device)
    if not across_heads and 3 * dim < 4 * block:  # a third of the lanes would idle, so each takes twice the pairs
        heads = min(heads, max(1, 512 // block))
        return max(1, 512 // (heads * block)), heads, warps_for(2 * block, 32, device)
    if not across_heads:
        heads = min(heads, 8, max(1, 512 // block))
        while -count % heads > count // 8:  # too many lanes of the last group would idle
            heads //= 2
    tokens = max(1, 512 // (heads * block))
    elements = tokens * min(heads, count) * 2 * block
    return tokens, heads, max(warps_for(1024, 16, device), warps_for(elements, 40, device))


def _strides(x: Tensor, weight: Tensor | None, out: Tensor, norm: str | None) -> Strides:
    if weight is not None and norm == "across_heads":
        weight = weight.view(x.shape[2:])
    return Strides(own_strides(x), None if weight is None else own_strides(weight), own_strides(out))


def plan(
    q: Tensor, k: Tensor | None, cos: Tensor | None, sin: Tensor | None, matrices: Tensor | None,
    positions: Tensor | None, q_weight: Tensor | None, k_weight: Tensor | None, q_out: Tensor, k_out: Tensor | None,
    pairing: str, norm: str | None, weight_offset: float, eps: float,
) -> Kernel:  # fmt: skip
    tables = [t if t is None else table_view(t) for t in (cos, sin)]
    tables.append(None if matrices is None else table_view(matrices, trailing=3).permute(4, 5, 0, 1, 2, 3))
    length, table_heads, pairs = next((t.shape[-3:] for t in tables if t is not None), (0, 1, 0))

    def table_strides(table: Tensor) -> Ints:
        strides = broadcast_strides(table, table.dim())
        return operand_strides(table, strides if table_heads > 1 else strides[:-2] + strides[-1:])

    batch, length_of_q, q_heads, dim = q.shape
    k_heads = 0 if k is None else k.shape[2]
    count, block = batch * length_of_q, next_power_of_2(cdiv(dim, 2))
    heads_first = q.stride(1) == dim and q.stride(2) != dim
    tokens, heads, warps = tile_shape(max(q_heads, k_heads), dim, norm == "across_heads", heads_first, q.device)
    groups = cdiv(max(q_heads, k_heads), heads)
    q_block, k_block = (next_power_of_2(max(1, cdiv(n, groups))) for n in (q_heads, k_heads))
    run = math.gcd(pairs, cdiv(dim, 2), 16)
    return launcher(
        rope_kernel, cdiv(count, tokens) * groups, q.device, {"num_warps": warps},
        q_strides=_strides(q, q_weight, q_out, norm),
        k_strides=None if k is None or k_out is None else _strides(k, k_weight, k_out, norm),
        table=TableStrides(*(t if t is None else table_strides(t) for t in tables)),
        rows=selector(positions, None, length), sizes=conceal(q.shape[:2]), count=count,
        weight_offset=float(weight_offset), eps=float(eps),
        Q_COUNT=q_heads, K_COUNT=k_heads, NORM=norm, PER_HEAD=table_heads > 1,
        TOKENS=tokens, Q_HEADS=q_block, K_HEADS=k_block, GROUPS=groups,
        HEAD=Head(dim, pairs, pairing != "half", pairing == "interleaved_to_half", block, run),
    )  # fmt: skip
