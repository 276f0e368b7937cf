"""`mtq.quantize` and `mts.sparsify`, on the layers that `prepare` has chosen."""

import contextlib
import glob
import io
from collections.abc import Mapping
from typing import Any

import torch
from modelopt.torch import quantization as mtq
from torch import Tensor, nn

from fp8bridge import kernels
from fp8bridge.adapters.modelopt import calibration, masks, quantizers
from fp8bridge.adapters.protocol import Adapter, Job, Scheme, Site, check_recipe
from fp8bridge.errors import Error, warn
from fp8bridge.parallel import collectives, dtensors
from fp8bridge.scaled.recipes import STORAGE
from fp8bridge.scaled.splits import Split
from fp8bridge.scaled.tensor import Fp8Tensor
from fp8bridge.scaled.wrappers import is_fp8, unpack

_TRAINING = ("tensorwise", "rowwise")
_PRUNED = "_fp8bridge_pruned"


class ModeloptAdapter(Adapter):
    rewrites_model = True

    def resolve(self, mode: str, recipe: object) -> Scheme:
        if isinstance(recipe, Mapping) and "quant_cfg" in recipe:
            return Scheme("modelopt", mode, "custom", dict(recipe))
        name = check_recipe(
            "modelopt", mode, recipe, _TRAINING if mode == "train" else quantizers.RECIPES, "ModelOpt config"
        )
        quantizers.config_for(name)
        return Scheme("modelopt", mode, name)

    def carried(self, module: nn.Module) -> Scheme | None:
        recipe, weight = quantizers.recipe_of(module), dtensors.local_weight(module)
        if recipe is None or not (is_fp8(weight) or module.weight_quantizer.is_enabled):  # type: ignore[union-attr]
            return None
        return Scheme("modelopt", "inference" if is_fp8(weight) else "train", recipe)

    def kernel(self, scheme: Scheme, site: Site) -> str:
        if scheme.mode == "train":
            return "ModelOpt, simulated in float: no speed-up"
        rounding = "" if scheme.recipe == "weight_only" else ", on an input that ModelOpt rounds to FP8"
        return kernels.describe(site.device, None) + rounding

    def scales(self, module: Any) -> str:
        return "calibrated" if hasattr(module.input_quantizer, "_amax") else "dynamic"

    def sparsity(self, module: Any) -> float | None:
        weight = dtensors.local_weight(module)
        if not is_fp8(weight) or not vars(module).get(_PRUNED):
            return masks.pruned_share(module)
        codes = unpack(weight).codes.view(torch.uint8)  # type: ignore[arg-type]
        return 1 - int(torch.count_nonzero(codes & 0x7F)) / max(codes.numel(), 1)

    def variant(self, module: nn.Module) -> str | None:
        return "2:4 sparsity" if vars(module).get(_PRUNED) or masks.of(module) is not None else None

    def fixed_amaxes(self, module: Any) -> dict[str, Tensor]:
        found = {name: getattr(module, f"{name}_quantizer") for name in ("weight", "input")}
        return {name: each._amax for name, each in found.items() if each.is_enabled and hasattr(each, "_amax")}

    def check(self, job: Job) -> None:
        scheme, given = job.scheme, job.calibration
        if job.sparsity not in (None, "2:4"):
            raise Error(f"sparsity must be '2:4' or None, not {job.sparsity!r}.")
        if given is not None and (
            isinstance(given, (Tensor, Mapping, str)) or not (callable(given) or hasattr(given, "__iter__"))
        ):
            raise Error(f"calibration takes batches or a function, not one {type(given).__name__}. Put it in a list.")
        if given is not None and scheme.mode == "inference" and scheme.recipe in ("weight_only", "rowwise"):
            raise Error(
                f"recipe={scheme.recipe!r} has no scale to calibrate. Use 'tensorwise', or leave calibration unset."
            )
        if job.new and any(quantizers.own(module) for module in job.model.modules()):
            raise Error(
                "ModelOpt has quantized this model already, and converts a model only once. Prepare a float copy."
            )
        if (
            given is not None
            and not job.new
            and not any(hasattr(each, "_amax") for _, each in quantizers.enabled(job.model))
        ):
            raise Error("The model has dynamic scales already. To calibrate, prepare a fresh float copy.")
        if given is not None and not job.new:
            warn("The model is calibrated already, and keeps its scales. To calibrate again, prepare a float copy.")
        for name, module in (job.new | job.present).items():
            weight: Any = module._parameters["weight"]
            if hasattr(weight, "metadata"):
                raise Error(
                    f"mtq.compress has packed {name}, which cannot be sharded. Use mode='inference' in its place."
                )
            if weight.is_meta and given is not None:
                raise Error(f"{name} is on the meta device. Load its weights to calibrate it.")
            if job.sparsity and is_fp8(dtensors.local_part(weight)) and not vars(module).get(_PRUNED) and _fits(module):
                raise Error(f"{name} is stored in FP8 already, and cannot be pruned. Prepare a fresh float copy.")
            if name in job.input_shards and (masks.of(module) is not None or (job.sparsity and _fits(module))):
                masks.check_columns(name, weight.shape[1], job.input_shards[name])
        algorithm = _config(scheme).get("algorithm", "max")
        if (
            job.new
            and algorithm not in ("max", None)
            and (given is None or (job.mesh and collectives.working_dimensions(job.mesh)))
        ):
            raise Error(
                f"ModelOpt's algorithm {algorithm!r} needs calibration=, and no mesh: it would edit each rank's "
                "weights differently. Pass the mesh to a second prepare, or use 'max'."
            )

    def rewrite(self, job: Job) -> None:
        layers = job.new | job.present
        # The masks come first: older versions cannot add them to a quantized model.
        if job.sparsity and job.scheme.mode == "train" and all(masks.of(each) is None for each in layers.values()):
            _choose_masks(job.model, [name for name, each in layers.items() if _fits(each)])
        if job.new:
            collectives.together(job.mesh, lambda: _insert_quantizers(job))
        if job.new and job.calibration is not None:
            calibration.run(job.model, job.calibration, _config(job.scheme).get("algorithm") or "max", job.mesh)

    def commit(self, job: Job) -> None:
        for module in (job.new | job.present).values():
            masks.zero_pruned(module)
            if job.sparsity and job.scheme.mode == "inference" and _fits(module) and not vars(module).get(_PRUNED):
                weight, vars(module)[_PRUNED] = module._parameters["weight"], True
                mask = dtensors.through_whole(weight, _mask)  # type: ignore[arg-type]
                dtensors.local_part(weight).data.masked_fill_(~dtensors.local_part(mask), 0)

    def quantize(self, weight: Tensor, scheme: Scheme, module: Any) -> Tensor:
        """Held as the native tensor, which shards. The weight that `mtq.compress` makes does not."""
        by_row = module.weight_quantizer.axis is not None
        matrix = kernels.quantize(weight, STORAGE["rowwise" if by_row else "tensorwise"].weight)
        module.weight_quantizer.disable()
        module.weight_quantizer._buffers.pop("_amax", None)
        return Fp8Tensor(matrix, "weight_only", weight.dtype, weight.shape)

    def finish(self, job: Job, splits: Mapping[nn.Module, Split]) -> None:
        """Tells the quantizers that will be handed plain shards how those were cut."""
        for module, split in splits.items():
            quantizers.SPLITS[module.weight_quantizer] = [split]  # type: ignore[index]
            if split.dim == 1:
                quantizers.SPLITS[module.input_quantizer] = [split._replace(dim=-1)]  # type: ignore[index]
        for module in job.model.modules():
            split_heads = splits.get(module._modules.get("to_q"))  # type: ignore[arg-type]
            for name in quantizers.ATTENTION if split_heads and hasattr(module, "q_bmm_quantizer") else ():
                quantizers.SPLITS[getattr(module, name)] = [split_heads._replace(dim=1)]  # type: ignore[union-attr]


