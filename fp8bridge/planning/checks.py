"""What is refused or warned of, once every layer has been decided."""

import collections

from fp8bridge import adapters
from fp8bridge._torch import fsdp
from fp8bridge.errors import Error, NothingToConvertError, warn
from fp8bridge.kernels import devices
from fp8bridge.kernels.formats import (
    BLOCK_WIDTH,
    MX_WIDTH,
    block_count,
    check_codes,
    has_finite_scales,
    is_finite,
)
from fp8bridge.parallel import dtensors
from fp8bridge.planning import marks, targets
from fp8bridge.planning.plan import Plan
from fp8bridge.planning.reasons import Skip
from fp8bridge.planning.targets import Target
from fp8bridge.tensor.wrappers import is_fp8, unpack


def check(plan: Plan, fallback: bool) -> None:
    _check_something_converts(plan)
    adapters.load(plan.scheme.backend).check(plan.job)
    for target in plan.convert + plan.adopt:
        _check_weight(target, plan)
    for style in plan.sharding.styles.values():
        adapters.check_parallel_style(style, plan.scheme)
    _check_kernels(plan, fallback)
    # Still part of the plan, because warnings may have been turned into errors, and on some ranks only.
    if not adapters.load(plan.scheme.backend).rewrites_model:  # else the share is known only afterwards
        warn_of_small_share(plan)
    _warn_of_cut_blocks(plan)
    _warn_of_slow_devices(plan)


def confirm(plan: Plan) -> None:
    """After sharding, which copies each weight by means that torch may change."""
    if lost := [target.name for target in plan.in_fp8 if marks.scheme_of(target) is None]:
        raise Error(
            f"Sharding turned {lost[0] or 'the model'} back into floats. This torch is not supported: "
            "`fp8bridge doctor` shows the tested versions. Build the model again before you go on."
        )


def _reasons(plan: Plan) -> str:
    counts = collections.Counter(reason for _, reason in plan.skipped)
    return "; ".join(f"{reason} ({count})" for reason, count in counts.most_common(5))


def _check_something_converts(plan: Plan) -> None:
    if not plan.in_fp8:
        cause = f"every weight is skipped: {_reasons(plan)}" if plan.skipped else "the model has no weight matrix"
        raise NothingToConvertError(
            f"Nothing to convert: {cause}. FP8 applies to nn.Linear, its subclasses, GPT-2's Conv1D and experts; "
            "include= overrides the default skips, and with mode='inference' takes embeddings and convolutions."
        )


def warn_of_small_share(plan: Plan) -> None:
    left = [target for target, reason in plan.skipped if reason != Skip.BY_USER]
    rounded = [target for target in left if adapters.rounded_by(target.module)]
    share = targets.element_count(plan.in_fp8 + rounded) / targets.element_count(plan.in_fp8 + left)
    if share < 0.5 and (plan.convert or plan.adopt):
        warn(f"Only {share:.0%} of the weights are in FP8. Skipped: {_reasons(plan)}. See fp8bridge.report().")


def _check_weight(target: Target, plan: Plan) -> None:
    name, local = target.name or "the model", dtensors.local_part(target.weight)
    if dtensors.is_interleaved(target.weight):
        raise Error(f"{name} is split into interleaved runs, as a packed projection is. Pass it in skip=.")
    replaced = plan.scheme.mode == "inference" and not is_fp8(local)
    for _, dim in dtensors.cuts(target.weight) if replaced else ():
        if target.kind is not None and dim not in target.kind.shardable_dims:
            raise Error(f"{name} is a {target.kind.name} that is sharded along dimension {dim}. Pass it in skip=.")
    if replaced and fsdp.is_managed(target.module):
        record = plan.sharding.records.get((target.module, target.parameter))
        if record is None:
            raise Error(f"FSDP holds {name} from outside the module that prepare was given. Pass the whole model.")
        if record.fsdp_placement.dim or not fsdp.reshards_in_one_step(record):
            raise Error(
                f"FSDP cannot gather {name} in FP8 with a shard_placement_fn, or a number for reshard_after_forward. "
                "Shard the model without them."
            )
    if local.numel() and not local.is_meta:
        if not (has_finite_scales(unpack(local)) if is_fp8(local) else is_finite(local.detach())):
            raise Error(f"The weight of {name} holds NaN or inf. Load finite weights, or pass the layer in skip=.")
        if is_fp8(local):
            check_codes(unpack(local), f"The weight of {name}")


def _check_kernels(plan: Plan, fallback: bool) -> None:
    adapter = adapters.load(plan.scheme.backend)
    blocked = []
    for target in plan.for_backend(plan.convert + plan.adopt if fallback else plan.in_fp8):
        site, present = plan.sharding.site(target), None if plan.trained else marks.scheme_of(target)
        if reason := adapter.fallback_reason(present or plan.scheme, site):
            blocked.append(f"{reason} ({target.name or 'the model'} is {site.shape}, {site.dtype}, on {site.device})")
    if reason := adapter.experts_fallback_reason(plan.scheme):
        blocked += [f"{reason} ({name})" for name in {each.name: None for each in plan.convert if each.is_stack}]
    if blocked and not fallback:
        raise Error(f"{blocked[0]}. Pass fallback=True to run the same recipe on fp8bridge's kernels.")
    if blocked:
        warn(
            f"{blocked[0]}. "
            f"The same recipe runs on fp8bridge's kernels instead, in {len(blocked)} layers. "
            "Pass fallback=False to refuse that."
        )


def _warn_of_slow_devices(plan: Plan) -> None:
    trains = plan.scheme.mode == "train"
    for device in dict.fromkeys(plan.sharding.site(target).device for target in plan.convert):
        if cause := devices.slowness(device, trains):
            use = (
                "Train in bf16, unless you are checking a recipe"
                if trains
                else "The weights still take half the memory"
            )
            warn(f"FP8 will be slower than bf16 on {device}: {cause}. {use}.")
            return


def _warn_of_cut_blocks(plan: Plan) -> None:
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
