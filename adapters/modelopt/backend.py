"""The steps of `prepare` with ModelOpt."""

import contextlib
import functools
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge import records
from fp8bridge._torch.modules import own_buffers, own_children, own_parameters, remove_forward_hook
from fp8bridge.adapters.modelopt import calibration, inserting, masks, quantizers
from fp8bridge.adapters.protocol import (
    MASK,
    Adapter,
    Description,
    PrepareJob,
    Scheme,
    Site,
    check_recipe,
    enter_experts,
)
from fp8bridge.errors import Error, warn
from fp8bridge.kernels.scaling import Cast
from fp8bridge.layers import experts, kinds, transformers_experts
from fp8bridge.parallel import agreement, dtensors, feeding, meshes
from fp8bridge.tensor import rounding
from fp8bridge.tensor.native import Fp8Tensor
from fp8bridge.tensor.recipes import StorageRecipe
from fp8bridge.tensor.splits import Split
from fp8bridge.tensor.wrappers import is_fp8, unpack

_RECIPES = {"train": ("tensorwise", "rowwise", "mxfp8"), "inference": ("tensorwise", "rowwise", "mxfp8", "weight_only")}


class ModeloptAdapter(Adapter):
    converts_single_layers = False

    def resolve(self, mode: str, recipe: object) -> Scheme:
        if isinstance(recipe, Mapping) and "quant_cfg" in recipe:
            return Scheme("modelopt", mode, "custom", dict(recipe))
        name = check_recipe("modelopt", mode, recipe, _RECIPES[mode], "ModelOpt config")
        quantizers.config_for(name)
        return Scheme("modelopt", mode, name)

    def existing_scheme(self, module: nn.Module, parameter: str = "weight") -> Scheme | None:
        recipe, weight = quantizers.recipe_of(module, parameter), dtensors.local_weight(module)
        if "weight_quantizer" not in own_children(module):  # stacked experts, which a config of the user's has chosen
            is_rounded = recipe and quantizers.rounds_weight(module, parameter) and _has_scale_for_each_expert(module)
            return Scheme("modelopt", "train", str(recipe), {}) if is_rounded else None
        if recipe is None or parameter != "weight" or not (is_fp8(weight) or quantizers.rounds_weight(module)):
            return None
        if is_fp8(weight) and not (kinds.of(module) or kinds.EMBEDDING).is_linear:
            return None  # stored by fp8bridge, with its quantizers off
        return Scheme("modelopt", "inference" if is_fp8(weight) else "train", recipe)

    def skip_reason(self, scheme: Scheme, site: Site) -> str | None:
        if (module := site.experts) is None:
            return None
        if not _has_scale_for_each_expert(module):
            return "ModelOpt has no scale for each of these stacked experts, and backend='native' has"
        if site.is_expert_parallel and scheme.mode == "train":
            return "ModelOpt's quantizers cannot follow stacked experts over 'ep', and backend='native' can"
        return None

    def convert_experts(self, module: nn.Module, scheme: Scheme) -> None:
        rounding = {}
        scheme = scheme._replace(recipe=quantizers.recipe_of(module) or scheme.recipe)
        if scheme.mode == "inference":
            quantizers.switch_off(quantizers.own(module, "weight_"))
            names = {name: f"{name}_input_quantizer" for name in kinds.claimed(module)}
            rounding = {name: child for name, child in names.items() if getattr(module, child).is_enabled}
        enter_experts(module, scheme, None, rounding)

    def kernel(self, scheme: Scheme, site: Site) -> str:
        if scheme.mode == "train":
            return "ModelOpt, simulated in float: no speed-up"
        rounding = "" if scheme.recipe == "weight_only" else ", on an input that ModelOpt rounds to FP8"
        return site.kernel() + rounding

    def describe(self, module: Any, parameter: str = "weight") -> Description:
        if isinstance(module, quantizers.TensorQuantizer):
            is_calibrated = module.is_enabled or hasattr(module, "_amax")
            keys = {*own_buffers(module), *own_parameters(module)}
            return Description(bookkeeping=keys, calibrated=("_amax",) if is_calibrated else ())
        prefix = "" if parameter == "weight" else f"{parameter}_"  # a stack has only its input's, for all experts
        own = {name: getattr(module, f"{prefix}{name}_quantizer", None) for name in ("weight", "input")}
        is_masked, converted = masks.of(module) is not None, experts.record(module)
        of_experts = own_children(module).get(f"{parameter}_weight_quantizers", nn.Module()).children()
        found = {name: quantizers.amax_of(each) for name, each in own.items() if each and each.is_enabled}
        amaxes = {name: amax for name, amax in found.items() if amax is not None}
        attention = {name: each for name, each in module.named_children() if name.endswith("_bmm_quantizer")}
        of_cache = {name[0]: quantizers.cache_amax(each) for name, each in attention.items() if name[0] in "kv"}
        amaxes |= {role: amax for role, amax in of_cache.items() if amax is not None}
        return Description(
            "calibrated" if any(hasattr(each, "_amax") for each in quantizers.own(module, "input_")) else "dynamic",
            amaxes,
            functools.partial(_pruned_share, module),
            "2:4 sparsity" if is_masked or records.of(module).pruned else None,
            served_recipe=quantizers.served_recipe(module, parameter),
            expert_amaxes=list(map(quantizers.amax_of, of_experts)),
            is_transformed=quantizers.is_transformed(module),
            other_format=quantizers.other_format(module),
            is_chosen_by_config="weight_quantizer" not in own_children(module)
            and (converted is None or converted.scheme.config is not None),
            irreversible_reason="ModelOpt masks its weight" if is_masked else _unstorable_reason(module),
            rounds=_rounds(module),
            bookkeeping=(MASK,),
            attention={
                name: name[0] if name[0] in amaxes else None for name, each in attention.items() if each.is_enabled
            },
        )

    def weight_casts(self, module: nn.Module, scheme: Scheme) -> list[Cast]:
        own = [each for each in quantizers.own(module, "weight_") if each.is_enabled]
        return [cast] if own and (cast := quantizers.cast_of(own[0])) else []

    def set_dither(self, module: nn.Module, cast: Cast | None) -> None:
        super().set_dither(module, cast)
        for each in quantizers.own(module, "weight_"):
            remove_forward_hook(each, quantizers.dither_weight)
            if cast is not None:
                each.register_forward_pre_hook(quantizers.dither_weight)

    def static_scales(self, module: nn.Module) -> dict[str, Tensor]:
        own = enumerate(quantizers.own(module, "input_"))
        return {f"input amax {n}": each._amax for n, each in own if each.is_enabled and hasattr(each, "_amax")}

    def drop_static_scales(self, module: nn.Module) -> None:
        for each in () if _rounds(module) else quantizers.own(module):
            if each.num_bits == quantizers.E4M3:
                own_buffers(each).pop("_amax", None)

    def check(self, job: PrepareJob) -> None:
        scheme, given = job.scheme, job.calibration
        if job.sparsity not in (None, "2:4"):
            raise Error(f"sparsity must be '2:4' or None, not {job.sparsity!r}.")
        feeding.check("calibration", given)
        if given is not None and (
            scheme.recipe == "mxfp8" or (scheme.mode == "inference" and scheme.recipe in ("weight_only", "rowwise"))
        ):
            raise Error(
                f"recipe={scheme.recipe!r} has no scale to calibrate. Use 'tensorwise', or leave calibration unset."
            )
        if (job.new or job.experts) and any(quantizers.own(module) for module in job.model.modules()):
            raise Error(
                "ModelOpt has quantized this model already, and converts a model only once. Prepare a float copy."
            )
        if (
            given is not None
            and not (job.new or job.experts)
            and not any(hasattr(each, "_amax") for _, each in quantizers.enabled(job.model))
        ):
            raise Error("The model has dynamic scales already. To calibrate, prepare a fresh float copy.")
        if given is not None and not (job.new or job.experts):
            warn("The model is calibrated already, and keeps its scales. To calibrate again, prepare a float copy.")
        for name, module in (job.new | job.present).items():
            weight: Any = own_parameters(module)["weight"]
            if weight.is_meta and given is not None:
                raise Error(f"{name} is on the meta device. Load its weights to calibrate it.")
            if (
                job.sparsity
                and is_fp8(dtensors.local_part(weight))
                and not records.of(module).pruned
                and masks.fits(module)
            ):
                raise Error(f"{name} is stored in FP8 already, and cannot be pruned. Prepare a fresh float copy.")
            if name in job.input_shards and (masks.of(module) is not None or (job.sparsity and masks.fits(module))):
                masks.check_columns(name, weight.shape[1], job.input_shards[name])
        algorithm = inserting.config_of(scheme).get("algorithm", "max")
        if (
            job.new
            and algorithm not in ("max", None)
            and (given is None or (job.mesh and meshes.working_dimensions(job.mesh)))
        ):
            raise Error(
                f"ModelOpt's algorithm {algorithm!r} needs calibration=, and no mesh: it would edit each rank's "
                "weights differently. Pass the mesh to a second prepare, or use 'max'."
            )

    @contextlib.contextmanager
    def starting(self, job: PrepareJob) -> Iterator[Collection[nn.Module]]:
        layers, is_new = job.new | job.present, bool(job.new or job.experts)
        with inserting.on_failure(job.model):
            # The masks come first: older versions cannot add them to a quantized model.
            if job.sparsity and job.scheme.mode == "train" and all(masks.of(each) is None for each in layers.values()):
                masks.choose_masks(job.model, [name for name, each in layers.items() if masks.fits(each)])
            if is_new:
                agreement.together(job.mesh, lambda: inserting.insert_quantizers(job))
            declined = {each for each in layers.values() if not self.existing_scheme(each)}
            yield declined | {each for each in job.experts if not _rounds(each)}
            if is_new and job.calibration is not None:  # last, because some algorithms end by editing the weights
                algorithm = inserting.config_of(job.scheme).get("algorithm") or "max"
                calibration.run(job.model, job.calibration, algorithm, job.mesh)
        for module in layers.values():  # only now, because no write to a tensor can be undone
            masks.zero_pruned(module)
            if job.sparsity and job.scheme.mode == "inference" and masks.fits(module):
                masks.prune_for_good(module)

    def revert(self, module: nn.Module, to_store: bool = False) -> None:
        self.set_dither(module, None)
        if not (to_store and (kinds.of(module) or kinds.EMBEDDING).is_linear):
            quantizers.switch_off(quantizers.own(module))

    def quantize(self, weight: Tensor, scheme: Scheme, module: Any) -> Tensor:
        """Held as the native tensor, which shards. The weight that `mtq.compress` makes does not."""
        own = quantizers.own(module, "weight_")
        cast: Any = quantizers.cast_of(own[0])
        matrix = rounding.quantize(weight, cast)
        quantizers.switch_off(own)
        return Fp8Tensor(matrix, StorageRecipe(cast, None), weight.dtype)

    def finish(self, job: PrepareJob, splits: Mapping[nn.Module, Split]) -> None:
        """Tells the quantizers that will be handed plain shards how those were cut."""
        for module, split in splits.items():
            quantizers.SPLITS[module.weight_quantizer] = [split]  # type: ignore[index]
            if split.dim == 1:
                quantizers.SPLITS[module.input_quantizer] = [split._replace(dim=-1)]  # type: ignore[index]
        for module in job.model.modules():
            split_heads = splits.get(own_children(module).get("to_q"))  # type: ignore[arg-type]
            for name in quantizers.ATTENTION if split_heads and hasattr(module, "q_bmm_quantizer") else ():
                quantizers.SPLITS[getattr(module, name)] = [split_heads._replace(dim=1)]  # type: ignore[union-attr]


