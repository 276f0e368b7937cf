"""Inference with torchao's configs: weights stored as its `Float8Tensor` or `MXTensor`."""

from typing import Any

import torch
from torch import Tensor, nn
from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig
from torchao.quantization import (
    Float8DynamicActivationFloat8WeightConfig,
    Float8Tensor,
    Float8WeightOnlyConfig,
    PerBlock,
    PerRow,
    PerTensor,
)
from torchao.quantization.quantize_.workflows.float8.float8_tensor import QuantizeTensorToFloat8Kwargs
from torchao.quantization.utils import recommended_inductor_config_setter

from fp8bridge import records
from fp8bridge.adapters.protocol import Scheme, check_recipe
from fp8bridge.adapters.torchao import mx_tensor
from fp8bridge.adapters.torchao.float8_tensor import RECIPES, WRAPPER, block_for
from fp8bridge.errors import Error
from fp8bridge.kernels.scaling import (
    E4M3,
    MX_WIDTH,
    PER_STRIP,
    PER_TILE,
    QUOTIENT,
    Cast,
    element_scales,
    with_float_scales,
)
from fp8bridge.parallel.dtensors import local_weight
from fp8bridge.tensor import rounding
from fp8bridge.tensor.recipes import STORAGE
from fp8bridge.tensor.wrappers import is_fp8, unpack

_GRANULARITIES = {
    "tensorwise": [PerTensor(), PerTensor()],
    "rowwise": [PerRow(), PerRow()],
    "blockwise": [PerBlock(list(PER_STRIP)), PerBlock(list(PER_TILE))],
}


def resolve(recipe: Any) -> Scheme:
    if isinstance(recipe, Float8WeightOnlyConfig):
        return Scheme("torchao", "inference", "weight_only", recipe)
    if isinstance(recipe, Float8DynamicActivationFloat8WeightConfig):
        if recipe.activation_value_ub is not None:
            raise Error("activation_value_ub would turn an infinite activation into a number. Leave it unset.")
        if recipe.packing_format.name != "PLAIN":
            raise Error(f"packing_format={recipe.packing_format.name} is not supported. Use PLAIN.")
        if block_for(recipe.granularity[0]) not in RECIPES:
            raise Error(f"Activations cannot be scaled by {recipe.granularity[0]}. Use PerTensor() or PerRow().")
        return Scheme("torchao", "inference", RECIPES[block_for(recipe.granularity[0])], recipe)
    if isinstance(recipe, MXDynamicActivationMXWeightConfig):
        mx_tensor.check_rounding(recipe.scaling_mode)
        if (recipe.weight_dtype, recipe.block_size) != (E4M3, MX_WIDTH):
            raise Error(f"MXFP8 is e4m3 in blocks of {MX_WIDTH}. Leave the config's dtypes and block_size unset.")
        return Scheme("torchao", "inference", "mxfp8", recipe)
    configs = "Float8WeightOnlyConfig, Float8DynamicActivationFloat8WeightConfig or MXDynamicActivationMXWeightConfig"
    name = check_recipe("torchao", "inference", recipe, STORAGE, configs)
    if name == "mxfp8":
        return resolve(MXDynamicActivationMXWeightConfig())
    if name == "weight_only":
        return resolve(Float8WeightOnlyConfig(set_inductor_config=False))
    return resolve(
        Float8DynamicActivationFloat8WeightConfig(granularity=_GRANULARITIES[name], set_inductor_config=False)
    )


def existing_scheme(module: nn.Module, parameter: str = "weight") -> Scheme | None:
    own = records.of(module).linear_weights or ("weight",)
    weight: Any = local_weight(module, own[0] if parameter == "weight" else parameter)
    if parameter not in ("weight", *own):
        return None
    if type(weight) is mx_tensor.MXTensor and is_fp8(weight):
        return resolve(MXDynamicActivationMXWeightConfig(kernel_preference=weight.kernel_preference))
    if type(weight) is not Float8Tensor or weight.dim() != 2:
        return None
    settings = weight.act_quant_kwargs
    return resolve("weight_only" if settings is None else RECIPES.get(block_for(settings.granularity)))


def quantize(weight: Tensor, config: Any) -> Tensor:
    if config.set_inductor_config:
        recommended_inductor_config_setter()
    granularity, options = config.granularity, {}
    if isinstance(config, Float8DynamicActivationFloat8WeightConfig):
        granularity = config.granularity[1]
        options = {"mm_config": config.mm_config, "kernel_preference": config.kernel_preference}
        options["act_quant_kwargs"] = _activation_settings(config)
    # Our cast gives torchao's codes, for any width, and without its two float copies of the weight.
    sample = Float8Tensor.from_hp(weight.new_ones(PER_TILE), config.weight_dtype, granularity, **options)
    cast = Cast(block_for(granularity), config.weight_dtype, QUOTIENT, 0.0)
    return WRAPPER.pack(rounding.quantize(weight, cast), sample, weight.dtype)


def mend_zero_blocks(weight: Tensor) -> None:
    """Unpatched, torchao divides an all-zero block by a scale of zero, and stores NaN."""
    codes, scale, block = with_float_scales(unpack(weight))
    codes.view(torch.uint8).masked_fill_(element_scales(scale, block, codes.shape) == 0, 0)


def _activation_settings(config: Any) -> Any:
    return QuantizeTensorToFloat8Kwargs(
        config.activation_dtype,
        config.granularity[0],
        hp_value_lb=config.activation_value_lb,
        kernel_preference=config.kernel_preference,
    )
