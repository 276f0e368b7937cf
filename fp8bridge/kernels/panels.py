"""torch's own float matmul on an FP8 matrix, of which only a panel is dequantized at a time."""

from typing import Any

import torch
from torch import Tensor

from fp8bridge.kernels import casts
from fp8bridge.kernels.protocol import DEQUANTIZING, Kernel, Operands
from fp8bridge.kernels.reference import float_matmul
from fp8bridge.kernels.scaling import BLOCK_WIDTH, Scaled, round_up

# Of a panel. On a CPU it stays in the cache. On a GPU each costs three launches, so it holds any weight of Llama-8B.
CPU_ELEMENTS, GPU_ELEMENTS = 2**21, 2**26


class Panels(Kernel):
    name = DEQUANTIZING
    needs_self_test = False

    def refusal(self, operands: Operands) -> None:
        return None

    def multiply(self, a: Any, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Tensor:
        return matmul(casts.dequantize(a, torch.float32) if isinstance(a, Scaled) else a, b, bias, dtype)


def matmul(a: Tensor, b: Scaled, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`a @ b.T + bias` in the dtype of `a`. A panel gives whole columns of the result, so no sum is rounded twice."""
    (rows, inner), height = b.codes.shape, b.block[0]
    step = max((CPU_ELEMENTS if a.is_cpu else GPU_ELEMENTS) // max(inner, 1), 1)
    step = round_up(round_up(step, BLOCK_WIDTH), height or 1)
    if rows <= step:
        return float_matmul(a, _floats(b, a.dtype), bias, dtype)
    out = a.new_empty((*a.shape[:-1], rows), dtype=dtype)
    for start in range(0, rows, step):
        part = slice(start, start + step)
        scale = b.scale[start // height : (start + step) // height] if height else b.scale
        panel = _floats(Scaled(b.codes[part], scale, b.block), a.dtype)
        out[..., part] = float_matmul(a, panel, None if bias is None else bias[part], dtype)
    return out


def _floats(matrix: Scaled, dtype: torch.dtype) -> Tensor:
    """In the layout of the codes: torch multiplies either, and turning them would be one more pass."""
    if matrix.codes.stride(1) == 1:
        return casts.dequantize(matrix, dtype)
    return casts.dequantize(matrix.t(), dtype).t()
