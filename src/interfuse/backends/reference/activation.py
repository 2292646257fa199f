"""Plain and gated activations."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from interfuse.backends.reference import planner
from interfuse.backends.reference.codes import encode

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


def activation(
    x: Tensor,
    up: Tensor | None,
    prefix: Tensor | None,
    tensor_scale: Tensor | None,
    kind: str | None,
    format: str | None,
) -> tuple[Tensor, Tensor | None]:
    y = x if kind is None else FUNCTIONS[kind](x.float())
    if up is not None:
        y = y.float() * up.float()
    if prefix is not None:
        y = torch.cat((prefix.float(), y.float()), -1)
    return encode(y, x.dtype, format, tensor_scale)


plan = planner(activation, inputs=4, outputs=2)
