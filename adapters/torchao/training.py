"""Training with a `Float8LinearConfig`."""

import dataclasses
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torchao.float8 import (
    Float8LinearConfig,
    GemmInputRole,
    ScalingGranularity,
    ScalingType,
    convert_to_float8_training,
)
from torchao.float8.float8_linear import Float8Linear
from torchao.float8.float8_linear import matmul_with_hp_or_float8_args as upstream
from torchao.float8.float8_utils import EPS
from torchao.prototype.moe_training.config import Float8TrainingOpConfig

from fp8bridge.adapters.protocol import Scheme, Site, check_recipe
from fp8bridge.adapters.torchao.training_tensor import TrainingTensor
from fp8bridge.adapters.torchao.weights import NO_FP8_CORES, NO_ROW_SCALING, PER_SHARD
from fp8bridge.functional import transforms
from fp8bridge.functional.activations import as_tokens, shaped_like, with_padding
from fp8bridge.kernels import devices
from fp8bridge.kernels.scaling import PER_ROW, PER_TENSOR, POWER_OF_TWO, RECIPROCAL, Cast
from fp8bridge.layers import classes
from fp8bridge.parallel import zero
from fp8bridge.tensor import dither, training_weight
from fp8bridge.tensor.recipes import Product, TrainingRecipe
from fp8bridge.tensor.splits import Split
from fp8bridge.tensor.training_weight import GatheredWeight

RECIPES = ("tensorwise", "rowwise")


def resolve(recipe: Any) -> Scheme:
    if isinstance(recipe, (Float8LinearConfig, Float8TrainingOpConfig)):
        return scheme_for(recipe, False)
    name = check_recipe(
        "torchao", "train", recipe, (*RECIPES, "blockwise", "mxfp8"), "config of torchao's for training"
    )
    return Scheme("torchao", "train", name, Float8LinearConfig.from_recipe_name(name))


def scheme_for(config: Any, is_stack: bool) -> Scheme:
    """The config for experts has a recipe for linear layers, and always multiplies stacks by rows."""
    if isinstance(config, Float8TrainingOpConfig):
        config = Float8LinearConfig.from_recipe_name("rowwise" if is_stack else config.float8_linear_recipe)
    return _scheme(config)


def existing_scheme(module: Any) -> Scheme | None:
    return _scheme(module.config) if isinstance(module, (Float8Linear, TorchaoLayer)) else None


def fallback_reason(config: Any, site: Site) -> str | None:
    return _fallback_reason(config, site.device, site.tp_dim is not None)


def _fallback_reason(config: Any, device: torch.device, is_split: bool) -> str | None:
    if not (config.emulate or devices.has_fp8_cores(device)):
        return NO_FP8_CORES
    by_rows = config.cast_config_input.scaling_granularity is ScalingGranularity.AXISWISE
    if by_rows and not (config.emulate or devices.has_row_scaling(device)):
        return NO_ROW_SCALING
    return PER_SHARD if is_split else None


def convert(module: nn.Module, config: Any) -> None:
    classes.convert(module, TorchaoLayer, as_recipe(config))
    vars(module).update(_attributes(config))


def revert(module: nn.Module) -> None:
    for name in _attributes(module.config):
        del vars(module)[name]
    classes.revert(module)


def _attributes(config: Any) -> dict[str, Any]:
    """Whatever torchao's conversion adds to a Linear. That call also steers the compiler around a Triton bug."""
    plain = nn.Linear(1, 1, device="meta")
    converted = convert_to_float8_training(plain, config=config)
    return {name: value for name, value in vars(converted).items() if name not in vars(plain)}


