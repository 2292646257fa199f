"""Rotary embedding of q and k in one launch, with or without an RMSNorm before it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from interfuse.dispatch import Op, Output
from interfuse.ops.checks import (
    broadcasts,
    check_choice,
    check_dtype,
    check_norm_numbers,
    check_shape,
    check_token_index,
    out_pair,
)
from interfuse.ops.rope_table import PAIRINGS, RopeTable

OutPair = tuple[Tensor | None, Tensor | None] | None

MAX_NORM_WIDTH = 32768  # channels that share one norm, or one head's: a kernel holds them in registers


def rope(
    q: Tensor,
    k: Tensor | None,
    table: RopeTable,
    *,
    pairing: str = "interleaved",
    positions: Tensor | None = None,
    out: OutPair = None,
) -> tuple[Tensor, Any]:
    """Turn each pair `(a, b)` into `(a cos - b sin, a sin + b cos)`, in fp32, rounded once. Returns `(q, k)`.

    Args:
        q, k: `[B, S, H, d]` with any strides; for `[B, H, S, d]` pass a transposed view. Their head counts may
            differ, and k may be None. New outputs keep the order of their inputs' axes in memory.
        table: its width r/2 says that the first r channels turn. The others pass through.
        pairing: "interleaved" pairs channels 2j and 2j + 1; "half" pairs j and j + r/2. "interleaved_to_half" reads
            the first way and writes the second.
        positions: integers `[S]` or `[B, S]`: each token's row of the table.
        out: a pair to write into. `(q, k)` works in place; slices of larger buffers work too.
    """
    if not isinstance(table, RopeTable):
        raise TypeError(f"table must be a RopeTable, got {type(table).__name__}")
    q_out, k_out = (None, None) if out is None else out_pair(out)
    cos, sin, matrices = table.operands
    return OP.run((q, k, cos, sin, matrices, positions, None, None, q_out, k_out), (pairing, None, 0.0, 0.0))


def rms_rope(
    q: Tensor,
    k: Tensor | None,
    table: RopeTable | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    *,
    eps: float = 1e-6,
    across_heads: bool = False,
    weight_offset: float = 0.0,
    pairing: str = "interleaved",
    positions: Tensor | None = None,
    out: OutPair = None,
) -> tuple[Tensor, Any]:
    """`rope` of `rms_norm(x) * (weight + weight_offset)` for q and k, with no rounding in between.

    Args:
        table: None applies the norm alone.
        q_weight, k_weight: `[d]`, or `[H * d]` with `across_heads`, or None for no weight.
        across_heads: normalise all heads of a token together, not each on its own.
    """
    if table is not None and not isinstance(table, RopeTable):
        raise TypeError(f"table must be a RopeTable or None, got {type(table).__name__}")
    cos, sin, matrices = (None, None, None) if table is None else table.operands
    q_out, k_out = (None, None) if out is None else out_pair(out)
    norm = "across_heads" if across_heads else "per_head"
    tensors = (q, k, cos, sin, matrices, positions, q_weight, k_weight, q_out, k_out)
    return OP.run(tensors, (pairing, norm, weight_offset, eps))


def check_table(shape: tuple[int, ...], name: str, x: Sequence[int], positions: Tensor | None) -> None:
    """For a table and a q or k of these shapes."""
    batch, length, heads, dim = x
    if not 0 < 2 * shape[-1] <= dim:
        raise ValueError(
            f"the table must have 1 to {dim // 2} pairs for heads of {dim}, got {shape[-1]}; "
            "if it holds each value twice, use RopeTable.from_repeated"
        )
    if positions is not None:
        length = max(1, shape[0] if len(shape) == 2 else shape[-3])
    if len(shape) == 2:
        if shape[0] < length:
            raise ValueError(f"the table must have at least {length} rows, got {shape[0]}")
    elif not broadcasts(shape[:-1], (batch, length, heads)):
        raise ValueError(
            f"the table must broadcast to [B, S, H] = {(batch, length, heads)} of {name}, got {shape[:-1]}; "
            "a [B, S, r/2] table needs a head axis, as in cos[:, :, None]"
        )
    elif len(shape) == 3 and shape[1] == x[1] > 1 and shape[0] in (1, batch):
        raise ValueError(f"a table of shape {shape} could be [S, H, r/2] or [B, S, r/2] here; give it all four axes")


def _check(
    q: Tensor, k: Tensor | None, cos: Tensor | None, sin: Tensor | None, matrices: Tensor | None,
    positions: Tensor | None, q_weight: Tensor | None, k_weight: Tensor | None,
    pairing: str, norm: str | None, weight_offset: float, eps: float,
) -> tuple[Output | None, ...]:  # fmt: skip
    check_choice("pairing", pairing, (*PAIRINGS, "interleaved_to_half"))
    check_norm_numbers(weight_offset, eps)
    table = matrices.shape[:-2] if matrices is not None else cos.shape if cos is not None else None
    outputs: list[Output | None] = []
    for name, x, weight in (("q", q, q_weight), ("k", k, k_weight)):
        if x is None:
            outputs.append(None)
            continue
        check_dtype(name, x)
        if x.dim() != 4:
            raise ValueError(f"{name} must be [B, S, H, d], got {tuple(x.shape)}")
        check_shape(name, x, (*q.shape[:2], x.shape[2], q.shape[3]), "the batch, length and head size of q")
        width = x.shape[2] * x.shape[3] if norm == "across_heads" else x.shape[3]
        meaning = "all heads together" if norm == "across_heads" else "one head"
        if width > MAX_NORM_WIDTH:
            raise ValueError(f"{name} may have {MAX_NORM_WIDTH} channels in {meaning}, got {width}")
        check_dtype(f"{name}_weight", weight)
        check_shape(f"{name}_weight", weight, (width,), meaning)
        if table is not None:
            check_table(tuple(table), name, x.shape, positions)
        outputs.append(Output(x, None, replaces=(name,)))
    if positions is not None:
        if table is None:
            raise ValueError("positions was given, but there is no table to pick rows from")
        check_token_index("positions", positions, q.shape[:1], q.shape[1])
    return tuple(outputs)


OP = Op(
    "rope",
    inputs=("q", "k", "cos", "sin", "matrices", "positions", "q_weight", "k_weight"),
    outputs=("q_out", "k_out"),
    options="str pairing, str? norm, float weight_offset, float eps",
    check=_check,
)
