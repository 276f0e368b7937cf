"""`prepare`: plan, apply, and switch on the patches that the result needs."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from fp8bridge import patches, records
from fp8bridge.errors import Error
from fp8bridge.formats.read import adoption, reader
from fp8bridge.formats.source import origin
from fp8bridge.parallel import ep
from fp8bridge.parallel.fsdp import gather_training, late_parameters
from fp8bridge.planning import checks, conversion, offloaded, static_scales
from fp8bridge.planning.plan import ConversionPlan, Default, Request
from fp8bridge.planning.selection import Patterns
from fp8bridge.planning.state import has_adapter
from fp8bridge.planning.targets import Target

_Model = TypeVar("_Model", bound=nn.Module)
_TRAIN = Default("train")


def prepare(
    model: _Model,
    backend: str = "auto",
    mesh: DeviceMesh | None = None,
    *,
    mode: str = _TRAIN,
    recipe: object = None,
    tp_plan: object = "auto",
    fsdp: Mapping[str, Any] | bool | None = None,
    skip: Patterns = None,
    include: Patterns = None,
    calibration: object = None,
    sparsity: str | None = None,
    fallback: bool = True,
    fp8_gradients: bool = False,
    fp8_activations: bool = False,
) -> _Model:
    """Converts a model's linear layers and stacked experts to FP8 in place, shards it over `mesh`, and returns it.

    Args:
        backend: "native", "torchao", "modelopt", "te", or "auto": whatever the model already carries, else "native".
        mesh: shards the model, by tensor and expert parallelism, and FSDP2. Build the optimizer afterwards.
        mode: "train" keeps float weights and multiplies in FP8; "inference" stores frozen weights in FP8, also
            those of a model that has trained.
        recipe: "tensorwise" (the default in training), "rowwise", "blockwise", "mxfp8", "weight_only" (the default in
            inference), or one of the backend's own config objects.
        tp_plan: "auto" for a transformers model's own plan, or a dict from globs to styles.
        fsdp: options for `fully_shard`. False leaves FSDP to the caller.
        skip: globs or `predicate(name, module)` for layers that stay float.
        include: the same form, for layers that the defaults would skip. In inference, a pattern that matches no linear
            layer takes embeddings and convolutions.
        fallback: False refuses a device or a layer that the backend's own kernels cannot take, and a GPU kernel that
            fails its check.
        fp8_gradients: stored layers that round their inputs multiply gradients in FP8 too, for faster LoRA.
        fp8_activations: what feed-forward blocks, experts and norms save for the backward is held in FP8.
        calibration: batches, or a function that runs the model. Each layer's largest input then sets a static scale.
            It is for "tensorwise": in inference on the native backend, or with "modelopt".
        sparsity: for "modelopt": "2:4".

    Raises:
        Error: on every rank of the mesh, with the model unchanged.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"prepare takes an nn.Module, not {type(model).__name__}. Pass the model itself.")
    if isinstance(model, torch.jit.ScriptModule):
        raise Error("A scripted model cannot be changed. Pass the model before torch.jit.script.")
    flags = fallback, fp8_gradients, fp8_activations
    request = Request(backend, mesh, mode, recipe, tp_plan, fsdp, skip, include, calibration, sparsity, *flags)
    rewriting = static_scales.rewriting(model, is_calibrating=calibration is not None)
    with rewriting, adoption.published_layers(model, request) as adopted:

        def check(plan: ConversionPlan) -> None:
            offloaded.check(model, _to_store(plan))
            adopted.check(plan)

        plan = planned(model, adopted.request, check)
        origin.pin_all(model)
        apply(model, plan, recipe)
        offloaded.store(model, _to_store(plan))
    if adopted.weights and calibration is None and has_adapter(model) and static_scales.accept(model):
        static_scales.drop(model, "an adapter has been added")
    return model


def planned(
    model: nn.Module, request: Request, check: Callable[[ConversionPlan], None] = lambda _: None
) -> ConversionPlan:
    """Raises on every rank, or on none. `check` adds the caller's own refusals."""
    patches.enable_before_import(request.backend)

    def check_all(plan: ConversionPlan) -> None:
        under_fsdp = plan.sharding.fsdp_options is not None or bool(plan.sharding.records)
        patches.check_available(plan.scheme.backend, plan.scheme.mode, under_fsdp)
        check(plan)

    return checks.agreed_plan(model, request, check_all)


def apply(model: nn.Module, plan: ConversionPlan, named_recipe: object = None) -> None:
    under_ep = plan.job.mesh is not None and (bool(plan.sharding.ep_styles) or ep.is_in(model))
    conversion.apply(model, plan, patches.enable_for(plan.scheme.backend, plan.scheme.mode, under_ep))
    if late_parameters.are_in(model):
        patches.enable(patches.names_for("ep"))
    if plan.scheme.mode == "inference":
        for target in plan.in_fp8 if named_recipe == "weight_only" else ():
            records.update(target.module, is_named_weight_only=True)
        records.hook_loading(model, reader.decode_on_load)
    elif patches.gathers_fp8():
        gather_training.connect(model)


def _to_store(plan: ConversionPlan) -> list[Target]:
    return plan.convert if plan.scheme.mode == "inference" else []
