"""FSDP2's own records of a model: one for each parameter, in groups, under a state for each wrapped module."""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

PACKAGE = "torch.distributed." + ("fsdp._fully_shard" if torch.__version__ >= "2.6" else "_composable.fsdp")
RECORD_MODULE = f"{PACKAGE}._fsdp_param"
FSDP1_PARAMETER_MODULE = "torch.distributed.fsdp._flat_param"
STAND_IN = "_fp8bridge_stand_in"


def fully_shard() -> Callable[..., Any]:
    """By the one path that torch 2.5 and later all have."""
    function: Callable[..., Any] = importlib.import_module("torch.distributed._composable.fsdp").fully_shard
    return function


def replicate() -> Callable[..., Any] | None:
    """The data parallelism that shares FSDP's machinery, where torch has one that takes a mesh."""
    name = "torch.distributed._composable.replicate_with_fsdp"
    function = importlib.import_module(name).replicate if find_spec(name) else None
    return function if function is not None and "mesh" in inspect.signature(function).parameters else None


def is_managed(module: nn.Module) -> bool:
    """Whether FSDP1 or FSDP2 holds the module's parameters, through itself or an ancestor."""
    return bool(getattr(module, "_is_fsdp_managed_module", False))


def disown(module: nn.Module) -> None:
    """For a copy of a module that FSDP holds."""
    vars(module).pop("_is_fsdp_managed_module", None)


def is_wrapped(module: nn.Module) -> bool:
    """Whether the module itself was passed to `fully_shard`."""
    return hasattr(type(module), "_get_fsdp_state")


def hand_over(wrapper: Any, inner: nn.Module) -> None:
    """Makes a module the root in place of a wrapper around it, and forgets the parameters that it no longer has."""
    state, base = wrapper._get_fsdp_state(), type(wrapper).__bases__[0]
    members = {"__deepcopy__": vars(type(wrapper))["__deepcopy__"]}
    inner.__class__ = type(f"FSDP{type(inner).__name__}", (base, type(inner)), members)
    vars(inner).update({name: each for name, each in vars(wrapper).items() if name.startswith("__composable_api")})
    importlib.import_module("torch.distributed._composable_state")._insert_module_state(inner, state)
    inner.register_forward_pre_hook(state._pre_forward, prepend=True, with_kwargs=True)
    inner.register_forward_hook(state._post_forward)
    present = set(inner.modules())
    for owner in (state, *groups_of(state)):
        vars(owner).update({name: (inner,) for name in ("_modules", "modules") if name in vars(owner)})
    for group in (group for module in present for group in own_groups(module)):
        group.fsdp_params = [each for each in group.fsdp_params if each._module_info.module in present]


def own_groups(module: Any) -> list[Any]:
    return groups_of(module._get_fsdp_state()) if is_wrapped(module) else []


def groups_of(state: Any) -> list[Any]:
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def records(model: nn.Module) -> dict[tuple[nn.Module, str], Any]:
    """FSDP's record of each parameter, under every module and name that holds it."""
    every = (record for module in model.modules() for group in own_groups(module) for record in group.fsdp_params)
    return {holder: record for record in every for holder in holders(record)}


def holders(record: Any) -> Iterator[tuple[nn.Module, str]]:
    info = record._module_info
    yield info.module, info.param_name
    yield from zip(info.shared_modules, info.shared_param_names, strict=True)


def tp_spec(record: Any) -> Any:
    """How the parameter was laid out before FSDP, if it was a DTensor."""
    return getattr(record, "_unsharded_dtensor_spec", None) or getattr(record, "_tp_spec", None)


def shard_count(record: Any) -> int:
    return int(getattr(record.mesh_info, "shard_mesh_size", 1))


def reshards_in_one_step(record: Any) -> bool:
    """False if `reshard_after_forward` is a number of ranks, with which FSDP can gather only plain tensors."""
    between = record.post_forward_mesh_info
    return between is None or between.shard_mesh_size == shard_count(record)


def reshard(model: nn.Module) -> None:
    """After a forward without a backward the root stays gathered, and its parameters look unsharded."""
    for module in model.modules():
        if own_groups(module):
            module.reshard()  # type: ignore[operator]


def reshard_around(layer: nn.Module) -> None:
    """Does the same for whichever groups hold a layer's parameters, unless they are in a forward or a backward.

    A layer does not know its root, so this asks every module that has been wrapped.
    """
    inner = set(filter(is_managed, layer.modules()))
    wrapped = importlib.import_module("torch.distributed._composable_state")._module_state_mapping if inner else ()
    for group in [group for module in wrapped for group in own_groups(module) if not group.is_sharded]:
        holds_it = any(module in inner for record in group.fsdp_params for module, _ in holders(record))
        if holds_it and group._training_state.name == "IDLE":
            group.reshard()


def forget_gathered(record: Any) -> None:
    """Makes the next all-gather a first one, for a shard that now travels in another form."""
    vars(record).pop("_unsharded_param", None)
    record.all_gather_outputs = []
    record._init_extensions()


def replace(record: Any, parameter: nn.Parameter) -> None:
    record.sharded_param = parameter
    record._setattr_on_modules(parameter)
    flat = shard(record).view(-1)
    # FSDP does not pad a plain shard whose memory it takes for its own.
    record._sharded_param_data = flat.new_empty(0) if type(flat) is Tensor else flat
    record.reset_sharded_param()
    forget_gathered(record)


def shard(record: Any) -> Tensor:
    local: Tensor = record.sharded_param._local_tensor
    return local


def gathered_shape(record: Any) -> tuple[int, ...]:
    """Under tensor parallelism, that is still a part."""
    return tuple(record._orig_size)


def gathered_buffers(record: Any) -> list[Tensor]:
    """Those that the all-gather fills. There are none before the first."""
    return list(record.all_gather_outputs)


def gather_from(record: Any, stand_in: object) -> None:
    """Has FSDP look for its all-gather hooks on `stand_in`, in place of the shard."""
    vars(record)[STAND_IN] = stand_in
    record.__class__ = _with_stand_in(record.__class__)
    forget_gathered(record)


def gather_from_shard(record: Any) -> None:
    """Undoes `gather_from`."""
    if vars(record).pop(STAND_IN, None) is not None:
        record.__class__ = type(record).__bases__[0]
        forget_gathered(record)


@functools.cache
def _with_stand_in(cls: type) -> type:
    return type(cls.__name__, (cls,), {"_sharded_local_tensor": property(lambda record: vars(record)[STAND_IN])})


def groups_under(root: Any) -> list[Any]:
    return [group for state in root._state_ctx.all_states for group in groups_of(state)]


def is_gathering(group: Any) -> bool:
    return group._all_gather_result is not None


def is_in_forward(root: Any) -> bool:
    """Whether a forward is running, and began at the module that has this state."""
    return root._state_ctx.iter_forward_root is root
