"""Which layers are converted, and why the others are not."""

import collections
import contextlib
import difflib
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fp8bridge.errors import Error
from fp8bridge.kernels.formats import FLOAT_DTYPES
from fp8bridge.parallel.dtensors import is_sharded, local_part
from fp8bridge.parallel.forwards import is_replaced
from fp8bridge.planning import forwards
from fp8bridge.planning.request import Pattern, Patterns
from fp8bridge.planning.survey import Owner
from fp8bridge.scaled.wrappers import is_fp8

BY_USER = "matched skip="
EMBEDDING = "embedding"
_ROUTER = "mixture-of-experts router"
_HEAD_NAMES = ("head", "output", "decoder", "embed_out", "proj_out")
_ROUTER_NAMES = ("gate", "shared_expert_gate")

Reasons = dict[nn.Module, str | None]  # None for a layer to convert


def select(model: nn.Module, owners: list[Owner], mode: str, skip: Patterns, include: Patterns) -> Reasons:
    """`mode` may also be "rewrite": training, with a backend whose own tool converts the layers."""
    obstacles = {owner.module: _obstacle(owner, mode) for owner in owners}
    skipped = set().union(*_matches(model, owners, skip, "skip").values())
    included = _matches(model, owners, include, "include")
    for pattern, modules in included.items():
        if isinstance(pattern, str) and all(obstacles[module] for module in modules):
            cause = next((obstacles[module] for module in modules), "it has no weight matrix")
            raise Error(f"include={pattern!r} matches no layer that can be converted: {cause}. Remove the pattern.")
    wanted, heads = set().union(*included.values()), _heads(model, owners)
    reasons: Reasons = {}
    for owner in owners:
        default = None if owner.module in wanted else _default_skip(owner, heads, mode)
        reasons[owner.module] = BY_USER if owner.module in skipped else obstacles[owner.module] or default
    if mode == "inference":
        _keep_ties(owners, reasons)
    return reasons


def _obstacle(owner: Owner, mode: str) -> str | None:
    module = owner.module
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
        return EMBEDDING
    if owner.is_convolution and mode != "rewrite":
        return "convolution"
    if not (owner.is_linear or owner.is_convolution):
        stacked = any(matrix.dim() > 2 for matrix in owner.matrices()) and "expert" in owner.name
        if stacked or _is_router(owner):
            return "stacked experts" if stacked else f"{_ROUTER}, and not a linear layer"
        return f"{type(module).__name__} is not a linear layer"
    if module._parameters.get("weight") is None:
        return "its weight is computed, by a parametrization or by pruning"
    if is_lazy(owner.weight):
        return "a lazy layer that has not run yet"
    local = local_part(owner.weight)
    if type(local) not in (nn.Parameter, Tensor) and not is_fp8(local):
        return f"its weight is a {type(local).__name__}"
    if owner.weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {owner.weight.dtype}, not float32, bfloat16 or float16"
    if owner.weight.dim() < 2 or owner.weight.numel() == 0:
        return "its weight is empty or flattened"
    if mode == "inference" and module._buffers.get("_weight_mask") is not None:
        return "ModelOpt masks its weight at every call"
    if mode == "rewrite":
        return _read_by_parent(owner, also_called=False)
    return _training_obstacle(owner) if mode == "train" else None


def _training_obstacle(owner: Owner) -> str | None:
    if is_replaced(owner.module) and not is_sharded(owner.weight):
        return "its forward has been replaced on the instance"
    if not forwards.multiplies_catchably(type(owner.module)):
        return f"{type(owner.module).__name__}.forward multiplies without F.linear or matmul"
    return _read_by_parent(owner, also_called=False)


def _read_by_parent(owner: Owner, also_called: bool) -> str | None:
    for name, parent in zip(owner.names, owner.parents, strict=True):
        child = name.rpartition(".")[2]
        if parent is not None and forwards.reads_weight(parent, child) and forwards.calls(parent, child) == also_called:
            return f"its parent, a {type(parent).__name__}, reads the weight directly{' on some paths' * also_called}"
    return None


