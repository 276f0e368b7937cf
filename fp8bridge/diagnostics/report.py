"""`report`: what runs in FP8, on which kernel, and what does not."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import nn

from fp8bridge import adapters, patches, tables
from fp8bridge._torch import fsdp
from fp8bridge.adapters.protocol import Scheme
from fp8bridge.errors import Error, listed
from fp8bridge.formats.source import origin
from fp8bridge.formats.source.origin import Origin
from fp8bridge.kernels import observed, proofs
from fp8bridge.layers import calls, packed_activations
from fp8bridge.parallel import dtensors, ep, zero
from fp8bridge.parallel.fsdp import gather_training, late_parameters
from fp8bridge.planning import checks, targets
from fp8bridge.planning.state import without_adapter
from fp8bridge.records import of as record_of
from fp8bridge.tables import Table, without_indices
from fp8bridge.tensor.wrappers import is_fp8, unpack


@dataclasses.dataclass(frozen=True)
class Layer:
    """A layer that runs in FP8. Stacked experts are one, with the shape of their first stack."""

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
    fp8_gradients: bool = False  # of a stored layer


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    layers: list[Layer]
    skipped: dict[str, str]
    share: float  # of the elements of all weight matrices
    patches: tuple[str, ...] = ()  # those that prepare switches on for such layers, and that are on now
    carried: Mapping[str, list[str]] | None = None  # the "tensors", "config keys" and "files" that an export puts back
    left_behind: Mapping[str, str] | None = None  # the rest of the model's source, with the reasons
    fp8_activations: tuple[str, ...] = ()  # the modules that hold in FP8 what they save for the backward
    failed_kernels: tuple[str, ...] = ()  # in this process, with the causes
    from_mxfp4: tuple[str, ...] = ()  # the layers that take twice the bytes that they have in the model's source
    planned: tuple[str, ...] = ()  # the converted layers that have not been seen to multiply in FP8

    @property
    def converted(self) -> list[str]:
        return [layer.name for layer in self.layers]

    def to_dict(self) -> dict[str, Any]:
        layers = [dataclasses.asdict(layer) | {"shape": list(layer.shape)} for layer in self.layers]
        summary = {"converted": self.converted, "skipped": dict(self.skipped), "share": self.share}
        summary |= {"carried": dict(self.carried or {}), "left_behind": dict(self.left_behind or {})}
        summary |= {"fp8_activations": list(self.fp8_activations), "failed_kernels": list(self.failed_kernels)}
        summary |= {"planned": list(self.planned)}
        return summary | {"from_mxfp4": list(self.from_mxfp4), "layers": layers, "patches": list(self.patches)}

    def __repr__(self) -> str:
        return _as_text(self)


def report(model: nn.Module) -> Report:
    """Lists the layers that are in FP8, with their kernels and sizes, and says why each other one is not.

    Print the result for a table. Until a forward has run, it is only the plan. One rank may call it alone.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"report takes an nn.Module, not {type(model).__name__}. Pass the model itself.")
    with zero.full_shapes(model):
        return _report(model)


