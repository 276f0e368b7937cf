"""The tables inside an `nn.Module`, and the wrappers that torch puts around one."""

import collections
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from fp8bridge.errors import Error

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


def forward_hooks(module: nn.Module | None) -> list[Callable[..., Any]]:
    """Returns a module's pre-hooks and hooks, or for None those of all modules."""
    if module is None:
        every = nn.modules.module
        return [*every._global_forward_pre_hooks.values(), *every._global_forward_hooks.values()]
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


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


def remove_forward_hook(module: nn.Module, hook: object) -> None:
    """A pre-hook too. A handle would not follow the module into a copy."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, each in hooks.items() if each is hook]:
            del hooks[key]
            module._forward_hooks_always_called.pop(key, None)


class CallOverride:
    """Runs `call(module, ...)` in place of a module's hooks and forward, but not in a compiled graph.

    It holds the module weakly, so that `del model` frees it at once. Pickled models name this class.
    """

    def __init__(self, module: nn.Module, call: Callable[..., Any]) -> None:
        self.module, self.call = weakref.ref(module), call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (module := self.module()) is None:
            raise Error("This module is a shallow copy of one that no longer exists. Use copy.deepcopy.")
        return self.call(module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return CallOverride, (self.module(), self.call)

    def replicate(self) -> nn.Module:
        """For `nn.DataParallel`, whose replica would otherwise call the original."""
        module: Any = self.module()
        replica: nn.Module = type(module)._replicate_for_data_parallel(module)
        replace_call(replica, self.call)
        return replica


def replace_call(module: nn.Module, call: Callable[..., Any] | None) -> None:
    """With a `CallOverride`. None undoes that."""
    for name in ("_call_impl", "_replicate_for_data_parallel"):
        vars(module).pop(name, None)
    if call is not None:
        override = CallOverride(module, call)
        vars(module).update(_call_impl=override, _replicate_for_data_parallel=override.replicate)


def replaced_call(module: nn.Module) -> Any:
    return getattr(vars(module).get("_call_impl"), "call", None)


def original_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module)._call_impl(module, *args, **kwargs)
