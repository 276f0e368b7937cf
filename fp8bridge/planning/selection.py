"""Which weights are converted: those that can be, the defaults, `skip=` and `include=`, and what ties make of them."""

import contextlib
import difflib
import enum
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fp8bridge import adapters, ties
from fp8bridge._torch.modules import own_buffers, own_children, own_parameters
from fp8bridge.adapters import gather_weight
from fp8bridge.adapters.protocol import MASK, Scheme
from fp8bridge.errors import Error, NothingToConvertError
from fp8bridge.kernels.scaling import FLOAT_DTYPES
from fp8bridge.layers import experts, kinds
from fp8bridge.parallel.dtensors import is_sharded, local_part
from fp8bridge.parallel.forwards import is_opaque
from fp8bridge.planning import own_layers
from fp8bridge.planning.targets import Claims, Target, find
from fp8bridge.tensor.wrappers import is_fp8

Pattern = str | Callable[[str, nn.Module], bool]
Patterns = Pattern | Iterable[Pattern] | None

_HEAD_NAMES = ("head", "output", "decoder", "embed_out", "proj_out")
_TASK_HEAD_NAMES = ("score", "classifier")
_FP32_LISTS = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")  # of transformers and diffusers
_ROUTER_NAMES = ("gate", "shared_expert_gate")


class Skip(str, enum.Enum):
    """The reasons that code acts on. The others are only printed."""

    BY_USER = "matched skip="
    FLOAT_IN_FILE = "the model's file keeps it in float"
    ROUTER = "mixture-of-experts router"
    TASK_HEAD = "task head, which stays trainable"
    TRAINED_COPY = "a copy that PEFT trains, for modules_to_save"
    IN_FP32 = "the model keeps it in fp32"
    EXPERTS = "stacked experts"  # of a kind that no kernel takes

    def __str__(self) -> str:
        return self.value


FLOAT_WHEN_STORED = (Skip.TASK_HEAD, Skip.IN_FP32)


class Way(enum.Enum):
    """How the weights get to FP8."""

    STORING = enum.auto()
    SWAPPING_CLASSES = enum.auto()
    REWRITING = enum.auto()  # training, with a backend whose own tool converts the layers


def way_of(scheme: Scheme) -> Way:
    if scheme.mode == "inference":
        return Way.STORING
    return Way.SWAPPING_CLASSES if adapters.load(scheme.backend).converts_single_layers else Way.REWRITING


def unconvertible(target: Target, way: Way) -> str | None:
    module, kind = target.module, target.kind
    if kind is None:
        return _unclaimed(target)
    if not converts(kind, way):
        return kind.name
    if other := adapters.describe(module, target.parameter).other_format:
        return f"it is quantized to {other}, which is not FP8"
    if own_parameters(module).get(target.parameter) is None:
        return "its weight is computed, by a parametrization or by pruning"
    if is_lazy(weight := target.weight):
        return "a lazy layer that has not run yet"
    local = local_part(weight)
    if type(gather_weight.unwrapped(local)) not in (nn.Parameter, Tensor) and not is_fp8(local):
        return f"its weight is a {type(local).__name__}"
    if weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {weight.dtype}, not float32, bfloat16 or float16"
    if weight.dim() < 2 or weight.numel() == 0:
        return "its weight is empty or flattened"
    if way is Way.REWRITING and own_layers.is_own_linear(target):
        return f"the backend knows no {type(module).__name__}, which backend='native' converts"
    if kind.is_stack and way is Way.SWAPPING_CLASSES and experts.is_uncatchable(module):
        return "its forward has been replaced on the instance"
    if kind.is_stack:
        return (
            Skip.EXPERTS
            if adapters.rounded_by(module) and not experts.record(module)
            else kind.unsupported_reason(module)
        )
    if way is Way.STORING:
        is_masked = own_buffers(module).get(MASK) is not None
        return (
            "a sparsity mask is applied to its weight at every call" if is_masked else kind.unsupported_reason(module)
        )
    if way is Way.SWAPPING_CLASSES and is_opaque(module) and not is_sharded(weight):
        return "its forward has been replaced on the instance"
    if any(map(_never_calls_children, target.parents)):
        return "its parent, an nn.MultiheadAttention, reads the weight directly"
    return None


