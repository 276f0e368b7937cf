"""One rank's plan for a model, and the check that all ranks have the same."""

import collections
import hashlib
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fp8bridge import adapters, patches
from fp8bridge.adapters.protocol import DEFAULT_RECIPES, Scheme
from fp8bridge.errors import Error, Fp8Warning
from fp8bridge.parallel import dtensors, fsdp, meshes
from fp8bridge.planning import marks, selection, survey
from fp8bridge.planning.request import Default, Request
from fp8bridge.planning.survey import Owner
from fp8bridge.scaled.wrappers import is_fp8, unpack


@dataclass
class Plan:
    scheme: Scheme
    convert: list[Owner] = field(default_factory=list)
    adopt: list[Owner] = field(default_factory=list)  # already in FP8, by the backend's own tools
    kept: list[Owner] = field(default_factory=list)  # already in FP8, by an earlier prepare
    skipped: list[tuple[Owner, str]] = field(default_factory=list)
    fsdp_options: dict[str, Any] | None = None  # None: nothing to shard
    patches: tuple[str, ...] = ()
    warnings: list[str] = field(default_factory=list)

    @property
    def in_fp8(self) -> list[Owner]:
        return self.convert + self.adopt + self.kept


def agreed(model: nn.Module, request: Request) -> Plan:
    """Raises on every rank of the mesh, or on none."""
    mesh = dtensors.mesh_of(model) if request.mesh is None else request.mesh
    if mesh is None:
        return _make(model, request)
    meshes.check(mesh)
    try:
        plan = _make(model, request)
    except Exception as error:
        meshes.gather_objects(mesh, (False, str(error) if isinstance(error, Error) else repr(error)))
        raise
    outcomes = meshes.gather_objects(mesh, (True, _summary(plan)))
    for rank, (planned, text) in outcomes.items():
        if not planned:
            raise Error(f"On rank {rank}: {text}")
    texts = {text: rank for rank, (_, text) in reversed(outcomes.items())}
    if len(texts) > 1:
        differences = "; ".join(f"rank {rank} has {text}" for text, rank in texts.items())
        raise Error(f"The ranks disagree: {differences}. Give every rank the same model and the same options.")
    return plan


def _make(model: nn.Module, request: Request) -> Plan:
    request.check()
    owners = survey.owners(model)
    carried = {owner.module: marks.scheme_of(owner.module) for owner in owners if owner.is_linear}
    plan = Plan(_choose_scheme(request, [(owner, s) for owner in owners if (s := carried.get(owner.module))]))
    reasons = selection.select(model, owners, plan.scheme.mode, request.skip, request.include)
    by_hand = any(scheme and not marks.is_marked(module) for module, scheme in carried.items())
    reselected = request.skip is not None or request.include is not None

    for owner in owners:
        reason, earlier = reasons[owner.module], marks.skip_reason(owner.module)
        if carried.get(owner.module):
            if reason == selection.BY_USER:
                raise Error(f"{owner.name} is in FP8 already, so skip= cannot leave it out. {_START_OVER}")
            (plan.kept if marks.is_marked(owner.module) else plan.adopt).append(owner)
        elif earlier and reselected and reason is None:
            raise Error(f"An earlier prepare skipped {owner.name} ({earlier}), and this one would not. {_START_OVER}")
        elif earlier or reason or by_hand:
            plan.skipped.append((owner, earlier or reason or f"left in float by {plan.scheme.backend}"))
        else:
            plan.convert.append(owner)

    _check_something_converts(plan)
    for owner in plan.convert + plan.adopt:
        _check_weight(owner, plan.scheme.mode)
    if request.mesh is not None:
        meshes.fsdp_dimensions(request.mesh)
        if request.fsdp is not False:
            options = {} if request.fsdp in (None, True) else request.fsdp
            plan.fsdp_options = fsdp.plan(model, request.mesh, dict(options), plan.scheme.mode == "inference")
    _check_kernels(plan, request)
    if plan.scheme.mode == "inference":
        plan.patches = patches.for_stored_weights(plan.scheme.backend)
    # As part of the plan, because warnings may have been turned into errors, and on some ranks only.
    for message in plan.warnings:
        warnings.warn(message, Fp8Warning, stacklevel=4)
    return plan


_START_OVER = "Prepare a fresh float copy of the model instead."


