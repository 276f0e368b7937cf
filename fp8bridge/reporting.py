"""`report`: what runs in FP8, on which kernel, and what does not."""

import dataclasses
from typing import Any

from torch import Tensor, nn

from fp8bridge import adapters
from fp8bridge.adapters.protocol import Scheme
from fp8bridge.errors import Error
from fp8bridge.parallel import dtensors, fsdp_state, wire
from fp8bridge.planning import marks, survey
from fp8bridge.scaled.wrappers import is_fp8, unpack


@dataclasses.dataclass(frozen=True)
class Layer:
    """A layer that runs in FP8."""

    name: str
    backend: str
    mode: str
    recipe: str
    kernel: str
    shape: tuple[int, ...]
    placement: str
    bytes: int  # of the weight and its scales, on this rank
    gathered: str | None = None  # how FSDP2 sends the weight: "fp8" or "float"
    scales: str = "dynamic"  # of the input: "dynamic", "calibrated" or "delayed"
    sparsity: float | None = None  # the pruned share of the weight on this rank


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    layers: list[Layer]
    skipped: dict[str, str]
    share: float  # of the elements of all weight matrices

    @property
    def converted(self) -> list[str]:
        return [layer.name for layer in self.layers]

    def to_dict(self) -> dict[str, Any]:
        layers = [dataclasses.asdict(layer) | {"shape": list(layer.shape)} for layer in self.layers]
        return {"converted": self.converted, "skipped": dict(self.skipped), "share": self.share, "layers": layers}

    def __repr__(self) -> str:
        from fp8bridge.report_text import render  # rich is slow to import

        return render(self)


def report(model: nn.Module) -> Report:
    """Describes the model as it is now, on its present device. It makes no collective."""
    if not isinstance(model, nn.Module):
        raise Error(f"report takes an nn.Module, not {type(model).__name__}. Pass the model itself.")
    owners, in_fp8, layers, skipped = survey.owners(model), [], [], {}
    records = fsdp_state.records(model)
    for owner in owners:
        reason = marks.skip_reason(owner.module) or "not prepared"
        if (scheme := marks.scheme_of(owner.module)) is not None:
            in_fp8.append(owner)
            layers.append(_describe(owner, scheme, records))
        elif backend := adapters.rounded_by(owner.module):
            in_fp8.append(owner)
            skipped[owner.name] = f"{reason}, but rounded to FP8 by {backend}'s config"
        else:
            skipped[owner.name] = reason
    return Report(layers, skipped, survey.element_count(in_fp8) / max(survey.element_count(owners), 1))


def _describe(owner: survey.Owner, scheme: Scheme, records: survey.Records) -> Layer:
    adapter, record = adapters.load(scheme.backend), records.get((owner.module, "weight"))
    weight, gathered = owner.weight if record is None else record.sharded_param, None
    if record is not None and fsdp_state.shard_count(record) > 1:
        gathered = "fp8" if wire.sends_fp8(record) or is_fp8(dtensors.local_part(weight)) else "float"
    placement = "flattened by FSDP1" if weight.dim() < 2 else dtensors.placement(weight)
    kernel, scales = adapter.kernel(scheme, owner.site(records)), adapter.scales(owner.module)
    pruned = adapter.sparsity(owner.module)
    return Layer(owner.name, *scheme[:3], kernel, owner.shape, placement, _bytes(weight), gathered, scales, pruned)


def _bytes(weight: Tensor) -> int:
    local = dtensors.local_part(weight)
    return sum(part.numel() * part.element_size() for part in (unpack(local)[:2] if is_fp8(local) else [local]))
