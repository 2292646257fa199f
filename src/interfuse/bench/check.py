"""Every kernel against the reference, on this machine."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import interfuse as fuse
from interfuse.bench.formulas import as_list
from interfuse.formats import COARSE
from interfuse.ops.attention import at_any_size
from interfuse.ops.linear_rope import linear_rope
from interfuse.ops.mla import mla_projection

CHECKED_FORMATS = ("fp8", "fp8_tensor", "fp8_block", "int8", "int8_convrot", "mxfp8", "nvfp4")


class Outcome(NamedTuple):
    name: str
    failure: str | None


def calls(dtype: torch.dtype, device: torch.device) -> dict[str, Callable[[], Any]]:
    """Small calls that between them take every path through every kernel."""
    generator = torch.Generator().manual_seed(0)

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    def indices(count: int) -> Tensor:
        return torch.randint(count, (2, 9), generator=generator, device="cpu").to(device)

    x, narrow, wide = randn(2, 9, 3000) + 1, randn(2, 9, 40), randn(2, 40000) + 1
    gate, scale, shift = randn(3, 2, 9000).chunk(3, -1)
    q, k, _ = randn(2, 9, 14, 128).split([10, 2, 2], 2)
    cache = fuse.RopeTable.build(64, 96, device=device)
    matrices = fuse.RopeTable.from_matrices(randn(1, 9, 1, 64, 2, 2))
    per_head = fuse.RopeTable(*randn(2, 2, 9, 10, 64))
    # Two full waves of tiles, or the matmul is left to torch.
    processors = torch.cuda.get_device_properties(0).multi_processor_count if torch.cuda.is_available() else 2
    count, width = 192 * processors - 5, 248
    tokens, weight, halves = randn(count, 72), randn(2 * width, 72) / 8, [(0, 99, 1), (99, count, 0)]
    rotatable, square = randn(2, 9, 768), randn(144, 768) / 32  # exact on any device
    cases: dict[str, Callable[[], Any]] = {
        "residual_adaln, indexed": partial(
            fuse.residual_adaln, x, randn(2, 9, 3000), gate, scale, shift, norm="rms", weight=x[0, 0], rows=indices(3)
        ),
        "adaln, segments": partial(fuse.adaln, narrow, randn(2, 40), randn(2, 40), rows=[(0, 4, 1), (4, 9, 0)]),
        "adaln, wide rows": partial(fuse.adaln, wide, weight=randn(40000), bias=randn(40000), weight_offset=1.0),
        "gated_residual, sandwich": partial(fuse.gated_residual, x, x, branch_norm="rms", branch_weight=x[0, 0]),
        "gated_residual": partial(fuse.gated_residual, x, x, gate[0, :, None], saturate=True),
        "rope, positions": partial(fuse.rope, q, k, cache, pairing="half", positions=indices(64)),
        "rope, interleaved to half": partial(fuse.rope, q, k, cache, pairing="interleaved_to_half"),
        "rms_rope, matrices": partial(fuse.rms_rope, q, k, matrices, randn(128), randn(128)),
        "rms_rope, across heads": partial(fuse.rms_rope, q, None, per_head, randn(1280), None, across_heads=True),
        "activation, gated silu": partial(fuse.activation, *x.chunk(2, -1)),
        "activation, gelu": partial(fuse.activation, narrow, kind="gelu"),
        "activation, gelu_tanh": partial(fuse.activation, x, kind="gelu_tanh"),
        "activation, sigmoid": partial(fuse.activation, narrow[..., :1], narrow, kind="sigmoid"),
        "linear, MLA": partial(_mla, randn(9, 200), randn(112, 200) / 14, randn(96, 48) / 7, randn(2, 48, 32) / 6),
        "linear, one token": partial(fuse.linear, x[0, 0], x[1], narrow[0, :, 0]),
        "linear, swiglu": partial(fuse.linear, tokens, weight, randn(2 * width), activation="swiglu"),
        "linear, gated residual": partial(
            fuse.linear, tokens, weight, residual=randn(count, 2 * width), gate=randn(2, 2 * width), rows=halves
        ),
    }  # fmt: skip
    q, k, v = randn(3, 1, 700, 2, 64)
    for precision in ("8bit", "16bit"):
        cases[f"attention in {precision}"] = partial(at_any_size, q, k, v, precision)
    q, k, v = randn(3, 1, 300, 2, 128)
    cases["attention in 16bit, into fp8_coarse"] = partial(at_any_size, q, k, v, "16bit", COARSE)
    cases["matmul into fp8_coarse"] = partial(fuse.linear, tokens, randn(512, 72) / 8, quantize=COARSE)
    uneven = randn(count, 384) * randn(count, 3).mul(2).exp().repeat_interleave(128, 1).clamp(max=16)
    cases["linear of blocks in fp8"] = partial(_quantized_linear, uneven, randn(496, 384) / 16, None, "fp8", COARSE)
    turning = uneven[None].tanh(), randn(496, 384) / 16, randn(2, 128), tokens[:, :64]
    cases["linear with RoPE in fp8"] = partial(_turning_linear, *turning)
    cases["linear, few tokens in fp8_block"] = partial(_quantized_linear, rotatable[0, :3], square, None, "fp8_block")
    for format in ("fp8_block", "nvfp4"):
        cases[f"linear, weight alone in {format}"] = partial(_decoding_linear, rotatable, square, format)
    for format in CHECKED_FORMATS:
        cases[f"adaln into {format}"] = partial(fuse.adaln, rotatable, quantize=format)
        cases[f"swiglu into {format}"] = partial(fuse.activation, rotatable, rotatable, quantize=format)
        cases[f"linear, one token in {format}"] = partial(_decoding_linear, rotatable[0, 0], square, format)
        cases[f"linear in {format}"] = partial(_quantized_linear, rotatable, square, square[:, 0].clone(), format)
    return cases


def _quantized_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, format: str, x_format: str | None = None
) -> Tensor:
    return fuse.linear(fuse.quantize(x, x_format or format), fuse.quantize(weight, format), bias)


def _turning_linear(x: Tensor, weight: Tensor, norms: Tensor, angles: Tensor) -> Tensor:
    codes, table = [fuse.quantize(t, "fp8") for t in (x, weight)], fuse.RopeTable(angles.cos(), angles.sin())
    return linear_rope(codes[0], codes[1], None, table, norms[0], norms[1], (1, 1), eps=1e-6)


def _mla(x: Tensor, qkv_a: Tensor, q_b: Tensor, w_kc: Tensor) -> tuple[Tensor, ...]:
    positions, table = torch.arange(len(x), device=x.device), fuse.RopeTable(x[:, :8], x[:, 8:16])
    norm = x[0, :48]
    return mla_projection(x, positions, table, (qkv_a, None, q_b, w_kc, norm, norm), (None,) * 3, None, 1e-6)[:2]


def _decoding_linear(x: Tensor, weight: Tensor, format: str) -> Tensor:
    return fuse.linear(x, fuse.quantize(weight, format), weight_only=True)


def _flat(outputs: Any) -> Tensor:
    tensors = [
        out.dequantize() if isinstance(out, fuse.Quantized) else out for out in as_list(outputs) if out is not None
    ]
    return torch.cat([out.flatten().float().cpu() for out in tensors])


def run(device: torch.device, backend: str) -> Iterator[Outcome]:
    """Compare a back end on `device` with the reference on the CPU."""
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        references = calls(dtype, torch.device("cpu"))
        for name, call in calls(dtype, device).items():
            label = f"{name}, {str(dtype).removeprefix('torch.')}"
            with fuse.use_backend("reference"):
                expected = _flat(references[name]())
            try:
                with fuse.use_backend(backend):
                    actual = _flat(call())
            except Exception as error:
                yield Outcome(label, f"{type(error).__name__}: {error}")
                continue
            yield Outcome(label, None if _agrees(name, dtype, actual, expected) else "differs from the reference")


def _agrees(name: str, dtype: torch.dtype, actual: Tensor, expected: Tensor) -> bool:
    """Two right results can round to neighbouring values, after sums that differ by fp32 noise."""
    eps, error, largest = torch.finfo(dtype).eps, (actual - expected).abs(), expected.abs().max()
    if name.startswith("attention"):  # the reference is exact
        return bool(error.norm() <= (0.045 if "8bit" in name or COARSE in name else eps + 1e-5) * expected.norm())
    if name.startswith("linear"):  # the reference rounds the product too, and FP8 tensor cores keep short sums
        return bool((error <= (2 * eps + (4e-3 if "fp8" in name else 1e-5)) * largest).all())
    close = error <= eps * expected.abs() + 1e-5 * largest
    if " into " in name:  # a value that rounds the other way may take the next code, or move its neighbours' scale
        # The reference rounds a product before it quantizes it, and ours may not. In bf16 that moves more codes.
        most = 0.02 if name.startswith("matmul") and dtype == torch.bfloat16 else 0.01
        return bool((close | (error <= 2e-3 * largest)).float().mean() > 0.9 and error.norm() < most * expected.norm())
    return bool(close.all())
