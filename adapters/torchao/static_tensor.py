"""torchao's static activations, whose weights are `PrototypeFloat8Tensor`s. They run on the native backend."""

from typing import Any

from fp8bridge.adapters.protocol import Packed, Scheme
from fp8bridge.errors import Error
from fp8bridge.kernels.scaling import E4M3, PER_TENSOR, Scaled


def takes(recipe: object) -> bool:
    return type(recipe).__name__ == "Float8StaticActivationFloat8WeightConfig"


def resolve(config: Any) -> Scheme:
    if config.act_quant_scale is None:
        raise Error("That config measures its scales on batches. Pass recipe='tensorwise', and those as calibration=.")
    if config.weight_dtype != E4M3:
        raise Error("Weights beside static activations are stored in e4m3. Leave weight_dtype unset.")
    scale = _input_scale(config.act_quant_scale, config.activation_dtype, config.output_act_quant_scale)
    return Scheme("native", "inference", "tensorwise", input_scale=scale)


def packed(weight: Any) -> Packed | None:
    if type(weight).__name__ != "PrototypeFloat8Tensor" or weight.act_quant_scale is None or weight.dim() != 2:
        return None
    scale = _input_scale(weight.act_quant_scale, weight.act_quant_kwargs.float8_dtype, weight.output_act_quant_scale)
    if weight.scale.numel() > 1:
        raise Error("Static activations are adopted beside one scale for the weight. Use granularity=PerTensor().")
    return Packed(Scaled(weight.qdata, weight.scale.reshape(1, 1).float(), PER_TENSOR), scale)


def _input_scale(scale: Any, dtype: object, of_output: object) -> float:
    if scale.numel() > 1 or dtype != E4M3:
        raise Error("A static input has one scale, and is rounded to e4m3. Use PerTensor(), and no activation_dtype.")
    if of_output is not None:
        raise Error("No recipe rounds a layer's output. Leave quantize_and_dequantize_output and its scale unset.")
    return float(scale)
