"""Choosing the instruction set. One that has not run on real hardware must first get some sums right."""

import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from interfuse.backends.cpu import adaln
from interfuse.backends.cpu.matmul import add_matmul
from interfuse.backends.cpu.program import planner
from interfuse.backends.cpu.targets import Target, supported


def _run(add_steps: Callable[..., object], target: Target, *tensors: Any) -> None:
    planner(add_steps)(*tensors, target=target)(tensors, [0 if t is None else t.data_ptr() for t in tensors])


def _trials(target: Target) -> Iterator[tuple[Tensor, Tensor]]:
    """Results of the code that differs between targets, each with PyTorch's."""
    generator, scales = torch.Generator().manual_seed(0), torch.ones(40, 1, dtype=torch.float32)
    x, weight = torch.randint(-128, 128, (2, 50, 128), generator=generator)
    for tokens, x_type, weight_type in (
        (3, torch.bfloat16, torch.bfloat16),
        (50, torch.bfloat16, torch.bfloat16),
        (3, torch.int8, torch.int8),
        (50, torch.int8, torch.int8),
        (3, torch.float16, torch.float8_e4m3fn),
    ):
        left, right, out = x[:tokens].to(x_type), weight[:40].to(weight_type), scales.new_empty(tokens, 40)
        codes = right.view(torch.uint8) if weight_type == torch.float8_e4m3fn else right
        _run(add_matmul, target, left, codes, out, None, None, scales)
        yield out, left.double() @ right.double().T

    rows, out = x.bfloat16(), torch.empty_like(x, dtype=torch.float32)
    _run(lambda program, x, out: adaln.add_steps(program, x, h_out=out, norm="layer"), target, rows, out)
    yield out, F.layer_norm(rows.double(), (128,), eps=0)


def is_right(target: Target) -> bool:
    return all((ours - exact).abs().max() <= 1e-5 * exact.abs().max() for ours, exact in _trials(target))


def best_target() -> Target | None:
    for target in supported():
        with ThreadPoolExecutor(1) as fresh:  # on which none of the caller's torch modes is active
            if target.is_proven or fresh.submit(is_right, target).result():
                return target
        warnings.warn(f"interfuse's {target.name} kernels failed their self-check and are not used", stacklevel=2)
    return None
