"""The tensor that torchao's training casts each operand to. Its scale is the reciprocal of everyone else's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchao.float8 import float8_ops

from fp8bridge.errors import UnsupportedOpError
from fp8bridge.kernels.scaling import PER_ROW, PER_TENSOR, WHOLE, Scaled, element_scales
from fp8bridge.tensor.recipes import StorageRecipe
from fp8bridge.tensor.wrappers import WRAPPERS, Wrapper, dequantized

TrainingTensor = getattr(float8_ops, "Float8TrainingTensor", None) or float8_ops.Float8Tensor
_AXES = {PER_TENSOR: None, PER_ROW: -1, (WHOLE, 1): 0}


def with_codes(like: Any, codes: Tensor) -> Any:
    """For a tensor with a single scale."""
    return TrainingTensor(codes, like._scale, like._orig_dtype, like._linear_mm_config, like._gemm_input_role)


class _TrainingWrapper(Wrapper):
    """The op table only moves its scales about, so they stay reciprocals, and exact."""

    def unpack(self, tensor: Any) -> Scaled:
        codes = tensor._data if tensor._data.dim() == 2 else tensor._data.reshape(-1, (tensor._data.shape or [1])[-1])
        if tensor._axiswise_dim is None or tensor._scale.dim() == 0:
            return Scaled(codes, tensor._scale.view(1, 1), PER_TENSOR)
        if tensor._axiswise_dim == -1:
            return Scaled(codes, tensor._scale.reshape(-1, 1), PER_ROW)
        return Scaled(codes, tensor._scale.reshape(-1, codes.shape[1]), (WHOLE, 1))

    def pack(self, matrix: Scaled, like: Any, dtype: torch.dtype) -> Tensor:
        if matrix.block not in _AXES:
            return self.dequantize(matrix, dtype)
        scale = matrix.scale.view(()) if matrix.block == PER_TENSOR else matrix.scale
        roles = (like._linear_mm_config, like._gemm_input_role)
        out: Tensor = TrainingTensor(matrix.codes, scale, dtype, *roles, _AXES[matrix.block])
        return out

    def dequantize(self, matrix: Scaled, dtype: torch.dtype) -> Tensor:
        return (matrix.codes.float() / element_scales(matrix.scale, matrix.block, matrix.codes.shape)).to(dtype)

    def reshape(self, tensor: Any, shape: Sequence[int]) -> Tensor:
        return dequantized(tensor).reshape(shape)

    def with_layout(self, tensor: Tensor, stride: Sequence[int], offset: int) -> Tensor:
        return tensor  # it has the strides of its codes

    def round_input(self, x: Tensor, tensor: Any, split: object) -> Tensor | Scaled:
        raise UnsupportedOpError("Multiplying a float tensor by torchao's training tensor")

    def recipe(self, tensor: Any) -> StorageRecipe:
        raise UnsupportedOpError("Writing floats into torchao's training tensor")


WRAPPERS[TrainingTensor] = _TrainingWrapper()
