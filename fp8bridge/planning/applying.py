"""Carrying out a plan that all ranks have agreed on."""

from typing import Any

import torch
from torch import nn

from fp8bridge import adapters
from fp8bridge.layers import storing
from fp8bridge.parallel import collectives, dtensors, fsdp_state
from fp8bridge.planning import checks, marks, undo
from fp8bridge.planning.plan import Plan
from fp8bridge.scaled.wrappers import is_fp8

_LOADS_WHOLE = "_fp8bridge_loads_whole"


# Tensors made under the caller's inference_mode could never take part in a backward.
@torch.inference_mode(False)
@torch.no_grad()
def apply(model: nn.Module, plan: Plan, need: object = None) -> None:
    """Each converted layer keeps `need` alive."""
    adapter = adapters.load(plan.scheme.backend)
    if adapter.rewrites_model:
        with undo.on_failure(model):
            adapter.rewrite(plan.job)
            plan.follow(adapter.carried)
            collectives.together(plan.job.mesh, lambda: checks.warn_of_small_share(plan))
            adapter.calibrate(plan.job)
        adapter.commit(plan.job)
    carried = [(owner, plan.scheme) for owner in plan.convert]
    carried += [(owner, marks.scheme_of(owner.module) or plan.scheme) for owner in plan.adopt]
    if plan.scheme.mode == "train":
        for owner, scheme in carried:
            adapter.convert(owner.module, scheme)
    else:
        _store_weights(model, plan)
        for owner in plan.adopt:
            adapter.adopt(dtensors.local_part(owner.weight))
    for owner, scheme in carried:
        marks.leave(owner.module, scheme, need)
    for owner, reason in plan.skipped:
        marks.leave(owner.module, reason)
    _close_fast_paths(model, {owner.module for owner, _ in carried})

    plan.sharding.apply(model)
    records = fsdp_state.records(model)
    splits = {owner.module: dtensors.split_of(owner.tp_layout(records)) for owner in plan.in_fp8}
    adapter.finish(plan.job, {module: split for module, split in splits.items() if split})
    for owner in plan.in_fp8 if plan.scheme.mode == "inference" and plan.job.mesh is not None else ():
        if not vars(owner.module).get(_LOADS_WHOLE):
            vars(owner.module)[_LOADS_WHOLE] = True
            owner.module._register_load_state_dict_pre_hook(quantize_on_load, with_module=True)


def _store_weights(model: nn.Module, plan: Plan) -> None:
    weights, ignored = storing.Weights(model), plan.sharding.ignored
    for owner in plan.convert:
        if not is_fp8(dtensors.local_part(owner.weight)):  # else it is tied to one that is done
            original: Any = owner.weight
            parameter = weights.replace(owner.module, adapters.stored(owner.module, original, plan.scheme))
            if original in ignored:
                ignored.remove(original)
                ignored.add(parameter)


def quantize_on_load(module: nn.Module, state: dict[str, Any], prefix: str, *unused: object) -> None:
    """Floats that were copied into FP8 shards would be scaled shard by shard."""
    value, scheme = state.get(f"{prefix}weight"), marks.scheme_of(module)
    if scheme and value is not None and dtensors.is_sharded(value) and not is_fp8(dtensors.local_part(value)):
        state[f"{prefix}weight"] = adapters.stored(module, value.detach().to(module.weight.dtype), scheme)


def _close_fast_paths(model: nn.Module, converted: set[nn.Module]) -> None:
    """In eval, torch's encoder hands its layers' weights to a fused float kernel, and feeds them nested tensors."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and not converted.isdisjoint(module.modules()):
            module.use_nested_tensor = False
        if isinstance(module, nn.TransformerEncoderLayer) and not converted.isdisjoint(module.modules()):
            module.activation_relu_or_gelu = 0  # read only to choose that kernel
