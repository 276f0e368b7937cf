"""The wrapper that torchao puts around a float weight, so that FSDP2 gathers it in FP8. It has no memory of its own."""

from typing import Any

import torch
from torch import nn


def is_wrapped(tensor: object) -> bool:
    """By name, so that this file needs no torchao."""
    return type(tensor).__name__ == "WeightWithDynamicFloat8CastTensor"


def unwrapped(tensor: Any) -> Any:
    while is_wrapped(tensor):
        tensor = tensor._tensor
    return tensor


def unwrap_all(model: nn.Module) -> None:
    """In place, for a library that makes each parameter a view of a flat buffer, which a wrapper would not follow."""
    for weight in [each for each in model.parameters() if is_wrapped(each)]:
        torch.utils.swap_tensors(weight, nn.Parameter(unwrapped(weight).detach(), weight.requires_grad))
