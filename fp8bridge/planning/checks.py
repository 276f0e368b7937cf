"""What is refused or warned of: on all ranks alike once every layer has been decided, and later at each forward."""

import collections
import glob
import weakref
from collections.abc import Callable

import torch
from torch import nn

from fp8bridge import adapters, records, ties
from fp8bridge._torch import fsdp
from fp8bridge._torch.modules import forward_pre_hooks, remove_forward_hook
from fp8bridge.adapters import gather_weight
from fp8bridge.errors import Error, NothingToConvertError, warn
from fp8bridge.kernels import devices
from fp8bridge.kernels.scaling import BLOCK_WIDTH, MX_WIDTH, block_count, check_codes, has_finite_scales, is_finite
from fp8bridge.layers import kinds
from fp8bridge.parallel import agreement, dtensors, meshes, zero
from fp8bridge.planning import blocks, static_scales, targets
from fp8bridge.planning.plan import ConversionPlan, Request, make
from fp8bridge.planning.selection import Skip, Way, unconvertible
from fp8bridge.planning.targets import Target
from fp8bridge.tensor.wrappers import is_fp8, unpack

_Stored = tuple["weakref.ref[nn.Module]", str, bool]  # a layer, its parameter, and whether that may get a static scale
# Weak on both sides, so that neither a dropped model nor a replaced layer is kept alive.
_stored: "weakref.WeakKeyDictionary[nn.Module, list[_Stored]]" = weakref.WeakKeyDictionary()


def agreed_plan(
    model: nn.Module, request: Request, check: Callable[[ConversionPlan], None] = lambda _: None
) -> ConversionPlan:
    """Raises on every rank of the mesh, or on none. `check` adds the caller's own refusals."""
    fsdp.reshard(model)
    mesh = dtensors.mesh_of(model) if request.mesh is None else request.mesh
    if mesh is not None:
        meshes.check(mesh)
    made: list[ConversionPlan] = []

    def plan_here() -> str:
        made.append(plan := make(model, request, mesh))
        check(plan)
        _check(plan)
        return plan.summary()

    with zero.full_shapes(model):
        agreement.MeshChannel(mesh).agree(plan_here, _check_ranks_agree)
    return made[0]


def _check_ranks_agree(summaries: dict[int, str]) -> None:
    if len(texts := {text: rank for rank, text in reversed(summaries.items())}) > 1:
        differences = "; ".join(f"rank {rank} has {text}" for text, rank in texts.items())
        raise Error(f"The ranks disagree: {differences}. Give every rank the same model and the same options.")


def _check(plan: ConversionPlan) -> None:
    _check_something_converts(plan)
    adapters.load(plan.scheme.backend).check(plan.job)
    for target in plan.convert + plan.adopt:
        _check_weight(target, plan)
    for device in {plan.sharding.site(target).device for target in plan.convert}:
        devices.check_has_float8(device)
    for style in plan.sharding.styles.values():
        adapters.check_parallel_style(style, plan.scheme)
    _check_kernels(plan, plan.request.fallback)
    if plan.request.fp8_activations:
        blocks.check_packing(plan.job.model, {target.module for target in plan.in_fp8})
    # Still part of the plan, because warnings may have been turned into errors, and on some ranks only.
    _warn_of_cut_blocks(plan)
    _warn_of_slow_devices(plan)


def confirm(plan: ConversionPlan) -> None:
    """After sharding, which copies each weight by means that torch may change."""
    if lost := [target.name for target in plan.in_fp8 if targets.scheme_of(target) is None]:
        raise Error(
            f"Sharding turned {lost[0] or 'the model'} back into floats. This torch is not supported: "
            "`fp8bridge doctor` shows the tested versions. Build the model again before you go on."
        )


def _reasons(plan: ConversionPlan) -> str:
    counts = collections.Counter(reason for _, reason in plan.skipped)
    return "; ".join(f"{reason} ({count})" for reason, count in counts.most_common(5))


