"""Files from the release that left stacked experts in float. Loading one takes the experts back to that."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from fp8bridge import adapters
from fp8bridge._torch import fsdp
from fp8bridge._torch.modules import has_same_shapes, own_parameters
from fp8bridge.errors import warn
from fp8bridge.layers import experts
from fp8bridge.parallel import dtensors
from fp8bridge.planning import marks, targets
from fp8bridge.planning.reasons import Skip
from fp8bridge.tensor.wrappers import as_floats, is_fp8

_IS_WATCHED = "_fp8bridge_watches_state_dicts"


def kept_in_float(modules: Mapping[str, nn.Module]) -> list[str]:
    """A checkpoint lists these, so that a run which has resumed from such a file can also resume from its own."""
    return [name for name, module in modules.items() if marks.was_skipped_for(module, Skip.EXPERTS)]


def announce(modules: Collection[nn.Module]) -> None:
    """Before anything changes, because a warning may have been made an error."""
    if any(map(_is_sharded, modules)):
        warn(
            "The stacked experts were saved in float, and this sharded model has them in FP8, so their values are "
            "converted. To load them exactly, pass prepare skip='*.experts'."
        )
    elif modules:
        warn("The stacked experts were saved in float, so they go back to float. fp8bridge.report() lists them.")


def restore(model: nn.Module, modules: Collection[nn.Module]) -> None:
    """Stored stacks stay frozen, and stay the same objects, which an optimizer may hold."""
    chosen = {each for each in modules if not _is_sharded(each)}
    for target in [each for each in targets.find(model) if each.is_stack and each.module in chosen]:
        if converted := experts.record(target.module):
            experts.revert(target.module)
            if (adapter := adapters.load(converted.scheme.backend)).rewrites_model:
                adapter.revert(target.module)
        if is_fp8(target.weight):
            with torch.inference_mode(False), torch.no_grad():
                floats = nn.Parameter(as_floats(target.weight).contiguous(), requires_grad=False)
                torch.utils.swap_tensors(target.weight, floats)
        marks.leave(target, Skip.EXPERTS)


def watch_state_dicts(model: nn.Module) -> None:
    if not vars(model).get(_IS_WATCHED):
        vars(model)[_IS_WATCHED] = True
        model.register_load_state_dict_pre_hook(_before_load)


def _before_load(model: nn.Module, state: dict[str, Any], prefix: str, *unused: object) -> None:
    """A float model's state is quantized as ever. One with FP8 beside float experts is a prepared model's."""
    if not any(is_fp8(dtensors.local_part(each)) for each in state.values()):
        return
    found = set()
    for name, module in model.named_modules(prefix=prefix.rstrip(".")):
        for parameter in converted.shapes if (converted := experts.record(module)) else ():
            saved = state.get(f"{name}.{parameter}".lstrip("."))
            is_stored = is_fp8(dtensors.local_weight(module, parameter))
            found |= {module} if is_stored and saved is not None and not is_fp8(dtensors.local_part(saved)) else set()
    if found and has_same_shapes(model, state, prefix):
        announce(found)
        restore(model, found)


def _is_sharded(module: nn.Module) -> bool:
    return fsdp.is_managed(module) or any(map(dtensors.is_sharded, own_parameters(module).values()))
