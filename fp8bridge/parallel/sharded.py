"""The linear of tensor parallelism: DTensors in and out, and a backend's own matmul on the local shards."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from fp8bridge._torch import fsdp
from fp8bridge.errors import Error
from fp8bridge.parallel import dtensors, zero
from fp8bridge.parallel.dtensors import Peers
from fp8bridge.tensor.splits import Split

Multiply = Callable[[Tensor, Tensor, Tensor | None, Split | None], Tensor]
"""Takes the local input, weight and bias, and how the weight is split."""


def linear(multiply: Multiply, x: Any, weight: Any, bias: Any) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if not dtensors.is_sharded(x):
        raise Error(
            "An FP8 layer with a sharded weight got a plain input. Under FSDP, call the model through its root; "
            "under tensor parallelism, call the layer itself, not its forward."
        )
    mesh, split, last = weight.device_mesh, dtensors.split_of(weight), x.dim() - 1
    axis = None if split is None else cast(Peers, split.peers).dim

    def placed(along_split: Any) -> list[Any]:
        return [along_split if split and dim == axis else Replicate() for dim in range(mesh.ndim)]

    by_inputs = split is not None and split.dim == 1
    wanted = placed(Shard(last) if by_inputs else Replicate())
    # By outputs, each rank computes one term of the input's gradient. By inputs, one term of the result.
    local_x = _placed(x, wanted).to_local(grad_placements=wanted if by_inputs else placed(Partial()))
    local_bias = None if bias is None or by_inputs else _placed(bias, placed(Shard(0))).to_local()
    local = multiply(local_x, weight.to_local(), local_bias, split)

    sizes = {}
    if split is not None and not by_inputs and split.size % mesh.size(axis):
        whole = torch.empty((*local.shape[:-1], split.size), device="meta")
        sizes = {"shape": whole.shape, "stride": whole.stride()}
    out = DTensor.from_local(local, mesh, placed(Partial() if by_inputs else Shard(last)), run_check=False, **sizes)  # type: ignore[arg-type]
    if split is None and all(not part.is_partial() and not part.is_shard(last) for part in x.placements):
        out = _placed(out, x.placements)  # a sequence-parallel input gives a sequence-parallel result
    return out + bias.to(out.dtype) if by_inputs and bias is not None else out


def keeps_cast_weight(module: nn.Module, weight: Tensor) -> bool:
    """For the backward. FSDP and ZeRO-3 free the gathered weight after the forward, and a copy would undo that."""
    return not (fsdp.is_managed(module) or zero.is_managed(weight))


def _placed(tensor: Any, placements: Any) -> Any:
    return tensor if tuple(tensor.placements) == tuple(placements) else tensor.redistribute(placements=placements)