def _has_scale_for_each_expert(module: nn.Module) -> bool:
    return transformers_experts.is_registered(module) and not module.is_transposed


def _unstorable_reason(module: nn.Module) -> str | None:
    if not quantizers.rounds_weight(module) or not (kinds.of(module) or kinds.EMBEDDING).is_linear:
        return None
    if quantizers.has_low_rank_branch(module):
        return "a low-rank branch holds a part of its weight"
    return None if quantizers.cast_of(module.weight_quantizer) else "no stored weight has the scales of its config"


def _rounds(module: nn.Module) -> bool:
    return any(each.is_enabled and each.num_bits == quantizers.E4M3 for each in quantizers.own(module, "weight_"))


def _pruned_share(module: nn.Module) -> float | None:
    weight = dtensors.local_weight(module)
    if not is_fp8(weight) or not records.of(module).pruned:
        return masks.pruned_share(module)
    codes = unpack(weight).codes.view(torch.uint8)  # type: ignore[arg-type]
    return 1 - int(torch.count_nonzero(codes & 0x7F)) / max(codes.numel(), 1)


def _forget_failed_imports() -> None:
    """ModelOpt imports PuLP, which keeps the errors of absent solvers. Their tracebacks hold the first model."""
    for module in [each for name, each in sys.modules.items() if name.startswith("pulp.")]:
        for solver in (each for each in vars(module).values() if isinstance(each, type)):
            for error in (each for each in vars(solver).values() if isinstance(each, BaseException)):
                error.__traceback__ = error.__context__ = None


_forget_failed_imports()
ADAPTER = ModeloptAdapter()
