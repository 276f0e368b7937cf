"""A static input scale belongs to the weights that it was measured with, and ends when any of them changes.

Each module of a model with such scales notes how its parameters were when the scales came. A forward, a state dict and
a new adapter compare that with how they are now. They make no collective, and every rank comes to the same verdict.
Only `save` and `export`, which all ranks call, also compare the values of shards.
"""

import contextlib
import copy
import functools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from fp8bridge import adapters, records
from fp8bridge._torch import autograd, fsdp
from fp8bridge._torch.modules import own_children, own_parameters
from fp8bridge.errors import warn
from fp8bridge.kernels.scaling import FLOAT_DTYPES
from fp8bridge.layers import offloading
from fp8bridge.parallel import agreement, dtensors
from fp8bridge.tensor import grids
from fp8bridge.tensor.native import Fp8Tensor
from fp8bridge.tensor.wrappers import is_fp8, unpack
from fp8bridge.ties import Place

_ADAPTER_SETTINGS = ("active_adapters", "disable_adapters", "scaling")
_REWRITING: list[nn.Module] = []
_LENT: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # the models whose state dicts someone may fill in place


class Seen(NamedTuple):
    """Describes a parameter as it was. Pickled models name this class."""

    identity: int
    version: int
    input_scale: float | None
    sample: Tensor | None = None  # of this rank's part of it, if that is at hand
    shape: tuple[int, ...] = ()  # of that part


def can_have(scheme: Any) -> bool:
    """Returns whether the layers that are stored by a scheme may have static scales."""
    return scheme.recipe in ("tensorwise", "custom")


def scale_of(weight: object) -> float | None:
    local = dtensors.local_part(weight)
    return local.recipe.input_scale if type(local) is Fp8Tensor else None


def set_scales(model: nn.Module, scales: Mapping[Place, float | None]) -> None:
    """Gives stored weights their input scales, wherever FSDP or an offloading hook keeps them."""
    held, stores = (fsdp.records(model), offloading.stores(model)) if scales else ({}, {})
    for place, scale in scales.items():
        store = stores.get(place)
        offloaded: Any = None if store is None else store.read()
        kept = [own_parameters(place[0])[place[1]], offloaded, held[place].sharded_param if place in held else None]
        for local in (each for each in map(dtensors.local_part, kept) if type(each) is Fp8Tensor):
            local.recipe = local.recipe._replace(input_scale=scale)
        if isinstance(store, offloading.AccelerateStore):
            store.write(offloaded)


def watch(model: nn.Module) -> None:
    """Has the model's state dicts, in both directions, see to its scales."""
    if _before_load not in records.of(model).load_hooks:
        records.hook_loading(model, _before_load)
        model.register_load_state_dict_post_hook(_after_load)
        model.register_state_dict_pre_hook(_before_state_dict)


def _before_load(model: nn.Module, *unused: object) -> None:
    """Leaves a change for later, since the load may bring new scales. Pickled models name it, and the next two."""
    if not _REWRITING and _static_layers(model) and _change(model) is None:
        accept(model, keeps_samples=not _has_new_scales(model))


def _after_load(model: nn.Module, *unused: object) -> None:
    if not _REWRITING and _has_new_scales(model):
        accept(model)
    check(model)


def _before_state_dict(model: nn.Module, *unused: object) -> None:
    _LENT.add(model)
    check(model)


def after_load_in_place() -> None:
    """Accepts the scales that a load into state dicts has just brought, so that any later change is told apart."""
    for model in [each for each in _LENT if _has_new_scales(each)]:
        accept(model)


@contextlib.contextmanager
def rewriting(model: nn.Module, is_calibrating: bool = False) -> Iterator[None]:
    """Meanwhile the model gets weights or scales that belong together. It warns if none are left."""
    check(model, is_quiet=is_calibrating)
    had_scales = bool(_static_layers(model))
    _REWRITING.append(model)
    try:
        yield
    finally:
        _REWRITING.pop()
    if not accept(model) and had_scales:
        _warn("other weights were loaded")


