"""`report`: what runs in FP8, on which kernel, and what does not."""

import collections
import dataclasses
import io
import re
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

from fp8bridge import adapters
from fp8bridge.errors import Error
from fp8bridge.parallel import dtensors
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
        console = Console(file=io.StringIO(), width=200, color_system=None, markup=False, highlight=False)
        with console.capture() as captured:
            console.print(f"{len(self.layers)} layers in FP8, {self.share:.1%} of the weights")
            groups = collections.defaultdict(list)
            for layer in self.layers:
                groups[f"{layer.backend}, {layer.mode}, {layer.recipe}; kernel: {layer.kernel}"].append(layer)
            for title, layers in groups.items():
                console.print(f"\n{title}")
                console.print(_converted_table(layers))
            if self.skipped:
                console.print()
                console.print(_skipped_table(self.skipped))
        return "\n".join(line.rstrip() for line in captured.get().splitlines())


def report(model: nn.Module) -> Report:
    """Describes the model as it is now, on its present device. It makes no collective."""
    if not isinstance(model, nn.Module):
        raise Error(f"report takes an nn.Module, not {type(model).__name__}. Pass the model itself.")
    owners, converted, layers, skipped = survey.owners(model), [], [], {}
    for owner in owners:
        scheme = marks.scheme_of(owner.module) if owner.is_linear else None
        if scheme is None:
            skipped[owner.name] = marks.skip_reason(owner.module) or "not prepared"
            continue
        weight, kernel = owner.weight, adapters.load(scheme.backend).kernel(scheme, owner.site())
        converted.append(owner)
        layers.append(
            Layer(owner.name, *scheme[:3], kernel, tuple(weight.shape), dtensors.placement(weight), _bytes(weight))
        )
    return Report(layers, skipped, survey.element_count(converted) / max(survey.element_count(owners), 1))


def _bytes(weight: Tensor) -> int:
    local = dtensors.local_part(weight)
    return sum(part.numel() * part.element_size() for part in (unpack(local)[:2] if is_fp8(local) else [local]))


def _folded(names: list[str]) -> str:
    return _without_indices(names[0]) if len(names) > 1 else names[0] or "(the model)"


def _without_indices(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def _table(*headers: str) -> Table:
    return Table(*headers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, safe_box=True)


def _converted_table(layers: list[Layer]) -> Table:
    table, groups = _table("converted", "count", "shape", "placement", "MB on this rank"), collections.defaultdict(list)
    for layer in layers:
        groups[_without_indices(layer.name), layer.shape, layer.placement].append(layer)
    for (_, shape, placement), group in groups.items():
        name, size = _folded([layer.name for layer in group]), sum(layer.bytes for layer in group)
        table.add_row(name, str(len(group)), " x ".join(map(str, shape)), placement, f"{size / 1e6:.2f}")
    return table


def _skipped_table(skipped: dict[str, str]) -> Table:
    table, groups = _table("skipped", "count", "reason"), collections.defaultdict(list)
    for name, reason in skipped.items():
        groups[_without_indices(name), reason].append(name)
    for (_, reason), names in groups.items():
        table.add_row(_folded(names), str(len(names)), reason)
    return table
