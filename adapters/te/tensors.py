"""Transformer Engine's FP8 tensors: those that `quantized_model_init` makes, and one for a weight gathered in FP8."""

from typing import Any

import torch
from torch import Tensor

from fp8bridge import kernels
from fp8bridge.adapters.protocol import Packed
from fp8bridge.adapters.te import package
from fp8bridge.errors import Error
from fp8bridge.kernels.scaling import E4M3, E5M2, E8M0, PER_GROUP, PER_TENSOR, PER_TILE, Scaled, grid
from fp8bridge.tensor.training_weight import GatheredWeight

_BLOCKS = {"Float8Tensor": PER_TENSOR, "Float8BlockwiseQTensor": PER_TILE, "MXFP8Tensor": PER_GROUP}


def packed(weight: Any) -> Packed | None:
    """Returns the codes and scales of one of its FP8 weights, once they have given the values that it gives."""
    if not type(weight).__module__.startswith("transformer_engine.") or type(weight).__name__ not in _BLOCKS:
        return None
    block = _BLOCKS[type(weight).__name__]
    if block == PER_TENSOR:
        codes, scale = weight._data, weight._scale_inv.view(1, 1)
    else:
        (rows, columns), codes = grid(weight.shape, block), weight._rowwise_data
        scale = weight._rowwise_scale_inv[:rows, :columns].contiguous()  # it is padded
    dtype = E5M2 if weight._fp8_dtype.name == "kFloat8E5M2" else E4M3
    matrix = Scaled(codes.view(dtype), scale.view(E8M0) if block == PER_GROUP else scale, block)
    if scale.shape != grid(weight.shape, block) or not torch.equal(
        kernels.dequantize(matrix, weight.dtype), weight.dequantize()
    ):
        raise Error(
            f"This Transformer Engine lays a {type(weight).__name__} out in a way that fp8bridge does not know. "
            "Build the model outside quantized_model_init."
        )
    return Packed(matrix)


def as_theirs(weight: Tensor) -> Tensor:
    return _AsFloat8Tensor.apply(weight) if isinstance(weight, GatheredWeight) else weight  # type: ignore[no-untyped-call]


class _AsFloat8Tensor(torch.autograd.Function):
    """It shares the gathered codes, which FSDP frees after the forward, and fills again for the backward."""

    @staticmethod
    def forward(ctx: Any, weight: GatheredWeight) -> Any:
        classes = package.module("pytorch.tensor.float8_tensor")
        quantizer = classes.Float8CurrentScalingQuantizer(classes.tex.DType.kFloat8E4M3, device=weight.device)
        return classes.Float8Tensor(
            shape=weight.shape,
            dtype=weight.dtype,
            data=weight.codes.view(torch.uint8),
            fp8_scale_inv=weight.scale.reshape(1).clone(),
            fp8_dtype=quantizer.dtype,
            quantizer=quantizer,
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