def accept(model: nn.Module, keeps_samples: bool = False) -> bool:
    """Notes that the scales belong to the weights as they are now. Returns whether there are any.

    With `keeps_samples`, values are still compared with the first ones, so that small changes add up.
    """
    has_scales = bool(_static_layers(model))
    held, offloaded = (fsdp.records(model), offloading.stores(model)) if has_scales else ({}, {})
    settings = _adapter_settings(model)
    for module in model.modules():
        if has_scales and (own := _parameters(module, held)):
            seen = {name: _seen(each, (module, name) not in offloaded) for name, each in own.items()}
            for name, old in (records.of(module).seen or {}).items() if keeps_samples else ():
                if name in seen and _are_comparable(old, seen[name]):
                    seen[name] = seen[name]._replace(sample=old.sample)
            records.update(module, seen=seen | _backends_scales(module), seen_adapter=settings.get(module))
        elif records.of(module).seen is not None:
            records.update(module, seen=None, seen_adapter=None)
    return has_scales


def check_before_forward(model: nn.Module) -> None:
    """It reads no value unless a parameter has been written to or replaced, so it syncs no device."""
    _watch_optimizers()
    held, settings = fsdp.records(model), _adapter_settings(model)
    for module in model.modules():
        seen = records.of(module).seen or {}
        own = {name: _seen(each, False) for name, each in _parameters(module, held).items() if not each.is_meta}
        is_alike = all(name in seen and each[:3] == seen[name][:3] for name, each in own.items())
        if not is_alike or (seen and records.of(module).seen_adapter != settings.get(module)):
            return check(model)


def check(model: nn.Module, is_quiet: bool = False) -> None:
    """Makes the model's inputs dynamically scaled, with a warning, if its weights have changed."""
    if _REWRITING or torch.compiler.is_compiling():
        return
    if (cause := _change(model)) is not None:
        drop(model, None if is_quiet else cause)
    elif _static_layers(model):
        accept(model, keeps_samples=not _has_new_scales(model))


def check_on_all_ranks(model: nn.Module, mesh: Any) -> bool:
    """Does as `check` for a write that only the values of some rank's shards show. Returns whether there was one."""
    if mesh is None or not _static_layers(model):
        return False
    cause = next(filter(None, agreement.gather_objects(mesh, _change(model, by_shards=True)).values()), None)
    if cause is not None:
        drop(model, cause)
    return cause is not None


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: torch.optim.Optimizer, *unused: object) -> None:
    """Counts a fused optimizer's step as a write, which torch does not."""
    for group in () if torch.compiler.is_compiling() else optimizer.param_groups:
        for parameter in group["params"] if group.get("fused") else ():
            if parameter.grad is not None:
                torch.autograd.graph.increment_version(parameter)


def drop(model: nn.Module, cause: str | None) -> None:
    """Ends all static scales of a model that is stored. With a `cause`, it says so."""
    static = [(each, name) for each in model.modules() for name, p in own_parameters(each).items() if scale_of(p)]
    set_scales(model, dict.fromkeys(static))
    for module in model.modules():
        for backend in adapters.concerned_with(module):
            backend.drop_static_scales(module)
    accept(model)
    if cause is not None:
        _warn(cause)


def _warn(cause: str) -> None:
    warn(
        f"The model's static input scales were measured with its earlier weights, and {cause}. Its inputs are now "
        "scaled dynamically. For static scales, call prepare(model, calibration=batches) once the weights are final."
    )


def _change(model: nn.Module, by_shards: bool = False) -> str | None:
    """Returns what has made the scales stale, if anything has. With `by_shards`, ranks may differ in that."""
    if not any(records.of(each).seen for each in model.modules()):
        return None
    held, offloaded, settings = fsdp.records(model), offloading.stores(model), _adapter_settings(model)
    static, added, changed = _static_layers(model), None, None
    for path, module in model.named_modules():
        seen, own = records.of(module).seen or {}, _parameters(module, held)
        if own and not seen and module not in static:
            added = added or f"{path} has been added"
        if seen and records.of(module).seen_adapter != settings.get(module):
            added = added or f"the adapter of {path} has changed"
        for name in (name for name in own if name in seen):
            old, new = seen[name], _seen(own[name], (module, name) not in offloaded)
            if old.input_scale and not new.input_scale:
                return f"{path or 'the model'} has been written to"
            is_shard = dtensors.is_sharded(own[name])
            if _is_written(old, new) if is_shard and not by_shards else _differs(old, new):
                changed = changed or f"{f'{path}.{name}'.lstrip('.')} has changed"
    # Whoever has copied in all scales, as by `copy_`, has brought the other weights that go with them.
    return (added or (None if _has_new_scales(model) else changed)) if static else None


