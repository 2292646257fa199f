"""The order in which Blackwell's tensor cores read block scales: tiles of 128 rows by 4 scales, 512 bytes each.

Scale (r, c) of a tile is at byte `r % 32 * 16 + r // 32 * 4 + c`. Tiles are in row-major order, and padding is zero.
"""

import torch.nn.functional as F
from torch import Tensor


def swizzled_shape(rows: int, columns: int) -> tuple[int, int]:
    return (rows + 127) // 128 * 128, (columns + 3) // 4 * 4


def swizzle(scales: Tensor) -> Tensor:
    rows, columns = swizzled_shape(*scales.shape)
    padded = F.pad(scales, (0, columns - scales.shape[1], 0, rows - scales.shape[0]))
    return padded.view(rows // 128, 4, 32, columns // 4, 4).transpose(1, 3).reshape(rows, columns)


def unswizzle(scales: Tensor) -> Tensor:
    """Row-major again, with the padding still there."""
    rows, columns = scales.shape
    return scales.reshape(rows // 128, columns // 4, 32, 4, 4).transpose(1, 3).reshape(rows, columns)
