"""ModelOpt's 2:4 masks, on whole and on sharded weights, and choosing them by magnitude."""

import glob
import importlib
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge import records
from fp8bridge._torch.modules import own_buffers, own_parameters
from fp8bridge.errors import Error
from fp8bridge.kernels.scaling import block_count
from fp8bridge.parallel import dtensors

GROUP = 4


def upstream(name: str) -> Any:
    package = "modelopt.torch.sparsity"
    return importlib.import_module(
        f"{package}.weight_sparsity.{name}" if find_spec(f"{package}.weight_sparsity") else f"{package}.{name}"
    )


def of(module: nn.Module) -> Tensor | None:
    mask = own_buffers(module).get("_weight_mask")
    return mask if mask is not None and module.is_sparse else None


def raw_weight(module: Any) -> Any:
    """Without the mask and the quantizer. With flat parameters, FSDP1 keeps it outside `_parameters`."""
    weight = own_parameters(module).get("weight")
    return module._get_dm_attribute_manager().get_da_value("weight") if weight is None else weight


def shape_of(module: Any) -> tuple[int, ...]:
    if isinstance(module, nn.Linear):
        return module.out_features, module.in_features
    return module.out_channels, module.in_channels // module.groups, *module.kernel_size


def laid_out_like(mask: Any, weight: Any) -> Tensor:
    """A collective, where the two are sharded differently."""
    layouts = [(each.device_mesh, each.placements) if dtensors.is_sharded(each) else None for each in (mask, weight)]
    return mask if layouts[0] == layouts[1] else dtensors.shard_like(dtensors.whole(mask), weight)


def zero_pruned(module: nn.Module) -> None:
    """Changes no result. It makes no collective, and leaves a weight that is not laid out like its mask."""
    mask = of(module)
    if mask is not None and isinstance(weight := raw_weight(module), nn.Parameter):
        values, keep = dtensors.local_part(weight).data, dtensors.local_part(mask)
        if values.shape == keep.shape:
            values.masked_fill_(~keep.to(values.device), 0)


def pruned_share(module: nn.Module) -> float | None:
    """On this rank."""
    mask = of(module)
    if mask is None or mask.is_meta:
        return None
    local = dtensors.local_part(mask)
    return 1 - int(torch.count_nonzero(local)) / local.numel() if local.numel() else None


def check_layout(name: str, weight: Any) -> None:
    for mesh_dim, dim in dtensors.cuts(weight):
        if dim == 1:
            check_columns(name, weight.shape[1], weight.device_mesh.size(mesh_dim))


def check_columns(name: str, columns: int, ranks: int) -> None:
    if ranks > 1 and block_count(columns, ranks) % GROUP:
        raise Error(
            f"{name} has {columns} inputs, so its shards over {ranks} ranks would cut a group of {GROUP}. "
            "Split it over fewer ranks, or leave it dense."
        )


def fits(module: Any) -> bool:
    """ModelOpt's rule, which is that of sparse tensor cores."""
    if not isinstance(module, (nn.Linear, nn.Conv2d)):
        return False
    rows, columns = shape_of(module)[:2]
    return rows % 8 == 0 and columns % 16 == 0


def mask_for(weight: Tensor) -> Tensor:
    if weight.is_meta:  # a checkpoint will fill it
        return torch.ones_like(weight, dtype=torch.bool)
    mask: Tensor = upstream("magnitude").create_asp_mask(weight, "2:4 sparsity")
    return mask.to(weight.device)  # ModelOpt makes it on the CPU


def prune_for_good(module: nn.Module) -> None:
    """For a weight that is about to be stored, and so needs no mask."""
    if not records.of(module).pruned:
        weight = own_parameters(module)["weight"]
        mask = dtensors.through_whole(weight, mask_for)
        dtensors.local_part(weight).data.masked_fill_(~dtensors.local_part(mask), 0)
        records.update(module, pruned=True)


def choose_masks(model: nn.Module, names: list[str]) -> None:
    """Without ModelOpt's search, which would zero the pruned weights while calibration can still be refused."""
    from modelopt.torch.opt import apply_mode

    if not names:
        raise Error(
            "No layer can be pruned: 2:4 needs outputs in multiples of 8, and inputs in multiples of 16. "
            "Leave sparsity unset."
        )
    upstream("mode")  # importing it registers the mode
    rules: dict[str, Any] = {"*": None} | {glob.escape(name): {} for name in names}
    try:
        apply_mode(model, [("sparse_magnitude", {"nn.Linear": rules, "nn.Conv2d": rules})])
    except AssertionError as error:
        raise Error(f"ModelOpt refuses to prune this model: {error}") from error
    for module in map(model.get_submodule, names):
        if not raw_weight(module).is_meta:
            module.set_mask(dtensors.through_whole(raw_weight(module), mask_for))  # type: ignore[operator]
