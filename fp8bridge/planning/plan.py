"""What `prepare` is asked for, and what it is going to do to each layer."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from fp8bridge import adapters, records
from fp8bridge._torch import fsdp
from fp8bridge._torch.modules import has_fsdp1
from fp8bridge.adapters import WEIGHT_ONLY
from fp8bridge.adapters.protocol import DEFAULT_RECIPES, PrepareJob, Scheme
from fp8bridge.errors import Error
from fp8bridge.layers import classes
from fp8bridge.parallel import dtensors
from fp8bridge.planning import selection, sharding, targets
from fp8bridge.planning.selection import FLOAT_WHEN_STORED, Patterns, Skip, Way
from fp8bridge.planning.sharding import Sharding
from fp8bridge.planning.targets import Target
from fp8bridge.tensor.recipes import STORAGE
from fp8bridge.ties import Place

_START_OVER = "Prepare a fresh float copy of the model instead."
_BY_CHECKPOINT = "Save it with fp8bridge.save, and load that into a fresh model that is prepared for inference."


class Default(str):
    """A default that can be told from the same value given by the caller."""


@dataclass(frozen=True)
class Request:
    backend: str
    mesh: Any = None
    mode: str = "train"
    recipe: object = None
    tp_plan: object = "auto"
    fsdp: Mapping[str, Any] | bool | None = None
    skip: Patterns = None
    include: Patterns = None
    calibration: object = None
    sparsity: object = None
    fallback: bool = True
    fp8_gradients: bool = False
    fp8_activations: bool = False
    # For the weights that are about to be read from a file: why each stays float, or None if it is FP8 there.
    by_file: Mapping[Place, str | None] = field(default_factory=dict)
    is_for_files: bool = False  # the model is only written, and never run

    def check(self) -> None:
        backends = ", ".join(map(repr, ("auto", *adapters.NAMES)))
        if self.backend not in ("auto", *adapters.NAMES):
            raise Error(f"Unknown backend {self.backend!r}. Choose from {backends}.")
        if self.mode not in tuple(DEFAULT_RECIPES):
            raise Error(f"Unknown mode {self.mode!r}. Choose from {', '.join(map(repr, DEFAULT_RECIPES))}.")
        if not (isinstance(self.tp_plan, Mapping) and self.tp_plan) and self.tp_plan != "auto":
            raise Error(f"tp_plan must be 'auto' or a dict from globs to styles, not {self.tp_plan!r}.")
        if self.tp_plan != "auto" and self.mesh is None:
            raise Error("tp_plan= has no effect without a mesh. Pass mesh=, with a dimension named 'tp'.")
        for name in ("fallback", "fp8_gradients", "fp8_activations"):
            if not isinstance(getattr(self, name), bool):
                raise Error(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if not (self.fsdp is None or isinstance(self.fsdp, (bool, Mapping))):
            raise Error(f"fsdp must be a dict of fully_shard's options, False or None, not {type(self.fsdp).__name__}.")
        if self.fsdp and self.mesh is None:
            raise Error("fsdp= has no effect without a mesh. Pass mesh=, or leave fsdp unset.")


@dataclass
class ConversionPlan:
    scheme: Scheme
    request: Request
    convert: list[Target] = field(default_factory=list)
    adopt: list[Target] = field(default_factory=list)  # already in FP8, by the backend's own tools
    kept: list[Target] = field(default_factory=list)  # already in FP8, by an earlier prepare
    trained: list[Target] = field(default_factory=list)  # to be reverted first, and then converted or skipped
    skipped: list[tuple[Target, str]] = field(default_factory=list)
    included: set[Target] = field(default_factory=set)  # named by include=
    sharding: Sharding = field(default_factory=Sharding)
    job: PrepareJob = field(init=False)

    @property
    def in_fp8(self) -> list[Target]:
        return self.convert + self.adopt + self.kept

    def for_backend(self, targets: list[Target]) -> list[Target]:
        """Those that the backend converts by itself, which leaves out stacked experts and what has another scheme."""
        return [target for target in targets if self.scheme_for(target) is self.scheme and not target.is_stack]

    def scheme_for(self, target: Target) -> Scheme:
        """Stored embeddings and convolutions have one of their own."""
        return self.scheme if target.takes_recipe or self.scheme.mode == "train" else WEIGHT_ONLY

    def schemes_by_place(self) -> dict[Place, Scheme]:
        return {target.place: self.scheme_for(target) for target in self.convert}

    def leave_out(self, declined: Collection[nn.Module]) -> None:
        """A backend's own tool has the last word on which layers it converts."""
        left = {each: None for each in self.convert if each.module in declined and self.scheme_for(each) is self.scheme}
        self.convert = [target for target in self.convert if target not in left]
        self.skipped += [(target, f"left in float by {self.scheme.backend}") for target in left]

    def summary(self) -> str:
        """The same on all ranks that have made the same plan."""
        layers = [(target.name, target.weight.dtype, target.shape) for target in self.in_fp8]
        options = (self.scheme.config, self.sharding.comparable(), self.job.sparsity, self.job.calibration is None)
        flags = (self.scheme.fp8_gradients, self.request.fp8_activations)
        digest = hashlib.sha256(repr((layers, options, flags)).encode()).hexdigest()[:8]
        return f"{self.scheme}, {len(layers)} layers in FP8 (layers and options hash to {digest})"


