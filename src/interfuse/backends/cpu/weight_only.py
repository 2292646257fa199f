"""A matmul that decodes its weight as it reads it."""

from torch import Tensor

from interfuse.backends.cpu.linear import add_product
from interfuse.backends.cpu.program import Program, planner
from interfuse.backends.scaled import DECODED_FORMATS


def add_steps(
    program: Program, x: Tensor, codes: Tensor, scales: Tensor | None, tensor_scale: Tensor | None,
    bias: Tensor | None, out: Tensor, format: str,
) -> object:  # fmt: skip
    if format not in DECODED_FORMATS:
        return NotImplemented
    return add_product(program, x, None, codes, tensor_scale if scales is None else scales, bias, out) or NotImplemented


plan = planner(add_steps)
