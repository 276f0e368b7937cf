"""Changing which layers are FP8: as a plan that all ranks have agreed on says, or as a file says, or back to float."""

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from fp8bridge import adapters, records, ties
from fp8bridge._torch import fsdp
from fp8bridge._torch.modules import own_parameters
from fp8bridge.adapters import gather_weight
from fp8bridge.adapters.protocol import Scheme
from fp8bridge.layers import calls, classes, experts, offloading, storing, strict
from fp8bridge.parallel import agreement, dtensors, forwards, zero
from fp8bridge.planning import blocks, calibration, checks, dithering, own_layers, selection, static_scales, targets
from fp8bridge.planning.plan import ConversionPlan, irreversible_reason
from fp8bridge.planning.selection import Skip
from fp8bridge.planning.state import has_adapter
from fp8bridge.planning.targets import Target
from fp8bridge.tensor.dither import ForwardCast
from fp8bridge.tensor.wrappers import dequantized, is_fp8
from fp8bridge.tensor.writes import quantize_like
from fp8bridge.ties import Place


# Tensors made under the caller's inference_mode could never take part in a backward.
@torch.inference_mode(False)
@torch.no_grad()
def apply(model: nn.Module, plan: ConversionPlan, need: object = None) -> None:
    """Each converted layer keeps `need` alive."""
    with zero.full_shapes(model):
        _apply(model, plan, need)


def _apply(model: nn.Module, plan: ConversionPlan, need: object) -> None:
    adapter = adapters.load(plan.scheme.backend)
    input_scales = calibration.measured(model, plan)
    with adapter.starting(plan.job) as declined:
        plan.leave_out(declined)
        agreement.together(plan.job.mesh, lambda: checks.warn_of_small_share(plan))
    schemes = {target: plan.scheme_for(target) for target in plan.convert}
    schemes |= {target: targets.scheme_of(target) or plan.scheme for target in plan.adopt}
    rounded = plan.trained or _rounded_by_config(model, plan)
    trained = {each: dithering.forward_cast(*each.place, plan.sharding.records) for each in rounded}
    for target in rounded:
        _stop_training(target, plan.sharding.records, to_store=True)
    for target in plan.adopt:  # from now on its layer catches its products
        if gather_weight.catches_products(dtensors.local_part(target.weight)):
            gather_weight.unwrap(target.module, plan.sharding.records)
    convert(model, schemes, need, plan.sharding.ignored, trained)
    static_scales.set_scales(model, {target.place: scale for target, scale in input_scales.items()})
    if plan.scheme.mode == "train":
        dithering.begin(model, {target.module for target in schemes})
    for target, reason in plan.skipped:
        if not targets.float_reason(target):
            targets.mark(target, reason)
    for target in plan.included:
        records.update(target.module, is_included=True)
    _close_fast_paths(model, {target.module for target in schemes})
    _set_options(model, plan)

    plan.sharding.apply(model)
    checks.confirm(plan)
    held = fsdp.records(model)
    splits = {target.module: dtensors.split_of(target.tp_layout(held)) for target in plan.for_backend(plan.in_fp8)}
    adapter.finish(plan.job, {module: split for module, split in splits.items() if split})
    forwards.let_blocks_share_graphs(model)
    if plan.scheme.mode == "inference":
        for target in plan.in_fp8 if plan.job.mesh is not None else ():
            records.hook_loading(target.module, quantize_on_load)
        checks.watch(model, {target.module for target in plan.in_fp8})
        if static_scales.can_have(plan.scheme):
            static_scales.watch(model)
    else:
        dithering.note_values(model)


def _rounded_by_config(model: nn.Module, plan: ConversionPlan) -> list[Target]:
    """Returns the weights to store that a backend's own config has just rounded, maybe with scales that it searched."""
    is_bound = not adapters.load(plan.scheme.backend).converts_single_layers
    if not (is_bound and plan.scheme.mode == "inference" and plan.scheme.config is not None):
        return []
    dithering.decide(model, rounded := [each for each in plan.convert if each.takes_recipe])
    return rounded


