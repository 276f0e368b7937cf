"""The wrappers that torchao puts around a float weight. They have no memory of their own.

One has FSDP2 gather the weight in FP8. The others, of its configs for experts, catch the weight's products.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fp8bridge._torch import fsdp
from fp8bridge._torch.modules import own_parameters
from fp8bridge.parallel import dtensors
from fp8bridge.ties import Place

# By name, so that this file needs no torchao. Each has the floats in that attribute.
_CATCHING = {"Float8TrainingWeightWrapperTensor": "_data", "MXFP8TrainingWeightWrapperTensor": "_data"}
_WRAPPERS = {"WeightWithDynamicFloat8CastTensor": "_tensor", **_CATCHING}


def is_wrapped(tensor: object) -> bool:
    return type(tensor).__name__ in _WRAPPERS


def catches_products(tensor: object) -> bool:
    return type(tensor).__name__ in _CATCHING


def unwrapped(tensor: Any) -> Any:
    while is_wrapped(tensor):
        tensor = getattr(tensor, _WRAPPERS[type(tensor).__name__])
    return tensor


def unwrap(module: nn.Module, held: Mapping[Place, Any]) -> None:
    """Unwraps a module's own parameters, which stay the same objects. `held` has FSDP's records."""
    for name, weight in own_parameters(module).items():
        if is_wrapped(local := dtensors.local_part(weight)):
            plain = dtensors.with_local(weight, unwrapped(local).detach())
            torch.utils.swap_tensors(weight, nn.Parameter(plain, weight.requires_grad))
            if (record := held.get((module, name))) is not None:
                fsdp.replace(record, weight)


def unwrap_all(model: nn.Module) -> None:
    """In place, for a library that makes each parameter a view of a flat buffer, which a wrapper would not follow."""
    for module in model.modules():
        unwrap(module, {})
