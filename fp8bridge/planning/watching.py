"""Checking at each forward that the stored layers still run in FP8. It reads no values, so it syncs no device."""

import weakref

import torch
from torch import nn

from fp8bridge import records
from fp8bridge._torch.modules import forward_pre_hooks
from fp8bridge.errors import warn
from fp8bridge.parallel import dtensors
from fp8bridge.planning import targets
from fp8bridge.tensor.wrappers import is_fp8

# Weak on both sides, so that neither a dropped model nor a replaced layer is kept alive.
_stored: "weakref.WeakKeyDictionary[nn.Module, list[tuple[weakref.ref[nn.Module], str]]]" = weakref.WeakKeyDictionary()


def watch(model: nn.Module, layers: set[nn.Module]) -> None:
    """Its children too, because PEFT and others go round a model's hooks by calling its `forward`."""
    around = [child for child in model.children() if child not in layers and not layers.isdisjoint(child.modules())]
    for module in (model, *around):
        _stored.pop(module, None)
        if _before_forward not in forward_pre_hooks(module).values():
            module.register_forward_pre_hook(_before_forward)


def refresh(model: nn.Module) -> None:
    """After a change in which layers are stored."""
    for module in model.modules():
        _stored.pop(module, None)


def forget(model: nn.Module) -> None:
    refresh(model)
    for module in model.modules():
        for key in [key for key, hook in forward_pre_hooks(module).items() if hook is _before_forward]:
            del forward_pre_hooks(module)[key]


def warn_of_float_layers(model: nn.Module) -> None:
    """Once for each layer that `prepare` converted, and that has since been seen in float."""
    fresh = [
        (target, reason)
        for target in targets.find(model)
        if not records.of(target.module).warned and (reason := targets.lapse(target))
    ]
    for target, _ in fresh:
        records.update(target.module, warned=True)
    if fresh:
        (target, reason), others = fresh[0], f", as do {len(fresh) - 1} more layers" * (len(fresh) > 1)
        warn(
            f"{target.name or 'The model'} runs in float{others}: {reason}. "
            "fp8bridge.report() now lists that under `skipped`."
        )


def _before_forward(module: nn.Module, args: object) -> None:
    if torch.compiler.is_compiling():
        return
    if module not in _stored:
        found = [each for each in targets.find(module) if targets.was_stored(each)]
        _stored[module] = [(weakref.ref(each.module), each.parameter) for each in found]
    for reference, name in _stored[module]:
        layer = reference()
        if layer is not None and not is_fp8(dtensors.local_weight(layer, name)) and not records.of(layer).warned:
            warn_of_float_layers(module)
