"""Expanding a quantized tensor."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from interfuse.backends import Kernel
from interfuse.backends.triton.codes import from_e2m1, from_e4m3, from_e8m0, locate_scales, rotate, scale_strides
from interfuse.backends.triton.launch import cdiv, launcher, next_power_of_2, warps_for
from interfuse.backends.triton.tiles import (
    conceal,
    locate,
    saturated,
    store,
    take_turn,
    token_layout,
    token_numbers,
    token_tile,
)
from interfuse.formats import FORMATS


@triton.jit
def decode_tile(
    codes: tl.tensor, scales: tl.tensor, tensor_scale: tl.tensor, code_strides: tl.tuple, scale_strides: tl.tuple,
    at: tl.tuple, token: tl.tensor, live: tl.tensor, start: tl.tensor, FORMAT: tl.constexpr,
    WIDTH: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """code * (scale * tensor_scale) from column `start` on, rotated back if it was rotated.

    A thread takes eight values, as it does of the 16-bit tensors beside them, or they would meet in shared memory.
    """
    columns = start + tl.max_contiguous(tl.arange(0, BLOCK), 8)[None, :]
    scale = 1.0 if tensor_scale is None else tl.load(tensor_scale)
    GROUP: tl.constexpr = FORMAT.block if FORMAT.block > 0 else BLOCK
    if scales is not None:
        blocks = (start // GROUP if FORMAT.block > 0 else 0) + tl.arange(0, BLOCK // GROUP)[None, :]
        where, exists = locate_scales(scales, scale_strides, at, token, blocks, FORMAT, WIDTH)
        stored = tl.load(where, exists & live, other=0)
        if FORMAT.scale == "e4m3":
            stored = from_e4m3(stored)
        elif FORMAT.scale == "e8m0":
            stored = from_e8m0(stored)
        elif FORMAT.rotation > 0:
            stored *= FORMAT.rotation**-0.5
        scale = (stored * scale)[:, :, None]

    if FORMAT.element == "e2m1":
        pairs = start // 2 + tl.max_contiguous(tl.arange(0, BLOCK // 2), 4)[None, :]
        packed = tl.load(locate(codes, code_strides, at, pairs), (pairs < (WIDTH + 15) // 16 * 8) & live, other=0)
        x = from_e2m1(tl.interleave(packed, packed >> 4))
    else:
        x = tl.load(locate(codes, code_strides, at, columns), (columns < WIDTH) & live, other=0)
        x = from_e4m3(x) if FORMAT.element == "e4m3" else x.to(tl.float32)
    x = tl.reshape(tl.reshape(x, (TOKENS, BLOCK // GROUP, GROUP)) * scale, (TOKENS, BLOCK))
    if FORMAT.rotation > 0:
        x = rotate(x, FORMAT.rotation) * FORMAT.rotation
    return x


@triton.jit(do_not_specialize=["count"])
def dequantize_kernel(
    codes: tl.tensor, scales: tl.tensor, tensor_scale: tl.tensor, out: tl.tensor,
    code_strides: tl.tuple, scale_strides: tl.tuple, out_strides: tl.tuple, sizes: tl.tuple, count: tl.tensor,
    FORMAT: tl.constexpr, LIMIT: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = token_numbers(tl.program_id(0) // BLOCKS, count, TOKENS)
    at, live = token_tile(token, count, sizes, TOKENS > 1)
    start = (tl.program_id(0) % BLOCKS).to(tl.int64) * BLOCK
    columns = start + tl.arange(0, BLOCK)[None, :]
    take_turn()
    x = decode_tile(
        codes, scales, tensor_scale, code_strides, scale_strides, at, token, live, start, FORMAT, WIDTH, TOKENS, BLOCK
    )
    x = saturated(x, LIMIT)  # a code may have been rounded up past it
    store(out, out_strides, at, columns, (columns < WIDTH) & live, x)


def plan(
    codes: Tensor, scales: Tensor | None, tensor_scale: Tensor | None, out: Tensor,
    name: str, width: int, dtype: torch.dtype,
) -> Kernel:  # fmt: skip
    format = FORMATS[name]
    sizes, strides = token_layout(
        out.shape, {"codes": codes, "scales": None if format.swizzled else scales, "out": out}
    )
    count, block = math.prod(sizes), min(max(next_power_of_2(width), format.block), 2048)
    tokens = 2048 // block
    return launcher(
        dequantize_kernel, cdiv(count, tokens) * cdiv(width, block), out.device,
        {"num_warps": warps_for(2048, 16, out.device), "enable_fp_fusion": False},
        code_strides=strides["codes"], scale_strides=scale_strides(strides["scales"]), out_strides=strides["out"],
        sizes=conceal(sizes), count=count, FORMAT=format, LIMIT=torch.finfo(dtype).max, WIDTH=width, TOKENS=tokens,
        BLOCK=block,
    )  # fmt: skip
