"""An amax on the CPU cannot go through NCCL. ModelOpt warns, and leaves each rank its own."""

from typing import Any

import torch
import torch.distributed as dist

from fp8bridge._torch.dtensor import device_types
from fp8bridge.patches.ledger import Edit, Patch


def _has_defect() -> bool:
    from modelopt.torch.quantization.nn.modules import tensor_quantizer

    return not hasattr(tensor_quantizer, "_collective_device")


def _edits() -> list[Edit]:
    from modelopt.torch.quantization.nn import TensorQuantizer

    def synchronize(quantizer: Any, ranks: Any) -> None:
        amax = getattr(quantizer, "_amax", None)
        if ranks.is_initialized() and amax is not None:
            group: Any = ranks.group or dist.group.WORLD
            devices = device_types(group)
            sent = amax if amax.device.type in devices else amax.to(torch.device(devices[0]))
            dist.all_reduce(sent, dist.ReduceOp.MAX, ranks.group)
            amax.copy_(sent)

    return [Edit(TensorQuantizer, "sync_amax_across_distributed_group", synchronize)]


PATCH = Patch(
    name="modelopt-amax-sync",
    module="modelopt.torch.quantization",
    errors=["Failed to synchronize amax: No backend type associated with device type cpu"],
    has_defect=_has_defect,
    edits=_edits,
)
