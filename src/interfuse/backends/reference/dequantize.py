"""Expanding a quantized tensor."""

from collections.abc import Sequence
from typing import Any

import torch

from interfuse.backends import Kernel
from interfuse.backends.reference.codes import decode
from interfuse.formats import FORMATS


def plan(*arguments: Any) -> Kernel:
    format, width, dtype = arguments[-3:]
    limit = torch.finfo(dtype).max  # a code may have been rounded up past it

    def kernel(tensors: Sequence[Any], addresses: Sequence[int]) -> None:
        codes, scales, tensor_scale, out = tensors
        out.copy_(decode(codes, scales, tensor_scale, FORMATS[format], width).clamp_(-limit, limit))

    return kernel
