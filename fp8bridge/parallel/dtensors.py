"""Looking inside DTensors, without importing them where nobody else has."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fp8bridge._torch.dtensor import all_reduce, local_shard, with_local_shard
from fp8bridge._torch.modules import own_parameters
from fp8bridge.errors import Error
from fp8bridge.kernels.scaling import block_count
from fp8bridge.tensor.splits import Split


class Peers(NamedTuple):
    """The ranks along one dimension of a mesh."""

    mesh: Any
    dim: int

    def maximum(self, amax: Tensor) -> Tensor:
        # No backend promises that a maximum keeps NaN.
        sent = amax.nan_to_num(math.inf, math.inf).to(self.mesh.device_type)
        return all_reduce(sent, "max", self.mesh, self.dim).to(amax.device)

    def maximum_of_bits(self, bits: Tensor) -> None:
        """In place, for amaxes on the mesh's device that are read as int32."""
        dist.all_reduce(bits, dist.ReduceOp.MAX, self.mesh.get_group(self.dim))


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "device_mesh")


def local_part(tensor: Any) -> Tensor:
    part: Tensor = local_shard(tensor) if is_sharded(tensor) else tensor
    return part


def local_weight(module: nn.Module, name: str = "weight") -> Tensor | None:
    weight = own_parameters(module).get(name)
    return None if weight is None else local_part(weight)


def whole(tensor: Any) -> Tensor:
    """A collective, for a DTensor. It is made on the mesh's device, to which an offloaded shard moves first."""
    if not is_sharded(tensor):
        return local_part(tensor).detach()
    gathered: Tensor = (tensor if tensor.is_meta else tensor.to(tensor.device_mesh.device_type)).detach().full_tensor()
    return gathered.to(tensor.device)


def cuts(tensor: Any) -> list[tuple[int, int]]:
    """Each mesh dimension that splits a tensor, with the dimension that it splits, in the order of cutting."""
    placements = enumerate(tensor.placements if is_sharded(tensor) else ())
    # FSDP cuts what tensor parallelism has left, though it comes first in the mesh. It marks that as strided.
    ordered = sorted((_is_strided(part), dim, part) for dim, part in placements if hasattr(part, "dim"))
    return [(dim, part.dim % tensor.ndim) for _, dim, part in ordered if tensor.device_mesh.size(dim) > 1]


def box(tensor: Any) -> list[range]:
    """The indices that this rank holds, along each dimension."""
    spans = [range(size) for size in tensor.shape]
    for mesh_dim, dim in cuts(tensor):
        step = block_count(len(spans[dim]), tensor.device_mesh.size(mesh_dim))
        start = step * tensor.device_mesh.get_coordinate()[mesh_dim]
        spans[dim] = spans[dim][start : start + step]
    return spans


def grain(tensor: Any, dim: int) -> int:
    """What the start of every shard along a dimension is a multiple of. Zero, if it is not split."""
    size, steps = tensor.shape[dim], []
    for mesh_dim in (mesh_dim for mesh_dim, cut in cuts(tensor) if cut == dim):
        steps.append(block_count(size, tensor.device_mesh.size(mesh_dim)))
        size = len(range(size)[steps[-1] * tensor.device_mesh.get_coordinate()[mesh_dim] :][: steps[-1]])
    return math.gcd(*steps)


def shard_like(values: Tensor, like: Any) -> Tensor:
    """This rank's part of `values`, laid out as `like` is. It makes no collective."""
    if not is_sharded(like):
        return values
    mesh = like.device_mesh
    for mesh_dim, dim in cuts(like):
        # By chunk, which gives the FP8 shards of all ranks one block.
        parts = values.chunk(mesh.size(mesh_dim), dim)
        index = mesh.get_coordinate()[mesh_dim]
        values = parts[index] if index < len(parts) else parts[0].narrow(dim, 0, 0)
    return with_local(like, values.clone())


def with_local(like: Any, local: Tensor) -> Tensor:
    return with_local_shard(like, local) if is_sharded(like) else local


