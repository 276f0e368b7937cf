"""Which stacked experts stay float, beyond what any weight does."""

from typing import Any

from fp8bridge import adapters
from fp8bridge._torch import fsdp
from fp8bridge.adapters.protocol import Scheme
from fp8bridge.errors import Error
from fp8bridge.parallel import dtensors, ep
from fp8bridge.planning.request import Request
from fp8bridge.planning.sharding import Sharding
from fp8bridge.planning.targets import Target


def settle(reasons: dict[Target, str | None], scheme: Scheme, request: Request, sharding: Sharding) -> None:
    """The stacks of one module get one decision."""
    stacks = [target for target in reasons if target.is_stack]
    if sharding.ep_styles and (rounded := [each.name for each in stacks if adapters.rounded_by(each.module)]):
        raise Error(
            f"A backend rounds {rounded[0]} with a scale for each expert, which 'ep' cannot split. Use 'dp_shard'."
        )
    found = ((each.module, reasons[each] or _reason(each, scheme, request, sharding)) for each in reversed(stacks))
    by_module = {module: reason for module, reason in found if reason}
    reasons.update({target: by_module.get(target.module) for target in stacks})


def _reason(target: Target, scheme: Scheme, request: Request, sharding: Sharding) -> str | None:
    adapter, records = adapters.load(scheme.backend), sharding.records
    if reason := adapter.float_experts_reason(
        scheme, target.module, bool(sharding.ep_styles) or ep.is_split(target.module)
    ):
        return reason
    if request.sparsity is not None:
        return "stacked experts, which sparsity= cannot prune"
    if not request.fallback and (reason := adapter.experts_fallback_reason(scheme)):
        return f"{reason}, and fallback=False rules out fp8bridge's"
    record: Any = records.get((target.module, target.parameter))
    layout: Any = target.tp_layout(records) if scheme.mode == "train" else target.weight
    if any(getattr(each, "dim", 0) for each in (layout.placements if dtensors.is_sharded(layout) else ())):
        return "each expert is split over ranks, and in FP8 a rank must hold whole ones"
    is_gathered_in_fp8 = record is not None and fsdp.reshards_in_one_step(record)
    if scheme.mode == "inference" and fsdp.is_managed(target.module) and not is_gathered_in_fp8:
        return "FSDP cannot gather them in FP8, the way that it holds them"
    return None
