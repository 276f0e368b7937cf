"""`async_save` stages a tensor subclass in a plain tensor: uninitialised memory, or on older torch its float values."""

import importlib
from importlib.util import find_spec
from typing import Any

import torch

from fp8bridge._torch.pytree import tree_map
from fp8bridge.parallel import dtensors
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor import serialization
from fp8bridge.tensor.wrappers import is_fp8, reads_fp8

_PACKAGE = "torch.distributed.checkpoint"


def _edits() -> list[Edit]:
    users = (importlib.import_module(f"{_PACKAGE}.{name}") for name in ("staging", "state_dict_saver"))
    edits = [_with_fp8_buffers(module) for module in users if hasattr(module, "_create_cpu_state_dict")]
    if find_spec(f"{_PACKAGE}._state_dict_stager"):
        edits.append(_with_wrappers(importlib.import_module(f"{_PACKAGE}._state_dict_stager").StateDictStager))
    return edits


def _with_wrappers(stager_class: Any) -> Edit:
    upstream = stager_class._offload_tensor

    def offload(stager: Any, tensor: Any, memo: dict[int, Any], *args: Any, **kwargs: Any) -> Any:
        if not (reads_fp8(tensor) or hasattr(tensor, "fsdp_pre_all_gather")):
            return upstream(stager, tensor, memo, *args, **kwargs)
        non_blocking = kwargs.get("non_blocking", args[0] if args else False)
        state = stager.deepcopy_with_tensor_offload(serialization.state_of(tensor), memo, non_blocking=non_blocking)
        return serialization.with_state(tensor, state, torch.device("cpu"))

    return Edit(stager_class, "_offload_tensor", offload)


def _with_fp8_buffers(module: Any) -> Edit:
    upstream = module._create_cpu_state_dict

    def create(state: Any, pin_memory: bool = False, share_memory: bool = False) -> Any:
        def buffer_for(value: Any) -> Any:
            if not is_fp8(local := dtensors.local_part(value)):
                return upstream(value, pin_memory, share_memory)
            buffer = torch.empty_like(local, device="cpu")
            buffer = buffer.share_memory_() if share_memory else buffer.pin_memory() if pin_memory else buffer
            return dtensors.with_local(value, buffer)

        return tree_map(buffer_for, state)

    return Edit(module, "_create_cpu_state_dict", create)


PATCH = Patch(
    name="torch-async-save",
    module=_PACKAGE,
    errors=["No error: dcp.async_save writes uninitialised memory, or floats, in place of FP8 weights"],
    edits=_edits,
)
