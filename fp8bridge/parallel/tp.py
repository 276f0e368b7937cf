"""Tensor parallelism: what would fail halfway or be silently wrong is refused first, then torch's styles apply."""

import re
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from fp8bridge import records, ties
from fp8bridge._torch import fsdp
from fp8bridge._torch.modules import own_children
from fp8bridge.errors import Error
from fp8bridge.parallel import dtensors, ep, lora, replicas, tp_plans, whole_styles

_HEAD_WIDTHS = ("head_dim", "head_size", "attention_head_size", "key_value_proj_dim", "dim_head")
_ON_SHARDS_NAMES = re.compile(r"[qk]_(layer)?norm|norm_(added_)?[qk]|act(_fn)?|activation(_fn)?")


def present_mesh(model: nn.Module) -> Any:
    """The mesh of the tensor parallelism that a model has already, or None."""
    specs = [fsdp.tp_spec(record) for record in ep.dense_records(model)]
    unmanaged = (module for module in model.modules() if not (fsdp.is_managed(module) or ep.is_split(module)))
    tensors: list[Any] = [each for module in unmanaged for each in module.parameters(recurse=False)]
    found = [each.device_mesh for each in specs + tensors if each is not None and dtensors.is_sharded(each)]
    return min(found, key=lambda mesh: mesh.ndim, default=None)


def plan(model: nn.Module, size: int, tp_plan: Any) -> dict[str, Any]:
    styles = tp_plans.declared(model) if tp_plan == "auto" else tp_plans.given(model, tp_plan)
    modules = dict(model.named_modules())
    for name, style in styles.items():
        _check_style(name, modules, style, size)
    for name in sorted({name.rpartition(".")[0] for name in styles}, reverse=True):  # children first
        styles |= _between_shards(name, modules[name], styles)
    for name, style in list(styles.items()):
        if (base := lora.base_of(modules[name])) is not modules[name]:
            styles[f"{name}.base_layer"], dim = styles.pop(name), split_dim(base, style)
            styles |= {} if dim is None else lora.adapter_styles(name, modules[name], style, dim)
    for holders in ties.holders(model).values():
        names = list(dict.fromkeys(holder.path for holder in holders if holder.path in modules))
        dims = {split_dim(modules[name], styles.get(name)) for name in names}
        if len(dims) > 1 and tp_plan == "auto" and all(_is_self_contained(styles.get(name)) for name in names):
            styles = {name: style for name, style in styles.items() if name not in names}  # a tied head stays whole
        elif len(dims) > 1:
            raise Error(
                f"{' and '.join(names)} share a weight, which tp_plan would split in different ways. Leave them out "
                "of it, or pair 'embedding_rowwise' with 'colwise_gather_output'."
            )
    return styles


def split_dim(module: nn.Module, style: object) -> int | None:
    """The dimension of the module's weight that a style splits."""
    kinds = {cls.__name__ for cls in type(style).__mro__} & {"ColwiseParallel", "RowwiseParallel"}
    return int(("RowwiseParallel" in kinds) != isinstance(module, nn.Embedding)) if kinds else None


def apply(model: nn.Module, mesh: DeviceMesh, styles: dict[str, Any], ignored: set[nn.Parameter]) -> None:
    """Keeps the ties and frozen flags that torch's styles lose, and FSDP's `ignored` set up to date."""
    from torch.distributed.tensor.parallel import parallelize_module

    modules = dict(model.named_modules())
    holders = ties.holders(model)
    mixtures = tuple(f"{path.rpartition('.')[0]}." for path, style in styles.items() if style == tp_plans.EXPERTS)
    for path, style in styles.items():
        if style == tp_plans.LATENT:
            whole_styles.sum_rotary_gradient(modules[path], modules[path.rpartition(".")[0]], mesh)
        elif style == tp_plans.EXPERTS:
            whole_styles.deal_out_experts(modules[path], mesh)
        if isinstance(style, str):
            continue
        before = dict(modules[path].named_parameters())
        children = own_children(modules[path])
        # torch's styles would take a layer's quantizers for layers too.
        hidden = {name: children.pop(name) for name in list(children) if split_dim(modules[path], style) is not None}
        try:
            parallelize_module(modules[path], mesh, style)
        finally:
            children.update(hidden)
        if split_dim(modules[path], style) is not None:
            records.update(modules[path], tp_style=style)
            whole_styles.unpack_runs(modules[path], style, split_dim(modules[path], style))
        # The routed experts' output is added in place to the shared one's, which torch forbids on a style's output.
        if isinstance(modules[path], nn.Embedding) or (path.startswith(mixtures) and split_dim(modules[path], style)):
            modules[path].register_forward_hook(_finish_collective)
        after = dict(modules[path].named_parameters())
        for name, old in before.items():
            new = after[name].requires_grad_(old.requires_grad)
            for holder in holders.pop(id(old), []) if new is not old else []:
                holder.module.register_parameter(holder.parameter, new)
                holders.setdefault(id(new), []).append(holder)
            if old in ignored:
                ignored.remove(old)
                ignored.add(new)
    on_shards = [modules[name] for name, style in styles.items() if style == tp_plans.ON_SHARDS]
    replicas.replicate(model, mesh, {module for each in on_shards for module in each.modules()}, ignored)
    for path, module in modules.items():
        if path.rpartition(".")[2] in ("lora_A", "lora_B"):
            records.hook_loading(module, lora.take_whole_tensors)


