"""Residual, norm and modulation, a whole row at a time."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from interfuse.backends import Kernel
from interfuse.backends.layout import Ints
from interfuse.backends.triton import launch
from interfuse.backends.triton.codes import covered, scale_strides, store_for, store_result
from interfuse.backends.triton.launch import cdiv, launcher, next_power_of_2, warps_for
from interfuse.backends.triton.rows import load_rows, modulated_layout, prefetch_index, with_row
from interfuse.backends.triton.tiles import (
    conceal,
    load,
    own_strides,
    prefetch_row,
    rounded,
    saturated,
    store,
    take_turn,
    token_numbers,
    token_tile,
)
from interfuse.formats import MAX_ROW_WIDTH

AHEAD_BYTES = 2 << 20  # how far before their loads rows are asked into the L2


class Strides(NamedTuple):
    x: Ints
    branch: Ints | None
    branch_weight: Ints | None
    gate: Ints | None
    scale: Ints | None
    shift: Ints | None
    weight: Ints | None
    bias: Ints | None
    x_out: Ints | None
    h_out: Ints | None


@triton.jit
def add_gated(
    x: tl.tensor, update: tl.tensor, gate: tl.tensor, strides: tl.tuple, at: tl.tuple, columns: tl.tensor,
    mask: tl.tensor, valid: tl.tensor, LIMIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """x + gate * update, for two tiles and a pointer to the gate, kept within LIMIT if there is one."""
    x = x + update if gate is None else tl.fma(load_rows(gate, strides, at, columns, mask, valid), update, x)
    return saturated(x, LIMIT)


@triton.jit
def _moments(h: tl.tensor, mask: tl.tensor, count: tl.tensor, NORM: tl.constexpr) -> tl.tuple:
    """Each row's centre and its sum of squares about that centre."""
    mean = 0.0
    if NORM == "layer":
        mean = tl.sum(h, 1, keep_dims=True) / count
        h = tl.where(mask, h - mean, 0.0)
    return mean, tl.sum(h * h, 1, keep_dims=True)


