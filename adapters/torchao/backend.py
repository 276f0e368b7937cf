"""torchao's recipes and tensor classes, on its kernels where they run and on ours elsewhere."""

import contextlib
import importlib
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn

from fp8bridge.adapters import gather_weight
from fp8bridge.adapters.protocol import Adapter, Description, Packed, PrepareJob, Scheme, Site
from fp8bridge.adapters.torchao import own_layers, static_tensor, weights
from fp8bridge.errors import Error
from fp8bridge.functional import grouped
from fp8bridge.kernels.scaling import MX, PER_TENSOR
from fp8bridge.layers import classes, kinds
from fp8bridge.parallel.dtensors import local_part, local_weight
from fp8bridge.tensor.recipes import TrainingRecipe
from fp8bridge.tensor.wrappers import is_fp8, unpack

try:
    from fp8bridge.adapters.torchao import (
        block_training,
        float8_tensor,
        inference,
        mx_tensor,
        mx_training,
        qat,
        training,
    )

    _TOO_OLD = None
except ImportError as error:
    importlib.import_module("torchao")
    _TOO_OLD = str(error)


def _trainer(recipe: object) -> Any:
    """Returns the module that serves a recipe's name or config."""
    return next((each for each in (mx_training, block_training, qat) if each.takes(recipe)), training)


def _training_scheme(module: nn.Module, parameter: str) -> Scheme | None:
    claimed = kinds.claimed(module)
    names = claimed if parameter == "weight" else claimed.keys() & {parameter}
    for name in (name for name in names if claimed[name].takes_recipe):
        weight: Any = local_weight(module, name)
        if gather_weight.catches_products(weight):
            return _trainer(weight.config).scheme_for(weight.config, claimed[name].is_stack)  # type: ignore[no-any-return]
    found = (each.existing_scheme(module) for each in (training, mx_training, block_training, qat))
    return next(filter(None, found), None) if parameter == "weight" else None