def _never_calls_children(parent: nn.Module | None) -> bool:
    return parent is not None and type(parent).forward is nn.MultiheadAttention.forward


def converts(kind: kinds.Kind, way: Way) -> bool:
    return way is Way.STORING or kind.takes_recipe or is_default(kind, way)


def is_default(kind: kinds.Kind, way: Way) -> bool:
    return kind.is_default or (kind is kinds.CONVOLUTION and way is Way.REWRITING)


def default_skip(target: Target, heads: set[nn.Module], way: Way) -> str | None:
    if target.kind is not None and not is_default(target.kind, way):
        return target.kind.name
    if any(part.startswith("lora_") for path in target.paths for part in path.split(".")):
        return "LoRA adapter"
    if way is Way.STORING and any("modules_to_save" in path.split(".") for path in target.paths):
        return Skip.TRAINED_COPY
    if target.module in heads:
        return "output head"
    if _is_router(target) and not target.is_stack:
        return Skip.ROUTER
    return None


def float_when_stored(model: nn.Module, targets: list[Target]) -> dict[Target, str]:
    """The linear layers that are converted for training, and yet not frozen in FP8."""
    found: dict[Target, str] = {}
    declared = {
        path: names
        for path, module in model.named_modules()
        if (
            names := [
                n for each in _FP32_LISTS for n in getattr(type(module), each, None) or vars(module).get(each) or ()
            ]
        )
    }
    for target in (each for each in targets if each.is_linear):
        if any(part in _TASK_HEAD_NAMES for part in target.name.split(".")):
            found[target] = Skip.TASK_HEAD
        elif any(
            f".{n}." in f".{target.name}."
            for path, names in declared.items()
            if target.name.startswith(path)
            for n in names
        ):
            found[target] = Skip.IN_FP32
    return found


def heads_of(model: nn.Module, targets: list[Target]) -> set[nn.Module]:
    """What the model declares as its head, what is tied to an embedding, and what is named and sized like a head."""
    modules, declared, found = dict(model.named_modules(remove_duplicate=False)), set(), set()
    for declare in (getattr(module, "get_output_embeddings", None) for module in model.modules()):
        with contextlib.suppress(NotImplementedError):
            declared |= {declare()} if declare else set()
    tables = [table for each in targets if each.kind is kinds.EMBEDDING and (table := each.matrix) is not None]
    for target in targets:
        path, matrix = next(iter(target.before_peft)), target.matrix
        leaf = (path + target.suffix).rpartition(".")[2]
        is_named = leaf in _HEAD_NAMES and path in lineage(targets[-1].paths[0]) and matrix is not None
        is_like_a_table = any(matrix is each or (is_named and target.shape == each.shape) for each in tables)
        if leaf == "lm_head" or is_like_a_table or not declared.isdisjoint((target.module, modules[path])):
            found.add(target.module)
    return found


def _unclaimed(target: Target) -> str:
    if isinstance(target.module, nn.EmbeddingBag):
        return "embedding"
    if len(target.shape) > 2 and "expert" in target.name:
        return Skip.EXPERTS
    if _is_router(target):
        return f"{Skip.ROUTER}, and not a linear layer"
    name = type(target.module).__name__
    if target.suffix:
        return f"not the weight of its {name}"
    return f"{name} is not a linear layer, so its {target.parameter} stays float"