def make(model: nn.Module, request: Request, mesh: object) -> ConversionPlan:
    """It changes nothing, and makes no collective. `mesh` is the one that is given, or else adopted."""
    request.check()
    if has_fsdp1(model):
        raise Error("FSDP1 has flattened this model's weights. Call prepare before FullyShardedDataParallel.")
    found = targets.find(model)
    if claims := selection.claims(model, found, request.include):
        found = targets.find(model, claims)
    existing = {target: scheme for target in found if (scheme := targets.scheme_of(target))}
    request = _with_backend(request, found, existing)
    asks_to_store = request.mode == "inference" and not isinstance(request.mode, Default)
    has_trained = asks_to_store and {scheme.mode for scheme in existing.values()} == {"train"}
    chosen = _scheme_after_training(request, existing) if has_trained else _choose_scheme(request, existing)
    plan = ConversionPlan(_with_gradients(chosen, request, {} if has_trained else existing), request)
    adapter, stores = adapters.load(plan.scheme.backend), plan.scheme.mode == "inference"
    way = selection.way_of(plan.scheme)
    if has_trained:
        reasons, included = _select_after_training(model, found, request, existing)
        plan.trained, existing = list(existing), {}
    else:
        reasons, included = selection.select(model, found, way, request.skip, request.include, request.by_file)
    plan.included = included
    if not adapter.converts_single_layers:  # a file's FP8 head could not be stored later
        reasons = {target: None if reason in FLOAT_WHEN_STORED else reason for target, reason in reasons.items()}
    plan.sharding = sharding.plan(model, request.mesh, request.tp_plan, request.fsdp, stores)
    _settle_experts(reasons, plan.scheme, request, plan.sharding)
    by_hand = not all(map(targets.decision_on, existing))
    reselected = request.skip is not None or request.include is not None

    for target in found:
        reason, earlier = reasons[target], None if has_trained else targets.skip_reason(target)
        if reason is None and target.is_linear:
            reason = adapter.skip_reason(plan.scheme, plan.sharding.site(target))
        if reason is None and records.of(target.module).linear_weights:
            reason = _own_layers_reason(target, plan.scheme)
        if reason == Skip.BY_USER and (target in existing or adapters.rounded_by(target.module)):
            raise Error(f"{target.name} is in FP8 already, so skip= cannot leave it out. {_START_OVER}")
        if target in existing:
            (plan.kept if targets.decision_on(target) else plan.adopt).append(target)
        elif existing and target not in included and (why_float := targets.float_reason(target)):
            plan.skipped.append((target, why_float))  # whoever gave it a float weight meant to
        elif earlier and reselected and reason is None and (earlier != Skip.EXPERTS or target in included):
            raise Error(f"An earlier prepare skipped {target.name} ({earlier}), and this one would not. {_START_OVER}")
        elif earlier or reason or (by_hand and (target.takes_recipe or not stores)):
            plan.skipped.append((target, earlier or reason or f"left in float by {plan.scheme.backend}"))
        else:
            plan.convert.append(target)

    plan.job = _job(model, plan, request, mesh)
    return plan


def _with_backend(request: Request, found: list[Target], existing: dict[Target, Scheme]) -> Request:
    """Fills in the backend whose config object the recipe is, or whose own layers are to train, and their recipe."""
    backend, recipe = request.backend, request.recipe
    if backend == "auto":
        backend = adapters.backend_of_recipe(recipe) or backend
    if not existing and request.mode == "train":
        own = [each.module for each in found if each.is_linear and adapters.owner_of(each.module)]
        trainers = [name for name in map(adapters.owner_of, own) if name and not adapters.load(name).stores]
        backend = trainers[0] if backend == "auto" and trainers else backend
        if recipe is None and backend in trainers:
            recipe = next(filter(None, map(adapters.load(backend).recipe_in_use, own)), None)
    return replace(request, backend=backend, recipe=recipe)


