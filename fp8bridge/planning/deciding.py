"""Making a plan, and seeing that all ranks have made the same."""

import hashlib
from collections.abc import Callable

from torch import nn

from fp8bridge import adapters
from fp8bridge.adapters.protocol import DEFAULT_RECIPES, Job, Scheme
from fp8bridge.errors import Error
from fp8bridge.parallel import collectives, dtensors, fsdp_state, meshes
from fp8bridge.planning import checks, marks, selection, sharding, survey
from fp8bridge.planning.plan import Plan
from fp8bridge.planning.request import Default, Request
from fp8bridge.planning.survey import Owner

Needs = Callable[[str, str], tuple[str, ...]]
"""Names the patches that a backend needs in a mode, or refuses."""

_START_OVER = "Prepare a fresh float copy of the model instead."


def agreed(model: nn.Module, request: Request, needs: Needs = lambda backend, mode: ()) -> Plan:
    """Raises on every rank of the mesh, or on none."""
    fsdp_state.reshard(model)
    mesh = dtensors.mesh_of(model) if request.mesh is None else request.mesh
    if mesh is None:
        return _make(model, request, None, needs)
    meshes.check(mesh)
    plan = collectives.together(mesh, lambda: _make(model, request, mesh, needs))
    texts = {text: rank for rank, text in reversed(collectives.gather_objects(mesh, _summary(plan)).items())}
    if len(texts) > 1:
        differences = "; ".join(f"rank {rank} has {text}" for text, rank in texts.items())
        raise Error(f"The ranks disagree: {differences}. Give every rank the same model and the same options.")
    return plan


def _make(model: nn.Module, request: Request, mesh: object, needs: Needs) -> Plan:
    request.check()
    if any(hasattr(module, "_fsdp_wrapped_module") for module in model.modules()):
        raise Error("FSDP1 has flattened this model's weights. Call prepare before FullyShardedDataParallel.")
    owners = survey.owners(model)
    carried = {owner.module: marks.scheme_of(owner.module) for owner in owners}
    plan = Plan(_choose_scheme(request, [(owner, s) for owner in owners if (s := carried.get(owner.module))]))
    adapter = adapters.load(plan.scheme.backend)
    way = "rewrite" if adapter.rewrites_model and plan.scheme.mode == "train" else plan.scheme.mode
    reasons = selection.select(model, owners, way, request.skip, request.include)
    plan.sharding = sharding.plan(model, request, plan.scheme.mode == "inference")
    for owner in owners:
        if reasons[owner.module] is None:
            reasons[owner.module] = adapter.misfit(plan.scheme, plan.sharding.site(owner), plan.sharding.tp_size(owner))
    by_hand = any(scheme and not marks.is_marked(module) for module, scheme in carried.items())
    reselected = request.skip is not None or request.include is not None

    for owner in owners:
        reason, earlier = reasons[owner.module], marks.skip_reason(owner.module)
        if reason == selection.BY_USER and (carried.get(owner.module) or adapters.rounded_by(owner.module)):
            raise Error(f"{owner.name} is in FP8 already, so skip= cannot leave it out. {_START_OVER}")
        if carried.get(owner.module):
            (plan.kept if marks.is_marked(owner.module) else plan.adopt).append(owner)
        elif earlier and reselected and reason is None:
            raise Error(f"An earlier prepare skipped {owner.name} ({earlier}), and this one would not. {_START_OVER}")
        elif earlier or reason or by_hand:
            plan.skipped.append((owner, earlier or reason or f"left in float by {plan.scheme.backend}"))
        else:
            plan.convert.append(owner)

    plan.job, plan.needs = _job(model, plan, request, mesh), needs(plan.scheme.backend, plan.scheme.mode)
    checks.check(plan, request.fallback)
    return plan


def _job(model: nn.Module, plan: Plan, request: Request, mesh: object) -> Job:
    new, present = ({owner.name: owner.module for owner in each} for each in (plan.convert, plan.adopt + plan.kept))
    unwanted = {owner.module for owner, reason in plan.skipped if reason == selection.BY_USER}
    by_inputs = {
        owner.name: plan.sharding.tp_size(owner) for owner in plan.in_fp8 if plan.sharding.site(owner).tp_dim == 1
    }
    return Job(model, plan.scheme, new, present, unwanted, by_inputs, request.calibration, request.sparsity, mesh)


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
        # ModelOpt's configs can differ from layer to layer, so the recipes are compared only if one is named.
        compared = 2 if scheme.backend == "modelopt" and not isinstance(recipe, str) else 3
        if present[:compared] != scheme[:compared] or (own_config and present.config != scheme.config):
            other = scheme if present[:compared] != scheme[:compared] else "another config"
            raise Error(
                f"{owner.name or 'The model'} already has {present}, and cannot change to {other}. {_START_OVER}"
            )
    return scheme


def _summary(plan: Plan) -> str:
    layers = [(owner.name, owner.weight.dtype, owner.shape) for owner in plan.in_fp8]
    options = (plan.scheme.config, plan.sharding.comparable(), plan.job.sparsity, plan.job.calibration is None)
    digest = hashlib.sha256(repr((layers, options)).encode()).hexdigest()[:8]
    return f"{plan.scheme}, {len(layers)} layers in FP8 (layers and options hash to {digest})"
