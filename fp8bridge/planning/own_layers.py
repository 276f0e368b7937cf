"""The modules that no kind claims by their class, and that `include=` names as linear layers or as experts.

torchtune's LoRA layer is one: it has a `weight` and an `F.linear` of its own, and its adapters as children.
"""

from collections.abc import Iterable

from torch import nn

from fp8bridge import adapters, records
from fp8bridge.layers import kinds
from fp8bridge.planning.targets import Claims, Target

_DECLARED_SIZES = (("out_features", "in_features"), ("out_dim", "in_dim"))


def claims(named: list[Target]) -> Claims:
    """Takes the targets of the modules that one pattern names.

    A pattern that also names linear layers, such as "*", takes only the modules that declare a linear layer's sizes.
    """
    is_broad = any(each.is_linear for each in named)
    found: Claims = {}
    for target in filter(_is_own, named):
        module, shape = target.module, target.shape
        is_declared = any(tuple(getattr(module, name, None) for name in pair) == shape for pair in _DECLARED_SIZES)
        if target.parameter == "weight" and len(shape) == 2 and (is_declared or not is_broad):
            found[module] = {"weight": kinds.LINEAR}
        elif len(shape) == 3 and shape[0] > 1 and not is_broad and "weight" not in found.get(module, ()):
            found.setdefault(module, {})[target.parameter] = kinds.OWN_EXPERTS
    return found


def _is_own(target: Target) -> bool:
    """torch's classes are known not to be such layers, and a backend's are in FP8 already."""
    cls = type(target.module)
    is_known = cls.forward.__module__.startswith("torch.") or adapters.owner_of(target.module)
    return not (is_known or kinds.claimed(target.module))


def is_own_linear(target: Target) -> bool:
    is_claimed = records.of(target.module).included_as or not kinds.claimed(target.module)
    return target.is_linear and bool(is_claimed)


def settle(converted: Iterable[Target]) -> None:
    """From now on their kind claims them. A linear one gets the attributes that code expects of one."""
    for target in converted:
        module: nn.Module = target.module
        if target.kind is None or kinds.claimed(module):
            continue
        records.update(module, included_as="linear" if target.is_linear else "experts")
        if target.is_linear:
            expected = {"out_features": target.shape[0], "in_features": target.shape[1], "bias": None}
            vars(module).update({name: value for name, value in expected.items() if not hasattr(module, name)})
