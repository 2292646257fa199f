"""A matmul with a weight for each head."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_cuda

from interfuse.backends import Kernel, decline
from interfuse.backends.triton.launch import cdiv, launcher, next_power_of_2
from interfuse.backends.triton.matvec import matvec_launcher
from interfuse.backends.triton.tiles import locate, own_strides, prefetch, store, take_turn

TOKENS, ROWS = tl.constexpr(64), tl.constexpr(128)
MOST_TOKENS, MOST_DEPTH = 128, 128  # torch's batched matmul is faster for more tokens


@triton.jit(do_not_specialize=["count"])
def head_linear_kernel(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, x_strides: tl.tuple, weight_strides: tl.tuple,
    out_strides: tl.tuple, count: tl.tensor, WIDTH: tl.constexpr, DEPTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """out[token, head] = weight[head] @ x[token, head], with all of the depth in one tile."""
    ACROSS: tl.constexpr = (WIDTH + ROWS - 1) // ROWS
    block, rest = tl.program_id(0) % tl.cdiv(count, TOKENS), tl.program_id(0) // tl.cdiv(count, TOKENS)
    head, row = rest // ACROSS, rest % ACROSS * ROWS + tl.arange(0, ROWS)
    token, depth = block * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, BLOCK)[None, :]
    if is_cuda():  # while the kernel before this one is still running
        lines = tl.arange(0, 2)[None, :] * 64
        prefetch(locate(weight, weight_strides, (head, row[:, None]), lines), (row[:, None] < WIDTH) & (lines < DEPTH))
    take_turn()
    slab = tl.load(locate(x, x_strides, (token, head), depth), (token < count) & (depth < DEPTH), other=0)
    rows = locate(weight, weight_strides, (head, row[:, None]), depth)
    y = tl.dot(slab, tl.load(rows, (row[:, None] < WIDTH) & (depth < DEPTH), other=0).T)
    store(out, out_strides, (token, head), row[None, :], (token < count) & (row[None, :] < WIDTH), y)


def plan(x: Tensor, weight: Tensor, out: Tensor) -> Kernel:
    (count, heads, depth), width = x.shape, out.shape[2]
    if count > MOST_TOKENS or (count > 1 and (depth > MOST_DEPTH or x.element_size() != 2)):
        return decline
    if count > 1:
        return launcher(
            head_linear_kernel, cdiv(count, TOKENS.value) * heads * cdiv(width, ROWS.value), x.device, {"num_warps": 4},
            x_strides=own_strides(x), weight_strides=own_strides(weight), out_strides=own_strides(out), count=count,
            WIDTH=width, DEPTH=depth, BLOCK=max(next_power_of_2(depth), 16),
        )  # fmt: skip
    run = matvec_launcher(x, weight.transpose(0, 1), None, None, out, None)

    def kernel(tensors: Sequence[Any], addresses: Sequence[int]) -> object:
        return run((*tensors[:2], None, None, None, tensors[2], None), (*addresses[:2], 0, 0, 0, addresses[2], 0))

    return kernel
