"""Argument checks. They run once per call signature, and torch.compile traces them."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_dtype(name: str, tensor: Tensor | None, allowed: Sequence[torch.dtype] = FLOATS) -> None:
    if tensor is not None and tensor.dtype not in allowed:
        names = ", ".join(str(dtype).removeprefix("torch.") for dtype in allowed)
        raise TypeError(f"{name} must have one of the dtypes {names}, got {tensor.dtype}")


def check_shape(name: str, tensor: Tensor | None, shape: Sequence[int], meaning: str) -> None:
    if tensor is not None and tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {tuple(shape)} ({meaning}), got {tuple(tensor.shape)}")


def broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    spare = len(target) - len(shape)
    return spare >= 0 and all(size == 1 or size == target[spare + axis] for axis, size in enumerate(shape))


def check_choice(name: str, value: object, choices: Sequence[str | None]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_norm_numbers(weight_offset: object, eps: object) -> None:
    for name, value in (("weight_offset", weight_offset), ("eps", eps)):
        if not isinstance(value, (float, int, Real)):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not eps >= 0:  # type: ignore[operator]
        raise ValueError(f"eps must be zero or more, got {eps}")


def check_token_index(name: str, index: Tensor, batch: Sequence[int], length: int) -> None:
    """`batch` is (B,), or () for an input with no batch axis."""
    check_dtype(name, index, INTEGERS)
    if index.dim() == 0 or index.shape[-1] != length or not broadcasts(index.shape[:-1], batch):
        expected = f"({length},)" + (f" or ({batch[0]}, {length})" if batch else "")
        raise ValueError(f"{name} must have one entry per token, shape {expected}, got {tuple(index.shape)}")


def out_pair(out: object) -> tuple[Any, Any]:
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        raise TypeError(f"out must be a pair, each a tensor or None, got {type(out).__name__}")
    return out[0], out[1]