def _is_router(target: Target) -> bool:
    for name, parent in target.before_peft.items():
        path = name.split(".")
        siblings = own_children(parent) if parent is not None and path[-1] in _ROUTER_NAMES else ()
        if "router" in path or any("expert" in sibling for sibling in siblings):
            return True
    return False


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
    barred = {target: Skip.BY_USER if target in skipped else unconvertible(target, way) for target in targets}
    own_linear = {target.module for target in targets if own_layers.is_own_linear(target)}
    for target in targets:
        if target.is_linear and not own_linear.isdisjoint(target.parents):
            barred[target] = barred[target] or "LoRA adapter"
    included = set()
    for pattern, found in _matches(model, targets, include, "include").items():
        named = [each for each in _named(found, pattern) if each.parameter == "weight"]
        if any(target.is_linear for target in found):  # so that "*" does not take embeddings and convolutions
            found = [target for target in found if target.kind is None or is_default(target.kind, way)]
        for group in (named, found):
            is_asked_for = bool(group) or (group is found and isinstance(pattern, str))
            if is_asked_for and all(unconvertible(target, way) for target in group):
                error = Error if isinstance(pattern, str) else NothingToConvertError
                raise error(f"include={pattern!r} matches no layer that can be converted: {_cause(group, way)}")
        included.update(found)
    heads = heads_of(model, targets)
    chosen, unfrozen = {}, float_when_stored(model, targets) if way is Way.STORING else {}
    for target in targets:
        reason = None if barred[target] else default_skip(target, heads, way) or unfrozen.get(target)
        place = (target.module, target.parameter)
        if by_file and place in by_file:
            reason = by_file[place] and (reason or by_file[place])
        chosen[target] = barred[target] or (None if target in included else reason)
    if all(chosen.values()) and not by_file:  # a convolutional classifier has nothing else
        chosen = {target: None if reason in FLOAT_WHEN_STORED else reason for target, reason in chosen.items()}
    if way is Way.STORING:
        _keep_ties(chosen, barred)
    return Selection(chosen, included)


def stored_by_default(model: nn.Module) -> list[Target]:
    """Returns the weights that `prepare(model, mode="inference")` would store."""
    reasons = select(model, find(model), Way.STORING, None, None).reasons
    return [target for target, reason in reasons.items() if reason is None]


def claims(model: nn.Module, targets: list[Target], include: Patterns) -> Claims:
    """Returns the kinds that `include=` gives to the modules that it names, and that have none."""
    found: Claims = {}
    for pattern, matched in _matches(model, targets, include, "include").items():
        found |= own_layers.claims(_named(matched, pattern))
    return found


def _named(matched: list[Target], pattern: Pattern) -> list[Target]:
    """Leaves out what a glob takes only for being inside a module that it names."""
    return [each for each in matched if callable(pattern) or any(fnmatchcase(path, pattern) for path in each.paths)]


def _cause(found: list[Target], way: Way) -> str:
    if found and (kind := found[0].kind) is not None and not converts(kind, way):
        return f"{kind.name}, which is converted only with mode='inference'. Remove the pattern, or use that mode."
    return f"{unconvertible(found[0], way) if found else 'it has no weight matrix'}. Remove the pattern."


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
            matches[pattern] = [t for t in targets if any(roots.intersection(lineage(path)) for path in t.paths)]
        elif callable(pattern) and not isinstance(pattern, (nn.Module, type)):
            matches[pattern] = [t for t in targets if any(pattern(path, t.module) for path in t.paths)]
        else:
            raise Error(f"{option} takes globs or a predicate(name, module), not {pattern!r}.")
    return matches


def as_list(patterns: Patterns) -> list[Pattern]:
    if isinstance(patterns, Iterable) and not isinstance(patterns, str):
        return list(patterns)
    return [] if patterns is None else [patterns]


def lineage(name: str) -> list[str]:
    path = name.split(".")
    return [".".join(path[:length]) for length in range(1, len(path) + 1)]


def _suggestion(pattern: str, names: list[str], targets: list[Target]) -> str:
    if any(fnmatchcase(name, f"*.{pattern}") for name in names):
        return f"A glob must match the whole name: try '*.{pattern}'."
    layers = [target.name for target in targets]
    examples = difflib.get_close_matches(pattern, layers) or layers[:5]
    return f"Layers are named like {', '.join(map(repr, examples))}."
