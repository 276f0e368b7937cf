"""One rank's plan for a model, and the check that all ranks have the same."""

import collections
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn

from fp8bridge import adapters, patches
from fp8bridge.adapters.protocol import DEFAULT_RECIPES, Job, Scheme
from fp8bridge.errors import Error, NothingToConvertError, warn
from fp8bridge.kernels.formats import BLOCK_WIDTH, block_count
from fp8bridge.parallel import collectives, dtensors, fsdp, fsdp_state, meshes
from fp8bridge.planning import marks, selection, sharding, survey
from fp8bridge.planning.request import Default, Request
from fp8bridge.planning.sharding import Sharding
from fp8bridge.planning.survey import Owner
from fp8bridge.scaled.wrappers import is_fp8, unpack


@dataclass
class Plan:
    scheme: Scheme
    convert: list[Owner] = field(default_factory=list)
    adopt: list[Owner] = field(default_factory=list)  # already in FP8, by the backend's own tools
    kept: list[Owner] = field(default_factory=list)  # already in FP8, by an earlier prepare
    skipped: list[tuple[Owner, str]] = field(default_factory=list)
    sharding: Sharding = field(default_factory=Sharding)
    job: Job = field(init=False)
    patches: tuple[str, ...] = ()
    warnings: list[str] = field(default_factory=list)

    @property
    def in_fp8(self) -> list[Owner]:
        return self.convert + self.adopt + self.kept

    def follow(self, carried: Callable[[nn.Module], Scheme | None]) -> None:
        """A backend's own tool has the last word on which layers it converts."""
        left = [
            (owner, f"left in float by {self.scheme.backend}") for owner in self.convert if not carried(owner.module)
        ]
        self.convert = [owner for owner in self.convert if carried(owner.module)]
        self.skipped += left


def agreed(model: nn.Module, request: Request) -> Plan:
    """Raises on every rank of the mesh, or on none."""
    fsdp_state.reshard(model)
    mesh = dtensors.mesh_of(model) if request.mesh is None else request.mesh
    if mesh is None:
        return _make(model, request, None)
    meshes.check(mesh)
    plan = collectives.together(mesh, lambda: _make(model, request, mesh))
    texts = {text: rank for rank, text in reversed(collectives.gather_objects(mesh, _summary(plan)).items())}
    if len(texts) > 1:
        differences = "; ".join(f"rank {rank} has {text}" for text, rank in texts.items())
        raise Error(f"The ranks disagree: {differences}. Give every rank the same model and the same options.")
    return plan


def _make(model: nn.Module, request: Request, mesh: object) -> Plan:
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
    plan.job = _job(model, plan, request, mesh)
    adapter.check(plan.job)
    for owner in plan.convert + plan.adopt:
        _check_weight(owner, plan)
    _check_blocks(plan)
    for style in map(type, plan.sharding.styles.values()):
        if style.__module__.startswith("torchao.") and plan.scheme[:3] != ("torchao", "train", "tensorwise"):
            raise Error(f"{style.__name__} needs backend='torchao' and its tensorwise training. Use torch's own style.")
    _check_kernels(plan, request)
    plan.patches = patches.needed(plan.scheme.backend, plan.scheme.mode)
    # As part of the plan, because warnings may have been turned into errors, and on some ranks only.
    for message in plan.warnings:
        warn(message)
    return plan


_START_OVER = "Prepare a fresh float copy of the model instead."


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
        if backend == "modelopt":
            patches.enable(patches.BEFORE_MODELOPT)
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


def _check_something_converts(plan: Plan) -> None:
    reasons = collections.Counter(reason for _, reason in plan.skipped)
    listed = "; ".join(f"{reason} ({count})" for reason, count in reasons.most_common(5))
    if not plan.in_fp8:
        cause = f"every weight is skipped: {listed}" if reasons else "the model has no weight matrix"
        raise NothingToConvertError(
            f"Nothing to convert: {cause}. FP8 applies to nn.Linear, its subclasses and GPT-2's Conv1D; "
            "include= overrides the default skips."
        )
    left = [owner for owner, reason in plan.skipped if reason != selection.BY_USER]
    share = survey.element_count(plan.in_fp8) / survey.element_count(plan.in_fp8 + left)
    if share < 0.5 and (plan.convert or plan.adopt):
        plan.warnings.append(f"Only {share:.0%} of the weights are in FP8. Skipped: {listed}. See fp8bridge.report().")


def _check_weight(owner: Owner, plan: Plan) -> None:
    name, local = owner.name or "the model", dtensors.local_part(owner.weight)
    if dtensors.is_interleaved(owner.weight):
        raise Error(f"{name} is split into interleaved runs, as a packed projection is. Pass it in skip=.")
    replaced = plan.scheme.mode == "inference" and not is_fp8(local)
    if replaced and fsdp.is_managed(owner.module):
        record = plan.sharding.records.get((owner.module, "weight"))
        if record is None:
            raise Error(f"FSDP holds {name} from outside the module that prepare was given. Pass the whole model.")
        if record.fsdp_placement.dim or not fsdp_state.reshards_in_one_step(record):
            raise Error(
                f"FSDP cannot gather {name} in FP8 with a shard_placement_fn, or a number for reshard_after_forward. "
                "Shard the model without them."
            )
    if local.numel() and not local.is_meta:
        values = unpack(local).scale if is_fp8(local) else local.detach()
        if not torch.stack(values.aminmax()).isfinite().all():
            raise Error(f"The weight of {name} holds NaN or inf. Load finite weights, or pass the layer in skip=.")


def _check_kernels(plan: Plan, request: Request) -> None:
    adapter = adapters.load(plan.scheme.backend)
    blocked = []
    for owner in plan.in_fp8 if not request.fallback else plan.convert + plan.adopt:
        site = plan.sharding.site(owner)
        if obstacle := adapter.obstacle(marks.scheme_of(owner.module) or plan.scheme, site):
            blocked.append(f"{obstacle} ({owner.name or 'the model'} is {site.shape}, {site.dtype}, on {site.device})")
    if blocked and not request.fallback:
        raise Error(f"{blocked[0]}. Pass fallback=True to run the same recipe on fp8bridge's kernels.")
    if blocked:
        plan.warnings.append(f"{blocked[0]}. Layers that run the same recipe on fp8bridge's kernels: {len(blocked)}.")


def _check_blocks(plan: Plan) -> None:
    for owner in plan.in_fp8 if plan.scheme.recipe == "blockwise" and plan.scheme.backend != "te" else ():
        site = plan.sharding.site(owner)
        if site.tp_dim is not None and block_count(site.shape[site.tp_dim], plan.sharding.tp_size(owner)) % BLOCK_WIDTH:
            plan.warnings.append(
                f"The tensor-parallel shards of {owner.name} cut its blocks of {BLOCK_WIDTH}. The result is right, "
                f"but FP8 values are multiplied as floats. Shards of a multiple of {BLOCK_WIDTH} are faster."
            )
            return


def _summary(plan: Plan) -> str:
    layers = [(owner.name, owner.weight.dtype, owner.shape) for owner in plan.in_fp8]
    options = (plan.scheme.config, plan.sharding.comparable(), plan.job.sparsity, plan.job.calibration is None)
    digest = hashlib.sha256(repr((layers, options)).encode()).hexdigest()[:8]
    return f"{plan.scheme}, {len(layers)} layers in FP8 (layers and options hash to {digest})"