def _report(model: nn.Module) -> Report:
    checks.warn_of_float_layers(model)
    found, records, in_fp8 = targets.find(model), fsdp.records(model), []
    by_module: dict[nn.Module, Layer] = {}
    skipped: dict[str, str] = {}
    seen = {each: _has_multiplied(each, records) for each in found if targets.scheme_of(each)}
    has_run = any(seen.values())
    for target in found:
        reason = targets.float_reason(target) or targets.skip_reason(target) or "not prepared"
        if target in seen and (passed_over := _passed_over(target, has_run, records)):
            skipped[target.name] = passed_over
        elif (scheme := targets.scheme_of(target)) is not None:
            in_fp8.append(target)
            layer = _describe(target, scheme, records)
            if (first := by_module.get(target.module)) is not None:  # another stack of the same experts
                kernel = "; ".join(dict.fromkeys([*first.kernel.split("; "), layer.kernel]))
                layer = dataclasses.replace(first, bytes=first.bytes + layer.bytes, kernel=kernel)
            by_module[target.module] = layer
        elif backend := adapters.rounded_by(target.module):
            in_fp8.append(target)
            skipped[target.name] = f"{reason}, but rounded to FP8 by {backend}'s config"
        elif target.is_stack and adapters.existing_scheme(target.module):  # its other stack is still in FP8
            skipped[f"{target.name}.{target.parameter}"] = reason
        else:
            skipped[target.name] = reason
    share, layers = targets.element_count(in_fp8) / max(targets.element_count(found), 1), list(by_module.values())
    serving = patches.serving(
        {(layer.backend, layer.mode) for layer in layers}, ep.is_in(model) or late_parameters.are_in(model)
    )
    source = origin.known_in(model) or Origin()
    packing = tuple(name for name, module in model.named_modules() if packed_activations.is_on(module))
    failed = tuple(dict.fromkeys(map(str, proofs.failures())))
    stored = (layer.name for layer in layers if layer.mode == "inference")
    endings = tuple(f".{name}." for name in source.from_mxfp4)  # a wrapper puts its own name before them
    widened = tuple(name for name in stored if f".{without_adapter(name + '.')}".endswith(endings))
    unseen = (each.name for each in in_fp8 if seen.get(each) is False or (each in seen and not has_run))
    planned, carried = tuple(dict.fromkeys(unseen)), source.carried()
    return Report(layers, skipped, share, serving, carried, dict(source.left), packing, failed, widened, planned)


def _has_multiplied(target: targets.Target, records: targets.FsdpRecords) -> bool | None:
    """Returns whether the weight has been seen in an FP8 product, or None if such a product leaves no note."""
    if not is_fp8(dtensors.local_part(target.weight)):
        return not record_of(target.module).uncalled if targets.decision_on(target) else None
    return _observed_kernel(target, records) is not None if target.is_linear else None


def _passed_over(target: targets.Target, has_run: bool, records: targets.FsdpRecords) -> str | None:
    """Returns why a layer that should train in FP8 has not done so, once that is known."""
    if not (own := record_of(target.module)).uncalled:
        return None
    if own.warned:
        return "its forward multiplies without F.linear, matmul or addmm"
    if not (has_run and calls.are_all_seen()):
        return None
    is_rounded = target.place in records and gather_training.sends_fp8(records[target.place])
    direct_use = "gets the weight as FSDP has rounded it to FP8" if is_rounded else "is in float"
    return f"no forward has called it, and any direct use of its weight {direct_use}"


def _observed_kernel(target: targets.Target, records: targets.FsdpRecords) -> str | None:
    record = records.get(target.place)
    gathered = [] if record is None else fsdp.gathered_buffers(record)
    local = dtensors.local_part(target.weight if record is None else record.sharded_param)
    return observed.kernel_of(gathered[0] if gathered else unpack(local).codes)


def _describe(target: targets.Target, scheme: Scheme, records: targets.FsdpRecords) -> Layer:
    adapter, record = adapters.load(scheme.backend), records.get((target.module, target.parameter))
    weight = target.weight if record is None else record.sharded_param
    local = dtensors.local_part(weight)
    site, description = target.site(records), adapters.describe(target.module, target.parameter)
    if is_fp8(local):
        site = site._replace(observed=_observed_kernel(target, records))
    is_matmul = not is_fp8(local) or target.kind is None or target.takes_recipe
    kernel = adapter.kernel(scheme, site) if is_matmul else str(getattr(target.kind, "kernel", None))
    held = unpack(local)[:2] if is_fp8(local) else [zero.partition_of(local)]
    return Layer(
        target.name,
        scheme.backend,
        scheme.mode,
        scheme.recipe,
        kernel,
        target.shape,
        _placement(weight),
        sum(part.numel() * part.element_size() for part in held),
        None if record is None or fsdp.shard_count(record) == 1 else _gathered(record),
        description.scales,
        description.sparsity(),
        scheme.fp8_gradients,
    )


