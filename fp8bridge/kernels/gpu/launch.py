"""What every Triton launch goes through."""

import os
from typing import Any

import torch
from torch import Tensor

from fp8bridge.kernels.formats import Scaled

PACKED = os.environ.get("TRITON_INTERPRET") != "1"
_UNBOUNDED = 2**30


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """The first argument is a tensor, and its device is where the kernel runs."""
    index = args[0].get_device()
    if index < 0 or index == torch.cuda.current_device():
        kernel[grid](*args, **constants)
    else:
        with torch.cuda.device(index):
            kernel[grid](*args, **constants)


def as_bytes(codes: Tensor) -> Tensor:
    return codes.view(torch.uint8)


def scale_arguments(matrix: Scaled) -> tuple[Tensor, int, int, int]:
    """The scales, their two strides, and the number of rows that share one."""
    down, across = matrix.scale.stride()
    return matrix.scale, down, across if matrix.block[1] else 0, matrix.block[0] or _UNBOUNDED
