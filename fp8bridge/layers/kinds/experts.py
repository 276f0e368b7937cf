"""Stacked experts: parameters of three dimensions, with a matrix for each expert."""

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
# Those of transformers that multiply by `bmm`, in the versions in which they are not registered with it.
_WITH_BMM = dict.fromkeys(("Llama4TextExperts", "GptOssExperts", "Qwen3VLMoeTextExperts"), TRANSPOSED_EXPERTS)
_WITH_BMM["InklingSharedExperts"] = EXPERTS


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
    bases = type(module).__mro__
    if theirs := [base.__name__ for base in bases if base.__module__.startswith("transformers.models.")]:
        if known := next((_WITH_BMM[name] for name in theirs if name in _WITH_BMM), None):
            return known
    elif any(base.__name__.endswith("Experts") for base in bases):
        return OWN_EXPERTS
    return OWN_EXPERTS if experts.record(module) or records.of(module).included_as == "experts" else None
