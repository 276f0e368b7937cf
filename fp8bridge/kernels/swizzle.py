"""The order in which Blackwell's tensor cores read MX scales.

The scales are padded to tiles of 128 rows and 4 columns. A tile is 512 bytes: 32 lines, each of which holds the four
scales of the rows r, r + 32, r + 64 and r + 96.
"""

import torch
from torch import Tensor

from fp8bridge.kernels.scaling import round_up


def size(rows: int, columns: int) -> int:
    return round_up(rows, 128) * round_up(columns, 4)


def swizzled(scale: Tensor) -> Tensor:
    """Flat."""
    rows, columns = round_up(scale.shape[0], 128), round_up(scale.shape[1], 4)
    if (rows, columns) != scale.shape:
        scale = torch.nn.functional.pad(scale, (0, columns - scale.shape[1], 0, rows - scale.shape[0]))
    return scale.reshape(rows // 128, 4, 32, columns // 4, 4).transpose(1, 3).flatten()


def unswizzled(scale: Tensor, rows: int, columns: int) -> Tensor:
    down, across = round_up(rows, 128), round_up(columns, 4)
    padded = scale.reshape(down // 128, across // 4, 32, 4, 4).transpose(1, 3).reshape(down, across)
    return padded[:rows, :columns].contiguous()
