"""Which weights are converted: the defaults, `skip=` and `include=`, and what ties make of them."""

import difflib
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from fp8bridge import ties
from fp8bridge.errors import Error
from fp8bridge.layers import kinds
from fp8bridge.planning import reasons
from fp8bridge.planning.reasons import Skip, Way
from fp8bridge.planning.request import Pattern, Patterns
from fp8bridge.planning.targets import Target


class Selection(NamedTuple):
    reasons: dict[Target, str | None]  # None for a weight to convert
    included: set[Target]


def select(
    model: nn.Module,
    targets: list[Target],
    way: Way,
    skip: Patterns,
    include: Patterns,
    by_file: Mapping[tuple[nn.Module, str], str | None] | None = None,
) -> Selection:
    skipped = {target for found in _matches(model, targets, skip, "skip").values() for target in found}
    barred = {target: Skip.BY_USER if target in skipped else reasons.unconvertible(target, way) for target in targets}
    included = set()
    for pattern, found in _matches(model, targets, include, "include").items():
        if any(target.is_linear for target in found):  # so that "*" does not take embeddings and convolutions
            found = [target for target in found if target.kind is None or reasons.is_default(target.kind, way)]
        if isinstance(pattern, str) and all(reasons.unconvertible(target, way) for target in found):
            raise Error(f"include={pattern!r} matches no layer that can be converted: {_cause(found, way)}")
        included.update(found)
    heads = reasons.heads(model, targets)
    chosen, unfrozen = {}, reasons.float_when_stored(model, targets) if way is Way.STORING else {}
    for target in targets:
        reason = None if barred[target] else reasons.default_skip(target, heads, way) or unfrozen.get(target)
        place = (target.module, target.parameter)
        if by_file and place in by_file:
            reason = by_file[place] and (reason or by_file[place])
        chosen[target] = barred[target] or (None if target in included else reason)
    if all(chosen.values()) and not by_file:  # a convolutional classifier has nothing else
        chosen = {target: None if reason in reasons.FLOAT_WHEN_STORED else reason for target, reason in chosen.items()}
    if way is Way.STORING:
        _keep_ties(chosen, barred)
    return Selection(chosen, included)


def _cause(found: list[Target], way: Way) -> str:
    if found and (kind := found[0].kind) is not None and not reasons.converts(kind, way):
        return f"{kind.name}, which is converted only with mode='inference'. Remove the pattern, or use that mode."
    return f"{reasons.unconvertible(found[0], way) if found else 'it has no weight matrix'}. Remove the pattern."


def _keep_ties(chosen: dict[Target, str | None], barred: dict[Target, str | None]) -> None:
    """A stored weight is replaced in all of its targets or in none. A head and its embedding take each other along."""
    for group in ties.by_identity((target, target.matrix) for target in chosen if target.matrix is not None).values():
        if all(chosen[target] for target in group):
            continue
        if any(target.kind is kinds.EMBEDDING for target in group):
            chosen.update({target: barred[target] for target in group})
        if staying := [target for target in group if chosen[target]]:
            chosen.update({each: chosen[each] or f"tied to {staying[0].name}, which stays float" for each in group})


def _matches(model: nn.Module, targets: list[Target], patterns: Patterns, option: str) -> dict[Pattern, list[Target]]:
    """A glob takes the modules whose name it matches, with everything inside them."""
    if patterns is None:
        return {}
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    matches: dict[Pattern, list[Target]] = {}
    for pattern in as_list(patterns):
        if isinstance(pattern, str):
            roots = {name for name in names if fnmatchcase(name, pattern)}
            if not roots:
                raise Error(f"{option}={pattern!r} matches no module. {_suggestion(pattern, names, targets)}")
            matches[pattern] = [t for t in targets if any(roots.intersection(_lineage(path)) for path in t.paths)]
        elif callable(pattern) and not isinstance(pattern, (nn.Module, type)):
            matches[pattern] = [t for t in targets if any(pattern(path, t.module) for path in t.paths)]
        else:
            raise Error(f"{option} takes globs or a predicate(name, module), not {pattern!r}.")
    return matches


def as_list(patterns: Patterns) -> list[Pattern]:
    if isinstance(patterns, Iterable) and not isinstance(patterns, str):
        return list(patterns)
    return [] if patterns is None else [patterns]


def _lineage(name: str) -> list[str]:
    path = name.split(".")
    return [".".join(path[:length]) for length in range(1, len(path) + 1)]


def _suggestion(pattern: str, names: list[str], targets: list[Target]) -> str:
    if any(fnmatchcase(name, f"*.{pattern}") for name in names):
        return f"A glob must match the whole name: try '*.{pattern}'."
    layers = [target.name for target in targets]
    examples = difflib.get_close_matches(pattern, layers) or layers[:5]
    return f"Layers are named like {', '.join(map(repr, examples))}."
