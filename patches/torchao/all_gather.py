"""FP8 all-gather in training leaves a short shard unpadded, fails on an empty one, and sends what gloo refuses."""

import inspect
from typing import Any

import torch
from torch import Tensor

from fp8bridge.kernels.scaling import block_count
from fp8bridge.patches.ledger import Edit, Patch


def _has_defect() -> bool:
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor as Weight

    # Only FSDP's five-argument hook is told the weight's size.
    return len(inspect.signature(Weight.fsdp_pre_all_gather).parameters) == 2


def _edits() -> list[Edit]:
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor as Weight

    upstream_pre, upstream_post = Weight.fsdp_pre_all_gather, Weight.fsdp_post_all_gather

    def send(self: Any, mesh: Any) -> Any:
        (codes,), metadata = upstream_pre(self, mesh)
        return (codes.view(torch.uint8),), (codes.dtype, metadata)

    def pad_and_send(self: Any, mesh: Any, size: torch.Size, stride: Any, module: Any, policy: Any) -> Any:
        missing = block_count(size[0], mesh.size()) - self.shape[0]
        if missing > 0:
            shard, self = self, self.detach()
            self._tensor = torch.nn.functional.pad(shard._tensor, (0, 0, 0, missing))
            self._precomputed_scale = shard._precomputed_scale
        return send(self, mesh)

    def receive(self: Any, outputs: tuple[Tensor], sent: Any, dtype: torch.dtype, *, out: Any = None) -> Any:
        return upstream_post(self, (outputs[0].view(sent[0]),), sent[1], dtype, out=out)

    has_long_hook = torch.__version__ >= "2.6"  # it compares as a version
    return [
        Edit(Weight, "fsdp_pre_all_gather", pad_and_send if has_long_hook else send),
        Edit(Weight, "fsdp_post_all_gather", receive),
    ]


PATCH = Patch(
    name="torchao-all-gather",
    module="torchao",
    errors=[
        "Invalid scalar type",
        "Received data size doesn't match expected size. Is there a distributed collective mismatch in your code?",
        "max(): Expected reduction dim to be specified for input.numel() == 0",
    ],
    has_defect=_has_defect,
    edits=_edits,
)
