"""Quantization-aware training with a `QATConfig`: inputs and weights are rounded to FP8, and multiplied in float.

The rounding is ours, with torchao's values, so that a shard gets the scales of the whole. No gradient goes to a scale.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torchao.quantization.qat import QATConfig
from torchao.quantization.qat.fake_quantize_config import _infer_fake_quantize_configs

from fp8bridge import kernels
from fp8bridge._torch.modules import own_children
from fp8bridge.adapters.protocol import Scheme, Site
from fp8bridge.adapters.torchao import mx_tensor
from fp8bridge.adapters.torchao.float8_tensor import block_for
from fp8bridge.adapters.torchao.own_layers import is_theirs
from fp8bridge.errors import Error
from fp8bridge.kernels.scaling import E4M3, MX, MX_WIDTH, QUOTIENT, Cast
from fp8bridge.layers import classes
from fp8bridge.tensor import dither, splits
from fp8bridge.tensor.recipes import STORAGE, Product, TrainingRecipe
from fp8bridge.tensor.splits import Split

KERNEL = "torchao's QAT, simulated in float: no speed-up"
_IN_FLOAT = Product(None, None)


def takes(recipe: object) -> bool:
    """The config of such a scheme is the pair of casts."""
    return isinstance(recipe, (QATConfig, Product))


def resolve(recipe: Any) -> Scheme:
    if recipe.step != "prepare":
        raise Error("A QATConfig trains with step='prepare'. To store the model afterwards, pass mode='inference'.")
    own = recipe.activation_config, recipe.weight_config
    configs = own if recipe.base_config is None else _infer_fake_quantize_configs(recipe.base_config)
    if other := _other_format(configs):
        raise Error(f"The QATConfig trains for {other}, which is not FP8. Apply it with torchao's quantize_.")
    check(configs)
    return _scheme(_casts(configs))


def existing_scheme(module: Any) -> Scheme | None:
    if (configs := configs_of(module)) is not None:
        return None if _other_format(configs) else _scheme(_casts(configs))
    return _scheme(module.fp8_recipe.output) if isinstance(module, TorchaoQatLayer) else None


def other_format(module: nn.Module) -> str | None:
    return None if (configs := configs_of(module)) is None else _other_format(configs)


def configs_of(module: Any) -> tuple[Any, Any] | None:
    """Returns how one of torchao's own layers rounds its input and its weight."""
    if is_theirs(module, "MXFakeQuantizedLinear"):
        return module.activation_config, module.weight_config
    if not is_theirs(module, "FakeQuantizedLinear"):
        return None
    of_input, of_weight = module.activation_fake_quantizer, module.weight_fake_quantizer
    return getattr(of_input, "config", None), getattr(of_weight, "config", None)


def check(configs: tuple[Any, Any]) -> None:
    for config in configs:
        if getattr(config, "hp_value_ub", None) is not None:
            raise Error("hp_value_ub would turn an infinite activation into a number. Leave it unset.")
        if hasattr(config, "scaling_mode"):
            mx_tensor.check_rounding(config.scaling_mode)


def _other_format(configs: tuple[Any, Any]) -> str | None:
    if configs[1] is None:
        return "a float weight beside rounded inputs"
    for config in (each for each in configs if each is not None):
        name = type(config).__name__
        is_mxfp8 = name == "MXFakeQuantizeConfig" and (config.dtype, config.block_size) == (E4M3, MX_WIDTH)
        if not (is_mxfp8 or name == "Float8FakeQuantizeConfig"):
            return f"torchao's {name}"
    return None


def _casts(configs: tuple[Any, Any]) -> Product:
    return Product(_cast(configs[0]), _cast(configs[1]))


def _cast(config: Any) -> Cast | None:
    if config is None:
        return None
    if hasattr(config, "scaling_mode"):
        return MX
    return Cast(block_for(config.granularity), config.dtype, QUOTIENT, config.hp_value_lb or 0.0)


def _scheme(casts: Product) -> Scheme:
    def form(cast: Cast | None) -> object:
        return cast and (cast.block, cast.dtype, cast.scale_dtype)

    names = (
        name
        for name, each in STORAGE.items()
        if (form(each.activation), form(each.weight)) == (form(casts.a), form(casts.b))
    )
    return Scheme("torchao", "train", next(names, "custom"), casts)


def fallback_reason(config: object, site: Site) -> str | None:
    return None


def as_recipe(casts: Product) -> TrainingRecipe:
    return TrainingRecipe(casts, _IN_FLOAT, _IN_FLOAT)


def convert(module: nn.Module, casts: Product) -> None:
    classes.convert(module, TorchaoQatLayer, as_recipe(casts))


class TorchaoQatLayer(classes.Fp8Layer):
    replaces_forwards_in = ("torchao.",)

    def local_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, split: Split | None) -> Tensor:
        of_input, of_weight, _ = self.fp8_recipe.output
        if of_input is not None and x.numel() and self._is_enabled("activation"):
            by_inputs = split if split is not None and split.dim == 1 else None
            x = _rounded(x.reshape(-1, x.shape[-1]), of_input, by_inputs).view(x.shape)
        if of_weight is not None and self._is_enabled("weight"):
            dithered = self.fp8_dither
            weight = (
                dither.straight_through(weight, dithered, split) if dithered else _rounded(weight, of_weight, split)
            )
        return nn.functional.linear(x, weight, bias)

    def _is_enabled(self, operand: str) -> bool:
        """Users switch torchao's quantizers off for the first steps."""
        return bool(getattr(own_children(self).get(f"{operand}_fake_quantizer"), "enabled", True))


def _rounded(matrix: Tensor, cast: Cast, split: Split | None) -> Tensor:
    with torch.no_grad():
        values = kernels.dequantize(splits.quantize(matrix.detach(), cast, split), matrix.dtype)
    return values + (matrix - matrix.detach())
