"""Addressing, loading and storing tiles: the parts that every kernel shares.

An operand is a pointer and a tuple of strides. The last stride steps along a row, in elements, so Triton sees when it
is 1. The others are in bytes, so Triton's test for multiples of 16 tells whether rows can move 16 bytes at a time.

A kernel first assigns each nested tuple of strides to itself, or Triton 3.6 loses its 1s at the next `if` or loop.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq, is_cuda

from interfuse.backends.layout import Ints, broadcast_strides, merge_axes

Operands = Mapping[str, Tensor | None]


def operand_strides(tensor: Tensor, strides: Ints) -> Ints:
    """Strides in elements, as the kernels take them."""
    return *(stride * tensor.element_size() for stride in strides[:-1]), strides[-1]


def own_strides(tensor: Tensor) -> Ints:
    return operand_strides(tensor, broadcast_strides(tensor, tensor.dim()))


def element_type(dtype: torch.dtype) -> Any:
    return getattr(tl, str(dtype).removeprefix("torch."))


def token_layout(shape: Ints, operands: Operands) -> tuple[Ints, dict[str, Any]]:
    """The fewest token axes that describe operands broadcast to `shape`, and each one's strides along them."""
    present = {name: tensor for name, tensor in operands.items() if tensor is not None}
    strides = [broadcast_strides(tensor, len(shape)) for tensor in present.values()]
    sizes, merged = merge_axes(shape[:-1], strides)
    layout: dict[str, Any] = dict.fromkeys(operands)
    for (name, tensor), own, outer in zip(present.items(), strides, merged, strict=True):
        layout[name] = operand_strides(tensor, outer + own[-1:])
    return sizes, layout


def conceal(values: Iterable[int]) -> Ints:
    """Hide lengths from Triton, which compiles anew for each 1 or multiple of 16 in a tuple, whatever it is told."""
    return tuple(2 * value + 3 for value in values)


@triton.jit
def take_turn() -> None:
    """Every kernel calls this before it touches memory, since from Hopper on it is launched while the last one ends."""
    if cuda_capability_geq(9):
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def reveal(concealed: tl.tensor) -> tl.tensor:
    return (concealed >> 1) - 1


@triton.jit
def token_numbers(block: tl.tensor, count: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """A block's tokens, counted through all samples: a scalar or [TOKENS, 1], as wide as `count` needs."""
    token = block.to(count.dtype) * TOKENS
    if TOKENS > 1:
        token += tl.arange(0, TOKENS)[:, None]
    return token


@triton.jit
def token_tile(token: tl.tensor, count: tl.tensor, sizes: tl.tuple, MAY_OVERRUN: tl.constexpr) -> tl.tuple:
    """The coordinates of some tokens, and which of them exist."""
    live = token < count if MAY_OVERRUN else True
    coordinates = ()  # type: tl.tuple
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        size = reveal(sizes[axis])
        coordinates = (token % size,) + coordinates
        token = token // size
    return (token,) + coordinates, live


@triton.jit
def locate(pointer: tl.tensor, strides: tl.tuple, coordinates: tl.tuple, columns: tl.tensor) -> tl.tensor:
    """Pointers to a tile, with 64-bit offsets. An operand uses as many leading coordinates as it has strides for."""
    row = pointer.to(tl.pointer_type(tl.int8))
    for axis in tl.static_range(len(strides) - 1):
        row = row + tl.cast(coordinates[axis], tl.int64) * strides[axis]
    return tl.cast(row, pointer.dtype) + columns.to(tl.int64) * strides[len(strides) - 1]


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """To fp32. For bf16 on NVIDIA, Triton's own code takes half as many instructions again."""
    if x.dtype == tl.bfloat16 and is_cuda():
        return tl.inline_asm_elementwise(
            "{ .reg .b32 t; mov.b32 t, $2; shl.b32 $0, t, 16; and.b32 $1, t, 0xffff0000; }",
            "=r,=r,r", [x], tl.float32, is_pure=True, pack=2,
        )  # fmt: skip
    else:
        return x.to(tl.float32)


@triton.jit
def rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The fp32 values that storing in DTYPE would leave. NVIDIA's cast of a pair is far faster than that of one."""
    if tl.bfloat16 == DTYPE and is_cuda():
        pairs = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.bfloat16, True, pack=2)
        return widen(pairs)
    else:
        return x.to(DTYPE).to(tl.float32)


@triton.jit
def saturated(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Within LIMIT, if there is one. NaN stays."""
    return x if LIMIT is None else tl.clamp(x, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def near_inverse(x: tl.tensor) -> tl.tensor:
    """1 / x to within its last bit, or 0 past 2**126. On NVIDIA it is one instruction, where a division is five."""
    if is_cuda():
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)
    else:
        return 1 / x


@triton.jit
def load(
    pointer: tl.tensor, strides: tl.tuple, coordinates: tl.tuple, columns: tl.tensor, mask: tl.tensor,
    other: tl.tensor = 0.0,
) -> tl.tensor:  # fmt: skip
    """A tile in fp32, with `other` where it is masked."""
    return widen(tl.load(locate(pointer, strides, coordinates, columns), mask, other))


@triton.jit
def store(
    pointer: tl.tensor, strides: tl.tuple, coordinates: tl.tuple, columns: tl.tensor, mask: tl.tensor, tile: tl.tensor
) -> None:
    """Round a tile, once, and write it."""
    tl.store(locate(pointer, strides, coordinates, columns), tile.to(pointer.dtype.element_ty), mask)


@triton.jit
def prefetch(pointers: tl.tensor, wanted: tl.tensor) -> None:
    """Ask an NVIDIA GPU's L2 for some lines."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; }", "=r,l,r",
        [pointers.to(tl.int64), wanted.to(tl.int32)], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def prefetch_row(
    pointer: tl.tensor, strides: tl.tuple, at: tl.tuple, sizes: tl.tuple, AHEAD: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Ask for the row that a program AHEAD tokens later will load."""
    LAST: tl.constexpr = len(sizes) - 1
    LINE: tl.constexpr = 1024 // pointer.dtype.element_ty.primitive_bitwidth
    later = at[:LAST] + (at[LAST] + AHEAD,)
    columns = tl.arange(0, BLOCK // LINE) * LINE
    prefetch(locate(pointer, strides, later, columns), (columns < WIDTH) & (later[LAST] < reveal(sizes[LAST])))
