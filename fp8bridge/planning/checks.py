"""What is refused or warned of, once every layer has been decided."""

import collections

import torch

from fp8bridge import adapters
from fp8bridge.errors import Error, NothingToConvertError, warn
from fp8bridge.kernels.formats import BLOCK_WIDTH, block_count
from fp8bridge.parallel import dtensors, fsdp, fsdp_state
from fp8bridge.planning import marks, selection, survey
from fp8bridge.planning.plan import Plan
from fp8bridge.planning.survey import Owner
from fp8bridge.scaled.wrappers import is_fp8, unpack


def check(plan: Plan, fallback: bool) -> None:
    _check_something_converts(plan)
    adapters.load(plan.scheme.backend).check(plan.job)
    for owner in plan.convert + plan.adopt:
        _check_weight(owner, plan)
    for style in map(type, plan.sharding.styles.values()):
        if style.__module__.startswith("torchao.") and plan.scheme[:3] != ("torchao", "train", "tensorwise"):
            raise Error(f"{style.__name__} needs backend='torchao' and its tensorwise training. Use torch's own style.")
    _check_kernels(plan, fallback)
    # Still part of the plan, because warnings may have been turned into errors, and on some ranks only.
    if not adapters.load(plan.scheme.backend).rewrites_model:  # else the share is known only afterwards
        warn_of_small_share(plan)
    _warn_of_cut_blocks(plan)


def _reasons(plan: Plan) -> str:
    counts = collections.Counter(reason for _, reason in plan.skipped)
    return "; ".join(f"{reason} ({count})" for reason, count in counts.most_common(5))


def _check_something_converts(plan: Plan) -> None:
    if not plan.in_fp8:
        cause = f"every weight is skipped: {_reasons(plan)}" if plan.skipped else "the model has no weight matrix"
        raise NothingToConvertError(
            f"Nothing to convert: {cause}. FP8 applies to nn.Linear, its subclasses and GPT-2's Conv1D; "
            "include= overrides the default skips."
        )


def warn_of_small_share(plan: Plan) -> None:
    left = [owner for owner, reason in plan.skipped if reason != selection.BY_USER]
    rounded = [owner for owner in left if adapters.rounded_by(owner.module)]
    share = survey.element_count(plan.in_fp8 + rounded) / survey.element_count(plan.in_fp8 + left)
    if share < 0.5 and (plan.convert or plan.adopt):
        warn(f"Only {share:.0%} of the weights are in FP8. Skipped: {_reasons(plan)}. See fp8bridge.report().")


def _check_weight(owner: Owner, plan: Plan) -> None:
    name, local = owner.name or "the model", dtensors.local_part(owner.weight)
    if dtensors.is_interleaved(owner.weight):
        raise Error(f"{name} is split into interleaved runs, as a packed projection is. Pass it in skip=.")
    replaced = plan.scheme.mode == "inference" and not is_fp8(local)
    if replaced and fsdp.is_managed(owner.module):
        record = plan.sharding.records.get((owner.module, "weight"))
        if record is None:
            raise Error(f"FSDP holds {name} from outside the module that prepare was given. Pass the whole model.")
        if record.fsdp_placement.dim or not fsdp_state.reshards_in_one_step(record):
            raise Error(
                f"FSDP cannot gather {name} in FP8 with a shard_placement_fn, or a number for reshard_after_forward. "
                "Shard the model without them."
            )
    if local.numel() and not local.is_meta:
        values = unpack(local).scale if is_fp8(local) else local.detach()
        if not torch.stack(values.aminmax()).isfinite().all():
            raise Error(f"The weight of {name} holds NaN or inf. Load finite weights, or pass the layer in skip=.")


def _check_kernels(plan: Plan, fallback: bool) -> None:
    adapter = adapters.load(plan.scheme.backend)
    blocked = []
    for owner in plan.in_fp8 if not fallback else plan.convert + plan.adopt:
        site = plan.sharding.site(owner)
        if obstacle := adapter.obstacle(marks.scheme_of(owner.module) or plan.scheme, site):
            blocked.append(f"{obstacle} ({owner.name or 'the model'} is {site.shape}, {site.dtype}, on {site.device})")
    if blocked and not fallback:
        raise Error(f"{blocked[0]}. Pass fallback=True to run the same recipe on fp8bridge's kernels.")
    if blocked:
        warn(f"{blocked[0]}. Layers that run the same recipe on fp8bridge's kernels: {len(blocked)}.")


def _warn_of_cut_blocks(plan: Plan) -> None:
    for owner in plan.in_fp8 if plan.scheme.recipe == "blockwise" and plan.scheme.backend != "te" else ():
        site = plan.sharding.site(owner)
        if site.tp_dim is not None and block_count(site.shape[site.tp_dim], plan.sharding.tp_size(owner)) % BLOCK_WIDTH:
            warn(
                f"The tensor-parallel shards of {owner.name} cut its blocks of {BLOCK_WIDTH}. The result is right, "
                f"but FP8 values are multiplied as floats. Shards of a multiple of {BLOCK_WIDTH} are faster."
            )
            return
