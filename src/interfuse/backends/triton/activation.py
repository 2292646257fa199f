"""Plain and gated activations."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_cuda

from interfuse.backends import Kernel
from interfuse.backends.layout import Ints
from interfuse.backends.triton.codes import covered, narrowest_tile, scale_strides, store_for, store_result
from interfuse.backends.triton.launch import cdiv, launcher, next_power_of_2, warps_for
from interfuse.backends.triton.tiles import (
    conceal,
    load,
    near_inverse,
    take_turn,
    token_layout,
    token_numbers,
    token_tile,
)


class Strides(NamedTuple):
    x: Ints
    up: Ints | None
    prefix: Ints | None
    out: Ints | None


@triton.jit
def activate(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND is None:
        return x
    elif KIND == "gelu":
        return 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative u.
        return x * near_inverse(1 + tl.exp2(x * (-2.302208198144325 - 0.1029432395800235 * (x * x))))
    elif KIND == "silu":
        return x * near_inverse(1 + tl.exp2(x * -1.4426950408889634))
    else:
        return near_inverse(1 + tl.exp2(x * -1.4426950408889634))


@triton.jit
def _activate_roughly(x: tl.tensor, KIND: tl.constexpr, UNIT: tl.constexpr) -> tl.tensor:
    """To within |x| / 4096, by NVIDIA's tanh, in half the time. x comes multiplied by UNIT."""
    if is_cuda() and (KIND == "silu" or KIND == "gelu_tanh"):
        half = x * (0.5 / UNIT)
        angle = half if KIND == "silu" else half * (1.5957691216057308 + 0.285419265090401 * (half * half))
        return half + half * tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [angle], tl.float32, True, 1)
    else:
        return activate(x, KIND)


@triton.jit
def activate_product(y: tl.tensor, other: tl.tensor, JOB: tl.constexpr) -> tl.tensor:
    """A matmul's activation. If it is gated, `other` holds the same columns of the weight's second half."""
    KIND: tl.constexpr = "silu" if JOB.gated else JOB.kind
    x, up = (other, y) if JOB.gated and JOB.up_first else (y, other)
    x = _activate_roughly(x, KIND, JOB.unit) if JOB.coded else activate(x, KIND)
    return x * up if JOB.gated else x


@triton.jit(do_not_specialize=["count"])
def activation_kernel(
    x: tl.tensor, up: tl.tensor, prefix: tl.tensor, tensor_scale: tl.tensor, out: tl.tensor, scales: tl.tensor,
    strides: tl.tuple, scale_strides: tl.tuple, sizes: tl.tuple, count: tl.tensor,
    KIND: tl.constexpr, STORE: tl.constexpr, PREFIX: tl.constexpr, WIDTH: tl.constexpr,
    TOKENS: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """out = cat(prefix, act(x) * up). The first PREFIX of the WIDTH columns are the prefix."""
    strides = strides
    token = token_numbers(tl.program_id(0) // BLOCKS, count, TOKENS)
    at, live = token_tile(token, count, sizes, TOKENS > 1 or STORE.padded)
    start = 0 if BLOCKS == 1 else (tl.program_id(0) % BLOCKS).to(tl.int64) * BLOCK
    columns = start + tl.arange(0, BLOCK)[None, :]
    mask = (columns >= PREFIX) & (columns < WIDTH) & live
    take_turn()
    y = load(x, strides.x, at, columns - PREFIX, mask)
    factor = 1.0 if up is None else load(up, strides.up, at, columns - PREFIX, mask)
    y = activate(y, KIND) * factor
    if prefix is not None:
        y = tl.where(columns < PREFIX, load(prefix, strides.prefix, at, columns, (columns < PREFIX) & live), y)
    store_result(
        out, strides.out, scales, scale_strides, tensor_scale, at, token, count, live, start, y,
        x.dtype.element_ty, STORE, WIDTH,
    )  # fmt: skip


def tile_shape(width: int, narrowest: int, device: torch.device) -> tuple[int, int, int]:
    """Tokens and columns of a program's tile, and its warps."""
    block = max(min(next_power_of_2(width), 2048), narrowest)
    tokens = max(1, 2048 // block)
    return tokens, block, warps_for(tokens * min(width, block), 16 if narrowest == 1 else 28, device)


def plan(
    x: Tensor, up: Tensor | None, prefix: Tensor | None, tensor_scale: Tensor | None, out: Tensor | None,
    scales: Tensor | None, kind: str | None, format: str | None,
) -> Kernel:  # fmt: skip
    shape = x.shape if up is None else torch.broadcast_tensors(x, up)[0].shape
    ahead = 0 if prefix is None else prefix.shape[-1]
    store, width = store_for(format, x.device), ahead + shape[-1]
    operands = {"x": x, "up": up, "prefix": prefix, "out": out, "scales": None if store.padded else scales}
    sizes, strides = token_layout(shape, operands)
    rows, columns = covered(store, sizes, width)
    tokens, block, warps = tile_shape(width, narrowest_tile(store, width), x.device)
    return launcher(
        activation_kernel, cdiv(rows, tokens) * cdiv(columns, block), x.device, {"num_warps": warps},
        scale_strides=scale_strides(strides.pop("scales")), strides=Strides(**strides), sizes=conceal(sizes),
        count=math.prod(sizes), KIND=kind, STORE=store, PREFIX=ahead, WIDTH=width,
        TOKENS=tokens, BLOCK=block, BLOCKS=cdiv(columns, block),
    )  # fmt: skip
