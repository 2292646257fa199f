"""Shape and stride arithmetic that the back ends share."""

from collections.abc import Sequence

from torch import Tensor

Ints = tuple[int, ...]


def broadcast_strides(tensor: Tensor, rank: int) -> Ints:
    """The strides of `tensor` broadcast to `rank` axes: 0 wherever it has one element."""
    own = (stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (0,) * (rank - tensor.dim()) + tuple(own)


def merge_axes(sizes: Sequence[int], strides: Sequence[Sequence[int]]) -> tuple[Ints, list[Ints]]:
    """Join neighbouring axes that every operand walks evenly.

    At least two axes are returned, so that one compiled kernel serves any batch size and length.
    """
    merged: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(sizes):
        if size == 1:
            continue
        steps = [operand[axis] for operand in strides]
        if merged and merged[-1][1] == [step * size for step in steps]:
            size *= merged.pop()[0]
        merged.append((size, steps))
    merged = [(1, [0] * len(strides))] * (2 - len(merged)) + merged
    return tuple(size for size, _ in merged), list(zip(*(steps for _, steps in merged), strict=True))


def as_matrix(tensor: Tensor) -> Tensor | None:
    """A view with all leading axes joined, or None if that would take a copy."""
    if tensor.dim() > 1 and tensor.is_contiguous():
        return tensor.flatten(0, -2)
    sizes, _ = merge_axes(tensor.shape[:-1], [tensor.stride()])
    return tensor.view(sizes[1], tensor.shape[-1]) if len(sizes) == 2 and sizes[0] == 1 else None


def for_torchs_matmul(x: Tensor) -> Tensor:
    """Copied if its columns lie gigabytes apart. oneDNN counts those bytes in 32 bits, and would read other memory."""
    return x.contiguous() if x.is_cpu and x.shape[-1] * x.stride(-1) * x.itemsize >= 2**31 else x


def row_step(tensor: Tensor) -> int | None:
    """The elements from one row to the next, through all leading axes; None unless the rows are dense and even."""
    matrix = as_matrix(tensor)
    return None if matrix is None or (matrix.shape[1] > 1 and matrix.stride(1) != 1) else matrix.stride(0)


def table_view(table: Tensor, trailing: int = 1) -> Tensor:
    """A rotary table with its [batch, token, head] axes spelled out, ahead of its `trailing` ones."""
    if table.dim() == trailing + 1:
        table = table.unsqueeze(1)
    return table if table.dim() == trailing + 3 else table.unsqueeze(0)


def segment_triples(segments: Sequence[int]) -> list[tuple[int, int, int]]:
    """The (start, stop, row) triples of a flat list, in token order."""
    return sorted(zip(map(int, segments[0::3]), map(int, segments[1::3]), map(int, segments[2::3]), strict=True))
