"""A matmul of plain activations with a quantized weight that is never expanded in memory."""

import torch
import torch.nn.functional as F
from torch import Tensor

from interfuse.backends.layout import for_torchs_matmul
from interfuse.dispatch import Op, Output
from interfuse.formats import FORMATS
from interfuse.ops.checks import check_choice, check_dtype, check_shape
from interfuse.ops.quantized import Quantized, check_storage


def weight_only_linear(x: Tensor, weight: Quantized, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    return _OP.run((x, weight.codes, weight.scales, weight.tensor_scale, bias, out), (weight.format,))[0]


def _composite(
    x: Tensor, codes: Tensor, scales: Tensor | None, tensor_scale: Tensor | None, bias: Tensor | None, out: Tensor,
    format: str,
) -> None:  # fmt: skip
    weight = Quantized(format, (len(codes), x.shape[-1]), x.dtype, codes, scales, tensor_scale).dequantize()
    with torch.autocast(x.device.type, enabled=False):
        out.copy_(F.linear(for_torchs_matmul(x), weight, bias))


def _check(
    x: Tensor, codes: Tensor, scales: Tensor | None, tensor_scale: Tensor | None, bias: Tensor | None, format: str
) -> tuple[Output]:
    check_choice("the format", format, tuple(FORMATS))
    check_dtype("x", x)
    check_dtype("bias", bias, (x.dtype,))
    check_storage("weight", format, (codes.shape[0], x.shape[-1]), codes, scales, tensor_scale)
    check_shape("bias", bias, codes.shape[:1], "one per row of weight")
    return (Output(x, (*x.shape[:-1], codes.shape[0]), ()),)


_OP = Op(
    "weight_only",
    inputs=("x", "weight", "scales", "tensor_scale", "bias"),
    outputs=("out",),
    options="str format",
    check=_check,
    composite=_composite,
)
