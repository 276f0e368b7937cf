"""A 2:4 mask stays whole on every rank, goes stale in a cache, and does not fit FSDP1's flat shard.

Here it is sharded like its weight, and gathered for as long as that is.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge import records
from fp8bridge._torch import autograd
from fp8bridge._torch.modules import own_buffers
from fp8bridge.parallel import dtensors
from fp8bridge.patches.ledger import Edit, Patch


def _has_defect() -> bool:
    from fp8bridge.adapters.modelopt import masks

    return "register_parameter" not in vars(masks.upstream("module").SparseModule)


def _edits() -> list[Edit]:
    from fp8bridge.adapters.modelopt import masks

    sparse = masks.upstream("module").SparseModule
    upstream_set = sparse.set_mask

    def masked(module: Any, weight: Tensor) -> Tensor:
        mask = masks.of(module)
        if mask is None or _is_flat_shard(weight):
            return weight
        gathered = records.of(module).gathered_mask
        keep = dtensors.local_part(masks.laid_out_like(mask, weight) if gathered is None else gathered)
        out = dtensors.on_local(weight, lambda local: local * keep.to(local.device))
        if hasattr(weight, "main_grad"):  # Megatron accumulates there
            out.main_grad = weight.main_grad  # type: ignore[attr-defined]
        return out

    def register_parameter(module: Any, name: str, parameter: Any) -> None:
        """Whoever shards or gathers a weight sets it here, on all ranks at once."""
        mask = own_buffers(module).get("_weight_mask") if name == "weight" and parameter is not None else None
        if mask is not None:
            records.update(module, gathered_mask=None)
        if mask is not None and _mesh_dims(parameter) > _mesh_dims(mask):
            own_buffers(module)["_weight_mask"] = masks.laid_out_like(mask, parameter)
        elif mask is not None and _mesh_dims(parameter) < _mesh_dims(mask) and not autograd.in_backward():
            records.update(module, gathered_mask=masks.laid_out_like(mask, parameter))
        nn.Module.register_parameter(module, name, parameter)

    def modify(module: Any, *args: Any, **kwargs: Any) -> None:
        choice = module.get_hparam("is_sparse")
        if -1 in choice.choices and module._weight_mask is None:
            weight = masks.raw_weight(module)
            if _is_flat_shard(weight):
                module._weight_mask = torch.ones(masks.shape_of(module), dtype=torch.bool, device=weight.device)
            else:
                module._weight_mask = torch.ones_like(weight, dtype=torch.bool)
            choice.active = -1

    def set_mask(module: Any, value: Any) -> None:
        records.update(module, gathered_mask=None)
        like = module._weight_mask if dtensors.is_sharded(module._weight_mask) else masks.raw_weight(module)
        if value is not None and dtensors.is_sharded(like) and (value.shape, value.dtype) == (like.shape, torch.bool):
            module._weight_mask = masks.laid_out_like(value, like).to(like.device_mesh.device_type, copy=True)
        else:
            upstream_set(module, value)

    def save(module: Any, *args: Any, **kwargs: Any) -> None:
        masks.zero_pruned(module)  # whoever reads the weights from the file may know nothing of masks
        nn.Module._save_to_state_dict(module, *args, **kwargs)

    def load(module: Any, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        records.update(module, gathered_mask=None)
        mask, key = own_buffers(module).get("_weight_mask"), f"{prefix}_weight_mask"
        if mask is not None and key in state and state[key].shape == mask.shape:
            state[key] = masks.laid_out_like(state[key], mask)
        nn.Module._load_from_state_dict(module, state, prefix, *args, **kwargs)

    methods = {"_get_weight": staticmethod(masked), "_save_to_state_dict": save, "_load_from_state_dict": load}
    methods |= {"register_parameter": register_parameter, "modify": modify, "set_mask": set_mask}
    return [Edit(sparse, name, method) for name, method in methods.items()]


def _is_flat_shard(weight: Tensor) -> bool:
    """What FSDP1 leaves on a module between forwards: a flat piece, or a view of memory that it has freed."""
    if weight.dim() == 1 or torch.compiler.is_compiling():
        return weight.dim() == 1
    return type(weight) is Tensor and not weight.is_meta and weight.untyped_storage().nbytes() == 0


def _mesh_dims(tensor: Any) -> int:
    return int(tensor.device_mesh.ndim) if dtensors.is_sharded(tensor) else 0


PATCH = Patch(
    name="modelopt-sharded-masks",
    module="modelopt.torch.sparsity",
    errors=["The size of tensor a (…) must match the size of tensor b (…) at non-singleton dimension 1"],
    has_defect=_has_defect,
    edits=_edits,
)
