"""Looking inside DTensors, without importing them where nobody else has."""

from typing import Any

from torch import Tensor, nn


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local_part(tensor: Any) -> Tensor:
    part: Tensor = tensor._local_tensor if is_sharded(tensor) else tensor
    return part


def local_weight(module: nn.Module) -> Tensor | None:
    weight = module._parameters.get("weight")
    return None if weight is None else local_part(weight)


def shard_dim(tensor: Any) -> int | None:
    """The dimension that is split over more than one rank."""
    for mesh_dim, placement in enumerate(tensor.placements if is_sharded(tensor) else ()):
        if placement.is_shard() and tensor.device_mesh.size(mesh_dim) > 1:
            return int(placement.dim)
    return None


def sharded_ways(tensor: Any) -> int:
    """How many mesh dimensions split a tensor."""
    return sum(not part.is_replicate() for part in tensor.placements) if is_sharded(tensor) else 0


def placement(tensor: Any) -> str:
    if not is_sharded(tensor):
        return "whole"
    mesh = tensor.device_mesh
    return ", ".join(f"{part!r} over {mesh.size(dim)}" for dim, part in enumerate(tensor.placements))


def mesh_of(model: nn.Module) -> Any:
    """The mesh that a model is already sharded over, or None."""
    parameters: list[Any] = list(model.parameters())
    return next((parameter.device_mesh for parameter in parameters if is_sharded(parameter)), None)
