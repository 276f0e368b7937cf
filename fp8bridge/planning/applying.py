"""Carrying out a plan that all ranks have agreed on."""

import functools
from typing import Any

import torch
from torch import nn

from fp8bridge import adapters
from fp8bridge._torch import fsdp
from fp8bridge._torch.modules import own_parameters
from fp8bridge.adapters.protocol import Scheme
from fp8bridge.layers import classes, storing
from fp8bridge.parallel import collectives, dtensors
from fp8bridge.planning import bytecode, checks, float_experts, marks, stored_heads, trained, watching
from fp8bridge.planning.plan import Plan
from fp8bridge.planning.targets import Target
from fp8bridge.tensor.wrappers import is_fp8
from fp8bridge.tensor.writes import quantize_like

_LOADS_WHOLE = "_fp8bridge_loads_whole"


# Tensors made under the caller's inference_mode could never take part in a backward.
@torch.inference_mode(False)
@torch.no_grad()
def apply(model: nn.Module, plan: Plan, need: object = None) -> None:
    """Each converted layer keeps `need` alive."""
    adapter = adapters.load(plan.scheme.backend)
    if adapter.rewrites_model:
        with adapter.undoing_on_failure(model):
            adapter.rewrite(plan.job)
            plan.follow(adapter)
            collectives.together(plan.job.mesh, lambda: checks.warn_of_small_share(plan))
            adapter.calibrate(plan.job)
        adapter.commit(plan.job)
    trained.revert(plan.trained, plan.sharding.records)
    schemes = {target: plan.scheme_for(target) for target in plan.convert}
    schemes |= {target: marks.scheme_of(target) or plan.scheme for target in plan.adopt}
    convert(model, schemes, need, plan.sharding.ignored)
    for target, reason in plan.skipped:
        if not marks.lapse(target):
            marks.leave(target, reason)
    _close_fast_paths(model, {target.module for target in schemes})

    plan.sharding.apply(model)
    checks.confirm(plan)
    records = fsdp.records(model)
    splits = {target.module: dtensors.split_of(target.tp_layout(records)) for target in plan.for_backend(plan.in_fp8)}
    adapter.finish(plan.job, {module: split for module, split in splits.items() if split})
    for target in plan.in_fp8 if plan.scheme.mode == "inference" and plan.job.mesh is not None else ():
        if not vars(target.module).get(_LOADS_WHOLE):
            vars(target.module)[_LOADS_WHOLE] = True
            target.module.register_load_state_dict_pre_hook(quantize_on_load)
    if plan.scheme.mode == "inference" and any(target.is_stack for target in plan.convert):
        float_experts.watch_state_dicts(model)
    stored_heads.watch_state_dicts(model)
    if plan.scheme.mode == "inference":
        watching.watch(model, {target.module for target in plan.in_fp8})


def convert(model: nn.Module, schemes: dict[Target, Scheme], need: object, ignored: set[nn.Parameter]) -> None:
    """Keeps FSDP's set of `ignored` parameters up to date."""
    weights = storing.Weights(model)
    for module, scheme in {target.module: scheme for target, scheme in schemes.items() if target.is_stack}.items():
        adapters.convert_experts(module, scheme)
    # Linear layers first, so that a weight that is tied to an embedding gets their recipe.
    for target, scheme in sorted(schemes.items(), key=lambda pair: not pair[0].is_linear):
        original: Any = target.weight
        if scheme.mode == "train":
            if not target.is_stack:
                adapters.convert(target.module, scheme)
                _doubt_if_read_by_parent(target)
        elif is_fp8(dtensors.local_part(original)):
            adapters.load(scheme.backend).adopt(dtensors.local_part(original))
        else:
            stored = adapters.stored(target.module, target.parameter, original, scheme)
            parameter = weights.replace(target.module, target.parameter, stored)
            if original in ignored:
                ignored.remove(original)
                ignored.add(parameter)
        marks.leave(target, scheme, need)


def _doubt_if_read_by_parent(target: Target) -> None:
    """The bytecode cannot show whether such a layer is also called, so it is reported as float until it is."""
    children = zip(target.parents, (path.rpartition(".")[2] for path in target.paths), strict=True)
    if isinstance(target.module, classes.Fp8Layer) and any(bytecode.may_read_weight(*each) for each in children):
        vars(target.module)[classes.UNCALLED] = True


def quantize_on_load(module: nn.Module, state: dict[str, Any], prefix: str, *unused: object) -> None:
    """Floats that were copied into FP8 shards would be scaled shard by shard."""
    for name, parameter in own_parameters(module).items():
        value, local = state.get(prefix + name), dtensors.local_part(parameter)
        if is_fp8(local) and dtensors.is_sharded(value) and not is_fp8(dtensors.local_part(value)):
            state[prefix + name] = dtensors.through_whole(value, functools.partial(quantize_like, part=local))


def _close_fast_paths(model: nn.Module, converted: set[nn.Module]) -> None:
    """In eval, torch's encoder hands its layers' weights to a fused float kernel, and feeds them nested tensors."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and not converted.isdisjoint(module.modules()):
            module.use_nested_tensor = False
        if isinstance(module, nn.TransformerEncoderLayer) and not converted.isdisjoint(module.modules()):
            module.activation_relu_or_gelu = 0  # read only to choose that kernel