def _own_layers_reason(target: Target, scheme: Scheme) -> str | None:
    owner, adapter = adapters.owner_of(target.module), adapters.load(scheme.backend)
    if scheme.backend == owner or (scheme.mode == "inference" and adapter.converts_single_layers):
        return None
    return f"a layer of backend='{owner}', which backend='{scheme.backend}' does not convert"


def _job(model: nn.Module, plan: ConversionPlan, request: Request, mesh: object) -> PrepareJob:
    new, present = (
        {target.name: target.module for target in plan.for_backend(each)}
        for each in (plan.convert, plan.adopt + plan.kept)
    )
    if plan.trained and not adapters.load(plan.scheme.backend).converts_single_layers:
        new, present = {}, new  # its tool has been over them already
    stacked = () if plan.trained else {target.module for target in plan.convert if target.is_stack}
    adopted = [target.module for target in plan.for_backend(plan.adopt)]
    unwanted = {target.module for target, reason in plan.skipped if reason == Skip.BY_USER}
    sites = {target.name: plan.sharding.site(target) for target in plan.for_backend(plan.in_fp8)}
    by_inputs = {name: site.tp_size for name, site in sites.items() if site.tp_dim == 1}
    return PrepareJob(
        model,
        plan.scheme,
        new,
        present,
        unwanted,
        by_inputs,
        request.calibration,
        request.sparsity,
        mesh,
        stacked,
        adopted,
    )


def _choose_scheme(request: Request, existing: dict[Target, Scheme]) -> Scheme:
    """What the caller leaves open is taken from the model, and else from the defaults."""
    backend, mode, recipe = request.backend, str(request.mode), request.recipe
    if existing and isinstance(request.mode, Default):
        mode = next(iter(existing.values())).mode
    # A stored embedding or convolution has the same scheme under any backend and recipe.
    existing = {t: each for t, each in existing.items() if t.takes_recipe or "train" in (each.mode, mode)}
    # A file may forbid some layers to round their inputs, which leaves the model's recipe what it was.
    rounding = list({each.recipe: each for each in existing.values() if each.recipe != "weight_only"}.values())
    existing = {
        t: each
        for t, each in existing.items()
        if each.recipe != "weight_only" or targets.decision_on(t) not in rounding
    }
    scheme = next(iter(existing.values()), None)
    backend = backend if backend != "auto" else adapters.DEFAULT if scheme is None else scheme.backend
    if scheme is None or recipe is not None or (backend, mode) != (scheme.backend, scheme.mode):
        scheme = adapters.load(backend).resolve(mode, DEFAULT_RECIPES[mode] if recipe is None else recipe)
    backend = scheme.backend  # another may serve a config
    compares_recipes = isinstance(recipe, str) or adapters.load(backend).converts_single_layers
    for target, present in existing.items():
        differs = (present.backend, present.mode) != (backend, mode)
        differs |= compares_recipes and present.recipe != scheme.recipe
        own_config = recipe is not None and not isinstance(recipe, str) and targets.decision_on(target)
        if differs or (own_config and present.config != scheme.config):
            other = scheme if differs else "another config"
            raise Error(
                f"{target.name or 'The model'} already has {present}, and cannot change to {other}. {_START_OVER}"
            )
    return scheme


def _with_gradients(scheme: Scheme, request: Request, existing: dict[Target, Scheme]) -> Scheme:
    if not request.fp8_gradients:
        return scheme._replace(fp8_gradients=True) if any(each.fp8_gradients for each in existing.values()) else scheme
    if scheme.mode == "train":
        raise Error("fp8_gradients=True is for mode='inference'. In training the recipe rounds them, so leave it out.")
    if scheme.recipe == "weight_only":
        raise Error(
            "fp8_gradients=True needs layers that round their inputs, and recipe='weight_only' leaves them float. "
            "Pass recipe='rowwise', or for an FP8 file the recipe of its scales, such as 'blockwise'."
        )
    if scheme.backend != adapters.DEFAULT:
        raise Error(f"backend='{scheme.backend}' has no fp8_gradients=. Use backend='{adapters.DEFAULT}'.")
    for target, present in existing.items():
        if present.recipe != "weight_only" and not present.fp8_gradients:
            raise Error(
                f"{target.name or 'The model'} is stored already, with float gradients. "
                "Pass fp8_gradients=True to the first prepare, or to the Fp8Config that loads the model."
            )
    return scheme._replace(fp8_gradients=True)


