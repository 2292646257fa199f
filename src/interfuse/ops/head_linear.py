"""A matmul with a weight for each head."""

import torch
from torch import Tensor

from interfuse.backends.layout import for_torchs_matmul
from interfuse.dispatch import Op, Output
from interfuse.ops.checks import check_dtype, check_shape


def head_linear(x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """From `[T, H, K]` and `[H, N, K]` to `[T, H, N]`."""
    return _OP.run((x, weight, out), ())[0]


def _composite(x: Tensor, weight: Tensor, out: Tensor) -> None:
    torch.bmm(for_torchs_matmul(x).transpose(0, 1), weight.mT, out=out.transpose(0, 1))


def _check(x: Tensor, weight: Tensor) -> tuple[Output]:
    check_dtype("x", x)
    check_dtype("weight", weight, (x.dtype,))
    check_shape("x", x, (x.shape[0], weight.shape[0], weight.shape[2]), "the heads and the width of weight")
    return (Output(x, (*x.shape[:2], weight.shape[1]), ()),)


_OP = Op("head_linear", inputs=("x", "weight"), outputs=("out",), options="", check=_check, composite=_composite)
