"""Plain and gated activations."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from interfuse.backends.reference import planner

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


def activation(x: Tensor, up: Tensor | None, kind: str) -> tuple[Tensor]:
    y = FUNCTIONS[kind](x.float())
    return (y if up is None else y * up.float(),)


plan = planner(activation, inputs=2, outputs=1)
