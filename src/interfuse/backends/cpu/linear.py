"""A matmul, with its epilogue as further steps."""

from typing import Any

import torch
from torch import Tensor

from interfuse.backends.cpu import activation as activations
from interfuse.backends.cpu import adaln
from interfuse.backends.cpu.matmul import add_matmul, has_plain_rows, torch_is_faster
from interfuse.backends.cpu.program import Program, planner
from interfuse.backends.layout import Ints, as_matrix

SHORTEST_SAMPLE = 16  # tokens that are worth a pass over the weight


def add_product(
    program: Program,
    x: Tensor,
    x_scales: Tensor | None,
    weight: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
) -> bool:
    """For any leading axes. Returns False if torch should do it."""
    matrices: Any = [t if t is None else as_matrix(t) for t in (x, out, x_scales)]
    if all(matrix is not None for matrix in matrices[: 2 if x_scales is None else 3]):
        if not has_plain_rows(weight) or torch_is_faster(program.target, len(matrices[0]), weight, x.dtype):
            return False
        add_matmul(program, matrices[0], weight, matrices[1], bias, matrices[2], scales)
        return True
    return x.shape[-2] >= SHORTEST_SAMPLE and all(
        add_product(
            program, x[sample], x_scales if x_scales is None else x_scales[sample], weight, scales, bias, out[sample]
        )
        for sample in range(len(x))
    )


def add_steps(
    program: Program, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, gate: Tensor | None,
    index: Tensor | None, x_scales: Tensor | None, x_tensor_scale: Tensor | None, weight_scales: Tensor | None,
    weight_tensor_scale: Tensor | None, out: Tensor, out_scales: Tensor | None,
    segments: Ints | None, activation: str | None, up_first: bool, saturate: bool, x_format: str | None,
    format: str | None, store: str | None, dtype: torch.dtype,
) -> object:  # fmt: skip
    if store is not None:
        return NotImplemented
    fits_in_out = activation != "swiglu" and residual is None
    product = out if fits_in_out else program.temporary(*x.shape[:-1], len(weight), dtype=dtype)
    if x.dtype == torch.uint8 or not add_product(program, x, x_scales, weight, weight_scales, bias, product):
        return NotImplemented
    if activation is not None:
        up, kind = None, activation
        if activation == "swiglu":
            kind, (product, up) = "silu", product.chunk(2, -1)[:: -1 if up_first else 1]
        activations.add_steps(program, product, up, None, None, out if residual is None else product, None, kind, None)
    if residual is not None:
        rows: Any = {"index": index, "segments": segments}
        adaln.add_steps(program, residual, product, gate=gate, x_out=out, saturate=saturate, modulates=False, **rows)
    return None


plan = planner(add_steps)