def _check_something_converts(plan: ConversionPlan) -> None:
    if not plan.in_fp8:
        cause = f"every weight is skipped: {_reasons(plan)}" if plan.skipped else "the model has no weight matrix"
        raise NothingToConvertError(
            f"Nothing to convert: {cause}. FP8 applies to nn.Linear, its subclasses, GPT-2's Conv1D and experts; "
            "include= overrides the default skips, and with mode='inference' takes embeddings and convolutions."
        )


def warn_of_small_share(plan: ConversionPlan) -> None:
    left = [target for target, reason in plan.skipped if reason != Skip.BY_USER]
    rounded = [target for target in left if adapters.rounded_by(target.module)]
    share = targets.element_count(plan.in_fp8 + rounded) / targets.element_count(plan.in_fp8 + left)
    if share < 0.5 and (plan.convert or plan.adopt):
        # Serving formats hold no embedding in FP8.
        remedy = "See the summary." if plan.request.is_for_files else _embeddings_remedy(left, plan.scheme.mode)
        remedy = remedy or "See fp8bridge.report()."
        warn(f"Only {share:.0%} of the weights are in FP8. Skipped: {_reasons(plan)}. {remedy}")


def _embeddings_remedy(left: list[Target], mode: str) -> str | None:
    """If the large embeddings, with the heads of their size, are most of what is left."""
    total, tables = targets.element_count(left), [each for each in left if each.kind is kinds.EMBEDDING]
    sizes = {each.shape for each in tables if targets.element_count([each]) > total / 10}
    large = [each for each in left if each.shape in sizes and not unconvertible(each, Way.STORING)]
    if targets.element_count(large) <= total / 2:
        return None
    names = [glob.escape(first.name) for first, *_ in ties.by_identity((each, each.weight) for each in large).values()]
    where = ", with mode='inference'" if mode == "train" else ""
    return f"Most of the rest are embeddings: include={names} stores them too{where}."


def _check_weight(target: Target, plan: ConversionPlan) -> None:
    name, local = target.name or "the model", dtensors.local_part(target.weight)
    if dtensors.is_interleaved(target.weight):
        raise Error(f"{name} is split into interleaved runs, as a packed projection is. Pass it in skip=.")
    is_unwrapped = gather_weight.catches_products(local) or (gather_weight.is_wrapped(local) and plan.trained)
    if is_unwrapped and any(map(weakref.getweakrefs, target.module.parameters(recurse=False))):
        raise Error(
            f"The weight of {name} cannot leave its FP8 wrapper while it is in use. Call prepare before torch.compile."
        )
    replaced = plan.scheme.mode == "inference" and not is_fp8(local)
    for _, dim in dtensors.cuts(target.weight) if replaced else ():
        if target.kind is not None and dim not in target.kind.shardable_dims:
            raise Error(f"{name} is a {target.kind.name} that is sharded along dimension {dim}. Pass it in skip=.")
    if replaced and fsdp.is_managed(target.module):
        record = plan.sharding.records.get(target.place)
        if record is None:
            raise Error(f"FSDP holds {name} from outside the module that prepare was given. Pass the whole model.")
        if record.fsdp_placement.dim or not fsdp.reshards_in_one_step(record):
            raise Error(
                f"FSDP cannot gather {name} in FP8 with a shard_placement_fn, or a number for reshard_after_forward. "
                "Shard the model without them."
            )
    if zero.is_managed(local) and not adapters.load(plan.scheme.backend).converts_single_layers:
        raise Error(
            f"ZeRO-3 has partitioned {name}, and backend='{plan.scheme.backend}' needs whole weights. "
            "Call prepare before ZeRO-3's config is in force, or use backend='native'."
        )
    if local.numel() and not local.is_meta:
        with zero.gathered(local):
            _check_values(local, name)


def _check_values(local: torch.Tensor, name: str) -> None:
    if not (has_finite_scales(unpack(local)) if is_fp8(local) else is_finite(local.detach())):
        raise Error(f"The weight of {name} holds NaN or inf. Load finite weights, or pass the layer in skip=.")
    if is_fp8(local):
        check_codes(unpack(local), f"The weight of {name}")


