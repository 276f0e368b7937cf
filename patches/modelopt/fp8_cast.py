"""Older ModelOpt rounds to FP8 only in a CUDA extension, which it must compile first, or without one
turns values above the amax into NaN.
"""

from typing import Any

import torch
from torch import Tensor

from fp8bridge import kernels
from fp8bridge.kernels.scaling import PER_ROW, PER_TENSOR, Cast
from fp8bridge.patches.ledger import Edit, Patch


def _has_defect() -> bool:
    from modelopt.torch.quantization import tensor_quant

    eager, amax = getattr(tensor_quant, "fp8_eager", None), torch.ones(1, device="cpu")
    return eager is None or not torch.allclose(eager(2 * amax, amax), amax)


def _edits() -> list[Edit]:
    from modelopt.torch.quantization import tensor_quant

    upstream = tensor_quant.scaled_e4m3_impl

    def rounded(inputs: Tensor, amax: Tensor | None, **options: Any) -> Any:
        if inputs.is_cuda and tensor_quant.get_cuda_ext_fp8(raise_if_failed=False) is not None:
            return upstream(inputs, amax, **options)
        return _rounded(inputs, inputs.new_tensor(448.0) if amax is None else amax.to(inputs.device))

    return [Edit(tensor_quant, "scaled_e4m3_impl", rounded)]


def _rounded(x: Tensor, amax: Tensor) -> Tensor:
    """The dimensions along which `amax` varies become the rows of a matrix."""
    amax = amax.float().reshape([1] * (x.dim() - amax.dim()) + list(amax.shape))
    varying = [dim for dim in range(amax.dim()) if amax.shape[dim] > 1]
    moved = x.movedim(varying, list(range(len(varying))))
    rows = moved.reshape(amax.numel() if varying else -1, -1 if varying else (x.shape or torch.Size([1]))[-1])
    matrix = kernels.encode(rows, amax.reshape(-1, 1), Cast(PER_ROW if varying else PER_TENSOR))
    return (
        kernels.dequantize(matrix, x.dtype).view(moved.shape).movedim(list(range(len(varying))), varying).contiguous()
    )


PATCH = Patch(
    name="modelopt-fp8-cast",
    module="modelopt.torch.quantization",
    errors=[
        "CUDA extension for FP8 quantization could not be built and loaded",
        "Skipping extension modelopt_cuda_ext_fp8 because CUDA is not available",
        "No error: on the CPU, values above the amax become NaN",
    ],
    has_defect=_has_defect,
    edits=_edits,
)
