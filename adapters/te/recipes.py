"""Transformer Engine's recipes: by name, as its objects, and as ours for where its kernels cannot run."""

import functools
from typing import Any

from fp8bridge.adapters.protocol import Scheme, check_recipe
from fp8bridge.adapters.te import package
from fp8bridge.errors import Error
from fp8bridge.kernels.scaling import E4M3, E5M2, MX, PER_STRIP, PER_TENSOR, PER_TILE, POWER_OF_TWO, RECIPROCAL, Cast
from fp8bridge.tensor.recipes import TRAINING, Product, TrainingRecipe

_CLASSES = {
    "tensorwise": "Float8CurrentScaling",
    "blockwise": "Float8BlockScaling",
    "mxfp8": "MXFP8BlockScaling",
    "delayed": "DelayedScaling",
}
PORTABLE = ("tensorwise", "blockwise", "mxfp8")


def resolve(mode: str, recipe: object) -> Scheme:
    if mode != "train":
        raise Error("backend='te' has no mode='inference'. Use backend='native' or 'torchao'.")
    classes = [cls.__name__ for cls in type(recipe).__mro__ if cls.__module__.startswith("transformer_engine.")]
    if "Recipe" not in classes:
        return Scheme("te", mode, check_recipe("te", mode, recipe, PORTABLE, "Transformer Engine recipe"))
    return Scheme("te", mode, next((name for name, cls in _CLASSES.items() if cls in classes), classes[0]), recipe)


def theirs(scheme: Scheme) -> Any:
    return _default(scheme.recipe) if scheme.config is None else scheme.config


@functools.cache
def _default(name: str) -> Any:
    return getattr(package.module("common.recipe"), _CLASSES[name])()


def ours(scheme: Scheme) -> TrainingRecipe:
    """The same casts. It means something only for the portable recipes."""
    config, by_blocks = scheme.config, scheme.recipe == "blockwise"
    if scheme.recipe not in PORTABLE or (config is None and scheme.recipe == "tensorwise"):
        return TRAINING["tensorwise"]
    gradient_dtype = E5M2 if config and config.fp8_format.name == "HYBRID" else E4M3
    if scheme.recipe == "mxfp8":
        backward = Product(MX._replace(dtype=gradient_dtype), MX)
        return TrainingRecipe(Product(MX, MX), backward, backward)

    def cast(operand: str, settings: str, dims: int, dtype: Any = E4M3) -> Cast:
        block = (
            {1: PER_STRIP, 2: PER_TILE}[getattr(config, f"{operand}_block_scaling_dim", dims)]
            if by_blocks
            else PER_TENSOR
        )
        is_exact = config is None or getattr(config, f"fp8_quant_{settings}").power_2_scale
        return Cast(block, dtype, POWER_OF_TWO if is_exact else RECIPROCAL)

    x, weight = cast("x", "fwd_inp", 1), cast("w", "fwd_weight", 2)
    gradient = cast("grad", "bwd_grad", 1, gradient_dtype)
    return TrainingRecipe(Product(x, weight, not by_blocks), Product(gradient, weight), Product(gradient, x))
