"""The MLA projection: the other ops' kernels as steps of one parallel region."""

from typing import Any

import torch
from torch import Tensor

from interfuse.backends import scaled
from interfuse.backends.cpu import activation, adaln, rope
from interfuse.backends.cpu.matmul import add_matmul, has_plain_rows, token_runs, torch_is_faster
from interfuse.backends.cpu.program import Program, planner


@planner
def plan(
    program: Program, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, q_a: Tensor, kv_a: Tensor | None,
    q_b: Tensor, w_kc: Tensor, q_norm: Tensor, kv_norm: Tensor, q_a_scales: Any, kv_a_scales: Any, q_b_scales: Any,
    q: Tensor, k: Tensor, format: str | None, eps: float,
) -> object:  # fmt: skip
    (heads, rank, plain), rotary = w_kc.shape, 2 * cos.shape[1]
    first = [(q_a, q_a_scales)] + ([] if kv_a is None else [(kv_a, kv_a_scales)])
    if not all(has_plain_rows(weight) for weight in (q_a, kv_a, q_b, w_kc) if weight is not None):
        return NotImplemented
    if format != "int8" and torch_is_faster(program.target, len(x), q_a, x.dtype):
        return NotImplemented

    def project(tokens: Tensor, weights: list[tuple[Tensor, Any]]) -> Tensor:
        token_scales = None
        if format == "int8" and scaled.multiplies_natively(format, 0, tokens.shape[1], x.dtype, torch.device("cpu")):
            codes, token_scales = program.temporary(*tokens.shape, dtype=torch.int8), program.temporary(len(tokens), 1)
            activation.add_steps(program, tokens, None, None, None, codes, token_scales, None, format)
            tokens = codes
        widths = [len(weight) for weight, _ in weights]
        product = program.temporary(len(tokens), sum(widths), dtype=x.dtype)
        for (weight, scales), part in zip(weights, product.split(widths, 1), strict=True):
            add_matmul(program, tokens, weight, part, None, token_scales, scales)
        return product

    for run in token_runs(len(x)):  # so that what one step writes is still cached for the next
        with program.scope():
            q_latent, kv_latent, k_rotary = project(x[run], first).split([len(q_norm), rank, rotary], 1)
            adaln.add_steps(program, q_latent, weight=q_norm, h_out=q_latent, norm="rms", eps=eps)
            adaln.add_steps(program, kv_latent, weight=kv_norm, h_out=k[run, 0, :rank], norm="rms", eps=eps)
            q_heads = project(q_latent, [(q_b, q_b_scales)]).view(-1, heads, plain + rotary)
            rope.add_steps(
                program, q_heads[None, :, :, plain:], k_rotary[None, :, None], cos, sin, None, positions[run],
                None, None, q[None, run, :, rank:], k[None, run, :, rank:], "interleaved", None, 0.0, 0.0,
            )  # fmt: skip
            add_matmul(program, q_heads[..., :plain].transpose(0, 1), w_kc, q[run, :, :rank].transpose(0, 1))
    return None