def as_recipe(config: Any) -> TrainingRecipe:
    def cast(operand: str) -> Cast | None:
        settings = getattr(config, f"cast_config_{operand}")
        if settings.scaling_type is ScalingType.DISABLED:
            return None
        block = PER_ROW if settings.scaling_granularity is ScalingGranularity.AXISWISE else PER_TENSOR
        return Cast(
            block, settings.target_dtype, POWER_OF_TWO if config.round_scales_to_power_of_2 else RECIPROCAL, EPS
        )

    def product(result: str, a: str, b: str) -> Product:
        return Product(cast(a), cast(b), getattr(config, f"gemm_config_{result}").use_fast_accum)

    return TrainingRecipe(
        product("output", "input", "weight"),
        product("grad_input", "grad_output", "weight_for_grad_input"),
        product("grad_weight", "grad_output_for_grad_weight", "input_for_grad_weight"),
    )


class TorchaoLayer(classes.Fp8Layer):
    linear_base = Float8Linear
    config: Any
    linear_mm_config: Any

    def local_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, split: Split | None) -> Tensor:
        if (
            _fallback_reason(self.config, x.device, split is not None)
            or transforms.are_active()  # torchao's function takes no vmap or jvp
            or x.numel() == 0
            or x.shape[-1] != weight.shape[1]
        ):
            out = super().local_linear(x, weight, None, split)
        else:
            out = shaped_like(with_padding(self._on_torchao, as_tokens(x), weight), x)
        return out if bias is None else out + bias.to(out.dtype)  # after the rounding, as torchao adds it

    def _on_torchao(self, tokens: Tensor, weight: Tensor) -> Tensor:
        configs = self.linear_mm_config, self.config
        if isinstance(weight, GatheredWeight) or zero.is_managed(weight) or self.fp8_dither:
            return Matmul.apply(tokens, weight, *configs, self.fp8_dither)  # type: ignore[no-any-return,no-untyped-call]
        return upstream.apply(tokens, weight.t(), *configs)  # type: ignore[no-any-return]


def _scheme(config: Any) -> Scheme:
    bare = dataclasses.replace(config, emulate=False, pad_inner_dim=False, enable_fsdp_float8_all_gather=False)
    names = (name for name in (*RECIPES, "rowwise_with_gw_hp") if Float8LinearConfig.from_recipe_name(name) == bare)
    return Scheme("torchao", "train", next(names, "custom"), config)


@torch.compiler.allow_in_graph
class Matmul(torch.autograd.Function):
    """It saves the gathered weight itself, which FSDP or ZeRO-3 frees and fills again. A view would keep its memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, mm_config: Any, config: Any, dithered: Cast | None) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.configs = {"linear_mm_config": mm_config, "config": config}
        unsaved = SimpleNamespace(save_for_backward=lambda *tensors: None)
        if dithered is not None:
            weight = GatheredWeight(dither.quantize(weight, dithered), weight.dtype)
            if dithered.rule == RECIPROCAL:  # as in `TrainingRecipe.input_cast`
                config = dataclasses.replace(config, round_scales_to_power_of_2=False)
        weight_t = _as_theirs(weight.t(), mm_config) if isinstance(weight, GatheredWeight) else weight.t()
        return upstream.forward(unsaved, x, weight_t, mm_config, config)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight), config = ctx.saved_tensors, ctx.configs["config"]
        if not isinstance(weight, GatheredWeight):
            weight_t = weight.t()
        elif weight.block == PER_TENSOR and config.cast_config_weight == config.cast_config_weight_for_grad_input:
            weight_t = _as_theirs(weight.t(), ctx.configs["linear_mm_config"])
        else:  # the backward scales the other axis
            weight_t = training_weight.dequantized(weight).t()
        grad_x, grad_weight_t, *_ = upstream.backward(SimpleNamespace(saved_tensors=(x, weight_t), **ctx.configs), grad)
        return grad_x, grad_weight_t.t(), None, None, None


def _as_theirs(weight_t: Any, mm_config: Any) -> Any:
    codes, scale, block = training_weight.unpack(weight_t)
    scale, axis = (scale.view(()), None) if block == PER_TENSOR else (scale, 0)
    return TrainingTensor(codes, scale.reciprocal(), weight_t.dtype, mm_config, GemmInputRole.WEIGHT, axis)
