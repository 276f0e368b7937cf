"""FSDP1 copies all weights into one flat float parameter. It has no way to shard scales, so FP8 weights stay whole."""

import functools
from typing import Any

from torch import nn

from fp8bridge._torch.modules import FSDP1_WRAPPED
from fp8bridge.adapters import gather_weight
from fp8bridge.errors import warn
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor.collectives import raw_parts
from fp8bridge.tensor.wrappers import is_fp8


def _edits() -> list[Edit]:
    from torch.distributed.fsdp import _init_utils as upstream

    find_ignored, move, synchronize = (
        upstream._get_ignored_params,
        upstream._move_module_to_device,
        upstream._sync_module_params_and_buffers,
    )

    @functools.cache
    def warn_once() -> None:
        warn(
            "FSDP1 cannot shard weights that are stored in FP8, so each rank keeps them whole. "
            "FSDP2 can: call fp8bridge.prepare(model, mesh=...) in place of FullyShardedDataParallel."
        )

    def with_stored(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        gather_weight.unwrap_all(module)
        if stored := _stored(module):
            warn_once()
        return find_ignored(module, *args, **kwargs) | set(stored)

    def move_stored(module: nn.Module, ignored: Any, buffers: Any, device: Any) -> None:
        move(module, ignored, buffers, device)
        for weight in _stored(module) if device is not None else ():
            if weight.is_cpu and weight.device != device:
                weight.data = weight.to(device)

    def synchronize_stored(module: nn.Module, parameters: list[Any], group: Any) -> None:
        parts: list[Any] = [part for each in _stored(module, own=True) for part in raw_parts(each)]
        synchronize(module, parameters + parts, group)

    return [
        Edit(upstream, "_get_ignored_params", with_stored),
        Edit(upstream, "_move_module_to_device", move_stored),
        Edit(upstream, "_sync_module_params_and_buffers", synchronize_stored),
    ]


def _stored(module: nn.Module, own: bool = False) -> list[nn.Parameter]:
    """`own` leaves out what an inner FSDP wrapper has seen to."""
    return [p for name, p in module.named_parameters() if is_fp8(p) and not (own and FSDP1_WRAPPED in name)]


PATCH = Patch(
    name="torch-fsdp1-stored",
    module="torch.distributed.fsdp",
    errors=[
        "Must flatten tensors with uniform `requires_grad` when `use_orig_params=False`",
        "No error: under FSDP1, FP8 weights turn into floats",
    ],
    edits=_edits,
)
