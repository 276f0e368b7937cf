"""Under tensor parallelism a quantizer scales each shard by itself, or cannot take a DTensor at all."""

from typing import Any

from torch import Tensor

from fp8bridge.parallel import dtensors
from fp8bridge.parallel.dtensors import Peers
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor.splits import Split


def _edits() -> list[Edit]:
    from modelopt.torch.quantization.nn import TensorQuantizer

    from fp8bridge.adapters.modelopt.quantizers import SPLITS, has_static_blocks, rounded_in_blocks

    upstream_forward, upstream_amax = TensorQuantizer.forward, TensorQuantizer._get_amax

    def forward(quantizer: Any, x: Any) -> Any:
        if not dtensors.is_sharded(x):
            return on_shard(quantizer, x)
        if (
            not quantizer.is_enabled
            and quantizer.pre_quant_scale is None
            and not getattr(quantizer, "rotate_is_enabled", 0)
        ):
            return x
        known, SPLITS[quantizer] = SPLITS.get(quantizer, []), _splits(x)
        try:
            return dtensors.on_local(x, lambda local: on_shard(quantizer, local))
        finally:
            SPLITS[quantizer] = known

    def on_shard(quantizer: Any, x: Any) -> Any:
        splits = SPLITS.get(quantizer)
        if splits and x.dim() == 2 and quantizer.is_enabled and quantizer._if_quant and has_static_blocks(quantizer):
            return rounded_in_blocks(quantizer, x, splits[0])
        return upstream_forward(quantizer, x)

    def amax_of(quantizer: Any, x: Tensor) -> Any:
        amax = upstream_amax(quantizer, x)
        for split in SPLITS.get(quantizer, ()):
            varies = amax.dim() == x.dim() and amax.shape[split.dim] > 1
            if varies and amax.shape[split.dim] == split.size:
                amax = amax.narrow(split.dim, split.start, x.shape[split.dim])
            elif not hasattr(quantizer, "_amax") and not _keeps(quantizer, split.dim, x.dim()):
                amax = split.peers.maximum(amax.float()).to(amax.dtype)
        return amax

    return [Edit(TensorQuantizer, "forward", forward), Edit(TensorQuantizer, "_get_amax", amax_of)]


def _splits(x: Any) -> list[Split]:
    box = dtensors.box(x)
    return [
        Split(dim, box[dim].start, dtensors.grain(x, dim), x.shape[dim], Peers(x.device_mesh, axis))
        for axis, dim in dtensors.cuts(x)
    ]


def _keeps(quantizer: Any, dim: int, dims: int) -> bool:
    """Whether scales change along a dimension, so that ranks share none."""
    axes = quantizer.axis if isinstance(quantizer.axis, (tuple, list)) else [quantizer.axis]
    return bool(quantizer.block_sizes) or any(axis is not None and axis % dims == dim % dims for axis in axes)


PATCH = Patch(
    name="modelopt-sharded-amax",
    module="modelopt.torch.quantization",
    errors=["No error: under tensor parallelism, dynamic scales differ from those of one process"],
    edits=_edits,
)