def _default_skip(owner: Owner, heads: set[nn.Module], mode: str) -> str | None:
    if owner.module in heads:
        return "output head"
    if any(part.startswith("lora_") for name in owner.names for part in name.split(".")):
        return "LoRA adapter"
    if _is_router(owner):
        return _ROUTER
    return _read_by_parent(owner, also_called=True) if mode != "inference" else None


def _is_router(owner: Owner) -> bool:
    for name, parent in zip(owner.names, owner.parents, strict=True):
        path = name.split(".")
        siblings = parent._modules if parent is not None and path[-1] in _ROUTER_NAMES else ()
        if "router" in path or any("expert" in sibling for sibling in siblings):
            return True
    return False


def _heads(model: nn.Module, owners: list[Owner]) -> set[nn.Module]:
    """What the model declares as its head, what is tied to an embedding, and what is named and sized like a head."""
    heads = set()
    for declare in (getattr(module, "get_output_embeddings", None) for module in model.modules()):
        with contextlib.suppress(NotImplementedError):
            heads |= {declare()} if declare else set()
    tables = [table for owner in owners if isinstance(owner.module, nn.Embedding) for table in owner.matrices()]
    for owner in owners:
        leaf = owner.name.rpartition(".")[2]
        named = leaf in _HEAD_NAMES and owner.module is owners[-1].module
        if leaf == "lm_head" or any(
            matrix is table or (named and matrix.shape == table.shape)
            for matrix in owner.matrices()
            for table in tables
        ):
            heads.add(owner.module)
    return heads


def _keep_ties(owners: list[Owner], reasons: Reasons) -> None:
    """A stored weight is replaced in all of its owners or in none."""
    sharing = collections.defaultdict(list)
    for owner in owners:
        for matrix in owner.matrices():
            sharing[id(matrix)].append(owner)
    for group in sharing.values():
        converted = [owner for owner in group if reasons[owner.module] is None]
        staying = [owner for owner in group if reasons[owner.module] not in (None, EMBEDDING)]
        for owner in group if converted else ():
            if staying:
                reasons[owner.module] = reasons[owner.module] or f"tied to {staying[0].name}, which stays float"
            elif reasons[owner.module] == EMBEDDING:
                reasons[owner.module] = f"embedding, which reads the FP8 weight of {converted[0].name}"


def _matches(model: nn.Module, owners: list[Owner], patterns: Patterns, option: str) -> dict[Pattern, set[nn.Module]]:
    """A glob takes the modules whose name it matches, with everything inside them."""
    if patterns is None:
        return {}
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    matches: dict[Pattern, set[nn.Module]] = {}
    for pattern in patterns if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]:
        if isinstance(pattern, str):
            roots = {name for name in names if fnmatchcase(name, pattern)}
            if not roots:
                raise Error(f"{option}={pattern!r} matches no module. {_suggestion(pattern, names, owners)}")
            matches[pattern] = {o.module for o in owners if any(roots.intersection(_lineage(n)) for n in o.names)}
        elif callable(pattern) and not isinstance(pattern, (nn.Module, type)):
            matches[pattern] = {o.module for o in owners if any(pattern(name, o.module) for name in o.names)}
        else:
            raise Error(f"{option} takes globs or a predicate(name, module), not {pattern!r}.")
    return matches


def _lineage(name: str) -> list[str]:
    path = name.split(".")
    return [".".join(path[:length]) for length in range(1, len(path) + 1)]


def _suggestion(pattern: str, names: list[str], owners: list[Owner]) -> str:
    if any(fnmatchcase(name, f"*.{pattern}") for name in names):
        return f"A glob must match the whole name: try '*.{pattern}'."
    layers = [owner.name for owner in owners]
    examples = difflib.get_close_matches(pattern, layers) or layers[:5]
    return f"Layers are named like {', '.join(map(repr, examples))}."
