"""The only code that reaches into FSDP2's own records of a model. The regression matrix holds it to each torch."""

from collections.abc import Iterator
from typing import Any

from torch import nn


def is_wrapped(module: nn.Module) -> bool:
    """Whether the module itself was passed to `fully_shard`."""
    return hasattr(type(module), "_get_fsdp_state")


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


def forget_gathered(record: Any) -> None:
    """Makes the next all-gather a first one, for a shard that now travels in another form."""
    vars(record).pop("_unsharded_param", None)
    record.all_gather_outputs = []
    record._init_extensions()


def replace(record: Any, parameter: nn.Parameter) -> None:
    record.sharded_param = parameter
    record._setattr_on_modules(parameter)
    record._sharded_param_data = parameter._local_tensor.view(-1)  # type: ignore[attr-defined]
    record.reset_sharded_param()
    forget_gathered(record)
