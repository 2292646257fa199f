"""Rotary tables, as views of whichever form a model keeps them in."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from interfuse.ops.checks import FLOATS, check_choice, check_dtype, check_shape

PAIRINGS = ("interleaved", "half")


class RopeTable:
    """The cosine and sine for each pair of channels. With r/2 pairs, the first r channels of a head turn.

    `cos` and `sin` are views with any strides that broadcast to `[B, S, H, r/2]`. A table with two axes is a cache
    `[P, r/2]`: token s uses row s, or row `positions[s]`. Nothing is copied, and the entries need not have length one.
    """

    __slots__ = ("cos", "operands", "sin")

    def __init__(self, cos: Tensor, sin: Tensor) -> None:
        for name, tensor in (("cos", cos), ("sin", sin)):
            _check_tensor(name, tensor, trailing="r/2")
            check_dtype(name, tensor, (*FLOATS, torch.float64))
        check_shape("sin", sin, cos.shape, "that of cos")
        self.cos, self.sin = cos, sin
        self.operands: tuple[Tensor | None, ...] = (cos, sin, None)  # what the op reads: cos and sin, or matrices

    @classmethod
    def build(cls, length: int, dim: int, theta: float = 1e4, *, device: torch.device | str | None = None) -> RopeTable:
        """The usual fp32 cache: position p turns pair j by `p * theta ** (-2 * j / dim)`."""
        if length < 1 or dim < 2 or dim % 2 or not theta > 0:
            raise ValueError(f"length and theta must be positive and dim even, got {length=}, {dim=}, {theta=}")
        # fp32 angles would be off by 0.004 radians at position 65536, and not every device has fp64.
        frequencies = theta ** -(torch.arange(0, dim, 2, dtype=torch.float64, device="cpu") / dim)
        angles = torch.arange(length, dtype=torch.float64, device="cpu")[:, None] * frequencies
        cache = torch.cat((angles.cos().float(), angles.sin().float()), -1)
        return cls.from_cache(cache.to(torch.get_default_device() if device is None else device))

    @classmethod
    def from_cache(cls, cos_sin: Tensor) -> RopeTable:
        """From `[..., r]`: r/2 cosines, then r/2 sines."""
        half = _half_width("cos_sin", cos_sin)
        return cls(cos_sin[..., :half], cos_sin[..., half:])

    @classmethod
    def from_repeated(cls, cos: Tensor, sin: Tensor, pairing: str = "interleaved") -> RopeTable:
        """From `[..., r]` tables that hold each value twice, once for each channel of a pair."""
        check_choice("pairing", pairing, PAIRINGS)
        half = _half_width("cos", cos)
        _half_width("sin", sin)
        check_shape("sin", sin, cos.shape, "that of cos")
        once = slice(None, None, 2) if pairing == "interleaved" else slice(half)
        return cls(cos[..., once], sin[..., once])

    @classmethod
    def from_complex(cls, table: Tensor) -> RopeTable:
        """From `[..., r/2]` complex numbers, `cos + i sin`."""
        _check_tensor("table", table, trailing="r/2")
        check_dtype("table", table, (torch.complex64, torch.complex128, torch.complex32))
        parts = torch.view_as_real(table.resolve_conj())
        return cls(parts[..., 0], parts[..., 1])

    @classmethod
    def from_matrices(cls, matrices: Tensor) -> RopeTable:
        """From `[..., r/2, 2, 2]`. Each pair is multiplied by its whole matrix, which need not be a rotation."""
        _check_tensor("matrices", matrices, trailing="r/2, 2, 2")
        check_shape("matrices", matrices, (*matrices.shape[:-2], 2, 2), "a 2x2 matrix per pair")
        table = cls(matrices[..., 0, 0], matrices[..., 1, 0])
        table.operands = (None, None, matrices)
        return table

    def narrow(self, start: int, length: int) -> RopeTable:
        """A view for a run of the tokens."""
        axis, matrices = max(self.cos.dim() - 3, 0), self.operands[2]
        if not 0 <= start <= self.cos.shape[axis] - length:
            raise ValueError(f"the table must have at least {start + length} rows, got {self.cos.shape[axis]}")
        if matrices is not None:
            return RopeTable.from_matrices(matrices.narrow(axis, start, length))
        return RopeTable(self.cos.narrow(axis, start, length), self.sin.narrow(axis, start, length))

    def to(self, *args: Any, **kwargs: Any) -> RopeTable:
        """The table on another device or in another dtype, with the arguments of `Tensor.to`."""
        if (matrices := self.operands[2]) is not None:
            return RopeTable.from_matrices(matrices.to(*args, **kwargs))
        return RopeTable(self.cos.to(*args, **kwargs), self.sin.to(*args, **kwargs))

    def __repr__(self) -> str:
        return f"RopeTable(shape={tuple(self.cos.shape)}, dtype={self.cos.dtype}, device={self.cos.device})"


def _check_tensor(name: str, tensor: object, trailing: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dim() - trailing.count(",") not in (2, 3, 4):
        raise ValueError(
            f"{name} must be [P, {trailing}] or broadcast to [B, S, H, {trailing}], got {tuple(tensor.shape)}"
        )


def _half_width(name: str, tensor: Tensor) -> int:
    _check_tensor(name, tensor, trailing="r")
    if tensor.shape[-1] % 2:
        raise ValueError(f"{name} must have an even width, got {tensor.shape[-1]}")
    return tensor.shape[-1] // 2
