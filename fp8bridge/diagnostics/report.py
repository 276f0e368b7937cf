"""`report`: what runs in FP8, on which kernel, and what does not."""

import dataclasses
from typing import Any

from torch import Tensor, nn

from fp8bridge import adapters, patches
from fp8bridge._torch import fsdp
from fp8bridge.adapters.protocol import Scheme
from fp8bridge.errors import Error
from fp8bridge.kernels import grouped
from fp8bridge.kernels.choice import DEQUANTIZING
from fp8bridge.kernels.formats import Cast
from fp8bridge.parallel import dtensors, ep
from fp8bridge.parallel.fsdp import gather_training
from fp8bridge.planning import marks, targets, watching
from fp8bridge.tensor import chosen_kernels, stacks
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


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    layers: list[Layer]
    skipped: dict[str, str]
    share: float  # of the elements of all weight matrices
    patches: tuple[str, ...] = ()  # those that prepare switches on for such layers, and that are on now

    @property
    def converted(self) -> list[str]:
        return [layer.name for layer in self.layers]

    def to_dict(self) -> dict[str, Any]:
        layers = [dataclasses.asdict(layer) | {"shape": list(layer.shape)} for layer in self.layers]
        summary = {"converted": self.converted, "skipped": dict(self.skipped), "share": self.share}
        return summary | {"layers": layers, "patches": list(self.patches)}

    def __repr__(self) -> str:
        from fp8bridge.diagnostics.rendering import render  # rich is slow to import

        return render(self)


def report(model: nn.Module) -> Report:
    """Lists the layers that are in FP8, with their kernels and sizes, and says why each other one is not.

    Print the result for a table. It describes the model as it is now, and one rank may call it alone.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"report takes an nn.Module, not {type(model).__name__}. Pass the model itself.")
    watching.warn_of_float_layers(model)
    found, records, in_fp8 = targets.find(model), fsdp.records(model), []
    by_module: dict[nn.Module, Layer] = {}
    skipped: dict[str, str] = {}
    for target in found:
        reason = marks.lapse(target) or marks.skip_reason(target) or "not prepared"
        if (scheme := marks.scheme_of(target)) is not None and not marks.lapse(target):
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
    return Report(
        layers, skipped, share, patches.serving({(layer.backend, layer.mode) for layer in layers}, ep.is_in(model))
    )


def _describe(target: targets.Target, scheme: Scheme, records: targets.Records) -> Layer:
    adapter, record = adapters.load(scheme.backend), records.get((target.module, target.parameter))
    weight = target.weight if record is None else record.sharded_param
    local = dtensors.local_part(weight)
    kernel = _grouped_kernel(target, scheme, local) if target.is_stack else adapter.kernel(scheme, target.site(records))
    if is_fp8(local) and target.kind is not None and not target.takes_recipe:
        kernel = str(target.kind.kernel)
    elif is_fp8(local) and chosen_kernels.observed(unpack(local)) == DEQUANTIZING:
        kernel = DEQUANTIZING
    return Layer(
        target.name,
        scheme.backend,
        scheme.mode,
        scheme.recipe,
        kernel,
        target.shape,
        "flattened by FSDP1" if weight.dim() < 2 else dtensors.placement(weight),
        sum(part.numel() * part.element_size() for part in (unpack(local)[:2] if is_fp8(local) else [local])),
        None if record is None or fsdp.shard_count(record) == 1 else _gathered(record),
        adapter.scales(target.module),
        adapter.sparsity(target.module),
    )


def _grouped_kernel(target: targets.Target, scheme: Scheme, local: Tensor) -> str:
    adapter, stack = adapters.load(scheme.backend), stacks.of(local)
    if stack is None and adapter.rewrites_model:
        return adapter.kernel(scheme, target.site({}))
    if stack is None:
        cast: Any = adapter.training_recipe(scheme).output.b
    else:
        cast = Cast((stack.t() if getattr(target.kind, "is_transposed", False) else stack).block, stack.codes.dtype)
    reason = adapter.experts_fallback_reason(scheme)
    return grouped.kernel_name(local.device, cast) + (f", as a fallback: {reason}" if reason else "")


def _gathered(record: Any) -> str:
    """By the buffers that FSDP has filled. Before the first gather, by what is set up to be sent."""
    if dtypes := fsdp.gathered_dtypes(record):
        return "fp8" if dtypes[0].itemsize == 1 else "float"
    return "fp8" if gather_training.sends_fp8(record) or hasattr(fsdp.shard(record), "fsdp_pre_all_gather") else "float"
