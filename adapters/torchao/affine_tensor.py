"""The FP8 weights of older torchao: a `LinearActivationQuantizedTensor` around an `AffineQuantizedTensor`.

Both classes also hold integer formats, which are not ours to touch.
"""

from typing import Any

import torch
from torch import Tensor
from torchao.dtypes import AffineQuantizedTensor
from torchao.quantization import quant_primitives
from torchao.quantization.linear_activation_quantized_tensor import LinearActivationQuantizedTensor

from fp8bridge.adapters.torchao.weights import WeightWrapper, block_of, remember_block, rounded_by, sizes_of
from fp8bridge.kernels.scaling import PER_ROW, PER_TENSOR, Scaled, block_count
from fp8bridge.tensor.splits import Split
from fp8bridge.tensor.wrappers import WRAPPERS, is_fp8

_FLAT_SCALES = not hasattr(quant_primitives, "_choose_scale_float8")


def _inner(tensor: Any) -> Any:
    return tensor.tensor_impl if hasattr(tensor, "tensor_impl") else tensor.layout_tensor


def _layout(inner: Any) -> Any:
    return inner._layout if hasattr(inner, "_layout") else inner.layout_type


class _AffineWrapper(WeightWrapper):
    def holds(self, tensor: Any) -> bool:
        codes = getattr(_inner(tensor), "float8_data", None)
        return codes is not None and codes.dim() == 2

    def unpack(self, tensor: Any) -> Scaled:
        inner = _inner(tensor)
        if inner.scale.dtype != torch.float32:
            inner.scale = inner.scale.float()  # exact, and kept, so that views and writes share it
        codes, scale, block = inner.float8_data, inner.scale, block_of(tensor, inner.float8_data)
        if scale.dim() != 2:
            scale = scale.view(block_count(codes.shape[0], block[0]), block_count(codes.shape[1], block[1]))
        return Scaled(codes, scale, block)

    def pack(self, matrix: Scaled, like: Any, dtype: torch.dtype) -> Tensor:
        codes, scale, block = matrix
        if _FLAT_SCALES and block in (PER_TENSOR, PER_ROW):
            scale = scale.squeeze(1) if block == PER_ROW else scale.view(())
        inner = type(_inner(like))(codes, scale, False, _layout(_inner(like)))
        limits = (like.quant_min, like.quant_max, like.zero_point_domain)
        return remember_block(AffineQuantizedTensor(inner, sizes_of(matrix), codes.shape, *limits, dtype=dtype), matrix)

    def round_input(self, x: Tensor, tensor: Any, split: Split | None) -> Tensor | Scaled:
        return x

    def sums_fast(self, tensor: Any) -> bool:
        settings = _layout(_inner(tensor)).mm_config
        return settings is not None and bool(settings.use_fast_accum)


class _ActivationWrapper(WeightWrapper):
    def holds(self, tensor: Any) -> bool:
        return type(tensor.original_weight_tensor) is AffineQuantizedTensor and is_fp8(tensor.original_weight_tensor)

    def unpack(self, tensor: Any) -> Scaled:
        return _AFFINE.unpack(tensor.original_weight_tensor)

    def pack(self, matrix: Scaled, like: Any, dtype: torch.dtype) -> Tensor:
        weight = _AFFINE.pack(matrix, like.original_weight_tensor, dtype)
        out: Tensor = LinearActivationQuantizedTensor(weight, *like.__tensor_flatten__()[1])
        return out

    def round_input(self, x: Tensor, tensor: Any, split: Split | None) -> Tensor | Scaled:
        """By torchao's own function, which runs anywhere: each version rounds in its own way."""
        if x.numel() == 0:
            return x
        return rounded_by(lambda x: tensor.input_quant_func(x, **getattr(tensor, "quant_kwargs", {})), x, split)

    def sums_fast(self, tensor: Any) -> bool:
        return _AFFINE.sums_fast(tensor.original_weight_tensor)


_AFFINE = WRAPPERS[AffineQuantizedTensor] = _AffineWrapper()
WRAPPERS[LinearActivationQuantizedTensor] = _ActivationWrapper()