@triton.jit
def _weighted(
    h: tl.tensor, weight: tl.tensor, strides: tl.tuple, offset: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    if weight is not None:
        factor = load(weight, strides, (), columns, columns < WIDTH)
        h *= factor if offset is None else factor + offset
    return h


@triton.jit
def _residual(
    x: tl.tensor, branch: tl.tensor, branch_weight: tl.tensor, gate: tl.tensor, strides: tl.tuple, at: tl.tuple,
    columns: tl.tensor, mask: tl.tensor, valid: tl.tensor, weight_offset: tl.tensor, eps: tl.tensor,
    NORM: tl.constexpr, LIMIT: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """x + gate * norm(branch), rounded as it is returned, so that the next norm reads what the caller gets."""
    h = load(x, strides.x, at, columns, mask)
    if branch is not None:
        update = load(branch, strides.branch, at, columns, mask)
        if NORM is not None:
            mean, squares = _moments(update, mask, WIDTH, NORM)
            update = tl.where(mask, (update - mean) * tl.rsqrt(squares / WIDTH + eps), 0.0)
        update = _weighted(update, branch_weight, strides.branch_weight, weight_offset, columns, WIDTH)
        h = add_gated(h, update, gate, strides.gate, at, columns, mask, valid, LIMIT)
        h = rounded(h, x.dtype.element_ty)
    return h


@triton.jit(do_not_specialize=["count"])
def adaln_kernel(
    x: tl.tensor, branch: tl.tensor, branch_weight: tl.tensor, gate: tl.tensor, scale: tl.tensor, shift: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, index: tl.tensor, tensor_scale: tl.tensor,
    x_out: tl.tensor, h_out: tl.tensor, scales: tl.tensor,
    strides: tl.tuple, scale_strides: tl.tuple, sizes: tl.tuple, count: tl.tensor, rows: tl.tuple,
    weight_offset: tl.tensor, eps: tl.tensor, BRANCH_NORM: tl.constexpr, NORM: tl.constexpr, LIMIT: tl.constexpr,
    STORE: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr, AHEAD: tl.constexpr,
) -> None:  # fmt: skip
    """x_out = x + gate * branch; h_out = (norm(x_out) * (weight + weight_offset) + bias) * (1 + scale) + shift."""
    strides = strides
    token = token_numbers(tl.program_id(0), count, TOKENS)
    at, live = token_tile(token, count, sizes, TOKENS > 1 or STORE.padded)
    take_turn()
    if AHEAD > 0:
        prefetch_row(x, strides.x, at, sizes, AHEAD, WIDTH, BLOCK)
    at, valid = with_row(index, rows, at, live)
    prefetch_index(index, rows, at, sizes)

    if NORM is not None and WIDTH > BLOCK:
        mean = tl.zeros((TOKENS, 1), tl.float32)
        squares = tl.zeros((TOKENS, 1), tl.float32)
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)[None, :]
            mask = (columns < WIDTH) & live
            added = tl.minimum(WIDTH - start, BLOCK)
            part = _residual(
                x, branch, branch_weight, gate, strides, at, columns, mask, valid, weight_offset, eps,
                BRANCH_NORM, LIMIT, WIDTH,
            )  # fmt: skip
            part_mean, part_squares = _moments(part, mask, added, NORM)
            # Chan's update, which does not lose the variance of a row with a large mean.
            step = (part_mean - mean) * added / (start + added)
            squares += part_squares + (part_mean - mean) * step * start
            mean += step

    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        mask = (columns < WIDTH) & live
        h = _residual(
            x, branch, branch_weight, gate, strides, at, columns, mask, valid, weight_offset, eps,
            BRANCH_NORM, LIMIT, WIDTH,
        )  # fmt: skip
        if x_out is not None:
            store(x_out, strides.x_out, at, columns, mask, h)
        if h_out is not None or scales is not None:
            # Asked for before the sums, whose barriers would otherwise leave their latency bare.
            if scale is not None:
                scale_tile = load_rows(scale, strides.scale, at, columns, mask, valid)
            if shift is not None:
                shift_tile = load_rows(shift, strides.shift, at, columns, mask, valid)
            if NORM is not None:
                if WIDTH <= BLOCK:
                    mean, squares = _moments(h, mask, WIDTH, NORM)
                h = (h - mean) * tl.rsqrt(squares / WIDTH + eps)
            h = _weighted(h, weight, strides.weight, weight_offset, columns, WIDTH)
            if bias is not None:
                h += load(bias, strides.bias, at, columns, columns < WIDTH)
            if scale is not None:
                h = tl.fma(h, scale_tile, h)
            if shift is not None:
                h += shift_tile
            store_result(
                h_out, strides.h_out, scales, scale_strides, tensor_scale, at, token, count, live, start, h,
                x.dtype.element_ty, STORE, WIDTH,
            )  # fmt: skip


def tile_shape(width: int, device: torch.device) -> tuple[int, int, int]:
    """Tokens and columns of a program's tile, and its warps.

    They depend on the width alone, so that sums are taken in the same order whichever stages come before and after.
    No tile is narrower than a format's blocks need.
    """
    block = max(next_power_of_2(width), 128) if width <= MAX_ROW_WIDTH else 8192  # wider rows are read twice
    tokens = max(1, 1024 // block)
    # On an H100, up to 48 elements a thread are fastest. Columns past the width compile away, so they do not count.
    return tokens, block, warps_for(tokens * min(width, block), 48, device)


def plan(
    x: Tensor, branch: Tensor | None, branch_weight: Tensor | None, gate: Tensor | None, scale: Tensor | None,
    shift: Tensor | None, weight: Tensor | None, bias: Tensor | None, index: Tensor | None, tensor_scale: Tensor | None,
    x_out: Tensor | None, h_out: Tensor | None, scales: Tensor | None, segments: Ints | None, branch_norm: str | None,
    saturate: bool, modulates: bool, norm: str | None, weight_offset: float, eps: float, format: str | None,
) -> Kernel:  # fmt: skip
    result = store_for(format, x.device)
    streams = {"x": x, "branch": branch, "x_out": x_out, "h_out": h_out, "scales": None if result.padded else scales}
    tables = {"gate": gate, "scale": scale, "shift": shift}
    sizes, strides, rows = modulated_layout(x.shape, streams, tables, index, segments)
    vectors = {"weight": weight, "bias": bias, "branch_weight": branch_weight}
    strides |= {name: t if t is None else own_strides(t) for name, t in vectors.items()}

    width = x.shape[-1]
    tokens, block, warps = tile_shape(width, x.device)
    # A norm's registers leave room for too few rows in flight to cover the latency of device memory.
    prefetches = norm is not None and tokens == 1 and x.stride(-1) == 1 and launch.nvidia_arch(x.device) > 0
    options = {"num_warps": warps}
    # The fullest tiles just fit, and a register more would keep a quarter of the programs waiting. Others must not be
    # given a limit, which ptxas would use up.
    is_full = min(width, block) > 40 * 32 * warps
    if prefetches and is_full and all(t is None or t.element_size() == 2 for t in (x, *tables.values())):
        options["maxnreg"], result = 128, result._replace(crowded=branch is not None)
    return launcher(
        adaln_kernel, cdiv(covered(result, sizes, width)[0], tokens), x.device, options,
        scale_strides=scale_strides(strides.pop("scales")), strides=Strides(**strides), sizes=conceal(sizes),
        count=math.prod(sizes), rows=rows, weight_offset=float(weight_offset) or None, eps=float(eps),
        BRANCH_NORM=branch_norm, NORM=norm, LIMIT=torch.finfo(x.dtype).max if saturate else None, STORE=result,
        WIDTH=width, TOKENS=tokens, BLOCK=block, AHEAD=AHEAD_BYTES // (width * x.element_size()) if prefetches else 0,
    )  # fmt: skip
