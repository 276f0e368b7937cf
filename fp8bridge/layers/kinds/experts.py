"""Stacked experts: parameters of three dimensions, with a matrix for each expert."""

import functools
import inspect
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from fp8bridge import records
from fp8bridge._torch.modules import own_parameters
from fp8bridge.functional import grouped
from fp8bridge.layers import experts, transformers_experts
from fp8bridge.layers.kinds.protocol import Kind


class Experts(Kind):
    products = grouped.PRODUCTS
    shardable_dims = (0,)
    is_stack = True

    def __init__(self, name: str, is_transposed: bool, is_default: bool) -> None:
        """A transposed expert has a row for each input."""
        self.name, self.is_transposed, self.is_default = name, is_transposed, is_default

    def parameters(self, module: nn.Module) -> tuple[str, ...]:
        # By the record first, because FSDP1 flattens a parameter, and PEFT hides it.
        converted = experts.record(module)
        names = tuple(converted.shapes) if converted else _stacks(module)
        return names if names and _kind_of(module) is self else ()

    def declared_shape(self, module: Any, parameter: str) -> tuple[int, ...]:
        return records.of(module).experts.shapes[parameter]  # type: ignore[no-any-return]

    def unsupported_reason(self, module: Any) -> str | None:
        is_new = transformers_experts.is_registered(module) and experts.record(module) is None
        return transformers_experts.unsupported_reason(module) if is_new else None


EXPERTS = Experts("stacked experts", is_transposed=False, is_default=True)
TRANSPOSED_EXPERTS = Experts("stacked experts", is_transposed=True, is_default=True)
OWN_EXPERTS = Experts("stacked experts, converted only if named in include=", is_transposed=False, is_default=False)


def _stacks(module: nn.Module) -> tuple[str, ...]:
    names = tuple(name for name, each in own_parameters(module).items() if _is_stack(each))
    if names and transformers_experts.is_registered(module):
        return tuple(name for name in names if name in transformers_experts.projections(module))
    return names


def _is_stack(parameter: Any) -> bool:
    return parameter is not None and not is_lazy(parameter) and parameter.dim() == 3


def _kind_of(module: Any) -> Experts | None:
    if transformers_experts.is_registered(module):
        return TRANSPOSED_EXPERTS if module.is_transposed else EXPERTS
    cls: type = type(module)
    return _by_code(cls)


@functools.cache
def _by_code(cls: type) -> Experts | None:
    for base in (base for base in cls.__mro__ if not base.__module__.startswith("torch.nn.")):
        methods = (inspect.unwrap(each) for each in vars(base).values() if inspect.isfunction(each))
        names = {name for method in methods for name in getattr(getattr(method, "__code__", None), "co_names", ())}
        if "bmm" in names and base.__module__.startswith("transformers.") and base.__name__.endswith("Experts"):
            return EXPERTS if "transpose" in names else TRANSPOSED_EXPERTS
        if any("grouped_mm" in name for name in names):
            return OWN_EXPERTS
    return None
