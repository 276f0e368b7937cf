"""A second `prepare` that stores a model which has trained in FP8."""

from collections.abc import Iterable

from torch import nn

from fp8bridge import adapters
from fp8bridge._torch import fsdp
from fp8bridge.adapters.protocol import DEFAULT_RECIPES, Scheme
from fp8bridge.errors import Error
from fp8bridge.layers import experts
from fp8bridge.planning import marks, selection
from fp8bridge.planning.reasons import Skip, Way
from fp8bridge.planning.request import Default, Request
from fp8bridge.planning.targets import Records, Target

_BY_CHECKPOINT = "Save it with fp8bridge.save, and load that into a fresh model that is prepared for inference."


def is_to_be_stored(request: Request, existing: dict[Target, Scheme]) -> bool:
    is_asked = request.mode == "inference" and not isinstance(request.mode, Default)
    return is_asked and {scheme.mode for scheme in existing.values()} == {"train"}


def scheme_for(request: Request, trained: dict[Target, Scheme]) -> Scheme:
    """As for a float model. But where a backend's tool has rewritten the model, its recipe stays."""
    for target, scheme in trained.items():
        if not target.is_stack and (reason := adapters.load(scheme.backend).irreversible_reason(target.module)):
            raise Error(f"{target.name or 'The model'} cannot be stored in place: {reason}. {_BY_CHECKPOINT}")
    present = next(iter(trained.values()))
    adapter = adapters.load(present.backend)
    backend = request.backend if request.backend != "auto" else present.backend if adapter.stores else adapters.DEFAULT
    recipe = request.recipe or (present.recipe if adapter.rewrites_model else DEFAULT_RECIPES["inference"])
    is_bound = adapter.rewrites_model or adapters.load(backend).rewrites_model
    if is_bound and (backend, recipe) != (present.backend, present.recipe):
        raise Error(f"The model has {present}, and cannot change that backend or recipe in place. {_BY_CHECKPOINT}")
    return adapters.load(backend).resolve("inference", recipe)


def select(
    model: nn.Module, found: list[Target], request: Request, trained: dict[Target, Scheme]
) -> selection.Selection:
    """What the first `prepare` was told to skip or to include, and beyond that the defaults of inference."""
    by_default = selection.select(model, found, Way.SWAPPING_CLASSES, None, None).reasons
    is_bound = adapters.load(next(iter(trained.values())).backend).rewrites_model
    skipped = {each.module for each in found if marks.skip_reason(each) == Skip.BY_USER}
    skipped |= {each.module for each in found if is_bound and each.takes_recipe and each not in trained}
    included = {each.module for each in trained if each.takes_recipe and by_default[each]}
    skip = [*selection.as_list(request.skip), lambda _, module: module in skipped]
    include = [*selection.as_list(request.include), lambda _, module: module in included]
    return selection.select(model, found, Way.STORING, skip, include)


def revert(trained: Iterable[Target], records: Records) -> None:
    """Leaves plain float layers, which can then be stored like any other."""
    for target in trained:
        if target.is_stack:
            experts.revert(target.module)
        elif (scheme := marks.scheme_of(target)) is not None:
            adapters.load(scheme.backend).revert(target.module)
        marks.leave(target, "not prepared")
        if (record := records.get((target.module, target.parameter))) is not None:
            fsdp.gather_from_shard(record)