def _check_kernels(plan: ConversionPlan, fallback: bool) -> None:
    adapter = adapters.load(plan.scheme.backend)
    blocked = []
    for target in plan.for_backend(plan.convert + plan.adopt if fallback else plan.in_fp8):
        site, present = plan.sharding.site(target), None if plan.trained else targets.scheme_of(target)
        if reason := adapter.fallback_reason(present or plan.scheme, site):
            blocked.append(f"{reason} ({target.name or 'the model'} is {site.shape}, {site.dtype}, on {site.device})")
    stacks = {
        each.name: adapter.fallback_reason(plan.scheme, plan.sharding.site(each))
        for each in plan.convert
        if each.is_stack
    }
    blocked += [f"{reason} ({name})" for name, reason in stacks.items() if reason]
    if blocked and not fallback:
        raise Error(f"{blocked[0]}. Pass fallback=True to run the same recipe on fp8bridge's kernels.")
    if blocked:
        warn(
            f"{blocked[0]}. "
            f"The same recipe runs on fp8bridge's kernels instead, in {len(blocked)} layers. "
            "Pass fallback=False to refuse that."
        )


def _warn_of_slow_devices(plan: ConversionPlan) -> None:
    trains = plan.scheme.mode == "train"
    for device in dict.fromkeys(plan.sharding.site(target).device for target in plan.convert):
        if cause := devices.slowness(device, trains, plan.scheme.recipe):
            use = (
                "Train in bf16, unless you are checking a recipe"
                if trains
                else "The weights still take half the memory"
            )
            warn(f"FP8 will be slower than bf16 on {device}: {cause}. {use}.")
            return


def _warn_of_cut_blocks(plan: ConversionPlan) -> None:
    width = {"blockwise": BLOCK_WIDTH, "mxfp8": MX_WIDTH}.get(plan.scheme.recipe)
    if width is None or adapters.load(plan.scheme.backend).scales_each_shard:
        return
    for target in plan.for_backend(plan.in_fp8):
        site = plan.sharding.site(target)
        if site.tp_dim is not None and block_count(site.shape[site.tp_dim], site.tp_size) % width:
            warn(
                f"The tensor-parallel shards of {target.name} cut its blocks of {width}. The result is right, but "
                f"ranks must exchange scales, and tensor cores may go unused. Multiples of {width} are faster."
            )
            return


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
        remove_forward_hook(module, _before_forward)


def warn_of_float_layers(model: nn.Module) -> None:
    """Once for each layer that `prepare` converted, and that has since been seen in float."""
    fresh = [
        (target, reason)
        for target in targets.find(model)
        if not records.of(target.module).warned and (reason := targets.float_reason(target))
    ]
    for target, _ in fresh:
        records.update(target.module, warned=True)
    if fresh:
        (target, reason), others = fresh[0], f", as do {len(fresh) - 1} more layers" if len(fresh) > 1 else ""
        warn(
            f"{target.name or 'The model'} runs in float{others}: {reason}. "
            "fp8bridge.report() now lists that under `skipped`."
        )


def _before_forward(module: nn.Module, args: object) -> None:
    """Notices layers that have turned float, and static scales that are stale. Pickled models name it."""
    if torch.compiler.is_compiling():
        return
    if module not in _stored:
        found = [each for each in targets.find(module) if targets.was_stored(each)]
        _stored[module] = [
            (weakref.ref(each.module), each.parameter, static_scales.can_have(targets.decision_on(each)))
            for each in found
        ]
    has_static_scales = False
    for reference, name, can_be_static in _stored[module]:
        layer = reference()
        weight = None if layer is None else dtensors.local_weight(layer, name)  # or None, while a graph is made
        if layer is None or weight is None:
            continue
        if not is_fp8(weight) and not records.of(layer).warned:
            warn_of_float_layers(module)
        has_static_scales |= can_be_static and bool(records.of(layer).seen or static_scales.scale_of(weight))
    if has_static_scales:
        static_scales.check_before_forward(module)
