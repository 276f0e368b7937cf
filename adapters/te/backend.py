"""Layers that multiply through Transformer Engine, and a root that enters its autocast."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge import records
from fp8bridge._torch import autograd
from fp8bridge.adapters.protocol import CARRIED, Adapter, Description, PrepareJob, Scheme, Site
from fp8bridge.adapters.te import engine, package, recipes
from fp8bridge.adapters.te.engine import LinearRunner
from fp8bridge.errors import Error, warn
from fp8bridge.functional.activations import as_tokens, shaped_like
from fp8bridge.kernels.scaling import ALIGNMENT, E4M3, Cast
from fp8bridge.layers import classes
from fp8bridge.parallel import forwards, meshes
from fp8bridge.tensor import dither
from fp8bridge.tensor.splits import Split

# Not attributes: neither can be copied or pickled with its layer.
_runners: "weakref.WeakKeyDictionary[nn.Module, LinearRunner]" = weakref.WeakKeyDictionary()
_groups: "weakref.WeakKeyDictionary[nn.Module, Any]" = weakref.WeakKeyDictionary()


class TeLayer(classes.Fp8Layer):
    te_scheme: Scheme

    def local_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, split: Split | None) -> Tensor:
        if _checked_fallback_reason(self.te_scheme, x.device) or x.shape[-1] != weight.shape[1]:
            return super().local_linear(x, weight, bias, None)  # it too scales each shard by itself
        out = shaped_like(dither.around(self._multiply, as_tokens(x), weight, self.fp8_dither, None), x)
        return out if bias is None else out + bias.to(out.dtype)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle takes the history along."""
        history = ADAPTER.hidden_state(self) if self in _runners else records.of(self).te_history or {}
        record = records.with_changes(self, te_history={key: each.clone() for key, each in history.items()})
        return super().__getstate__() | record  # type: ignore[no-untyped-call,no-any-return]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars and (history := ADAPTER.hidden_state(self)) and f"{prefix}weight" in destination:
            setattr(destination[f"{prefix}weight"], CARRIED, torch.cat([each.flatten() for each in history.values()]))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        carried = getattr(state_dict.get(f"{prefix}weight"), CARRIED, None)
        if carried is not None and not carried.is_meta and (history := list(ADAPTER.hidden_state(self).values())):
            if len(carried) == sum(sizes := [each.numel() for each in history]):
                for each, saved in zip(history, carried.split(sizes), strict=True):
                    each.copy_(saved.view_as(each))
            else:
                warn("The saved amax history has another amax_history_len. Delayed scaling starts a new one.")
        pickled = state_dict.pop(f"{prefix}_extra_state", None)  # a te.Linear's, which is empty without delayed scaling
        if pickled is not None and len(pickled):
            warn("Transformer Engine's pickled amax history is not loaded. Delayed scaling starts a new one.")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _multiply(self, tokens: Tensor, weight: Tensor) -> Tensor:
        return _runner(self).multiply(tokens, weight, recipes.theirs(self.te_scheme), _groups.get(self))


def _runner(layer: nn.Module) -> LinearRunner:
    if layer not in _runners:
        with torch.inference_mode(False):
            _runners[layer] = LinearRunner()
            for key, values in (records.of(layer).te_history or {}).items():
                ADAPTER.hidden_state(layer)[key].copy_(values)
        records.update(layer, te_history=None)
    return _runners[layer]


def _checked_fallback_reason(scheme: Scheme, device: torch.device) -> str | None:
    reason = package.fallback_reason(device.type, scheme.recipe)
    if reason and scheme.recipe not in recipes.PORTABLE:
        raise Error(
            f"{reason}, and {type(scheme.config).__name__} runs on no others. "
            "Move the model to a GPU with FP8, or use recipe='tensorwise', 'blockwise' or 'mxfp8'."
        )
    return reason


def _in_autocast(model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    layers = [each for each in records.of(model).te_layers if isinstance(each, TeLayer)]
    if not layers or autograd.in_backward() or not _has_kernels(scheme := layers[0].te_scheme):
        return forward(*args, **kwargs)
    with engine.begin(recipes.theirs(scheme), _groups.get(layers[0]), is_root=True):
        if package.state().is_fp8_enabled() and package.state().get_fp8_recipe().delayed():
            for layer in layers:  # even an expert that this rank will not use
                _runner(layer).enlist()
        return forward(*args, **kwargs)


def _has_kernels(scheme: Scheme) -> bool:
    """On some device of this machine."""
    return any(package.fallback_reason(kind, scheme.recipe) is None for kind in ("cuda", "cpu"))


class TeAdapter(Adapter):
    scales_each_shard = True
    stores = False

    def resolve(self, mode: str, recipe: object) -> Scheme:
        return recipes.resolve(mode, recipe)

    def existing_scheme(self, module: nn.Module) -> Scheme | None:
        return module.te_scheme if isinstance(module, TeLayer) else None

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
        return _checked_fallback_reason(scheme, site.device)

    def kernel(self, scheme: Scheme, site: Site) -> str:
        reason = package.fallback_reason(site.device.type, scheme.recipe)
        if reason and scheme.recipe in recipes.PORTABLE:
            return f"{site.kernel(recipes.ours(scheme).output)}, as a fallback: {reason}"
        return "Transformer Engine"

    def weight_casts(self, module: nn.Module, scheme: Scheme) -> list[Cast]:
        cast = recipes.ours(scheme).output.b
        return [cast] if cast and scheme.recipe in (*recipes.PORTABLE, "delayed") else []

    def describe(self, module: Any, parameter: str = "weight") -> Description:
        if module.te_scheme.recipe != "delayed":
            return Description()
        limits = torch.finfo(E4M3).max / self.hidden_state(module)["scaling_fwd.scale"]
        variant = f"the {module.te_scheme.config.fp8_format.name} format"
        return Description(
            "delayed", {"input": limits[0], "weight": limits[1]}, variant=variant, served_recipe="tensorwise"
        )

    def convert(self, module: nn.Module, scheme: Scheme) -> None:
        classes.convert(module, TeLayer, recipes.ours(scheme))
        vars(module).update(te_scheme=scheme, gathered_cast=None)  # it casts the weight itself

    def revert(self, module: nn.Module, to_store: bool = False) -> None:
        super().revert(module)
        vars(module).pop("te_scheme", None)
        _runners.pop(module, None)

    def finish(self, job: PrepareJob, splits: Mapping[nn.Module, Split]) -> None:
        layers: list[Any] = list((job.present | job.new).values())
        if job.mesh is not None and layers[0].te_scheme.recipe not in recipes.PORTABLE:
            _groups.update(dict.fromkeys(layers, meshes.group_of(job.mesh)))
        if not records.of(job.model).te_layers:
            forwards.wrap(job.model, _in_autocast)
        records.update(job.model, te_layers=layers)

    def hidden_state(self, module: Any) -> dict[str, Tensor]:
        if module.te_scheme.recipe != "delayed":
            return {}
        return _runner(module).history(module.te_scheme.config, _groups.get(module))


ADAPTER = TeAdapter()
