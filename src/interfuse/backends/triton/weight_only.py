"""A matmul that decodes its weight as it reads it.

The weight is the left operand, which tensor cores take from registers. So few tokens make too few tiles for a GPU, so
the depth is split too, and a second kernel adds the shares in a fixed order.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from interfuse.backends import Kernel, decline
from interfuse.backends.layout import as_matrix
from interfuse.backends.scaled import DECODED_TOKENS, MATVEC_TOKENS
from interfuse.backends.triton import launch
from interfuse.backends.triton.codes import own_scale_strides
from interfuse.backends.triton.dequantize import decode_tile
from interfuse.backends.triton.launch import cdiv, launcher, next_power_of_2
from interfuse.backends.triton.matvec import matvec_launcher
from interfuse.backends.triton.tiles import locate, own_strides, saturated, store, take_turn
from interfuse.formats import FORMATS

ROWS, STEP = tl.constexpr(64), tl.constexpr(128)  # of the weight, in a tile
COLUMNS = tl.constexpr(1024)  # whose shares one program adds


@triton.jit(do_not_specialize=["count", "splits"])
def decoding_linear_kernel(
    x: tl.tensor, weight: tl.tensor, scales: tl.tensor, tensor_scale: tl.tensor, shares: tl.tensor,
    x_strides: tl.tuple, weight_strides: tl.tuple, scale_strides: tl.tuple, count: tl.tensor, width: tl.tensor,
    splits: tl.tensor, FORMAT: tl.constexpr, LIMIT: tl.constexpr, DEPTH: tl.constexpr, TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """shares[token, split] = x[token] @ weight.T over one split of the depth."""
    STEPS: tl.constexpr = (DEPTH + STEP - 1) // STEP
    split, row = tl.program_id(0) % splits, tl.program_id(0) // splits * ROWS + tl.arange(0, ROWS)[:, None]
    token, sums = tl.arange(0, TOKENS), tl.zeros((ROWS, TOKENS), tl.float32)
    take_turn()
    for step in tl.range(split * STEPS // splits, (split + 1) * STEPS // splits, num_stages=STAGES):
        columns = step * STEP + tl.arange(0, STEP)[None, :]
        mask = (token[:, None] < count) & (columns < DEPTH)
        slab = tl.load(locate(x, x_strides, (token[:, None],), columns), mask, other=0)
        rows = decode_tile(
            weight, scales, tensor_scale, weight_strides, scale_strides, (row,), row, row < width, step * STEP,
            FORMAT, DEPTH, ROWS, STEP,
        )  # fmt: skip
        sums = tl.dot(saturated(rows, LIMIT).to(slab.dtype), slab.T, sums)
    where = shares + (token[None, :].to(tl.int64) * splits + split) * width + row
    tl.store(where, sums, (row < width) & (token[None, :] < count))


@triton.jit(do_not_specialize=["splits"])
def shares_kernel(
    shares: tl.tensor, bias: tl.tensor, out: tl.tensor, bias_step: tl.tensor, out_strides: tl.tuple, width: tl.tensor,
    splits: tl.tensor,
) -> None:  # fmt: skip
    across = tl.cdiv(width, COLUMNS)
    token, columns = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    take_turn()
    y = tl.zeros((COLUMNS,), tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        y += tl.load(shares + (token.to(tl.int64) * splits + split) * width + columns, columns < width)
    if bias is not None:
        y += tl.load(bias + columns.to(tl.int64) * bias_step, columns < width).to(tl.float32)
    store(out, out_strides, (token,), columns, columns < width, y)


def plan(
    x: Tensor, codes: Tensor, scales: Tensor | None, tensor_scale: Tensor | None, bias: Tensor | None, out: Tensor,
    format: str,
) -> Kernel:  # fmt: skip
    tokens, results, coding, device = as_matrix(x), as_matrix(out), FORMATS[format], x.device
    if tokens is None or results is None:
        return decline
    (count, depth), width = tokens.shape, len(codes)
    if count <= MATVEC_TOKENS:
        run = matvec_launcher(tokens[:, None], codes[:, None], scales, bias, results[:, None], format)
        return lambda tensors, addresses: run((*tensors, None), (*addresses, 0))
    if count > DECODED_TOKENS or x.element_size() != 2 or coding.rotation:
        return decline

    block, tiles = max(16, next_power_of_2(count)), cdiv(width, ROWS.value)
    resident = launch.processors(device) * min(4, DECODED_TOKENS // block)  # as many as shared memory holds on an H100
    splits = max(1, min(resident // tiles, depth // (2 * STEP.value)))
    stages = 2 if launch.nvidia_arch(device) != 90 else 4 if block == DECODED_TOKENS else 3
    warps = 8 if block >= 64 and launch.target_of(device).startswith("gfx1") else 4  # or RDNA spills its registers
    multiply = launcher(
        decoding_linear_kernel, tiles * splits, device, {"num_warps": warps},
        x_strides=own_strides(tokens), weight_strides=own_strides(codes),
        scale_strides=own_scale_strides(scales, coding),
        count=count, width=width, splits=splits, FORMAT=coding, DEPTH=depth, TOKENS=block, STAGES=stages,
        LIMIT=torch.finfo(x.dtype).max if x.dtype == torch.float16 else None,  # a code may have been rounded up past it
    )  # fmt: skip
    add = launcher(
        shares_kernel, count * cdiv(width, COLUMNS.value), device, {"num_warps": 4},
        bias_step=0 if bias is None else bias.stride(0), out_strides=own_strides(results), width=width, splits=splits,
    )  # fmt: skip

    def kernel(tensors: Sequence[Any], addresses: Sequence[int]) -> None:
        shares = tensors[0].new_empty(count, splits, width, dtype=torch.float32)
        multiply((*tensors[:4], shares), (*addresses[:4], shares.data_ptr()))
        add((shares, *tensors[4:]), (shares.data_ptr(), *addresses[4:]))

    return kernel