class TorchaoAdapter(Adapter):
    def resolve(self, mode: str, recipe: object) -> Scheme:
        if mode == "train":
            return _trainer(recipe).resolve(recipe)  # type: ignore[no-any-return]
        return (static_tensor if static_tensor.takes(recipe) else inference).resolve(recipe)  # type: ignore[no-any-return]

    def existing_scheme(self, module: nn.Module, parameter: str = "weight") -> Scheme | None:
        return _training_scheme(module, parameter) or inference.existing_scheme(module, parameter)

    def packed(self, weight: Tensor) -> Packed | None:
        return static_tensor.packed(weight)

    def fallback_reason(self, scheme: Scheme, site: Site) -> str | None:
        if site.experts is not None:
            return None if scheme.recipe == "weight_only" else "torchao's kernels for stacked experts are prototypes"
        if scheme.mode == "train":
            return _trainer(scheme.config).fallback_reason(scheme.config, site)  # type: ignore[no-any-return]
        if scheme.recipe == "mxfp8":
            return mx_tensor.fallback_reason(scheme.config.kernel_preference, site._replace(stored=MX))
        return None if scheme.recipe == "weight_only" else float8_tensor.fallback_reason(scheme.recipe, site)

    def skip_reason(self, scheme: Scheme, site: Site) -> str | None:
        if site.experts is not None and scheme.mode == "train" and not grouped.takes(self.training_recipe(scheme)):
            return "stacked experts need a recipe with all three matmuls in FP8"
        return None

    def check(self, job: PrepareJob) -> None:
        super().check(job)
        for module in job.adopted:
            if (scheme := _training_scheme(module, "weight")) is not None and mx_training.takes(scheme.config):
                mx_tensor.check_rounding(scheme.config.scale_calculation_mode)
            qat.check(qat.configs_of(module) or (None, None))

    def training_recipe(self, scheme: Scheme) -> TrainingRecipe:
        recipe: TrainingRecipe = _trainer(scheme.config).as_recipe(scheme.config)
        return recipe

    def kernel(self, scheme: Scheme, site: Site) -> str:
        if scheme.mode == "inference" and not weights.is_in_op_table(float8_tensor.Float8Tensor):
            return "torchao"
        if qat.takes(scheme.config):
            return qat.KERNEL
        if scheme.recipe == "weight_only":
            return site.kernel()
        if reason := self.fallback_reason(scheme, site):
            casts = self.training_recipe(scheme).output if scheme.mode == "train" else None
            return f"{site.kernel(casts)}, as a fallback: {reason}"
        if site.observed:  # as for a transposed weight
            return site.observed
        preference = getattr(scheme.config, "kernel_preference", None)
        is_emulated = getattr(scheme.config, "emulate", False) or getattr(preference, "name", None) == "EMULATED"
        return "torchao (emulated)" if is_emulated else "torchao"

    def describe(self, module: nn.Module, parameter: str = "weight") -> Description:
        if (scheme := _training_scheme(module, parameter)) is None:
            weights = (local_part(each) for each in module.parameters(recurse=False) if each.dim() > 1)
            rounds = not isinstance(module, nn.Embedding) and any(map(gather_weight.catches_products, weights))
            return Description(other_format=qat.other_format(module), rounds=rounds)
        return Description(
            served_recipe=scheme.recipe.removesuffix("_with_gw_hp"),
            stored_recipe=scheme.recipe if qat.takes(scheme.config) else None,
            irreversible_reason=own_layers.irreversible_reason(module),
            is_chosen_by_config=not (
                isinstance(module, classes.Fp8Layer) or own_layers.is_theirs(module, "Float8Linear", "MXFP8Linear")
            ),
        )

    def convert(self, module: nn.Module, scheme: Scheme) -> None:
        _trainer(scheme.config).convert(module, scheme.config)

    def revert(self, module: nn.Module, to_store: bool = False) -> None:
        if _training_scheme(module, "weight") is None:
            return
        if isinstance(module, mx_training.TorchaoMxLayer):
            mx_training.revert(module)
        elif isinstance(module, training.TorchaoLayer):
            training.revert(module)
        else:
            super().revert(module)
        own_layers.make_plain(module)

    def quantize(self, weight: Tensor, scheme: Scheme, module: nn.Module) -> Tensor:
        return (mx_tensor if scheme.recipe == "mxfp8" else inference).quantize(weight, scheme.config)  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def starting(self, job: PrepareJob) -> Iterator[Collection[nn.Module]]:
        yield ()
        for module in job.adopted if job.scheme.mode == "inference" else ():
            inference.mend_zero_blocks(local_weight(module))  # type: ignore[arg-type]


class OldTorchaoAdapter(Adapter):
    """It can read what a script has converted by itself, which is all that reports, checkpoints and exports need."""

    def resolve(self, mode: str, recipe: object) -> Scheme:
        raise Error(
            f"backend='torchao' needs torchao 0.18 or later ({_TOO_OLD}). "
            "Install fp8bridge with its extra, fp8bridge[torchao], or use backend='native'."
        )

    def check(self, job: Any) -> None:
        self.resolve(job.scheme.mode, None)

    def existing_scheme(self, module: Any, parameter: str = "weight") -> Scheme | None:
        if parameter != "weight":
            return None
        if hasattr(module, "linear_mm_config"):
            by_row = "AXISWISE" in str(getattr(module.config.cast_config_weight, "scaling_granularity", ""))
            return Scheme("torchao", "train", "rowwise" if by_row else "tensorwise")
        weight: Any = local_weight(module)
        if type(weight) not in weights.classes() or not is_fp8(weight):
            return None
        if not (hasattr(weight, "input_quant_func") or getattr(weight, "act_quant_kwargs", None)):
            return Scheme("torchao", "inference", "weight_only")
        return Scheme("torchao", "inference", "tensorwise" if unpack(weight).block == PER_TENSOR else "rowwise")

    def kernel(self, scheme: Scheme, site: Site) -> str:
        return "torchao"


ADAPTER = TorchaoAdapter() if _TOO_OLD is None else OldTorchaoAdapter()