def _placement(weight: Any) -> str:
    if zero.is_managed(weight):
        return "partitioned by ZeRO-3"
    return "flattened by FSDP1" if weight.dim() < 2 else dtensors.placement(weight)


def _gathered(record: Any) -> str:
    """By the buffers that FSDP has filled. Before the first gather, by what is set up to be sent."""
    if buffers := fsdp.gathered_buffers(record):
        return "fp8" if buffers[0].itemsize == 1 else "float"
    return "fp8" if gather_training.sends_fp8(record) or hasattr(fsdp.shard(record), "fsdp_pre_all_gather") else "float"


def _as_text(report: Report) -> str:
    parts: list[str | Table] = [f"{len(report.layers)} layers in FP8, {report.share:.1%} of the weights"]
    if report.planned and len(report.planned) == len(report.layers):
        parts.append("This is only the plan: no forward has been seen to run it.")
    elif report.planned:
        parts.append(f"Only planned, and not yet seen to run in FP8: {listed({*map(without_indices, report.planned)})}")
    groups = collections.defaultdict(list)
    for layer in report.layers:
        scales = "" if layer.recipe == "weight_only" else f", {layer.scales} scales"
        scales += ", FP8 gradients" if layer.fp8_gradients else ""
        pruned = "" if layer.sparsity is None else f", {layer.sparsity:.0%} sparse"
        groups[f"{layer.backend}, {layer.mode}, {layer.recipe}{scales}{pruned}; kernel: {layer.kernel}"].append(layer)
    for title, layers in groups.items():
        parts += ["", title, _converted_table(layers)]
    if report.skipped:
        parts += ["", _skipped_table(report.skipped)]
    if report.carried or report.left_behind:
        parts += ["", _source_table(report.carried or {}, report.left_behind or {})]
    if report.from_mxfp4:
        names = dict.fromkeys(map(without_indices, report.from_mxfp4))
        parts += ["", f"MXFP4 in the file, and twice the file's bytes in FP8: {', '.join(names)}"]
    if report.fp8_activations:
        names = dict.fromkeys(without_indices(name) or "(the model)" for name in report.fp8_activations)
        parts += ["", f"Saved for the backward in FP8: {', '.join(names)}"]
    if report.failed_kernels:
        parts += ["", *report.failed_kernels]
    if report.patches:
        parts += ["", f"Patches that are on for it: {', '.join(report.patches)}"]
    return tables.text(*parts)


def _folded(names: list[str]) -> str:
    return without_indices(names[0]) if len(names) > 1 else names[0] or "(the model)"


def _converted_table(layers: list[Layer]) -> Table:
    rows, groups = [], collections.defaultdict(list)
    for layer in layers:
        placement = f"{layer.placement}; gathered as {layer.gathered}" if layer.gathered else layer.placement
        groups[without_indices(layer.name), layer.shape, placement].append(layer)
    for (_, shape, placement), group in groups.items():
        name, size = _folded([layer.name for layer in group]), sum(layer.bytes for layer in group)
        rows.append((name, str(len(group)), " x ".join(map(str, shape)), placement, f"{size / 1e6:.2f}"))
    return Table(("converted", "count", "shape", "placement", "MB on this rank"), rows)


def _skipped_table(skipped: dict[str, str]) -> Table:
    groups = collections.defaultdict(list)
    for name, reason in skipped.items():
        groups[without_indices(name), reason].append(name)
    rows = [(_folded(names), str(len(names)), reason) for (_, reason), names in groups.items()]
    return Table(("skipped", "count", "reason"), rows)


def _source_table(carried: Mapping[str, list[str]], left_behind: Mapping[str, str]) -> Table:
    groups = {f"{kind} that an export puts back": names for kind, names in carried.items()}
    for name, reason in left_behind.items():
        groups.setdefault(f"left behind: {reason}", []).append(name)
    rows = [(listed({*map(without_indices, names)}), str(len(names)), fate) for fate, names in groups.items()]
    return Table(("in the model's source", "count", ""), rows)
