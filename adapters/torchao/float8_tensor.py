"""`Float8Tensor`, torchao's FP8 weight from 0.13 on."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchao.quantization.quantize_.workflows.float8 import float8_tensor as upstream
from torchao.utils import TorchAOBaseTensor

from fp8bridge.adapters.protocol import Site
from fp8bridge.adapters.torchao.weights import (
    NO_FP8_CORES,
    NO_ROW_SCALING,
    OF_STACK,
    PER_SHARD,
    WeightWrapper,
    block_of,
    remember_block,
    rounded_by,
    sizes_of,
)
from fp8bridge.kernels import devices
from fp8bridge.kernels.scaling import (
    ALIGNMENT,
    BLOCK_WIDTH,
    FLOAT_DTYPES,
    PER_ROW,
    PER_STRIP,
    PER_TENSOR,
    PER_TILE,
    QUOTIENT,
    WHOLE,
    Block,
    Cast,
    Scaled,
)
from fp8bridge.tensor import splits
from fp8bridge.tensor.recipes import STORAGE
from fp8bridge.tensor.wrappers import BASE, WRAPPERS

Float8Tensor = upstream.Float8Tensor
RECIPES = {PER_TENSOR: "tensorwise", PER_ROW: "rowwise", PER_STRIP: "blockwise"}  # by the activation's block


def fallback_reason(recipe: str, site: Site) -> str | None:
    """Why torchao's own kernel cannot multiply by such a weight."""
    multiple = BLOCK_WIDTH if recipe == "blockwise" else ALIGNMENT
    if not devices.has_fp8_cores(site.device):
        return NO_FP8_CORES
    if recipe == "rowwise" and not devices.has_row_scaling(site.device):
        return NO_ROW_SCALING
    if site.shape[0] % multiple or site.shape[1] % multiple:
        return f"torchao's {recipe} kernel needs widths that are multiples of {multiple}"
    if site.dtype not in (FLOAT_DTYPES if recipe == "tensorwise" else (torch.bfloat16,)):
        return f"torchao's {recipe} kernel needs bfloat16"
    if recipe == "tensorwise" and site.shape == PER_TILE:
        return "torchao takes one scale for 128 x 128 values for a block scale"
    if site.shard_dim is not None and (recipe, site.shard_dim) != ("rowwise", 0):
        return f"torchao's {recipe} kernel cannot take the scales of gathered shards"
    if site.tp_dim == 1 or (site.tp_dim == 0 and recipe == "blockwise"):
        return PER_SHARD
    return None


def block_for(granularity: Any) -> Block:
    if hasattr(granularity, "block_size"):
        return granularity.block_size[-2], granularity.block_size[-1]
    if hasattr(granularity, "group_size"):
        return 1, granularity.group_size
    if type(granularity).__name__ == "PerTensor":
        return PER_TENSOR
    return (WHOLE, 1) if getattr(granularity, "dim", -1) in (0, -2) else PER_ROW


def _settings(tensor: Any) -> dict[str, Any]:
    return {name: getattr(tensor, name) for name in tensor.optional_tensor_attribute_names}


