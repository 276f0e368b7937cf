"""The steps of `prepare` with Transformer Engine, and a root that enters its autocast."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge import records
from fp8bridge._torch import autograd
from fp8bridge.adapters.protocol import Adapter, Description, Packed, PrepareJob, Scheme, Site
from fp8bridge.adapters.te import engine, own_layers, package, recipes, tensors
from fp8bridge.adapters.te.layer import GROUPS, RUNNERS, TeLayer, checked_fallback_reason
from fp8bridge.adapters.te.own_layers import FusedLayer
from fp8bridge.kernels.scaling import ALIGNMENT, E4M3, Cast
from fp8bridge.layers import classes
from fp8bridge.parallel import forwards, meshes
from fp8bridge.tensor.splits import Split

_OF_TRAINING = ("te_scheme", "fp8_recipe", "fp8_dither", "gathered_cast", "gathered_stacks")


def _in_autocast(model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    layers = [each for each in records.of(model).te_layers if ADAPTER.existing_scheme(each)]
    if not layers or autograd.in_backward() or not _has_kernels(scheme := layers[0].te_scheme):
        return forward(*args, **kwargs)
    with engine.begin(recipes.theirs(scheme), GROUPS.get(layers[0]), is_root=True):
        if package.state().is_fp8_enabled() and package.state().get_fp8_recipe().delayed():
            for layer in layers:  # even an expert that this rank will not use
                layer.enlist()
        return forward(*args, **kwargs)


def _has_kernels(scheme: Scheme) -> bool:
    """On some device of this machine."""
    return any(package.fallback_reason(kind, scheme.recipe) is None for kind in ("cuda", "cpu"))


class TeAdapter(Adapter):
    scales_each_shard = True
    stores = False

    def resolve(self, mode: str, recipe: object) -> Scheme:
        return recipes.resolve(mode, recipe)

    def existing_scheme(self, module: nn.Module, parameter: str = "weight") -> Scheme | None:
        is_weight = parameter in ("weight", *records.of(module).linear_weights)
        return module.te_scheme if isinstance(module, TeLayer) and is_weight else None

    def open(self, module: nn.Module) -> None:
        if package.import_failure() is None:
            own_layers.open_module(module)

    def packed(self, weight: Tensor) -> Packed | None:
        return tensors.packed(weight)

    def recipe_in_use(self, module: Any) -> object:
        has_recipe = isinstance(module, FusedLayer) and (
            module.fp8_initialized or getattr(module, "fp8_parameters", False)
        )
        return module.fp8_meta["recipe"] if has_recipe else None

    def skip_reason(self, scheme: Scheme, site: Site) -> str | None:
        if site.experts is not None:
            return "backend='te' leaves stacked experts in float, and backend='native' converts them"
        multiples = [ALIGNMENT * (site.tp_size if dim == site.tp_dim else 1) for dim in range(2)]
        if any(size % multiple for size, multiple in zip(site.shape, multiples, strict=True)):
            return f"Transformer Engine needs widths in multiples of {ALIGNMENT}{' on each rank' * (site.tp_size > 1)}"
        return None

    def fallback_reason(self, scheme: Scheme, site: Site) -> str | None:
        if _has_kernels(scheme) and (site.device.type == "meta" or scheme.recipe not in recipes.PORTABLE):
            return None  # the model may have yet to be moved
        return checked_fallback_reason(scheme, site.device)

    def kernel(self, scheme: Scheme, site: Site) -> str:
        reason = package.fallback_reason(site.device.type, scheme.recipe)
        if reason and scheme.recipe in recipes.PORTABLE:
            return f"{site.kernel(recipes.ours(scheme).output)}, as a fallback: {reason}"
        return "Transformer Engine"

    def weight_casts(self, module: nn.Module, scheme: Scheme) -> list[Cast]:
        cast = recipes.ours(scheme).output.b
        return [cast] if cast and scheme.recipe in (*recipes.PORTABLE, "delayed") else []

    def describe(self, module: Any, parameter: str = "weight") -> Description:
        is_own = issubclass(classes.original_class(module), own_layers.BasicLinear) or isinstance(module, FusedLayer)
        if (scheme := self.existing_scheme(module)) is None or scheme.recipe != "delayed":
            return Description(is_chosen_by_config=is_own)
        history = module.history()
        limits = torch.finfo(E4M3).max / history["scaling_fwd.scale"] if history else ()
        amaxes = dict(zip(("input", "weight"), limits, strict=False))
        variant = f"the {scheme.config.fp8_format.name} format"
        return Description("delayed", amaxes, variant=variant, served_recipe="tensorwise", is_chosen_by_config=is_own)

    def convert(self, module: nn.Module, scheme: Scheme) -> None:
        recipe, weights = recipes.ours(scheme), records.of(module).linear_weights
        if not isinstance(module, FusedLayer):
            classes.convert(module, TeLayer, recipe)
        # It takes a weight with one scale as that has been gathered, but not weights that it joins under one.
        is_joined = len(getattr(module, "weight_names", ())) > 1
        is_direct = isinstance(module, FusedLayer) or vars(module).get("gathered_cast")
        cast = recipe.output.b if scheme.recipe == "tensorwise" and is_direct and not is_joined else None
        vars(module).update(te_scheme=scheme, fp8_recipe=recipe, gathered_cast=cast)
        if weights:
            vars(module)["gathered_stacks"] = dict.fromkeys(weights, cast)

    def revert(self, module: nn.Module, to_store: bool = False) -> None:
        if not isinstance(module, FusedLayer):  # that stays open, since its own kernels cannot take a stored weight
            super().revert(module)
        for name in _OF_TRAINING:
            vars(module).pop(name, None)
        RUNNERS.pop(module, None)

    def finish(self, job: PrepareJob, splits: Mapping[nn.Module, Split]) -> None:
        layers: list[Any] = list((job.present | job.new).values())
        if job.mesh is not None and layers[0].te_scheme.recipe not in recipes.PORTABLE:
            GROUPS.update(dict.fromkeys(layers, meshes.group_of(job.mesh)))
        for module in splits:  # each shard has a scale of its own
            vars(module)["gathered_cast"] = None
        if not records.of(job.model).te_layers:
            forwards.wrap(job.model, _in_autocast)
        records.update(job.model, te_layers=layers)

    def hidden_state(self, module: Any) -> dict[str, Tensor]:
        history: dict[str, Tensor] = module.history()
        return history


ADAPTER = TeAdapter()
