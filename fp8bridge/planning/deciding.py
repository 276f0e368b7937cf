"""Making a plan, and seeing that all ranks have made the same."""

import hashlib
from collections.abc import Callable

from torch import nn

from fp8bridge import adapters
from fp8bridge._torch import fsdp
from fp8bridge._torch.modules import has_fsdp1
from fp8bridge.adapters.protocol import DEFAULT_RECIPES, Job, Scheme
from fp8bridge.errors import Error
from fp8bridge.parallel import collectives, dtensors, meshes
from fp8bridge.planning import checks, experts, marks, selection, sharding, targets, trained
from fp8bridge.planning.plan import Plan
from fp8bridge.planning.reasons import FLOAT_WHEN_STORED, Skip, Way
from fp8bridge.planning.request import Default, Request
from fp8bridge.planning.targets import Target

Needs = Callable[[str, str, bool], tuple[str, ...]]
"""Names the patches that a backend needs in a mode, with or without FSDP2, or refuses."""

_START_OVER = "Prepare a fresh float copy of the model instead."


def agreed(
    model: nn.Module, request: Request, needs: Needs = lambda *_: (), check: Callable[[Plan], None] = lambda _: None
) -> Plan:
    """Raises on every rank of the mesh, or on none. `check` adds the refusals that concern other libraries."""
    fsdp.reshard(model)
    mesh = dtensors.mesh_of(model) if request.mesh is None else request.mesh
    if mesh is None:
        return _make(model, request, None, needs, check)
    meshes.check(mesh)
    plan = collectives.together(mesh, lambda: _make(model, request, mesh, needs, check))
    texts = {text: rank for rank, text in reversed(collectives.gather_objects(mesh, _summary(plan)).items())}
    if len(texts) > 1:
        differences = "; ".join(f"rank {rank} has {text}" for text, rank in texts.items())
        raise Error(f"The ranks disagree: {differences}. Give every rank the same model and the same options.")
    return plan


def _make(model: nn.Module, request: Request, mesh: object, needs: Needs, check: Callable[[Plan], None]) -> Plan:
    request.check()
    if has_fsdp1(model):
        raise Error("FSDP1 has flattened this model's weights. Call prepare before FullyShardedDataParallel.")
    found = targets.find(model)
    existing = {target: scheme for target in found if (scheme := marks.scheme_of(target))}
    has_trained = trained.is_to_be_stored(request, existing)
    plan = Plan(trained.scheme_for(request, existing) if has_trained else _choose_scheme(request, existing))
    adapter, stores = adapters.load(plan.scheme.backend), plan.scheme.mode == "inference"
    way = Way.STORING if stores else Way.REWRITING if adapter.rewrites_model else Way.SWAPPING_CLASSES
    if has_trained:
        reasons, included = trained.select(model, found, request, existing)
        plan.trained, existing = list(existing), {}
    else:
        reasons, included = selection.select(model, found, way, request.skip, request.include, request.by_file)
    if adapter.rewrites_model:  # its quantizers go in only once, so an older file's head could not be stored again
        reasons = {target: None if reason in FLOAT_WHEN_STORED else reason for target, reason in reasons.items()}
    plan.sharding = sharding.plan(model, request, stores)
    experts.settle(reasons, plan.scheme, request, plan.sharding)
    by_hand = not all(map(marks.is_marked, existing))
    reselected = request.skip is not None or request.include is not None

    for target in found:
        reason, earlier = reasons[target], None if has_trained else marks.skip_reason(target)
        if reason is None and target.is_linear:
            reason = adapter.unsupported_shape_reason(plan.scheme, plan.sharding.site(target))
        if reason == Skip.BY_USER and (target in existing or adapters.rounded_by(target.module)):
            raise Error(f"{target.name} is in FP8 already, so skip= cannot leave it out. {_START_OVER}")
        if target in existing:
            (plan.kept if marks.is_marked(target) else plan.adopt).append(target)
        elif existing and target not in included and (lapse := marks.lapse(target)):
            plan.skipped.append((target, lapse))  # whoever gave it a float weight meant to
        elif earlier and reselected and reason is None and (earlier != Skip.EXPERTS or target in included):
            raise Error(f"An earlier prepare skipped {target.name} ({earlier}), and this one would not. {_START_OVER}")
        elif earlier or reason or (by_hand and (target.takes_recipe or not stores)):
            plan.skipped.append((target, earlier or reason or f"left in float by {plan.scheme.backend}"))
        else:
            plan.convert.append(target)

    under_fsdp = plan.sharding.fsdp_options is not None or bool(plan.sharding.records)
    plan.job, plan.needs = _job(model, plan, request, mesh), needs(plan.scheme.backend, plan.scheme.mode, under_fsdp)
    check(plan)
    checks.check(plan, request.fallback)
    return plan


def _job(model: nn.Module, plan: Plan, request: Request, mesh: object) -> Job:
    new, present = (
        {target.name: target.module for target in plan.for_backend(each)}
        for each in (plan.convert, plan.adopt + plan.kept)
    )
    if plan.trained and adapters.load(plan.scheme.backend).rewrites_model:
        new, present = {}, new  # its tool has been over them already
    stacked = () if plan.trained else {target.module for target in plan.convert if target.is_stack}
    unwanted = {target.module for target, reason in plan.skipped if reason == Skip.BY_USER}
    sites = {target.name: plan.sharding.site(target) for target in plan.for_backend(plan.in_fp8)}
    by_inputs = {name: site.tp_size for name, site in sites.items() if site.tp_dim == 1}
    return Job(
        model, plan.scheme, new, present, unwanted, by_inputs, request.calibration, request.sparsity, mesh, stacked
    )


def _choose_scheme(request: Request, existing: dict[Target, Scheme]) -> Scheme:
    """What the caller leaves open is taken from the model, and else from the defaults."""
    backend, mode, recipe = request.backend, str(request.mode), request.recipe
    if existing and isinstance(request.mode, Default):
        mode = next(iter(existing.values())).mode
    # A stored embedding or convolution has the same scheme under any backend and recipe.
    existing = {t: each for t, each in existing.items() if t.takes_recipe or "train" in (each.mode, mode)}
    scheme = next(iter(existing.values()), None)
    backend = backend if backend != "auto" else adapters.DEFAULT if scheme is None else scheme.backend
    if scheme is None or recipe is not None or (backend, mode) != (scheme.backend, scheme.mode):
        scheme = adapters.load(backend).resolve(mode, DEFAULT_RECIPES[mode] if recipe is None else recipe)
    compares_recipes = isinstance(recipe, str) or not adapters.load(backend).mixes_recipes
    for target, present in existing.items():
        differs = (present.backend, present.mode) != (backend, mode)
        differs |= compares_recipes and present.recipe != scheme.recipe
        own_config = recipe is not None and not isinstance(recipe, str) and marks.is_marked(target)
        if differs or (own_config and present.config != scheme.config):
            other = scheme if differs else "another config"
            raise Error(
                f"{target.name or 'The model'} already has {present}, and cannot change to {other}. {_START_OVER}"
            )
    return scheme


def _summary(plan: Plan) -> str:
    layers = [(target.name, target.weight.dtype, target.shape) for target in plan.in_fp8]
    options = (plan.scheme.config, plan.sharding.comparable(), plan.job.sparsity, plan.job.calibration is None)
    digest = hashlib.sha256(repr((layers, options)).encode()).hexdigest()[:8]
    return f"{plan.scheme}, {len(layers)} layers in FP8 (layers and options hash to {digest})"
