"""FlashInfer's RoPE calls. The cache may have any float dtype, and a position outside it never reads past it."""

from typing import Any

from torch import Tensor

from interfuse.dispatch import Output, ViewOp
from interfuse.ops import rope
from interfuse.ops.rope_table import RopeTable


def apply_rope_with_cos_sin_cache(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> tuple[Tensor, Tensor]:
    """Turn query and key, each `[N, H * head_size]`, by rows `positions` of `[P, r]`: r/2 cosines, then r/2 sines.

    `is_neox` pairs channels j and j + r/2. Otherwise neighbours are paired.
    """
    return _OP.run((query, key, cos_sin_cache, positions, None, None), (head_size, is_neox))


def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> None:
    _OP.run((query, key, cos_sin_cache, positions, query, key), (head_size, is_neox))


def _as_rope(
    query: Tensor, key: Tensor, cache: Tensor, positions: Tensor, query_out: Any, key_out: Any, size: int, is_neox: bool
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    q, k, *outs = (
        x if x is None else x.flatten(1).unflatten(1, (-1, size))[None] for x in (query, key, query_out, key_out)
    )
    tensors = (q, k, *RopeTable.from_cache(cache).operands, positions, None, None, *outs)
    return tensors, ("half" if is_neox else "interleaved", None, 0.0, 0.0)


def _check(
    query: Tensor, key: Tensor, cache: Tensor, positions: Tensor, head_size: int, is_neox: bool
) -> tuple[Output, Output]:
    for name, x in (("query", query), ("key", key)):
        if (
            x is None
            or head_size < 1
            or not (x.shape[2:] == (head_size,) or (x.dim() == 2 and x.shape[1] % head_size == 0))
        ):
            found = None if x is None else tuple(x.shape)
            raise ValueError(f"{name} must be [N, H * {head_size}] or [N, H, {head_size}], got {found}")
    if positions is None:
        raise TypeError("positions must be a tensor, got None")
    tensors, options = _as_rope(query, key, cache, positions, None, None, head_size, is_neox)
    rope.OP.check(*tensors[:-2], *options)
    return Output(query, query.shape, ("query",)), Output(key, key.shape, ("key",))


_OP = ViewOp(
    "rope_with_cache",
    inputs=("query", "key", "cos_sin_cache", "positions"),
    outputs=("query_out", "key_out"),
    options="int head_size, bool is_neox",
    check=_check,
    op=rope.OP,
    views=_as_rope,
    sources=("query", "key", "cos_sin_cache", "cos_sin_cache", None, "positions", None, None, "query_out", "key_out"),
)
