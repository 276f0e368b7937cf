"""Tensor subclasses, and the ops that they are handed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fp8bridge._torch.pytree import tree_leaves

_Function = TypeVar("_Function", bound=Callable[..., Any])

no_torch_function: Any = torch._C._disabled_torch_function_impl
without_torch_function = torch._C.DisableTorchFunctionSubclass
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
any_autocast = torch._C._is_any_autocast_enabled
_dispatch_modes, _is_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
# `torch.empty_strided(shape, strides, dtype)` in half the time, past the dispatcher. It takes only plain tuples.
empty_on_cpu: Callable[..., Tensor] = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
LINEAR = torch._C._nn.linear  # `F.linear`, whose public name DeepSpeed gives to a function of its own
COLLECTIVES = "_c10d_functional"  # the namespace of the ops that DTensor communicates by
collective_ops = getattr(torch.ops, COLLECTIVES)


def shell(
    cls: Any, shape: Sequence[int], stride: Sequence[int] | None, dtype: torch.dtype, device: torch.device
) -> Any:
    """An instance of a tensor subclass, with no memory and no attributes."""
    return Tensor._make_wrapper_subclass(cls, shape, stride, dtype=dtype, device=device)


@functools.cache
def is_composite(op: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that an op's schema says it writes to."""
    arguments = op._schema.arguments
    values = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    return tree_leaves([values.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write])


class ObservingOps(TorchDispatchMode):
    """`observe` gets each op that runs, with its arguments, its keyword arguments and its result."""

    def __init__(self, observe: Callable[[Any, Any, Any, Any], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.observe = observe

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "aten" and is_composite(func):  # under inference_mode they arrive whole
            with self:
                return func.decompose(*args, **kwargs or {})
        out = func(*args, **kwargs or {})
        self.observe(func, args, kwargs, out)
        return out


def is_intercepted() -> bool:
    """Whether a dispatch mode or a trace must see each op."""
    return _dispatch_modes() > 0 or _is_tracing()


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that it takes to import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def scaled_mm(*args: Any, **options: Any) -> Tensor:
    return torch._scaled_mm(*args, **options)


def scaled_grouped_mm(*args: Any, **options: Any) -> Tensor:
    return torch._scaled_grouped_mm(*args, **options)


def is_parameter_attribute(name: str) -> bool:
    """Whether it is the attribute by which an instance of a tensor subclass counts as an `nn.Parameter`."""
    return name == "_is_param"


def innermost_function_mode() -> object:
    return torch.overrides._get_current_function_mode()
