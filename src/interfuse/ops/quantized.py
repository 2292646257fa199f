"""Quantized tensors, and the `quantize=` stage that several ops end with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from interfuse.dispatch import Op, Output
from interfuse.formats import COARSE, FORMATS, MAX_ROW_WIDTH, SMALLEST_SCALE, STORES, format_of, parts
from interfuse.ops.checks import FLOATS, check_choice, check_dtype, check_shape

_NAMES, _STORES = tuple(FORMATS), tuple(STORES)
_CHOICES = (*_NAMES, COARSE)  # of `quantize=`


@dataclass(eq=False, repr=False)
class Quantized:
    """Plain tensors that stand for one of `shape` and `dtype`. docs/quantization.md gives each format's layout."""

    format: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    codes: Tensor
    scales: Tensor | None = None
    tensor_scale: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in (self.codes, self.scales, self.tensor_scale) if t is not None)

    @property
    def data(self) -> NoReturn:
        """Reached by code that would merge a LoRA into a layer's weight, or stack it with another's."""
        raise RuntimeError(
            f"a weight in {self.format} cannot be edited; merge LoRAs and fuse projections before quantizing"
        )

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values, computed in fp32 and rounded once to `dtype`, by default the one they came from."""
        options = self.format, self.shape[-1], dtype or self.dtype
        return _DEQUANTIZE.run((self.codes, self.scales, self.tensor_scale, None), options)[0]

    def to(self, device: torch.device | str) -> Quantized:
        scales, tensor_scale = (t if t is None else t.to(device) for t in (self.scales, self.tensor_scale))
        return replace(self, codes=self.codes.to(device), scales=scales, tensor_scale=tensor_scale)

    def narrow(self, axis: int, start: int, length: int) -> Quantized:
        """A view of some tokens, or of whole blocks of columns. Swizzled scales have no such view."""
        format, last = FORMATS[self.format], len(self.shape) - 1
        step = format.block if axis == last else 1
        if format.swizzled or not 0 <= axis <= last or step == 0 or start % step or length % step:
            raise ValueError(
                f"cannot narrow axis {axis} of {self}: only tokens or whole blocks, and no swizzled format"
            )
        codes = self.codes.narrow(axis, start, length)
        scales = None if self.scales is None else self.scales.narrow(axis, start // step, length // step)
        return Quantized(self.format, tuple(codes.shape), self.dtype, codes, scales, self.tensor_scale)

    def select(self, sample: int) -> Quantized:
        """A view of one index of the first axis."""
        part = self.narrow(0, sample, 1)
        return replace(
            part, shape=part.shape[1:], codes=part.codes[0], scales=None if part.scales is None else part.scales[0]
        )

    @staticmethod
    def empty(format: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Quantized:
        """Room for ops to write into, through `out=`. It has no tensor scale."""
        check_choice("format", format, _NAMES)
        codes, scales = (
            p and torch.empty(p.shape, dtype=p.dtype, device=device) for p in parts(FORMATS[format], shape)
        )
        return Quantized(format, tuple(shape), dtype, codes, scales)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"Quantized({self.format!r}, shape={self.shape}, dtype={self.dtype}, device={self.device})"


def check_storage(
    name: str, format: str, shape: Sequence[int], codes: Tensor, scales: Tensor | None, tensor_scale: Tensor | None
) -> None:
    """That the parts of a quantized tensor are what its format and shape call for."""
    check_choice("the format", format, _NAMES)
    _check_format(format, shape, tensor_scale)
    for label, tensor, part in zip(("codes", "scales"), (codes, scales), parts(FORMATS[format], shape), strict=True):
        if (tensor is None) != (part is None):
            raise ValueError(f"{name} must {'not ' * (part is None)}have {label} in {format}")
        if tensor is not None and part is not None:
            check_dtype(f"the {label} of {name}", tensor, (part.dtype,))
            check_shape(f"the {label} of {name}", tensor, part.shape, f"for {format}")
    if scales is not None and FORMATS[format].swizzled and not scales.is_contiguous():
        raise ValueError(f"the swizzled scales of {name} must be contiguous, got strides {scales.stride()}")


def _check_format(name: str, shape: Sequence[int], tensor_scale: Tensor | None) -> None:
    format = STORES[name]
    # Not a comparison of booleans, which torch.compile cannot trace with dynamic floats.
    if (tensor_scale is None) if format.tensor_range else (tensor_scale is not None):
        raise ValueError(f"{name} {'needs a' if format.tensor_range else 'has no'} tensor_scale")
    check_dtype("tensor_scale", tensor_scale, (torch.float32,))
    check_shape("tensor_scale", tensor_scale, (), "a scalar")
    if shape[-1] == 0 or shape[-1] % max(format.rotation, 1):
        raise ValueError(f"{name} needs a width that is a positive multiple of {format.rotation or 1}, got {shape[-1]}")


def stored_outputs(
    like: Tensor, shape: Sequence[int], replaces: tuple[str, ...], format: str | None, tensor_scale: Tensor | None
) -> tuple[Output | None, Output | None]:
    """For an op's check: the result and nothing, or its codes and scales."""
    if format is None:
        if tensor_scale is not None:
            raise ValueError("tensor_scale was given, but quantize is None")
        return Output(like, shape, replaces), None
    check_choice("the store", format, _STORES)
    _check_format(format, shape, tensor_scale)
    if STORES[format].per_row and shape[-1] > MAX_ROW_WIDTH:
        raise ValueError(f"a scale can be found for rows up to {MAX_ROW_WIDTH} wide, got {shape[-1]}")
    codes, scales = parts(STORES[format], shape)
    return (
        None if codes is None else Output(like, codes.shape, (), codes.dtype),
        None if scales is None else Output(like, scales.shape, (), scales.dtype, STORES[format].swizzled),
    )


def needs_first_pass(format: Any, tensor_scale: Tensor | None) -> bool:
    """Whether a tensor scale has to be found."""
    check_choice("quantize", format, _CHOICES)
    return tensor_scale is None and STORES[format].tensor_range > 0  # Dynamo cannot take a float's bool()


def scale_from(row_max: Tensor, format: str) -> Tensor:
    peak = row_max.amax() if row_max.numel() else row_max.new_zeros(())
    return (peak * (1 / FORMATS[format].tensor_range)).clamp_(min=SMALLEST_SCALE)


def out_parts(out: Any, format: str) -> tuple[Tensor | None, Tensor | None]:
    if out is None:
        return None, None
    if not isinstance(out, Quantized) or out.format != format_of(format):
        raise TypeError(f"with quantize={format!r}, out must be a Quantized in that format, got {out!r:.60}")
    return out.codes, out.scales


def _check_dequantize(
    codes: Tensor, scales: Tensor | None, tensor_scale: Tensor | None, format: str, width: int, dtype: torch.dtype
) -> tuple[Output]:
    if dtype not in FLOATS:
        raise TypeError(f"dtype must be bfloat16, float16 or float32, got {dtype}")
    shape = (*codes.shape[:-1], width)
    check_storage("the tensor", format, shape, codes, scales, tensor_scale)
    return (Output(codes, shape, (), dtype),)


_DEQUANTIZE = Op(
    "dequantize",
    inputs=("codes", "scales", "tensor_scale"),
    outputs=("out",),
    options="str format, SymInt width, ScalarType dtype",
    check=_check_dequantize,
)