class _Float8TensorWrapper(WeightWrapper):
    def holds(self, tensor: Any) -> bool:
        return bool(tensor.qdata.dim() == 2 or hasattr(tensor, OF_STACK))

    def unpack(self, tensor: Any) -> Scaled:
        if tensor.qdata.dim() == 3:
            return Scaled(tensor.qdata.flatten(0, 1), tensor.scale.flatten(0, 1), block_of(tensor, tensor.qdata))
        scale = tensor.scale if tensor.scale.dim() == 2 else tensor.scale.view(-1, 1)
        return Scaled(tensor.qdata, scale, block_of(tensor, tensor.qdata))

    def for_float_inputs(self, tensor: Any) -> Scaled | None:
        return self.unpack(tensor) if tensor.act_quant_kwargs is None and tensor.qdata.dim() == 2 else None

    def pack(self, matrix: Scaled, like: Any, dtype: torch.dtype) -> Tensor:
        settings = _settings(like) | {"block_size": list(sizes_of(matrix)), "dtype": dtype}
        out = remember_block(Float8Tensor(matrix.codes, matrix.scale, **settings), matrix)
        if hasattr(like, OF_STACK):
            setattr(out, OF_STACK, True)
        return out

    def pack_stack(self, matrix: Scaled, like: Any, shape: Sequence[int]) -> Tensor:
        (count, size, _), (height, width) = shape, sizes_of(matrix)
        codes, scale = matrix.codes.unflatten(0, (count, size)), matrix.scale.unflatten(0, (count, size // height))
        stack = Float8Tensor(codes, scale, **_settings(like) | {"block_size": [1, height, width]})
        setattr(stack, OF_STACK, True)
        return remember_block(stack, matrix)

    def round_input(self, x: Tensor, tensor: Any, split: splits.Split | None) -> Tensor | Scaled:
        settings = tensor.act_quant_kwargs
        if settings is not None and settings.hp_value_ub is not None and x.numel():
            return rounded_by(lambda x: upstream._choose_quant_func_and_quantize_tensor(x, settings), x, split)
        cast = self.activation_cast(tensor)
        return x if cast is None else splits.quantize(x, cast, split)

    def activation_cast(self, tensor: Any) -> Cast | None:
        if (settings := tensor.act_quant_kwargs) is None:
            return None
        return Cast(block_for(settings.granularity), settings.float8_dtype, QUOTIENT, settings.hp_value_lb or 0.0)

    def reshape(self, tensor: Any, shape: Sequence[int]) -> Tensor | None:
        """Upstream makes a stack of experts from a matrix whose blocks are whole, and so does this."""
        codes, scale, (height, _) = self.unpack(tensor)
        is_by_experts = len(shape) == 3 and shape[2] == codes.shape[1] and height and shape[1] % height == 0
        if hasattr(tensor, OF_STACK) and is_by_experts:
            return self.pack_stack(self.unpack(tensor), tensor, shape)
        if tensor.dim() == 3:
            return self.pack(self.unpack(tensor), tensor, tensor.dtype) if tuple(shape) == codes.shape else None
        if len(shape) != 3 or shape[2] != codes.shape[1] or not (codes.numel() and codes.is_contiguous()):
            return None
        width = sizes_of(self.unpack(tensor))[1]
        if shape[2] % width or (height and shape[1] % height):
            return None
        stack: Tensor = Float8Tensor(
            codes.view(*shape),
            scale.unflatten(0, (shape[0] if height else 1, -1)),
            **_settings(tensor) | {"block_size": [1, height, width] if height else [*shape[:2], width]},
        )
        setattr(stack, BASE, tensor)
        return stack

    def sums_fast(self, tensor: Any) -> bool:
        return tensor.mm_config is not None and bool(tensor.mm_config.use_fast_accum)

    def multiply(
        self, x: Tensor, tensor: Any, transposed: bool, bias: Tensor | None, split: splits.Split | None
    ) -> Tensor:
        if tensor.act_quant_kwargs is None or split or not self._fits_torchao(x, tensor, transposed):
            return super().multiply(x, tensor, transposed, bias, split)
        x, bias = x.contiguous(), None if bias is None else bias.to(x.dtype)
        turns = hasattr(upstream, "_float8_addmm_impl")  # it takes the weight transposed; 0.13 has only linear
        weight = tensor if transposed == turns else self.pack(self.unpack(tensor).t(), tensor, tensor.dtype)
        if turns:
            out: Tensor = upstream._float8_addmm_impl(x, weight, bias)
        else:
            unpatched = TorchAOBaseTensor.__torch_function__.__func__
            out = unpatched(Float8Tensor, torch.nn.functional.linear, (), (x, weight, bias))
        return out

    def _fits_torchao(self, x: Tensor, tensor: Any, transposed: bool) -> bool:
        codes, _, block = self.unpack(tensor).t() if transposed else self.unpack(tensor)
        recipe = RECIPES.get(block_for(tensor.act_quant_kwargs.granularity))
        if recipe is None or block != STORAGE[recipe].weight.block or codes.stride(1) != 1 or x.numel() == 0:
            return False
        return fallback_reason(recipe, Site(x.device, x.dtype, (codes.shape[0], codes.shape[1]))) is None


WRAPPER = WRAPPERS[Float8Tensor] = _Float8TensorWrapper()