def _set_options(model: nn.Module, plan: ConversionPlan) -> None:
    layers = {target.module for target in plan.in_fp8}
    if plan.scheme.recipe != "weight_only":
        blocks.share_casts(model, layers)
    if plan.request.fp8_activations:
        blocks.pack_activations(model, layers)
    if not plan.request.fallback:
        for layer in layers:
            strict.enter(layer)


def convert(
    model: nn.Module,
    schemes: dict[Target, Scheme],
    need: object,
    ignored: set[nn.Parameter],
    trained: Mapping[Target, ForwardCast | None] = {},
) -> None:
    """Keeps FSDP's set of `ignored` parameters up to date."""
    weights = storing.Replacer(model)
    own_layers.settle(schemes)
    for module, scheme in {target.module: scheme for target, scheme in schemes.items() if target.is_stack}.items():
        adapters.load(scheme.backend).convert_experts(module, scheme)
    # Linear layers first, so that a weight that is tied to an embedding gets their recipe.
    for target, scheme in sorted(schemes.items(), key=lambda pair: not pair[0].is_linear):
        original: Any = target.weight
        if scheme.mode == "train":
            if not target.is_stack:
                adapters.convert(target.module, scheme)
            calls.expect(target.module, by_hook=not isinstance(target.module, classes.Fp8Layer))
        elif not is_fp8(dtensors.local_part(original)):
            with zero.gathered(original):
                stored = adapters.stored(target.module, target.parameter, original, scheme, trained.get(target))
            parameter = weights.replace(target.module, target.parameter, stored)
            if original in ignored:
                ignored.remove(original)
                ignored.add(parameter)
        targets.mark(target, scheme, need)


def quantize_on_load(module: nn.Module, state: dict[str, Any], prefix: str, *unused: object) -> None:
    """Floats that were copied into FP8 shards would be scaled shard by shard."""
    for name, parameter in own_parameters(module).items():
        value, local = state.get(prefix + name), dtensors.local_part(parameter)
        if is_fp8(local) and dtensors.is_sharded(value) and not is_fp8(dtensors.local_part(value)):
            state[prefix + name] = dtensors.through_whole(value, functools.partial(quantize_like, part=local))


def _stop_training(target: Target, held: targets.FsdpRecords, to_store: bool) -> None:
    """Leaves a plain float layer."""
    if (scheme := targets.scheme_of(target)) is not None and not (target.is_stack and to_store):
        adapters.load(scheme.backend).revert(target.module, to_store)
    experts.revert(target.module)
    targets.mark(target, "not prepared")
    if (record := held.get(target.place)) is not None:
        fsdp.gather_from_shard(record)
    gather_weight.unwrap(target.module, held)


