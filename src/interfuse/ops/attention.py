"""Attention of every query to every key, by torch or by our kernels in 16 bits or in 8."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from interfuse.backends.scaled import runs_hopper_kernels
from interfuse.backends.triton import fits_attention_kernels
from interfuse.dispatch import Op, Output
from interfuse.formats import COARSE, format_of
from interfuse.ops.activation import activation
from interfuse.ops.checks import FLOATS, check_choice, check_dtype, check_shape
from interfuse.ops.quantized import Quantized, out_parts, stored_outputs

PRECISIONS = ("exact", "16bit", "8bit")

# The tokens, and the queries of all heads and samples, from which our kernels gain on an H100.
SMALLEST_CALLS = {"16bit": (1536, 18_000), "8bit": (3072, 24_000)}


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, precision: str = "exact", key_mask: Tensor | None = None,
    scale: float | None = None, quantize: str | None = None, tensor_scale: Tensor | None = None, out: Any = None,
) -> Any:  # fmt: skip
    """`softmax(q @ k.T * scale) @ v` for each head, as `[B, S, H, d]`.

    Args:
        q: `[B, S, H, d]` with any strides.
        k, v: `[B, L, G, d]`. Each of their heads serves H / G neighbouring heads of q.
        precision: "exact" is torch's attention. "16bit" only rounds differently, and is faster on an H100. "8bit"
            multiplies q and k in INT8, and the probabilities and v in FP8. Where these two cannot serve or would be
            slower, torch's runs.
        key_mask: bool `[B, L]`, false for keys to leave out. A sample with no keys gives zeros.
        scale: by default `d ** -0.5`.
        quantize, tensor_scale: return the rounded result as a `Quantized` `[B, S, H * d]`; see `interfuse.quantize`.
            On an H100 our kernels write "fp8_coarse" themselves, for heads of 128.
        out: where to write. It may be q, or a slice of a larger buffer.
    """
    _check(q, k, v, key_mask, precision, scale, None)
    precision = precision if pays(precision, q, k) else "exact"
    if tensor_scale is not None or quantize not in (None, COARSE):
        store = {"quantize": quantize, "tensor_scale": tensor_scale, "out": out}
        return _then_quantize(q, k, v, key_mask, precision, scale, **store)
    if precision == "exact" and quantize is None and out is None:
        return _exact(q, k, v, key_mask, scale)
    return at_any_size(q, k, v, precision, quantize, key_mask, scale, out)


def _then_quantize(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, precision: str, scale: float | None, **store: Any
) -> Quantized:
    attended = attention(q, k, v, precision=precision, key_mask=key_mask, scale=scale)
    return activation(attended.flatten(2), kind=None, **store)


def pays(precision: str, q: Tensor, k: Tensor) -> bool:
    """Whether a kernel of ours should be tried."""
    if precision == "exact":
        return False
    if precision == "16bit" and not (runs_hopper_kernels(q.device) and fits_attention_kernels(q)):
        return False
    tokens, queries = SMALLEST_CALLS[precision]
    return min(q.shape[1], k.shape[1]) >= tokens and q.shape[0] * q.shape[1] * q.shape[2] >= queries


def at_any_size(
    q: Tensor, k: Tensor, v: Tensor, precision: str, store: str | None = None, key_mask: Tensor | None = None,
    scale: float | None = None, out: Any = None,
) -> Any:  # fmt: skip
    outs = (out, None) if store is None else out_parts(out, store)
    result, scales = _OP.run((q, k, v, key_mask, *outs), (precision, scale, store))
    return result if store is None else Quantized(format_of(store), tuple(result.shape), q.dtype, result, scales)


def _aligned(x: Tensor) -> Tensor:
    """On a GPU, torch's attention faults on heads that do not start on 16 bytes. Inductor sees to that itself."""
    if not x.is_cuda or torch.compiler.is_compiling():
        return x
    is_aligned = x.stride(3) == 1 and math.gcd(x.storage_offset(), *x.stride()[:3]) * x.element_size() % 16 == 0
    return x if is_aligned else x.clone(memory_format=torch.contiguous_format)


def _exact(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, scale: float | None) -> Tensor:
    group, mask = q.shape[2] // k.shape[2], None if key_mask is None else key_mask[:, None, None]
    if mask is not None and group > 1:  # torch's fused kernels do not all take both
        k, v, group = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2), 1
    q, k, v = (_aligned(x).transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=group > 1).transpose(1, 2)
    return out if mask is None else out.masked_fill_(~mask.any(-1, keepdim=True), 0)  # cuDNN leaves other values there


def _composite(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, out: Tensor, scales: Tensor | None,
    precision: str, scale: float | None, store: str | None,
) -> None:  # fmt: skip
    if store is None:
        out.copy_(_exact(q, k, v, key_mask, scale))
    else:  # the back end may yet take the attention alone
        result = Quantized(format_of(store), tuple(out.shape), q.dtype, out, scales)
        _then_quantize(q, k, v, key_mask, precision, scale, quantize=store, out=result)


def _check(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, precision: str, scale: float | None, store: str | None
) -> tuple[Output | None, ...]:
    check_choice("precision", precision, PRECISIONS)
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
        if x.dim() != 4:
            raise ValueError(f"{name} must be [B, S, H, d], got {tuple(x.shape)}")
        check_dtype(name, x, FLOATS if x is q else (q.dtype,))
    check_shape("k", k, (q.shape[0], *k.shape[1:3], q.shape[3]), "the batch and head size of q")
    check_shape("v", v, k.shape, "that of k")
    if k.shape[2] == 0 or q.shape[2] % k.shape[2]:
        raise ValueError(f"the heads of k must divide the {q.shape[2]} of q, got {k.shape[2]}")
    check_dtype("key_mask", key_mask, (torch.bool,))
    check_shape("key_mask", key_mask, k.shape[:2], "one entry per key")
    if scale is not None and not scale > 0:
        raise ValueError(f"scale must be positive, got {scale}")
    shape = q.shape if store is None else (*q.shape[:2], q.shape[2] * q.shape[3])
    return stored_outputs(q, shape, ("q",), store, None)


_OP = Op(
    "attention",
    inputs=("q", "k", "v", "key_mask"),
    outputs=("out", "scales"),
    options="str precision, float? scale, str? store",
    check=_check,
    composite=_composite,
)
