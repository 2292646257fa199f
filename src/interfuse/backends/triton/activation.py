"""Plain and gated activations."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from interfuse.backends import Kernel
from interfuse.backends.layout import Ints
from interfuse.backends.triton.launch import cdiv, launcher, next_power_of_2, warps_for
from interfuse.backends.triton.tiles import conceal, load, store, token_layout, token_tile


class Strides(NamedTuple):
    x: Ints
    up: Ints | None
    out: Ints


@triton.jit
def activate(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "gelu":
        return 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative u.
        return x / (1 + tl.exp2(x * (-2.302208198144325 - 0.1029432395800235 * x * x)))
    elif KIND == "silu":
        return x / (1 + tl.exp(-x))
    else:
        return 1 / (1 + tl.exp(-x))


@triton.jit(do_not_specialize=["count"])
def activation_kernel(
    x: tl.tensor, up: tl.tensor, out: tl.tensor, strides: tl.tuple, sizes: tl.tuple, count: tl.tensor,
    KIND: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """out = act(x) * up."""
    strides = strides
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    at, live = token_tile(tl.program_id(0) // BLOCKS, count, sizes, TOKENS)
    columns = (tl.program_id(0) % BLOCKS).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (columns < WIDTH) & live
    y = load(x, strides.x, at, columns, mask)
    factor = 1.0 if up is None else load(up, strides.up, at, columns, mask)
    store(out, strides.out, at, columns, mask, activate(y, KIND) * factor)


def tile_shape(width: int, device: torch.device) -> tuple[int, int, int]:
    """Tokens and columns of a program's tile, and its warps."""
    block = min(next_power_of_2(width), 2048)
    tokens = 2048 // block
    return tokens, block, warps_for(tokens * block, 8, device)


def plan(x: Tensor, up: Tensor | None, out: Tensor, kind: str) -> Kernel:
    sizes, strides = token_layout(out.shape, {"x": x, "up": up, "out": out})
    width, count = out.shape[-1], math.prod(sizes)
    tokens, block, warps = tile_shape(width, x.device)
    return launcher(
        activation_kernel, cdiv(count, tokens) * cdiv(width, block), x.device, {"num_warps": warps},
        strides=Strides(**strides), sizes=conceal(sizes), count=count,
        KIND=kind, WIDTH=width, TOKENS=tokens, BLOCK=block,
    )  # fmt: skip