def _config(scheme: Scheme) -> dict[str, Any]:
    return scheme.config or (quantizers.config_for(scheme.recipe) if scheme.recipe in quantizers.RECIPES else {})


def _insert_quantizers(job: Job) -> None:
    is_own_config, chosen = job.scheme.config is not None, set(job.new.values())
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            mtq.quantize(job.model, _config(job.scheme) | {"algorithm": None})
    except Exception as error:
        raise Error(f"ModelOpt refuses this model or config: {error}") from error
    follows_config = is_own_config and job.scheme.mode == "train"
    for module in job.model.modules():
        has_matrix = any(each.dim() > 1 for each in module.parameters(recurse=False))
        if module in job.unwanted or (
            module not in chosen and not (follows_config or (is_own_config and not has_matrix))
        ):
            for quantizer in quantizers.own(module):
                quantizer.disable()
        if not is_own_config:
            _complete_recipe(module, job.scheme.recipe, chosen)
    for name, quantizer in quantizers.enabled(job.model):
        if quantizer.num_bits != quantizers.E4M3:
            raise Error(f"The config gives {name} num_bits={quantizer.num_bits}, which is not FP8. Use (4, 3).")
    recipes = {quantizers.recipe_of(module) for module in chosen if ADAPTER.carried(module)}
    if not recipes:
        raise Error(
            "Nothing to convert: the ModelOpt config enables no weight quantizer on a layer that is not skipped."
        )
    if job.scheme.mode == "inference" and "custom" in recipes:
        raise Error("mode='inference' stores one scale per tensor or per row. Use such a config, or backend='native'.")


