"""The tables inside an `nn.Module`, and the wrappers that torch puts around one."""

from collections.abc import Callable
from typing import Any

from torch import nn

Convolution = nn.modules.conv._ConvNd
COMPILED = "_orig_mod"  # the name of the child in torch.compile's wrapper
WRAPPED = (COMPILED, "_checkpoint_wrapped_module")
FSDP1_WRAPPED = "_fsdp_wrapped_module"


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The table itself. The attributes of the same names may be masked, quantized or computed."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def replace_tables(module: nn.Module, parameters: dict[str, Any], buffers: dict[str, Any]) -> None:
    """For a shallow copy, which would else share them with its original."""
    module._parameters, module._buffers = parameters, buffers


def unsaved_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def forward_pre_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    return module._forward_pre_hooks


def backward_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    return module._backward_hooks


def parameter_registration_hooks() -> dict[Any, Callable[..., Any]]:
    """Those of all modules."""
    return nn.modules.module._global_parameter_registration_hooks


def has_fsdp1(model: nn.Module) -> bool:
    return any(FSDP1_WRAPPED in module._modules for module in model.modules())