def _close_fast_paths(model: nn.Module, converted: set[nn.Module]) -> None:
    """In eval, torch's encoder hands its layers' weights to a fused float kernel, and feeds them nested tensors."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and not converted.isdisjoint(module.modules()):
            module.use_nested_tensor = False
        if isinstance(module, nn.TransformerEncoderLayer) and not converted.isdisjoint(module.modules()):
            module.activation_relu_or_gelu = 0  # read only to choose that kernel


@torch.inference_mode(False)
@torch.no_grad()
def dequantize(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    """The weights train again, unless the model has been frozen around an adapter or as a whole."""
    fsdp.reshard(model)
    with offloading.onloaded(model):
        found, weights = targets.find(model), storing.Replacer(model)
        floats = {name: each for name, each in model.named_parameters() if not is_fp8(dtensors.local_part(each))}
        trains = not has_adapter(model) and (not floats or any(each.requires_grad for each in floats.values()))
        for target in found:
            if targets.was_stored(target):
                experts.revert(target.module)
            if is_fp8(local := dtensors.local_part(target.weight)):
                values = dtensors.with_local(target.weight, dequantized(local, dtype).contiguous())
                weights.replace(target.module, target.parameter, values).requires_grad_(trains)
        for target in found:
            targets.mark(target, None)
    for module in model.modules():
        for backend in adapters.concerned_with(module):
            backend.revert(module)
    checks.forget(model)
    blocks.forget(model)
    static_scales.accept(model)


class Following(NamedTuple):
    """What makes a prepared model have those layers in FP8 that a file has."""

    to_float: list[Target]
    to_fp8: dict[Target, Scheme]
    stuck: Sequence[Target] = ()  # float in the file, and their backend cannot make a single layer float again

    @property
    def names(self) -> set[str]:
        return {path for target in (*self.to_float, *self.to_fp8) for path in target.paths}


def following(model: nn.Module, in_fp8: Mapping[Place, bool], mode: str) -> Following:
    """For a file of that mode. It changes nothing, and passes over what the user has named in `skip=` or `include=`."""
    found = targets.find(model) if in_fp8 else []
    schemes = {each: scheme for each in found if (scheme := targets.scheme_of(each)) and scheme.mode == mode}
    differing = [each for each in found if in_fp8.get(each.place, each in schemes) != (each in schemes)]
    if not (schemes and differing):
        return Following([], {})
    main = next((scheme for each, scheme in schemes.items() if each.takes_recipe), adapters.WEIGHT_ONLY)
    way, is_free = selection.way_of(main), adapters.load(main.backend).converts_single_layers
    # Transformer Engine's layers are set up together, with their shards and their histories.
    can_join = is_free and adapters.load(main.backend).stores
    by_default = selection.select(model, found, way, None, None).reasons
    to_float, to_fp8, stuck = [], {}, []
    for each in differing:
        if each not in schemes:
            is_default = targets.skip_reason(each) in (by_default[each] or Skip.FLOAT_IN_FILE, Skip.FLOAT_IN_FILE)
            is_possible = can_join and (mode == "inference" or each.is_linear)
            if is_default and is_possible and not selection.unconvertible(each, way):
                to_fp8[each] = main if each.takes_recipe else adapters.WEIGHT_ONLY
        elif not by_default[each] and (each.is_stack or (is_free and _can_revert(each, schemes[each]))):
            to_float.append(each)
        elif not by_default[each]:
            stuck.append(each)
    changing = {*to_float, *to_fp8}
    for tied in ties.by_identity((each, each.weight) for each in found).values() if mode == "inference" else ():
        if not changing.issuperset(tied):
            changing.difference_update(tied)
    to_fp8 = {each: scheme for each, scheme in to_fp8.items() if each in changing}
    return Following([each for each in to_float if each in changing], to_fp8, stuck)


def _can_revert(target: Target, scheme: Scheme) -> bool:
    has_history = bool(adapters.load(scheme.backend).hidden_state(target.module))
    return scheme.mode == "inference" or not (has_history or irreversible_reason(target, scheme))


@torch.inference_mode(False)
@torch.no_grad()
def follow(model: nn.Module, changes: Following) -> None:
    """Weights that are or were stored are frozen, and have no values yet. On a sharded model, it is a collective."""
    if not changes.names:
        return
    weights = storing.Replacer(model)
    for target in changes.to_float:
        _stop_training(target, weights.records, to_store=False)
        targets.mark(target, Skip.FLOAT_IN_FILE)
        if is_fp8(local := dtensors.local_part(old := target.weight)):
            floats = torch.empty(local.shape, dtype=local.dtype, device=local.device)
            if old is local and not fsdp.is_managed(target.module) and not weakref.getweakrefs(old):
                torch.utils.swap_tensors(old, nn.Parameter(floats, requires_grad=False))  # an optimizer may hold it
            else:
                weights.replace(*target.place, dtensors.with_local(old, floats))
    convert(model, changes.to_fp8, need_in(model), set())
    checks.refresh(model)


def need_in(model: nn.Module) -> object:
    """What keeps the patches of a prepared model on."""
    return next(filter(None, (records.of(module).need for module in model.modules())), None)
