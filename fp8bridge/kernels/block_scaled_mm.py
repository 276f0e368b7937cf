"""cuBLAS's matmul with a scale for every 128 values of the inner dimension, through `F.scaled_mm`.

`torch._scaled_mm` takes such scales too, but passes them to cuBLAS unpadded, which misreads them unless 512 divides the
inner size.
"""

import torch
from torch import Tensor
from torch.nn import functional

from fp8bridge._torch.exporters import is_exporting
from fp8bridge.kernels import casts, devices
from fp8bridge.kernels.protocol import Kernel, Operands
from fp8bridge.kernels.scaled_mm import dense
from fp8bridge.kernels.scaling import ALIGNMENT, E4M3, E8M0, PER_STRIP, PER_TILE, Scaled

_LEAST_ROWS = 1024  # in published timings, cuBLAS loses to Triton below this
_ROW_MULTIPLE = _SCALE_MULTIPLE = 4


class BlockScaledMm(Kernel):
    name = "triton + scaled_mm for many tokens"
    is_opaque = True

    def refusal(self, operands: Operands) -> str | None:
        device, a, b, call, _ = operands
        if a is None or a.block != PER_STRIP or b.block not in (PER_STRIP, PER_TILE):
            return "it takes blocks of 1 x 128, by those or by 128 x 128"
        if not a.dtype == b.dtype == E4M3 or E8M0 in (a.scale_dtype, b.scale_dtype):
            return "it takes e4m3 with fp32 scales"
        if not devices.has_cublas_scaling(device):
            return "it needs sm90, torch 2.11 and CUDA 12.9"
        if is_exporting():
            return "an exported graph must run without our ops"
        if call is None:
            return None
        (rows, inner), columns = call[0].codes.shape, len(call[1].codes)
        if rows < _LEAST_ROWS:
            return "it pays only for many tokens"
        is_aligned = rows % _ROW_MULTIPLE == inner % ALIGNMENT == columns % ALIGNMENT == 0
        return None if is_aligned else "it needs tokens in multiples of 4, and widths in multiples of 16"

    def multiply(self, a: Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Tensor:
        left, right = (dense(casts.aligned(each, 1).codes) for each in (a, b))
        strips, tiles = functional.ScalingType.BlockWise1x128, functional.ScalingType.BlockWise128x128
        of_b = (_padded_tiles(b.scale), tiles) if b.block == PER_TILE else (_by_columns(b.scale), strips)
        scales = (_by_columns(a.scale), strips, *of_b)
        if bias is not None and bias.dtype == dtype != torch.float32:
            return functional.scaled_mm(left, right.t(), *scales, bias=dense(bias), output_dtype=dtype)
        out = functional.scaled_mm(left, right.t(), *scales, output_dtype=dtype)
        return out if bias is None else out.add_(bias)


def _by_columns(scale: Tensor) -> Tensor:
    return dense(scale.t()).t()


def _padded_tiles(scale: Tensor) -> Tensor:
    margin = -scale.shape[1] % _SCALE_MULTIPLE
    return dense(functional.pad(scale, (0, margin), value=1.0) if margin else scale).t()