def on_local(tensor: Any, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Differentiable, and keeps the shape. The ops of torch 2.8 lose the order of two cuts along one dimension."""
    if not is_sharded(tensor):
        return change(tensor)
    sizes = {"shape": tensor.shape, "stride": torch.empty(tensor.shape, device="meta").stride()}
    out: Tensor = type(tensor).from_local(change(tensor.to_local()), tensor.device_mesh, tensor.placements, **sizes)
    return out


def settled(tensor: Any) -> Tensor:
    """With any pending sum made, which is a collective."""
    if not is_sharded(tensor) or not any(part.is_partial() for part in tensor.placements):
        return cast(Tensor, tensor)
    from torch.distributed.tensor import Replicate

    out: Tensor = tensor.redistribute(placements=[Replicate() if p.is_partial() else p for p in tensor.placements])
    return out


def empty_beside(like: Any, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An optimizer's state for `like`: sharded along the dimensions that the two have in common."""
    if not is_sharded(like) or len(shape) != like.dim():
        return torch.empty(shape, dtype=dtype, device="cpu")
    if tuple(shape) == like.shape:
        local = local_part(like)
        return with_local(like, torch.empty(local.shape, dtype=dtype, device=local.device))
    from torch.distributed.tensor import Replicate, empty

    kept = [p if hasattr(p, "dim") and shape[p.dim] == like.shape[p.dim] else Replicate() for p in like.placements]
    return empty(shape, dtype=dtype, device_mesh=like.device_mesh, placements=kept)


def empty_over(mesh: Any, dims: dict[str, int | None], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Split along `dims`, by the names of mesh dimensions. A mesh with other names splits it along its first."""
    from torch.distributed.tensor import Replicate, Shard, empty

    names = tuple(name for name in mesh.mesh_dim_names or () if name in dims)
    mesh = mesh[names] if names else mesh
    split = [dims[name] for name in names] or [next((dim for dim in dims.values() if dim is not None), None)]
    placements = [Replicate() if dim is None else Shard(dim) for dim in split + [None] * (mesh.ndim - len(split))]
    return empty(shape, dtype=dtype, device_mesh=mesh, placements=placements)


def through_whole(tensor: Any, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Gives a sharded tensor exactly what one process would compute, at the price of holding it whole for a moment."""
    return shard_like(change(whole(tensor)), tensor)


def split_of(weight: Any) -> Split | None:
    """How tensor parallelism divides a weight, as a forward sees it."""
    if not is_sharded(weight):
        return None
    mesh, split = weight.device_mesh, None
    for mesh_dim, part in enumerate(weight.placements):
        if not part.is_replicate() and mesh.size(mesh_dim) > 1:
            if split is not None or _is_strided(part):
                raise Error(
                    f"An FP8 layer ran with its weight placed as {weight.placements}. Split it along one dimension, "
                    "by ColwiseParallel or RowwiseParallel, and under FSDP call the model through its root."
                )
            dim = part.dim % 2
            step = block_count(weight.shape[dim], mesh.size(mesh_dim))
            split = Split(dim, step * mesh.get_local_rank(mesh_dim), step, weight.shape[dim], Peers(mesh, mesh_dim))
    return split


def whole_activation(x: Tensor, width: int, split: Split | None) -> Tensor:
    """A layer's input or output with all `width` of its features, whether it comes as a DTensor or as a plain shard."""
    if is_sharded(x) or split is None or x.shape[-1] == width:
        return whole(x)
    from torch.distributed.tensor import DTensor, Replicate, Shard

    peers, full = cast(Peers, split.peers), torch.empty((*x.shape[:-1], width), device="meta")
    placements = [Shard(x.dim() - 1) if dim == peers.dim else Replicate() for dim in range(peers.mesh.ndim)]
    return whole(DTensor.from_local(x, peers.mesh, placements, shape=full.shape, stride=full.stride()))


def placed_like(values: Tensor, like: Any) -> Tensor:
    """Whole values as an activation that is placed as `like` is, but with no sum left to make."""
    from torch.distributed.tensor import DTensor, Replicate

    replicated = DTensor.from_local(values, like.device_mesh, [Replicate()] * like.device_mesh.ndim)
    return replicated.redistribute(placements=[Replicate() if each.is_partial() else each for each in like.placements])


def is_interleaved(tensor: Any) -> bool:
    """Whether a rank holds several separate runs, as of a packed gate and up projection."""
    return is_sharded(tensor) and _is_strided(tensor.placements[-1])


def placement(tensor: Any) -> str:
    if not is_sharded(tensor):
        return "whole"
    parts = (f"Shard(dim={part.dim})" if _is_strided(part) else repr(part) for part in tensor.placements)
    return ", ".join(f"{part} over {tensor.device_mesh.size(dim)}" for dim, part in enumerate(parts))


def mesh_of(model: nn.Module) -> Any:
    """The widest mesh that a model is already sharded over, or None."""
    parameters: list[Any] = list(model.parameters())
    meshes = (parameter.device_mesh for parameter in parameters if is_sharded(parameter))
    return max(meshes, key=lambda mesh: mesh.size(), default=None)


def _is_strided(part: object) -> bool:
    return hasattr(part, "split_factor")
