"""The benchmarks of attention, and of the standalone block beside diffusers' block."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import interfuse as fuse
from interfuse.bench.results import EAGER, OURS, Measurement, Result
from interfuse.bench.timing import in_turns, wall_time

BF16 = torch.bfloat16
TURN_SECONDS = 0.1  # long enough for a GPU to reach its power limit


def _compare(result: Result, calls: dict[str, Callable[[], Tensor]], device: torch.device, rounds: int = 4) -> Result:
    """The first call gives the result that the others' errors are measured from."""
    expected, clocks = None, {}
    for name, call in calls.items():
        held = torch.accelerator.memory_allocated(device) if device.type == "cuda" else None
        if held is not None:
            torch.accelerator.reset_peak_memory_stats(device)
        out = call()
        peak = None if held is None else torch.accelerator.max_memory_allocated(device) - held
        expected = out if expected is None else expected
        error = (
            torch.linalg.vector_norm(out - expected, dtype=torch.float32) / expected.norm(dtype=torch.float32)
        ).item()
        result.contenders[name] = Measurement(relative_error=error, peak_bytes=peak)
        del out
        clocks[name] = partial(wall_time, call, device, 1 + int(TURN_SECONDS / wall_time(call, device, repeats=1)), 1)
    for name, seconds in in_turns(clocks, rounds).items():
        result.contenders[name].seconds = seconds
    return result


def _attention(name: str, length: int, heads: int, dim: int, device: torch.device) -> Result:
    q, k, v = torch.randn(3, 1, length, heads, dim, dtype=BF16, device=device)
    precisions = {EAGER: "exact", OURS: "8bit", f"{OURS}, 16bit": "16bit"}
    calls: Any = {label: partial(fuse.attention, q, k, v, precision=own) for label, own in precisions.items()}
    return _compare(Result(name, flops=4 * length**2 * heads * dim), calls, device)


@torch.no_grad()
def _block(name: str, length: int, shrink: int, device: torch.device) -> Result:
    from diffusers.models.transformers.transformer_minimax_h3 import MiniMaxH3TransformerBlock

    sizes = 5376 // shrink, max(1, 56 // shrink), 128, 14336 // shrink, 2688 // shrink
    with device:
        stock = MiniMaxH3TransformerBlock(*sizes, 1e-5, 1e-5).to(BF16)
        x, temb, table = (
            torch.randn(1, length, sizes[0], dtype=BF16),
            torch.randn(2, sizes[4]),
            fuse.RopeTable.build(length, 96),
        )
        rows = torch.randint(6, (length,)).sort().values
    calls: Any = {EAGER: partial(stock, x, temb, rows, (table.cos.repeat(1, 2), table.sin.repeat(1, 2)))}
    for label, format, chunk in (
        (OURS, "fp8", None),
        (f"{OURS}, chunks", "fp8", 8192),
        (f"{OURS}, bf16 chunks", None, 8192),
    ):
        block = fuse.nn.DiTBlock(*sizes, attention="8bit" if format else "16bit", mlp_tokens=chunk, device="meta")
        block.load_state_dict(stock.state_dict(), assign=True)
        calls[label] = partial(block.quantize(format) if format else block, x, temb, rows, table)
    return _compare(Result(name), calls, device, rounds=2)


def attention_job(length: int, heads: int, dim: int, device: torch.device) -> tuple[str, Callable[[], Result]]:
    name = f"attention {length} x {heads} x {dim}"
    return name, partial(_attention, name, length, heads, dim, device)


def block_job(length: int, shrink: int, device: torch.device) -> tuple[str, Callable[[], Result]]:
    name = f"H3 block, {length} tokens"
    return name, partial(_block, name, length, shrink, device)


def jobs(device: torch.device, shrink: int) -> Iterator[tuple[str, Callable[[], Result]]]:
    for length, heads, dim in ((4608, 24, 128), (8448, 24, 128), (16384, 56, 128), (32760, 12, 128), (16384, 32, 64)):
        yield attention_job(length // shrink, heads, dim, device)
    yield from (block_job(length // shrink, shrink, device) for length in (37710, 109062))
