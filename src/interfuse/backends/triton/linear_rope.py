"""The projection of q, k and v with their norms and RoPE inside Hopper's matmul, each half of whose tiles is a head.

Every tile reads its tokens' rows of the table, so a small kernel first packs them in fp16, which is ample for 8 bits.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from interfuse.backends import Kernel, decline
from interfuse.backends.layout import table_view
from interfuse.backends.triton import linear
from interfuse.backends.triton.launch import cdiv, launcher, run_on
from interfuse.backends.triton.linear_tiles import HOPPER
from interfuse.backends.triton.tiles import conceal, load, own_strides, take_turn, token_numbers, token_tile

HEAD, TOKENS = tl.constexpr(HOPPER.half), tl.constexpr(8)


@triton.jit(do_not_specialize=["count"])
def pack_kernel(
    cos: tl.tensor, sin: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, table: tl.tensor, norms: tl.tensor,
    strides: tl.tuple, sizes: tl.tuple, count: tl.tensor, weight_offset: tl.tensor,
) -> None:  # fmt: skip
    strides = strides
    token = token_numbers(tl.program_id(0), count, TOKENS)
    at, live = token_tile(token, count, sizes, True)
    column, pair = tl.arange(0, HEAD), tl.arange(0, HEAD // 2)[None, :]
    take_turn()
    turns = tl.interleave(load(cos, strides[0], at, pair, live), load(sin, strides[1], at, pair, live))
    turns = turns.to(tl.float16).to(table.dtype.element_ty, bitcast=True)
    tl.store(table + token.to(tl.int64) * HEAD + column[None, :], turns, live)
    if tl.program_id(0) == 0:
        tl.store(norms + column, load(q_weight, strides[2], (), column, True) + weight_offset)
        tl.store(norms + HEAD + column, load(k_weight, strides[3], (), column, True) + weight_offset)


def plan(
    x: Tensor, weight: Tensor, bias: Tensor | None, x_scales: Tensor | None, x_tensor_scale: Tensor | None,
    weight_scales: Tensor | None, weight_tensor_scale: Tensor | None, cos: Tensor | None, sin: Any, q_weight: Tensor,
    k_weight: Tensor, out: Tensor, q_heads: int, k_heads: int, weight_offset: float, eps: float, x_format: str,
    format: str, dtype: torch.dtype,
) -> Kernel:  # fmt: skip
    if cos is None or len(q_weight) != HEAD.value or (q_heads + k_heads) % 2:
        return decline
    heads, count = linear.Heads(q_heads * HEAD.value, (q_heads + k_heads) * HEAD.value, float(eps)), out[..., 0].numel()
    scales = x_scales, x_tensor_scale, weight_scales, weight_tensor_scale
    multiply = linear.plan(
        x, weight, bias, None, None, None, *scales, out, None, None, None, False, False, x_format, format, None, dtype,
        heads,
    )  # fmt: skip
    if multiply is decline or table_view(cos).shape[2:] != (1, HEAD.value // 2):
        return decline
    pack = launcher(
        pack_kernel, cdiv(count, TOKENS.value), x.device, {"num_warps": 4},
        strides=tuple(map(own_strides, (table_view(cos)[:, :, 0], table_view(sin)[:, :, 0], q_weight, k_weight))),
        sizes=conceal(out.shape[:2]), count=count, weight_offset=float(weight_offset),
    )  # fmt: skip

    def kernel(tensors: Sequence[Any], addresses: Sequence[int]) -> object:
        x, weight, bias, *scales, cos, sin, q_weight, k_weight, out = tensors
        table = out.new_empty(count, HEAD.value)  # it arrives in the buffers of out, and so passes for that dtype
        norms = x.new_empty(2 * HEAD.value, dtype=torch.float32)
        run_on(pack, cos, sin, q_weight, k_weight, table, norms)
        return run_on(multiply, x, weight, bias, None, None, None, *scales, out, None, table, norms)

    return kernel
