"""Choosing the format that serves a model best, and telling the user what it cannot hold."""

import collections

import torch

from fp8bridge import adapters
from fp8bridge.engines import ENGINES, vllm
from fp8bridge.errors import Error, listed, warn
from fp8bridge.formats import weight_conversions
from fp8bridge.formats.conventions.comfyui import COMFYUI
from fp8bridge.formats.conventions.diffusers_folder import DIFFUSERS, DiffusersFolder
from fp8bridge.formats.conventions.protocol import method_of
from fp8bridge.formats.source import origin
from fp8bridge.formats.write import configs, kv_cache
from fp8bridge.formats.write.comfyui_writer import ComfyWriter
from fp8bridge.formats.write.serving import ServingWriter
from fp8bridge.formats.write.transformers_preview import COMPRESSED, HUB
from fp8bridge.formats.write.writer import FileWriter, check_is_exportable, without_stale_scales
from fp8bridge.kernels.scaling import PER_GROUP, PER_TILE
from fp8bridge.layers import kinds
from fp8bridge.parallel import agreement
from fp8bridge.planning import selection
from fp8bridge.planning.state import State


def planned(
    state: State, format: str | None, is_export: bool, measures_cache: bool = False, takes_stage: bool = False
) -> FileWriter:
    """Returns the writer for a format, or refuses on every rank. What is no export is for the model's library alone."""
    source = origin.agreed(state)
    agreement.together(state.mesh, lambda: check_is_exportable(state, takes_stage))

    def first_writer() -> FileWriter:
        if configs.is_diffusers(state.model) or format == COMFYUI:  # its keys must be those that the source is read by
            return agreement.together(state.mesh, lambda: FileWriter(state, DiffusersFolder(), source))
        return agreement.together(state.mesh, lambda: ServingWriter(state, source, format or COMPRESSED, is_export))

    current = without_stale_scales(source, first_writer, measures_cache)
    return agreement.together(state.mesh, lambda: chosen(state, current, format, is_export))


def chosen(state: State, source: origin.Origin, format: str | None, is_export: bool) -> FileWriter:
    """Returns the writer for the given format, or for the one that serves the model best. It reads no weight."""
    is_diffusers = configs.is_diffusers(state.model)
    if format == DIFFUSERS and not is_diffusers:
        raise Error(f"diffusers cannot load a {type(state.model).__name__}. Leave format unset.")
    writer: FileWriter
    if format == COMFYUI:
        writer = ComfyWriter(state, source)
    elif is_diffusers and format in (None, DIFFUSERS):
        writer = FileWriter(state, DiffusersFolder(), source)
        writer.check_recipes(writer.weights)
    else:
        writer = _serving(state, source, format, is_export)
    if is_export:
        _check_has_fp8(writer)
    if isinstance(writer, ServingWriter):
        _warn(writer)
    return writer


def _serving(state: State, source: origin.Origin, format: str | None, is_export: bool) -> ServingWriter:
    serving = ServingWriter(state, source, COMPRESSED if format is None else format, is_export)
    if format is None and serving.blocks() in ({PER_TILE}, {PER_GROUP}):
        other = ServingWriter(state, source, HUB, is_export)
        return other if not is_export or _serves_better(other, serving) else serving
    return serving


def _serves_better(hub: ServingWriter, compressed: ServingWriter) -> bool:
    if _unreadable_reason(hub):
        return False
    is_as_published = method_of(hub.origin.quantization) == hub.method
    return is_as_published or bool(_unreadable_reason(compressed)) or len(hub.floats) < len(compressed.floats)


def _unreadable_reason(plan: ServingWriter) -> str | None:
    """Returns why an engine would not load the export, and the way round, if one would not."""
    for engine in ENGINES if plan.format == COMPRESSED else ():
        if any(not each.activation and each.weight.block in engine.rounds_inputs_for for each in plan.served.values()):
            return (
                f"{engine.name} cannot load block scales beside float inputs from compressed-tensors. "
                "Leave format unset, or use a recipe that rounds inputs."
            )
    if plan.method == "mxfp8" and plan.model_types.isdisjoint(vllm.MXFP8_FAMILIES):
        return (
            "vLLM cannot load this family's MXFP8 from format='fp8': it wants another name for the scales. "
            "For it, use format='compressed-tensors'."
        )
    lacking = (format for each in plan.model_types for format in vllm.FORMATS_WITHOUT_BLOCKS.get(each, ()))
    if plan.format in lacking and any(each.weight.block == PER_TILE for each in plan.served.values()):
        return f"vLLM cannot load this family's block scales from format={plan.format!r}. For it, use recipe='rowwise'."
    return None


