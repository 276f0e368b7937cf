"""Training with an `MXFP8TrainingOpConfig`, as torchao's `MXFP8Linear` does."""

import functools
from typing import Any

from torch import Tensor, nn
from torchao.prototype.moe_training.config import MXFP8TrainingOpConfig
from torchao.prototype.moe_training.mxfp8_linear import MXFP8Linear, _to_mxfp8_then_scaled_mm

from fp8bridge.adapters.protocol import Scheme, Site
from fp8bridge.adapters.torchao import mx_tensor
from fp8bridge.functional.activations import as_tokens, shaped_like, with_padding
from fp8bridge.kernels.scaling import MX_WIDTH
from fp8bridge.layers import classes
from fp8bridge.tensor import dither
from fp8bridge.tensor.recipes import TRAINING, Product, TrainingRecipe
from fp8bridge.tensor.splits import Split

_SETTINGS = ("kernel_preference", "scale_calculation_mode", "wgrad_with_hp")  # of the config, and of the layer


def takes(recipe: object) -> bool:
    return isinstance(recipe, MXFP8TrainingOpConfig) or (isinstance(recipe, str) and recipe == "mxfp8")


def resolve(recipe: Any) -> Scheme:
    config = MXFP8TrainingOpConfig() if isinstance(recipe, str) else recipe
    mx_tensor.check_rounding(config.scale_calculation_mode)
    return _scheme(config)


def existing_scheme(module: nn.Module) -> Scheme | None:
    if not isinstance(module, (MXFP8Linear, TorchaoMxLayer)):
        return None
    return _scheme(MXFP8TrainingOpConfig(**{name: getattr(module, name) for name in _SETTINGS}))


def scheme_for(config: Any, is_stack: bool) -> Scheme:
    return _scheme(config)


def fallback_reason(config: Any, site: Site) -> str | None:
    return mx_tensor.fallback_reason(config.kernel_preference, site._replace(stored=None))


def as_recipe(config: Any) -> TrainingRecipe:
    recipe = TRAINING["mxfp8"]
    return recipe._replace(weight_gradient=Product(None, None)) if config.wgrad_with_hp else recipe


def convert(module: nn.Module, config: Any) -> None:
    classes.convert(module, TorchaoMxLayer, as_recipe(config))
    vars(module).update({name: getattr(config, name) for name in _SETTINGS})


def revert(module: Any) -> None:
    for name in () if issubclass(module.fp8_origin[0], MXFP8Linear) else _SETTINGS:
        del vars(module)[name]
    classes.revert(module)


class TorchaoMxLayer(classes.Fp8Layer):
    linear_base = MXFP8Linear
    kernel_preference: Any
    scale_calculation_mode: Any
    wgrad_with_hp: bool

    def local_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, split: Split | None) -> Tensor:
        tokens = as_tokens(x)
        is_fit = x.numel() and x.shape[-1] == weight.shape[1] and not (split and split.step % MX_WIDTH)
        if not is_fit or mx_tensor.fallback_reason(self.kernel_preference, Site(x.device, tokens.dtype, (0, 0))):
            out = super().local_linear(x, weight, None, split)
        else:
            padded = functools.partial(with_padding, self._on_torchao, multiple=MX_WIDTH)
            out = shaped_like(dither.around(padded, tokens, weight, self.fp8_dither, split), x)
        return out if bias is None else out + bias.to(out.dtype)  # after the rounding, as torchao adds it

    def _on_torchao(self, tokens: Tensor, weight: Tensor) -> Tensor:
        settings = (self.kernel_preference, self.scale_calculation_mode, self.wgrad_with_hp)
        out: Tensor = _to_mxfp8_then_scaled_mm(tokens.contiguous(), weight.to(tokens.dtype).contiguous(), *settings)
        return out


def _scheme(config: Any) -> Scheme:
    return Scheme("torchao", "train", "mxfp8_with_gw_hp" if config.wgrad_with_hp else "mxfp8", config)
