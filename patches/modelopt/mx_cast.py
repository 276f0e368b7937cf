"""ModelOpt rounds to MXFP8 only in a CUDA extension, which it must compile first. And where a tensor-parallel shard
cuts a block of 32, each rank would begin its blocks anew.
"""

from typing import Any

import torch
from torch import Tensor

from fp8bridge import kernels
from fp8bridge.errors import Error
from fp8bridge.kernels.scaling import MX, MX_WIDTH
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor import splits


def _has_defect() -> bool:
    from modelopt.torch.quantization import tensor_quant

    return hasattr(tensor_quant, "get_cuda_ext_mx")


def _edits() -> list[Edit]:
    from modelopt.torch.quantization import tensor_quant
    from modelopt.torch.quantization.nn import TensorQuantizer

    from fp8bridge.adapters.modelopt import quantizers

    name = "_fake_quantize" if hasattr(TensorQuantizer, "_fake_quantize") else "_quant_forward"
    upstream = getattr(TensorQuantizer, name)

    def rounded(quantizer: Any, x: Tensor) -> Any:
        if not quantizers.is_mx(quantizer) or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            return upstream(quantizer, x)
        along_blocks = (each for each in quantizers.SPLITS.get(quantizer, ()) if each.dim in (-1, x.dim() - 1))
        split = next((each._replace(dim=1) for each in along_blocks if each.step % MX_WIDTH), None)
        has_more = getattr(quantizer, "backend", None) or getattr(quantizer, "bias", None)
        if split and has_more:
            raise Error(
                f"Tensor-parallel shards of {split.step} columns cut MXFP8's blocks of {MX_WIDTH}, and a ModelOpt "
                "quantizer with a 'bias' or a 'backend' cannot round across ranks. Take that option out of the "
                f"config, or choose a 'tp' size that gives multiples of {MX_WIDTH}."
            )
        if has_more or (not split and x.is_cuda and tensor_quant.get_cuda_ext_mx(raise_if_failed=False)):
            return upstream(quantizer, x)
        return _Rounded.apply(x, split)  # type: ignore[no-untyped-call]

    return [Edit(TensorQuantizer, name, rounded)]


class _Rounded(torch.autograd.Function):
    """No value saturates, so the gradient passes as it is."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, split: splits.Split | None) -> Tensor:
        matrix = splits.quantize(x.reshape(x.shape[:-1].numel(), x.shape[-1]), MX, split)
        return kernels.dequantize(matrix, x.dtype).reshape(x.shape).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


PATCH = Patch(
    name="modelopt-mx-cast",
    module="modelopt.torch.quantization",
    errors=[
        "CUDA extension for MX quantization could not be built and loaded",
        "Skipping extension modelopt_cuda_ext_mx because CUDA is not available",
    ],
    has_defect=_has_defect,
    edits=_edits,
)