def _complete_recipe(module: Any, recipe: str, chosen: set[nn.Module]) -> None:
    """What a pattern of names cannot say."""
    if module in chosen and recipe == "rowwise" and isinstance(module, nn.modules.conv._ConvNd):
        module.input_quantizer = type(module.input_quantizer)(
            mtq.config.QuantizerAttributeConfig(**quantizers.PER_TENSOR)
        )
    if recipe != "weight_only" and module._modules.get("to_q") in chosen and hasattr(module, "q_bmm_quantizer"):
        for name in quantizers.ATTENTION:
            getattr(module, name).set_from_attribute_config(quantizers.PER_TENSOR | {"enable": True})


def _fits(module: Any) -> bool:
    """ModelOpt's rule, which is that of sparse tensor cores."""
    if not isinstance(module, (nn.Linear, nn.Conv2d)):
        return False
    rows, columns = masks.shape_of(module)[:2]
    return rows % 8 == 0 and columns % 16 == 0


def _mask(weight: Tensor) -> Tensor:
    if weight.is_meta:  # a checkpoint will fill it
        return torch.ones_like(weight, dtype=torch.bool)
    mask: Tensor = masks.upstream("magnitude").create_asp_mask(weight, "2:4 sparsity")
    return mask


def _choose_masks(model: nn.Module, names: list[str]) -> None:
    """Without ModelOpt's search, which would zero the pruned weights while calibration can still be refused."""
    from modelopt.torch.opt import apply_mode

    if not names:
        raise Error("No layer can be pruned: 2:4 needs outputs in multiples of 8, and inputs in multiples of 16.")
    masks.upstream("mode")  # importing it registers the mode
    rules: dict[str, Any] = {"*": None} | {glob.escape(name): {} for name in names}
    try:
        apply_mode(model, [("sparse_magnitude", {"nn.Linear": rules, "nn.Conv2d": rules})])
    except AssertionError as error:
        raise Error(f"ModelOpt refuses to prune this model: {error}") from error
    for module in map(model.get_submodule, names):
        if not masks.raw_weight(module).is_meta:
            module.set_mask(dtensors.through_whole(masks.raw_weight(module), _mask))  # type: ignore[operator]


ADAPTER = ModeloptAdapter()
