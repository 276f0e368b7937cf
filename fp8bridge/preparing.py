"""`prepare`: plan, then apply."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from fp8bridge import adapters, patches
from fp8bridge.errors import Error
from fp8bridge.layers import storing
from fp8bridge.parallel import dtensors, fsdp_state, wire
from fp8bridge.patches.accelerate import te_conversion
from fp8bridge.planning import marks, undo
from fp8bridge.planning.plan import Plan, agreed
from fp8bridge.planning.request import Default, Patterns, Request
from fp8bridge.scaled.wrappers import is_fp8

_Model = TypeVar("_Model", bound=nn.Module)
_TRAIN = Default("train")
_LOADS_WHOLE = "_fp8bridge_loads_whole"


def prepare(
    model: _Model,
    backend: str = "auto",
    mesh: DeviceMesh | None = None,
    *,
    mode: str = _TRAIN,
    recipe: object = None,
    tp_plan: object = "auto",
    fsdp: Mapping[str, Any] | bool | None = None,
    skip: Patterns = None,
    include: Patterns = None,
    calibration: object = None,
    sparsity: str | None = None,
    fallback: bool = True,
) -> _Model:
    """Converts a model's linear layers to FP8 in place, shards it over `mesh`, and returns it.

    Args:
        backend: "native", "torchao", "modelopt", "te", or "auto": whatever the model already carries, else "native".
        mesh: shards the model, by tensor parallelism and FSDP2. Build the optimizer afterwards.
        mode: "train" keeps float weights and multiplies in FP8; "inference" stores frozen weights in FP8.
        recipe: "tensorwise" (the default in training), "rowwise", "blockwise", "weight_only" (the default in
            inference), or one of the backend's own config objects.
        tp_plan: "auto" for a transformers model's own plan, or a dict from globs to styles.
        fsdp: options for `fully_shard`. False leaves FSDP to the caller.
        skip: globs or `predicate(name, module)` for layers that stay float.
        include: the same form, for layers that the defaults would skip.
        fallback: False refuses a device or a layer that the backend's own kernels cannot take.
        calibration: for "modelopt": batches, or a function that runs the model.
        sparsity: for "modelopt": "2:4".

    Raises:
        Error: on every rank of the mesh, with the model unchanged.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"prepare takes an nn.Module, not {type(model).__name__}. Pass the model itself.")
    if isinstance(model, torch.jit.ScriptModule):
        raise Error("A scripted model cannot be changed. Pass the model before torch.jit.script.")
    request = Request(backend, mesh, mode, recipe, tp_plan, fsdp, skip, include, calibration, sparsity, fallback)
    plan = agreed(model, request)
    # Tensors made under the caller's inference_mode could never take part in a backward.
    with torch.inference_mode(False), torch.no_grad():
        _apply(model, plan)
    return model


def _apply(model: nn.Module, plan: Plan) -> None:
    adapter = adapters.load(plan.scheme.backend)
    need = patches.Need(plan.patches) if plan.patches else None
    if adapter.rewrites_model:
        with undo.on_failure(model):
            adapter.rewrite(plan.job)
        adapter.commit(plan.job)
        plan.follow(adapter.carried)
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
    patches.enable_data_parallel(plan.scheme.mode)
    if plan.scheme.mode == "train" and patches.gathers_fp8():
        wire.connect(model)
    for owner in plan.in_fp8 if plan.scheme.mode == "inference" and plan.job.mesh is not None else ():
        if not vars(owner.module).get(_LOADS_WHOLE):
            vars(owner.module)[_LOADS_WHOLE] = True
            owner.module._register_load_state_dict_pre_hook(_quantize_on_load, with_module=True)


def _store_weights(model: nn.Module, plan: Plan) -> None:
    weights, ignored = storing.Weights(model), plan.sharding.ignored
    for owner in plan.convert:
        if not is_fp8(dtensors.local_part(owner.weight)):  # else it is tied to one that is done
            original: Any = owner.weight
            parameter = weights.replace(owner.module, adapters.stored(owner.module, original, plan.scheme))
            if original in ignored:
                ignored.remove(original)
                ignored.add(parameter)


def _quantize_on_load(module: nn.Module, state: dict[str, Any], prefix: str, *unused: object) -> None:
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


te_conversion.hooks["prepare"] = prepare