def _choose_scheme(request: Request, carried: list[tuple[Owner, Scheme]]) -> Scheme:
    """What the caller leaves open is taken from the model, and else from the defaults."""
    backend, mode, recipe = request.backend, str(request.mode), request.recipe
    if carried:
        scheme = carried[0][1]
        backend = scheme.backend if backend == "auto" else backend
        mode = scheme.mode if isinstance(request.mode, Default) else mode
    if not carried or recipe is not None or (backend, mode) != scheme[:2]:
        adapter = adapters.load("native" if backend == "auto" else backend)
        scheme = adapter.resolve(mode, DEFAULT_RECIPES[mode] if recipe is None else recipe)
    for owner, present in carried:
        own_config = recipe is not None and not isinstance(recipe, str) and marks.is_marked(owner.module)
        if present[:3] != scheme[:3] or (own_config and present.config != scheme.config):
            other = scheme if present[:3] != scheme[:3] else "another config"
            raise Error(
                f"{owner.name or 'The model'} already has {present}, and cannot change to {other}. {_START_OVER}"
            )
    return scheme


def _check_something_converts(plan: Plan) -> None:
    reasons = collections.Counter(reason for _, reason in plan.skipped)
    listed = "; ".join(f"{reason} ({count})" for reason, count in reasons.most_common(5))
    if not plan.in_fp8:
        cause = f"every weight is skipped: {listed}" if reasons else "the model has no weight matrix"
        raise Error(
            f"Nothing to convert: {cause}. FP8 applies to nn.Linear, its subclasses and GPT-2's Conv1D; "
            "include= overrides the default skips."
        )
    left = [owner for owner, reason in plan.skipped if reason != selection.BY_USER]
    share = survey.element_count(plan.in_fp8) / survey.element_count(plan.in_fp8 + left)
    if share < 0.5 and (plan.convert or plan.adopt):
        plan.warnings.append(f"Only {share:.0%} of the weights are in FP8. Skipped: {listed}. See fp8bridge.report().")


def _check_weight(owner: Owner, mode: str) -> None:
    name, local = owner.name or "the model", dtensors.local_part(owner.weight)
    if dtensors.is_sharded(owner.weight) or fsdp.is_managed(owner.module):
        if not fsdp.is_managed(owner.module) or dtensors.sharded_ways(owner.weight) > 1:
            raise Error(f"{name} is tensor parallel, which is not supported. Shard the model with FSDP2 alone.")
        if mode == "inference" and not is_fp8(local):
            raise Error(
                f"{name} is sharded already. For mode='inference', call prepare before fully_shard, or pass mesh=."
            )
    if local.is_meta:
        if mode == "inference":
            raise Error(f"{name} is on the meta device, so it has no values to store in FP8. Load its weights first.")
    elif local.numel():
        values = unpack(local).scale if is_fp8(local) else local.detach()
        if not torch.stack(values.aminmax()).isfinite().all():
            raise Error(f"The weight of {name} holds NaN or inf. Load finite weights, or pass the layer in skip=.")


def _check_kernels(plan: Plan, request: Request) -> None:
    adapter = adapters.load(plan.scheme.backend)
    device = None if request.mesh is None else torch.device(request.mesh.device_type)
    shard_dim = 0 if plan.fsdp_options is not None and meshes.shard_count(request.mesh) > 1 else None
    blocked = []
    for owner in plan.in_fp8 if not request.fallback else plan.convert + plan.adopt:
        site = owner.site(device, shard_dim)
        if obstacle := adapter.obstacle(marks.scheme_of(owner.module) or plan.scheme, site):
            blocked.append(f"{obstacle} ({owner.name or 'the model'} is {site.shape}, {site.dtype}, on {site.device})")
    if blocked and not request.fallback:
        raise Error(f"{blocked[0]}. Pass fallback=True to run the same recipe on fp8bridge's kernels.")
    if blocked:
        plan.warnings.append(f"{blocked[0]}. Layers that run the same recipe on fp8bridge's kernels: {len(blocked)}.")


def _summary(plan: Plan) -> str:
    layers = [(owner.name, *owner.site()[1:3]) for owner in plan.in_fp8]
    sharding = plan.fsdp_options and fsdp.comparable(plan.fsdp_options)
    digest = hashlib.sha256(repr((layers, plan.scheme.config, sharding)).encode()).hexdigest()[:8]
    return f"{plan.scheme}, {len(layers)} layers in FP8 (layers and options hash to {digest})"