def follow_adapters(model: nn.Module) -> None:
    """Splits the LoRA adapters that have come since the model was split."""
    styles: dict[str, Any] = {}
    for path, module in model.named_modules():
        if (base := lora.base_of(module)) is not module and (style := records.of(base).tp_style):
            styles |= lora.adapter_styles(path, module, style, split_dim(base, style) or 0)
    apply(model, present_mesh(model), styles, set())


def _finish_collective(module: nn.Module, args: object, output: Any) -> Any:
    """A compiled block gets a wrong type of gradient for an input that is still on its way."""
    return output.clone()


def _check_style(name: str, modules: dict[str, Any], style: Any, size: int) -> None:
    module, parent = lora.base_of(modules[name]), modules[name.rpartition(".")[0]]
    dim, label = split_dim(module, style), name or "the model"
    if style == tp_plans.LATENT and not hasattr(parent, "qk_rope_head_dim"):
        raise Error(f"The style {style!r} needs a qk_rope_head_dim on the parent of {label}. Give it another style.")
    if style == tp_plans.EXPERTS:
        whole_styles.check_experts(label, module, size)
    if dim is None:
        return
    if not isinstance(module, (nn.Linear, nn.Embedding)) or any(
        True for child in module.children() for _ in child.parameters()
    ):
        raise Error(
            f"{type(style).__name__} splits a plain nn.Linear or nn.Embedding, and {label} is a "
            f"{type(module).__name__}. Take it out of tp_plan, or shard the model over 'dp_shard' instead."
        )
    width = module.weight.shape[dim]
    if width <= -(-width // size) * (size - 1) or (width % size and not _is_self_contained(style)):
        raise Error(f"{label} has a width of {width}, which does not divide by tp={size}. Choose a tp that divides it.")
    head = next((getattr(parent, each) for each in _HEAD_WIDTHS if hasattr(parent, each)), None)
    if isinstance(head, int) and width % head == 0 and width // head % size and not _is_self_contained(style):
        raise Error(
            f"{label} has {width // head} heads, which do not divide by tp={size}. Choose a tp that divides them."
        )


def _between_shards(path: str, parent: nn.Module, styles: dict[str, Any]) -> dict[str, str]:
    """A whole parameter between a column and a row layer sees one rank's shard, and gets a term of its gradient."""
    prefix, found = f"{path}." if path else "", {}
    split = [(lora.base_of(child), styles.get(prefix + name)) for name, child in parent.named_children()]
    widths = {
        child.in_features
        for child, style in split
        if isinstance(child, nn.Linear) and split_dim(child, style) == 0 and not _is_self_contained(style)
    }
    if not widths or path in styles:
        return {}
    for name, parameter in parent.named_parameters():
        child = name.partition(".")[0]
        is_settled = prefix + child in styles or prefix + name.rpartition(".")[0] in styles
        is_layer = isinstance(parent.get_submodule(name.rpartition(".")[0]), (nn.Linear, nn.Embedding))
        if is_settled or is_layer or widths.intersection(parameter.shape):  # as wide as the input, so before the split
            continue
        if _ON_SHARDS_NAMES.fullmatch(child) and parameter.dim() == 1:
            found[prefix + child] = tp_plans.ON_SHARDS
        elif parameter.requires_grad:
            raise Error(
                f"{prefix}{name} lies beside tensor-parallel layers, and tp_plan does not say what it is applied to. "
                f"Give its module the style {tp_plans.ON_SHARDS!r} if that is one rank's heads or columns, "
                f"and {tp_plans.WHOLE!r} if it is a whole tensor."
            )
    return found


def _is_self_contained(style: Any) -> bool:
    """Whether the model's own code never sees a plain shard."""
    if not hasattr(style, "output_layouts"):
        return True
    plain_output = style.use_local_output and style.output_layouts[0].is_shard(-1)
    return not (plain_output or style.input_layouts[0].is_shard(-1))
