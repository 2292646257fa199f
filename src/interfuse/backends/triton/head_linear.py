"""A matmul with a weight for each head."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from interfuse.backends import Kernel, decline
from interfuse.backends.triton.matvec import matvec_launcher


def plan(x: Tensor, weight: Tensor, out: Tensor) -> Kernel:
    if len(x) > 1:
        return decline
    run = matvec_launcher(x, weight.transpose(0, 1), None, None, out, None)

    def kernel(tensors: Sequence[Any], addresses: Sequence[int]) -> object:
        return run((*tensors[:2], None, None, None, tensors[2], None), (*addresses[:2], 0, 0, 0, addresses[2], 0))

    return kernel
