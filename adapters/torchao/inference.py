"""Weights stored as torchao's `Float8Tensor`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchao.quantization import (
    Float8DynamicActivationFloat8WeightConfig,
    Float8Tensor,
    Float8WeightOnlyConfig,
    PerBlock,
    PerRow,
    PerTensor,
)
from torchao.quantization.quantize_.workflows.float8 import float8_tensor
from torchao.quantization.utils import recommended_inductor_config_setter

from fp8bridge.adapters.protocol import Scheme, Site, check_recipe
from fp8bridge.adapters.torchao.training import NO_FP8_CORES
from fp8bridge.errors import Error
from fp8bridge.kernels import devices
from fp8bridge.kernels.formats import (
    ALIGNMENT,
    BLOCK_WIDTH,
    PER_ROW,
    PER_STRIP,
    PER_TENSOR,
    PER_TILE,
    QUOTIENT,
    WHOLE,
    Block,
    Cast,
    Scaled,
    element_scales,
)
from fp8bridge.parallel.dtensors import local_weight
from fp8bridge.scaled.recipes import STORAGE
from fp8bridge.scaled.tensor import Fp8Tensor
from fp8bridge.scaled.wrappers import WRAPPERS, Wrapper

_GRANULARITIES = {
    "tensorwise": [PerTensor(), PerTensor()],
    "rowwise": [PerRow(), PerRow()],
    "blockwise": [PerBlock(list(PER_STRIP)), PerBlock(list(PER_TILE))],
}
_RECIPES = {PER_TENSOR: "tensorwise", PER_ROW: "rowwise", PER_STRIP: "blockwise"}  # by the activation's block
_EXACT_BLOCK = "_fp8bridge_block"  # block_size cannot tell a one-row shard with row scales from one with a single scale


def resolve(recipe: Any) -> Scheme:
    if isinstance(recipe, Float8WeightOnlyConfig):
        return Scheme("torchao", "inference", "weight_only", recipe)
    if isinstance(recipe, Float8DynamicActivationFloat8WeightConfig):
        if recipe.activation_value_ub is not None:
            raise Error("activation_value_ub would turn an infinite activation into a number. Leave it unset.")
        if recipe.packing_format.name != "PLAIN":
            raise Error(f"packing_format={recipe.packing_format.name} is not supported. Use PLAIN.")
        if _block(recipe.granularity[0]) not in _RECIPES:
            raise Error(f"Activations cannot be scaled by {recipe.granularity[0]}. Use PerTensor() or PerRow().")
        return Scheme("torchao", "inference", _RECIPES[_block(recipe.granularity[0])], recipe)
    configs = "Float8WeightOnlyConfig or Float8DynamicActivationFloat8WeightConfig"
    name = check_recipe("torchao", "inference", recipe, STORAGE, configs)
    if name == "weight_only":
        return resolve(Float8WeightOnlyConfig(set_inductor_config=False))
    return resolve(
        Float8DynamicActivationFloat8WeightConfig(granularity=_GRANULARITIES[name], set_inductor_config=False)
    )


def carried(module: nn.Module) -> Scheme | None:
    weight: Any = local_weight(module)
    if type(weight) is not Float8Tensor or weight.dim() != 2:
        return None
    cast = WRAPPER.activation(weight)
    return resolve("weight_only" if cast is None else _RECIPES[cast.block])


def obstacle(recipe: str, site: Site) -> str | None:
    multiple = BLOCK_WIDTH if recipe == "blockwise" else ALIGNMENT
    if not devices.has_fp8_cores(site.device):
        return NO_FP8_CORES
    if site.shape[0] % multiple or site.shape[1] % multiple:
        return f"torchao's {recipe} kernel needs widths that are multiples of {multiple}"
    if recipe != "tensorwise" and site.dtype != torch.bfloat16:
        return f"torchao's {recipe} kernel needs bfloat16"
    if site.shard_dim is not None and (recipe, site.shard_dim) != ("rowwise", 0):
        return f"torchao's {recipe} kernel cannot take the scales of gathered shards"
    return None


def activation_cast(config: Any) -> Cast:
    return _cast(_activation_settings(config))


def quantize(weight: Tensor, config: Any) -> Tensor:
    if config.set_inductor_config:
        recommended_inductor_config_setter()
    granularity, options = config.granularity, {}
    if isinstance(config, Float8DynamicActivationFloat8WeightConfig):
        granularity = config.granularity[1]
        options = {"mm_config": config.mm_config, "kernel_preference": config.kernel_preference}
        options["act_quant_kwargs"] = _activation_settings(config)
    # torchao takes only whole blocks, of more than one element. Zeros change no scale, and are cut off again.
    (rows, columns), block = weight.shape, _block(granularity)
    margins = (0, -columns % block[1] if block[1] else int(columns == 1), 0, -rows % (block[0] or 1))
    padded = (nn.functional.pad(weight, margins) if any(margins) else weight).contiguous()
    stored = Float8Tensor.from_hp(padded, config.weight_dtype, granularity, **options)
    codes = stored.qdata if padded.shape == weight.shape else stored.qdata[:rows, :columns].clone()
    return WRAPPER.pack(Scaled(codes, stored.scale, block), stored, weight.dtype)


def mend_zero_blocks(weight: Tensor) -> None:
    """Unpatched, torchao divides an all-zero block by a scale of zero, and stores NaN."""
    codes, scale, block = WRAPPER.unpack(weight)
    codes.view(torch.uint8).masked_fill_(element_scales(scale, block, codes.shape) == 0, 0)


class _Float8TensorWrapper(Wrapper):
    def unpack(self, tensor: Any) -> Scaled:
        codes, scale = tensor.qdata, tensor.scale
        block = getattr(tensor, _EXACT_BLOCK, None)
        if block is None:
            sizes = zip(tensor.block_size, codes.shape, strict=True)
            block = tuple(WHOLE if extent in (size, -1) else extent for extent, size in sizes)
        return Scaled(codes, scale, block)

    def pack(self, matrix: Scaled, like: Any, dtype: torch.dtype) -> Tensor:
        codes, scale, block = matrix
        sizes = [extent or size for extent, size in zip(block, codes.shape, strict=True)]
        out: Tensor = Float8Tensor(
            codes, scale, sizes, like.mm_config, like.act_quant_kwargs, like.kernel_preference, dtype
        )
        setattr(out, _EXACT_BLOCK, block)
        return out

    def reshape(self, tensor: Any, shape: Sequence[int]) -> Tensor:
        # A Float8Tensor always has the shape of its codes.
        return Fp8Tensor(self.unpack(tensor), "weight_only", tensor.dtype, shape)

    def activation(self, tensor: Any) -> Cast | None:
        return None if tensor.act_quant_kwargs is None else _cast(tensor.act_quant_kwargs)

    def weight_cast(self, matrix: Scaled) -> Cast:
        return Cast(matrix.block, matrix.codes.dtype, QUOTIENT, 0.0)

    def sums_fast(self, tensor: Any) -> bool:
        return tensor.mm_config is not None and bool(tensor.mm_config.use_fast_accum)

    def multiply(self, x: Tensor, tensor: Any, transposed: bool, bias: Tensor | None) -> Tensor:
        if tensor.act_quant_kwargs is None or not self._fits_torchao(x, tensor, transposed):
            return super().multiply(x, tensor, transposed, bias)
        operand = tensor if transposed else self.pack(self.unpack(tensor).t(), tensor, tensor.dtype)
        out: Tensor = float8_tensor._float8_addmm_impl(
            x.contiguous(), operand, None if bias is None else bias.to(x.dtype)
        )
        return out

    def _fits_torchao(self, x: Tensor, tensor: Any, transposed: bool) -> bool:
        codes, _, block = self.unpack(tensor).t() if transposed else self.unpack(tensor)
        recipe = _RECIPES[_block(tensor.act_quant_kwargs.granularity)]
        site = Site(x.device, x.dtype, (codes.shape[0], codes.shape[1]), None)
        usual = block == STORAGE[recipe].weight.block and codes.stride(1) == 1
        return usual and x.numel() > 0 and obstacle(recipe, site) is None


def _activation_settings(config: Any) -> Any:
    return float8_tensor.QuantizeTensorToFloat8Kwargs(
        config.activation_dtype,
        config.granularity[0],
        hp_value_lb=config.activation_value_lb,
        kernel_preference=config.kernel_preference,
    )


def _cast(settings: Any) -> Cast:
    return Cast(_block(settings.granularity), settings.float8_dtype, QUOTIENT, settings.hp_value_lb or 0.0)


def _block(granularity: Any) -> Block:
    if isinstance(granularity, PerTensor):
        return PER_TENSOR
    if isinstance(granularity, PerRow):
        return (WHOLE, 1) if granularity.dim in (0, -2) else PER_ROW
    if isinstance(granularity, PerBlock):
        return granularity.block_size[-2], granularity.block_size[-1]
    return 1, granularity.group_size


WRAPPER = WRAPPERS[Float8Tensor] = _Float8TensorWrapper()
