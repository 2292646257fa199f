"""A matmul that decodes its weight as it reads it."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor

from interfuse.backends import Kernel, decline
from interfuse.backends.layout import as_matrix
from interfuse.backends.scaled import DECODED_FORMATS, MATVEC_TOKENS
from interfuse.backends.triton import linear
from interfuse.backends.triton.matvec import matvec_launcher

_AS_LINEAR = itemgetter(0, 1, 4, 6, 6, 6, 6, 6, 2, 3, 5)  # the operands of `linear`; 6 is one that is absent


def plan(
    x: Tensor, codes: Tensor, scales: Tensor | None, tensor_scale: Tensor | None, bias: Tensor | None, out: Tensor,
    format: str,
) -> Kernel:  # fmt: skip
    tokens, results = as_matrix(x), as_matrix(out)
    if tokens is not None and results is not None and len(tokens) <= MATVEC_TOKENS:
        return matvec_launcher(tokens[:, None], codes[:, None], scales, bias, results[:, None], format)
    if format not in DECODED_FORMATS:
        return decline
    operands: Any = _AS_LINEAR((x, codes, scales, tensor_scale, bias, out, None))
    run = linear.plan(*operands, None, None, False, False, format, x.dtype)  # type: ignore[call-arg]

    def kernel(tensors: Sequence[Any], addresses: Sequence[int]) -> object:
        return run(_AS_LINEAR((*tensors, None)), _AS_LINEAR((*addresses, 0)))

    return kernel
