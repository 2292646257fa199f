"""A matmul of so few tokens that it only has to read its weight fast. A quantized weight is decoded as it is read."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_cuda

from interfuse.backends import Kernel
from interfuse.backends.triton.codes import own_scale_strides
from interfuse.backends.triton.dequantize import decode_tile
from interfuse.backends.triton.launch import cdiv, launcher, next_power_of_2, warps_for
from interfuse.backends.triton.tiles import load, locate, own_strides, prefetch, store, take_turn
from interfuse.formats import FORMATS

EARLY_LINES = tl.constexpr(32)  # of each row, asked for while the kernel before this one is still running


@triton.jit(do_not_specialize=["count", "width"])
def matvec_kernel(
    x: tl.tensor, weight: tl.tensor, scales: tl.tensor, tensor_scale: tl.tensor, bias: tl.tensor, out: tl.tensor,
    x_scales: tl.tensor, x_strides: tl.tuple, weight_strides: tl.tuple, scale_strides: tl.tuple, bias_step: tl.tensor,
    out_strides: tl.tuple, x_scale_strides: tl.tuple, count: tl.tensor, width: tl.tensor,
    FORMAT: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """out[token, head] = weight[:, head] @ x[token, head] + bias. Neighbouring programs read the same rows."""
    across = tl.cdiv(width, ROWS)
    token, rest = tl.program_id(0) % count, tl.program_id(0) // count
    head, row = rest // across, rest % across * ROWS + tl.arange(0, ROWS)[:, None]
    if is_cuda():  # the L2 is coherent, so this is safe even if that kernel writes the weight
        STORED: tl.constexpr = DEPTH // 2 if FORMAT is not None and FORMAT.element == "e2m1" else DEPTH
        lines = tl.arange(0, EARLY_LINES)[None, :] * (1024 // weight.dtype.element_ty.primitive_bitwidth)
        prefetch(locate(weight, weight_strides, (row, head), lines), (row < width) & (lines < STORED))
    take_turn()

    UNROLL: tl.constexpr = min((DEPTH + BLOCK - 1) // BLOCK, 8 if FORMAT is None else 2)
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in tl.range(0, DEPTH, BLOCK, loop_unroll_factor=UNROLL):
        columns = start + tl.arange(0, BLOCK)[None, :]
        if FORMAT is None:
            rows = load(weight, weight_strides, (row, head), columns, (row < width) & (columns < DEPTH))
        else:
            rows = decode_tile(
                weight, scales, tensor_scale, weight_strides, scale_strides, (row, head), row, row < width, start,
                FORMAT, DEPTH, ROWS, BLOCK,
            )  # fmt: skip
        if x_scales is None:
            sums += rows * load(x, x_strides, (token, head), columns, columns < DEPTH)
        else:
            sums += rows * decode_tile(
                x, x_scales, None, x_strides, x_scale_strides, (token, head), token, True, start,
                FORMAT, DEPTH, 1, BLOCK,
            )  # fmt: skip
    y = tl.sum(sums, 1, keep_dims=True)
    if bias is not None:
        y += tl.load(bias + row * bias_step, row < width).to(tl.float32)
    store(out, out_strides, (token, head), row, row < width, y)


def matvec_launcher(
    x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None, out: Tensor, format: str | None,
    x_scales: Tensor | None = None,
) -> Kernel:  # fmt: skip
    """For x `[T, H, K]`, a weight or its codes `[N, H, K]`, and out `[T, H, N]`. With scales, x is codes too."""
    (count, heads, depth), width = x.shape, out.shape[-1]
    coding = None if format is None else FORMATS[format]
    block = min(max(next_power_of_2(depth), 128), 1024)
    tile = 8192 if block == 128 else 4096
    rows = tile // block
    return launcher(
        matvec_kernel, count * heads * cdiv(width, rows), x.device, {"num_warps": warps_for(tile, 32, x.device)},
        x_strides=own_strides(x), weight_strides=own_strides(weight), scale_strides=own_scale_strides(scales, coding),
        bias_step=0 if bias is None else bias.stride(0), out_strides=own_strides(out),
        x_scale_strides=own_scale_strides(x_scales, coding), count=count, width=width, FORMAT=coding, DEPTH=depth,
        ROWS=rows, BLOCK=block,
    )  # fmt: skip
