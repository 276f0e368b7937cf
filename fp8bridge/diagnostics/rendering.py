"""A report as text, with repeated blocks folded."""

import collections
import re

from rich.table import Table

from fp8bridge import tables
from fp8bridge.diagnostics.report import Layer, Report


def render(report: Report) -> str:
    parts: list[str | Table] = [f"{len(report.layers)} layers in FP8, {report.share:.1%} of the weights"]
    groups = collections.defaultdict(list)
    for layer in report.layers:
        scales = "" if layer.recipe == "weight_only" else f", {layer.scales} scales"
        pruned = "" if layer.sparsity is None else f", {layer.sparsity:.0%} sparse"
        groups[f"{layer.backend}, {layer.mode}, {layer.recipe}{scales}{pruned}; kernel: {layer.kernel}"].append(layer)
    for title, layers in groups.items():
        parts += ["", title, _converted_table(layers)]
    if report.skipped:
        parts += ["", _skipped_table(report.skipped)]
    if report.patches:
        parts += ["", f"Patches that are on for it: {', '.join(report.patches)}"]
    return tables.text(*parts)


def _folded(names: list[str]) -> str:
    return _without_indices(names[0]) if len(names) > 1 else names[0] or "(the model)"


def _without_indices(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def _converted_table(layers: list[Layer]) -> Table:
    table, groups = (
        tables.table("converted", "count", "shape", "placement", "MB on this rank"),
        collections.defaultdict(list),
    )
    for layer in layers:
        placement = f"{layer.placement}; gathered as {layer.gathered}" if layer.gathered else layer.placement
        groups[_without_indices(layer.name), layer.shape, placement].append(layer)
    for (_, shape, placement), group in groups.items():
        name, size = _folded([layer.name for layer in group]), sum(layer.bytes for layer in group)
        table.add_row(name, str(len(group)), " x ".join(map(str, shape)), placement, f"{size / 1e6:.2f}")
    return table


def _skipped_table(skipped: dict[str, str]) -> Table:
    table, groups = tables.table("skipped", "count", "reason"), collections.defaultdict(list)
    for name, reason in skipped.items():
        groups[_without_indices(name), reason].append(name)
    for (_, reason), names in groups.items():
        table.add_row(_folded(names), str(len(names)), reason)
    return table
