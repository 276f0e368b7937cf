"""DDP starts by broadcasting all parameters in one flat float buffer. FP8 weights go as codes and scales."""

from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge._torch.modules import own_parameters
from fp8bridge.kernels.scaling import PER_ROW, Scaled
from fp8bridge.patches.ledger import Edit, Patch, with_attributes
from fp8bridge.tensor.collectives import raw_parts
from fp8bridge.tensor.native import Fp8Tensor
from fp8bridge.tensor.wrappers import is_fp8


def _has_defect() -> bool:
    from torch.distributed import utils

    scale = torch.ones(1, 1, dtype=torch.float32, device="cpu")
    codes = scale.to(torch.float8_e4m3fn)
    layer, sent = nn.Module(), list[Tensor]()
    own_parameters(layer)["weight"] = Fp8Tensor(Scaled(codes, scale, PER_ROW))
    no_group: Any = None
    with with_attributes(utils, _sync_params_and_buffers=lambda group, tensors, *rest: sent.extend(tensors)):
        utils._sync_module_states(layer, no_group, 0, 0, ())
    return any(map(is_fp8, sent))


def _edits() -> list[Edit]:
    from torch.distributed import utils

    upstream = utils._sync_params_and_buffers

    def broadcast(process_group: Any, module_states: list[Tensor], *args: Any, **kwargs: Any) -> None:
        parts = [part for state in module_states for part in (raw_parts(state) if is_fp8(state) else [state])]
        upstream(process_group, parts, *args, **kwargs)

    return [Edit(utils, "_sync_params_and_buffers", broadcast)]


PATCH = Patch(
    name="torch-ddp-broadcast",
    module="torch.distributed.utils",
    errors=[
        "Only support reshaping from 2D to 3D or from 3D to 2D",
        "dimensionality of sizes (1) must match dimensionality of strides (2)",
    ],
    has_defect=_has_defect,
    edits=_edits,
)