def _check_has_fp8(plan: FileWriter) -> None:
    if plan.weights.keys() - plan.floats.keys() and "weight" not in plan.weights:
        return
    if plan.state.stage is not None and not plan.weights and not selection.stored_by_default(plan.state.model):
        return  # a stage may hold only the embedding
    reasons = [why for name, why in plan.floats.items() if plan.weights[name].kind is kinds.LINEAR]
    cause = "call prepare first, or pass recipe="
    if plan.origin.from_mxfp4 and not reasons:
        cause = "none holds this family's experts in FP8. Serve the MXFP4 file, or convert it to format='float'"
    elif plan.weights:
        cause = reasons[0] if reasons else "they cannot hold GPT-2's Conv1D or a convolution"
        cause += ". Use another recipe, or fp8bridge.save"
    raise Error(f"Serving formats hold the FP8 nn.Linear layers inside a model, and this has none: {cause}.")


def _warn(plan: ServingWriter) -> None:
    modules = plan.state.modules
    attention = [
        f"{name}.{child}"
        for name, each in modules.items()
        for child, role in adapters.describe(each).attention.items()
        if not (role and name in plan.cache_amaxes)
    ]
    if attention:
        warn(f"An export leaves attention's inputs in float, and drops {listed(attention)}.")
    in_mx = (name for name, each in plan.weights.items() if each.recipe.is_mx and name not in plan.floats)
    if plan.format == COMPRESSED and any(plan.state.tensors[n].dtype != torch.bfloat16 for n in in_mx):
        warn(
            "transformers expands MXFP8 from compressed-tensors to bfloat16, and this model has another dtype. "
            "Load the export with dtype=torch.bfloat16, or use format='fp8'."
        )
    for change, names in plan.rounded_experts.items():
        warn(f"{listed(names)} {change}")
    by_reason = collections.defaultdict(set)
    for name, reason in plan.floats.items():
        by_reason[reason].add(name.rpartition(".")[0])
    for key in plan.carried_codes - plan.served.keys():
        by_reason["the model's own layers have no recipe that holds it"].add(key.rpartition(".")[0])
    for name in modules.keys() - plan.state.schemes.keys():
        if adapters.rounded_by(modules[name]):
            by_reason["serving formats have no recipe for it"].add(name)
    for reason, names in by_reason.items():
        warn(f"{listed(names)} will be float, with the values that the model has: {reason}.")
    if plan.is_export:
        _warn_of_engines(plan)


def _warn_of_engines(plan: ServingWriter) -> None:
    if reason := _unreadable_reason(plan):
        warn(reason)
    for engine in ENGINES if plan.format == COMPRESSED else ():
        stacks = (recipe for layer, recipe in plan.layers.items() if layer.is_stack)
        if any(recipe.weight.block in engine.lacks_experts_in for recipe in stacks):
            warn(f"{engine.name} cannot load MXFP8 experts from compressed-tensors. For it, pass format='fp8'.")
    if included := [
        name for name in plan.wanted if plan.weights[name].module in plan.towers and name not in plan.floats
    ]:
        warn(
            f"{listed(included)} is in FP8, as include= asks. vLLM and SGLang build many towers and projectors only in "
            "float, and then refuse the folder. If they do, leave these out of include=."
        )
    if configs.is_diffusers(plan.state.model):
        warn(f"diffusers cannot load format={plan.format!r}. For a folder that it loads, leave format unset.")
    if plan.has_cache_scales():
        kv_cache.warn_of_readers(plan.state)
    if misread := plan.misread_without_gpu & plan.served.keys():
        warn(
            f"{listed(misread)} keeps the short blocks of its source. On a device below sm89, transformers "
            "reads those right only after `import fp8bridge.auto`."
        )
    if plan.origin.single_experts and not (
        plan.format == COMPRESSED and weight_conversions.is_built_unstacked(plan.state.model)
    ):
        warn(
            "The experts are written one by one, as in the source. transformers reads that for this family only "
            "after `import fp8bridge.auto`. For transformers alone, use save_pretrained."
        )
    if plan.origin.layout.input_bound:
        warn(f"The source's activation_scale_ub stays in the config, but engines do not apply it in {plan.format}.")