def _has_new_scales(model: nn.Module) -> bool:
    """Returns whether every static layer has got its scale anew. One that was written to has brought it along."""
    held, static = fsdp.records(model), _static_layers(model)

    def is_new(module: nn.Module) -> bool:
        seen = records.of(module).seen or {}
        now = {name: _seen(each, False) for name, each in _parameters(module, held).items()} | _backends_scales(module)
        pairs = [(seen.get(name), new) for name, new in now.items() if new.input_scale]
        return any(old is None or old.input_scale != new.input_scale or _is_written(old, new) for old, new in pairs)

    return bool(static) and all(map(is_new, static))


def _adapter_settings(model: nn.Module) -> dict[nn.Module, tuple[Any, ...]]:
    """Returns, for each layer that PEFT has wrapped, which of its adapters count, and how much."""
    wrappers: list[Any] = [each for each in model.modules() if "base_layer" in own_children(each)]
    return {
        each.base_layer: tuple(copy.copy(getattr(each, name, None)) for name in _ADAPTER_SETTINGS) for each in wrappers
    }


def _are_comparable(old: Seen, new: Seen) -> bool:
    if old.sample is None or new.sample is None:
        return False
    return old.shape == new.shape and old.sample.shape == new.sample.shape


def _differs(old: Seen, new: Seen) -> bool:
    if old.sample is None or new.sample is None or not _are_comparable(old, new):
        return False
    # A cast is no change, and neither is a write of the same values, as DDP makes one.
    if _is_written(old, new):
        return not any(new.sample.equal(old.sample.cpu().to(dtype).float()) for dtype in FLOAT_DTYPES)
    return not torch.allclose(new.sample, old.sample.cpu(), rtol=2**-7.8, atol=2**-24)  # after any number of casts


def _is_written(old: Seen, new: Seen) -> bool:
    return old.identity == new.identity and old.version != new.version


def _static_layers(model: nn.Module) -> set[nn.Module]:
    """Returns the stored layers with a static scale. A backend that trains under its scales keeps them."""
    stored = (each for each in model.modules() if any(map(_is_stored, own_parameters(each).values())))
    return {each for each in stored if _has_scale(each)}


def _is_stored(parameter: Tensor | None) -> bool:
    return is_fp8(dtensors.local_part(parameter))


def _has_scale(module: nn.Module) -> bool:
    return any(map(scale_of, own_parameters(module).values())) or bool(_backends_scales(module))


def _backends_scales(module: nn.Module) -> dict[str, Seen]:
    """Returns the scales that a backend keeps beside the weights."""
    pairs = (pair for backend in adapters.concerned_with(module) for pair in backend.static_scales(module).items())
    return {
        name: _seen(each, False)._replace(input_scale=float(each.max())) for name, each in pairs if not each.is_meta
    }


def _parameters(module: nn.Module, held: Any) -> dict[str, Tensor]:
    """Returns a module's parameters as they are at rest."""
    own = {name: each for name, each in own_parameters(module).items() if each is not None}
    return {name: held[module, name].sharded_param if (module, name) in held else each for name, each in own.items()}


def _seen(tensor: Tensor, with_values: bool) -> Seen:
    local = dtensors.local_part(tensor)
    version = sum(0 if each.is_inference() else autograd.version_of(each) for each in (tensor, local))
    seen = Seen(id(tensor), version, scale_of(local))
    if not with_values or local.is_meta or not local.numel():
        return seen
    parts = unpack(local)[:2] if is_fp8(local) else [local]
    if any(type(each) not in (Tensor, nn.Parameter) for each in parts):
        return seen
    return seen._replace(sample=torch.cat([grids.sample(each) for each in parts]), shape=tuple(local.shape))
