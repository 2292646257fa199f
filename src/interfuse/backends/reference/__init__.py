"""Plain PyTorch: the specification of every op, and the back end for any device that has no other."""

from collections.abc import Callable

import torch
from torch import Tensor

from interfuse.backends import Kernel


def why_unavailable(device: torch.device) -> None:
    return None


def planner(compute: Callable[..., tuple[Tensor | None, ...]], inputs: int, outputs: int) -> Callable[..., Kernel]:
    """Make a `plan` of `compute(*inputs, *options)`. Its results are all found before any is stored and rounded."""

    def plan(*arguments: object) -> Kernel:
        options = arguments[inputs + outputs :]

        def kernel(tensors: list[Tensor], addresses: list[int]) -> None:
            for out, result in zip(tensors[inputs:], compute(*tensors[:inputs], *options), strict=True):
                if out is not None and result is not None:
                    out.copy_(result)

        return kernel  # type: ignore[return-value]

    return plan
