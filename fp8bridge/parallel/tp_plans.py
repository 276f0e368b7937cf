"""From a plan's globs and style names to one of torch's styles for each module."""

import inspect
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from fp8bridge._torch.modules import WRAPPED, own_children
from fp8bridge.errors import Error

WHOLE = "replicate"
# Whole on each rank, but fed only that rank's heads, so that each rank computes one term of its gradient.
ON_SHARDS = "replicated_with_grad_allreduce"
LATENT = "mla_kv_a_proj"  # whole on each rank, with a rotary part of the output that meets only that rank's heads
EXPERTS = "moe_tp_experts"  # experts that each take an equal run of the input's rows
RUNS = "fp8bridge_runs"  # on a style for one of diffusers' packed layers: the proportions of its parts
_OWN_PLAN = "Pass a tp_plan= of your own, or let transformers shard the model before prepare."


def given(model: nn.Module, plan: Mapping[str, Any]) -> dict[str, Any]:
    names, styles = [name for name, _ in model.named_modules()], {}
    for glob, style in plan.items():
        if not isinstance(glob, str):
            raise Error(f"The keys of tp_plan are globs of module names, not {glob!r}.")
        matches = {name: None for name in names if fnmatchcase(name, glob)}
        if not matches:
            raise Error(f"tp_plan[{glob!r}] matches no module. A glob must match a whole name, such as {names[-1]!r}.")
        for name in matches:
            if any(name[: dot.start()] in matches for dot in re.finditer(r"\.", name)):
                continue  # the * has run on, into a module that the glob has already taken
            if name in styles:
                raise Error(f"Two entries of tp_plan match {name}. Give each module one style.")
            styles[name] = _style(style, model.get_submodule(name), f"tp_plan[{glob!r}]")
    return styles


def declared(model: nn.Module) -> dict[str, Any]:
    """The own plan of each transformers model inside. There, * stands for the index of a layer."""
    styles = {}
    for prefix, inner, plan in plan_holders(model, "_tp_plan"):
        for name, _ in inner.named_parameters():
            is_of_experts = plan.get(generic(name.rpartition(".")[0])) == EXPERTS
            if (style := plan.get(generic(name))) is not None and not is_of_experts:
                raise Error(f"The model's own plan gives the parameter {name} the style {style!r}. {_OWN_PLAN}")
        for name, module in inner.named_modules():
            style = next(
                (plan[each] for each in (_unwrapped(name), generic(name), generic(name, 1)) if each in plan), None
            )
            if style is not None and set(WRAPPED).isdisjoint(own_children(module)):
                styles[f"{prefix}{name}"] = _style(style, module, f"The model's own plan for {name}")
    if not styles:
        leaves = {name.rpartition(".")[2]: None for name, each in model.named_modules() if isinstance(each, nn.Linear)}
        raise Error(
            f"{type(model).__name__} declares no plan for tensor parallelism that fits its layers. "
            "Pass one, such as tp_plan={'*.up_proj': 'colwise', '*.down_proj': 'rowwise'}. "
            f"The names of its nn.Linear layers end in {list(leaves)[:12]}."
        )
    return styles


def plan_holders(module: nn.Module, kind: str, prefix: str = "") -> Iterator[tuple[str, nn.Module, Mapping[str, str]]]:
    plan = inspect.getattr_static(module, kind, None)  # PEFT and torch.compile pass attributes through
    if isinstance(plan, Mapping) and plan:
        yield prefix, module, plan
    else:
        for name, child in module.named_children():
            yield from plan_holders(child, kind, f"{prefix}{name}.")


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPED)


def generic(name: str, count: int = 0) -> str:
    return re.sub(r"(?<=\.)\d+(?![^.])", "*", _unwrapped(name), count=count)


def _style(style: object, module: nn.Module, source: str) -> Any:
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, SequenceParallel

    named = {
        "colwise": ColwiseParallel,
        "rowwise": RowwiseParallel,
        "sequence_parallel": lambda: SequenceParallel(use_local_output=True),
        WHOLE: lambda: WHOLE,
        ON_SHARDS: lambda: ON_SHARDS,
        LATENT: lambda: LATENT,
        EXPERTS: lambda: EXPERTS,
    }
    for name in ("colwise_gather_output", "colwise_rep", "embedding_colwise"):
        named[name] = lambda: ColwiseParallel(output_layouts=Replicate())
    for name in ("rowwise_split_input", "rowwise_rep", "embedding_rowwise"):
        named[name] = lambda: RowwiseParallel(input_layouts=Replicate())
    if isinstance(style, ParallelStyle):
        return style
    if (way := {"PackedColwiseParallel": "col", "PackedRowwiseParallel": "row"}.get(type(style).__name__)) is not None:
        packed = named["colwise_gather_output" if way == "col" else "rowwise_split_input"]()  # type: ignore[operator]
        runs = getattr(style, "blocks", None) or getattr(
            getattr(module, "base_layer", module), f"_tp_packed_{way}_blocks"
        )
        setattr(packed, RUNS, tuple(runs))
        return packed
    if isinstance(module, nn.Embedding) and style in ("colwise", "rowwise"):
        style = f"embedding_{style}"  # its input is whole, and so must its output be
    if isinstance(style, str) and style in named:
        return named[style]()  # type: ignore[operator]
    remedy = "" if source.startswith("tp_plan") else f" {_OWN_PLAN}"
    raise Error(f"{source} has the style {style!r}, which is no ParallelStyle, and none of {', '.join(named)}.{remedy}")
