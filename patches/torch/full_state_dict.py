"""`set_model_state_dict` with a full state dict broadcasts FP8 weights into float buffers, and assigns floats to FP8
weights that are on the meta device.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fp8bridge._torch.dtensor import device_types
from fp8bridge.parallel import dtensors
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor.native import Fp8Tensor
from fp8bridge.tensor.wrappers import as_floats, is_fp8, repack, unpack
from fp8bridge.tensor.writes import quantize_like

_FORMS = "fp8bridge: the FP8 weights that follow"
State = dict[str, Any]


def _edits() -> list[Edit]:
    from torch.distributed import _state_dict_utils as utils
    from torch.distributed.checkpoint import state_dict as loading

    upstream_broadcast, upstream_tensors = loading._broadcast_state_dict, utils._broadcast_tensors  # type: ignore[attr-defined]
    upstream_distribute = loading._distribute_state_dict  # type: ignore[attr-defined]

    def broadcast(full: State, local: State, device: Any, pg: Any = None, **options: Any) -> None:
        """The forms ride in upstream's own first message, so a state dict without FP8 needs no further collective."""
        stored = {key: each for key, each in full.items() if is_fp8(each) and dist.get_rank() == 0}
        forms = {key: torch.empty_like(each.detach(), device="meta") for key, each in stored.items()}
        rest = {key: each for key, each in full.items() if key not in stored}
        targets, local[_FORMS] = dict(local), {}
        upstream_broadcast(rest | {_FORMS: forms} if forms else rest, local, device, pg, **options)
        usable = device_types(pg or dist.group.WORLD)
        wire = device if device.type in usable else usable[0]
        for key, form in local.pop(_FORMS, {}).items():
            whole = stored[key].detach().to(wire) if key in stored else torch.empty_like(form, device=wire)
            dist.broadcast(whole, 0, pg)
            if key in targets:
                part = _fitted(whole.to(device), targets[key])
                local[key] = part.cpu() if options.get("cpu_offload") else part

    def broadcast_tensors(full: State, local: State, keys: list[str], *args: Any, **kwargs: Any) -> None:
        targets = {key: local[key] for key in keys if _is_wrapped(local.get(key))}
        local.update({key: torch.empty(0) for key in targets})  # upstream puts the whole in place of a plain tensor
        upstream_tensors(full, local, keys, *args, **kwargs)
        local.update({key: _fitted(local[key], target) for key, target in targets.items()})

    def distribute(full: State, local: State, device: Any, *args: Any, **kwargs: Any) -> None:
        ours = {key for key, each in full.items() if key in local and (is_fp8(each) or _is_wrapped(local[key]))}
        ours = {key for key in ours if not dtensors.is_sharded(full[key])}
        local.update({key: _fitted(full[key].detach().to(device), local[key]) for key in ours})
        upstream_distribute({k: each for k, each in full.items() if k not in ours}, local, device, *args, **kwargs)

    return [
        Edit(loading, "_broadcast_state_dict", broadcast),
        Edit(utils, "_broadcast_tensors", broadcast_tensors),
        Edit(loading, "_distribute_state_dict", distribute),
    ]


def _is_wrapped(target: Any) -> bool:
    """Stored in FP8, or in torchao's wrapper for the FP8 all-gather."""
    return is_fp8(local := dtensors.local_part(target)) or hasattr(local, "fsdp_pre_all_gather")


def _fitted(whole: Tensor, target: Any) -> Tensor:
    """This rank's part of a whole tensor, in the class that the model has it in."""
    local = dtensors.local_part(target).detach()
    if whole.shape != target.shape:
        return whole  # load_state_dict names the mismatch
    if is_fp8(local):
        own = repack(unpack(whole), local, shape=whole.shape) if is_fp8(whole) else quantize_like(whole, local)
        if type(own) is Fp8Tensor and type(whole) is Fp8Tensor:
            own.recipe = own.recipe.following(whole.recipe)
        return dtensors.shard_like(own, target)
    part = dtensors.shard_like(as_floats(whole), target)
    if not _is_wrapped(target):
        return part
    return dtensors.with_local(target, torch.empty_like(local, device=part.device).copy_(dtensors.local_part(part)))


PATCH = Patch(
    name="torch-full-state-dict",
    module="torch.distributed.checkpoint.state_dict",
    errors=[
        "No error: with broadcast_from_rank0 and FP8 weights in the state dict, the ranks hang or abort",
        "No error: after set_model_state_dict, FP8 weights that were on the meta device are floats",
    ],
    edits=_edits,
)