def _scheme_after_training(request: Request, trained: dict[Target, Scheme]) -> Scheme:
    """As for a float model. But where a backend's tool has rewritten the model, its recipe stays."""
    for target, scheme in trained.items():
        if not target.is_stack and (reason := irreversible_reason(target, scheme)):
            raise Error(f"{target.name or 'The model'} cannot be stored in place: {reason}. {_BY_CHECKPOINT}")
    present = next(iter(trained.values()))
    adapter = adapters.load(present.backend)
    backend = request.backend if request.backend != "auto" else present.backend if adapter.stores else adapters.DEFAULT
    if not (adapter.converts_single_layers and adapters.load(backend).converts_single_layers):
        if (backend, request.recipe or present.recipe) != (present.backend, present.recipe):
            raise Error(f"The model has {present}, and cannot change that backend or recipe in place. {_BY_CHECKPOINT}")
        return Scheme(backend, "inference", present.recipe)
    trained_for = adapters.describe(*next(iter(trained)).place).stored_recipe
    if request.recipe is None and trained_for not in (None, *STORAGE):
        raise Error("The model has trained for casts that no stored recipe has. To store it in another, pass recipe=.")
    return adapters.load(backend).resolve("inference", request.recipe or trained_for or DEFAULT_RECIPES["inference"])


def irreversible_reason(target: Target, scheme: Scheme) -> str | None:
    """Why a linear layer that trains in FP8 cannot become a plain one again."""
    is_swapped = adapters.load(scheme.backend).converts_single_layers
    own = classes.irreversible_reason(target.module) if is_swapped else None
    return own or adapters.describe(target.module).irreversible_reason


def _select_after_training(
    model: nn.Module, found: list[Target], request: Request, trained: dict[Target, Scheme]
) -> selection.Selection:
    """What the first `prepare` was told to skip or to include, and beyond that the defaults of inference."""
    by_default = selection.select(model, found, Way.SWAPPING_CLASSES, None, None).reasons
    is_bound = not adapters.load(next(iter(trained.values())).backend).converts_single_layers
    skipped = {each.module for each in found if targets.skip_reason(each) == Skip.BY_USER}
    skipped |= {each.module for each in found if is_bound and each.takes_recipe and each not in trained}
    included = {each.module for each in trained if each.takes_recipe and by_default[each]}
    skip = [*selection.as_list(request.skip), lambda _, module: module in skipped]
    include = [*selection.as_list(request.include), lambda _, module: module in included]
    return selection.select(model, found, Way.STORING, skip, include)


def _settle_experts(reasons: dict[Target, str | None], scheme: Scheme, request: Request, sharding: Sharding) -> None:
    """The stacks of one module get one decision."""
    stacks = [target for target in reasons if target.is_stack]
    if sharding.ep_styles and (rounded := [each.name for each in stacks if adapters.rounded_by(each.module)]):
        raise Error(
            f"A backend rounds {rounded[0]} with a scale for each expert, which 'ep' cannot split. Use 'dp_shard'."
        )
    found = (
        (each.module, reasons[each] or _experts_reason(each, scheme, request, sharding)) for each in reversed(stacks)
    )
    by_module = {module: reason for module, reason in found if reason}
    reasons.update({target: by_module.get(target.module) for target in stacks})


def _experts_reason(target: Target, scheme: Scheme, request: Request, sharding: Sharding) -> str | None:
    adapter, held = adapters.load(scheme.backend), sharding.records
    if reason := adapter.skip_reason(scheme, sharding.site(target)):
        return reason
    if request.sparsity is not None:
        return "stacked experts, which sparsity= cannot prune"
    if not request.fallback and (reason := adapter.fallback_reason(scheme, sharding.site(target))):
        return f"{reason}, and fallback=False rules out fp8bridge's"
    record: Any = held.get(target.place)
    layout: Any = target.tp_layout(held) if scheme.mode == "train" else target.weight
    if any(getattr(each, "dim", 0) for each in (layout.placements if dtensors.is_sharded(layout) else ())):
        return "each expert is split over ranks, and in FP8 a rank must hold whole ones"
    is_gathered_in_fp8 = record is not None and fsdp.reshards_in_one_step(record)
    if scheme.mode == "inference" and fsdp.is_managed(target.module) and not is_gathered_in_fp8:
        return "FSDP cannot gather them in FP8, the way that it holds them"
    return None
