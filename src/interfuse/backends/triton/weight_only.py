"""A matmul that decodes its weight as it reads it."""

from torch import Tensor

from interfuse.backends import Kernel, decline
from interfuse.backends.layout import as_matrix
from interfuse.backends.scaled import MATVEC_TOKENS
from interfuse.backends.triton.matvec import matvec_launcher


def plan(
    x: Tensor, codes: Tensor, scales: Tensor | None, tensor_scale: Tensor | None, bias: Tensor | None, out: Tensor,
    format: str,
) -> Kernel:  # fmt: skip
    tokens, results = as_matrix(x), as_matrix(out)
    if tokens is None or results is None or len(tokens) > MATVEC_TOKENS:
        return decline
    run = matvec_launcher(tokens[:, None], codes[:, None], scales, bias, results[:, None], format)
    return lambda tensors, addresses: run((*tensors, None), (*addresses, 0))
