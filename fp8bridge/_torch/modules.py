"""The tables inside an `nn.Module`, and the wrappers that torch puts around one."""

import collections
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


def load_state_dict(model: nn.Module, state: dict[str, Any]) -> None:
    """Runs the same hooks as torch's, which takes time that grows with the square of a module's number of children."""
    missing: list[str] = []
    unexpected: list[str] = []
    errors: list[str] = []

    def load(module: nn.Module, own: dict[str, Any], prefix: str) -> None:
        module._load_from_state_dict(own, prefix, {}, True, missing, unexpected, errors)
        by_child: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        for key, value in own.items():
            by_child[key.removeprefix(prefix).partition(".")[0]][key] = value
        for name, child in module._modules.items():
            if child is not None:
                load(child, by_child[name], f"{prefix}{name}.")
        for hook in module._load_state_dict_post_hooks.values():
            hook(module, nn.modules.module._IncompatibleKeys(missing, unexpected))

    if type(model).load_state_dict is not nn.Module.load_state_dict:
        model.load_state_dict(state)
        return
    load(model, dict(state), "")
    if errors or missing or unexpected:
        raise RuntimeError(f"load_state_dict failed: {errors}, with {missing=} and {unexpected=}")


def has_fsdp1(model: nn.Module) -> bool:
    return any(FSDP1_WRAPPED in module._modules for module in model.modules())
