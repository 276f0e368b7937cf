"""When FSDP2 moves a tensor subclass to its device, it makes a new parameter of it, which requires a gradient."""

import importlib
import sys
from typing import Any

import torch

from fp8bridge._torch import fsdp
from fp8bridge.kernels.scaling import PER_ROW, Scaled
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor.native import Fp8Tensor

_MOVE = "_move_states_to_device"


def _upstream() -> Any:
    return getattr(importlib.import_module(f"{fsdp.PACKAGE}._fsdp_init"), _MOVE)


def _has_defect() -> bool:
    with torch.inference_mode(False):
        scale = torch.ones(1, 1, dtype=torch.float32, device="cpu")
        codes = scale.to(torch.float8_e4m3fn)
        weight = torch.nn.Parameter(Fp8Tensor(Scaled(codes, scale, PER_ROW)), requires_grad=False)
        _upstream()([weight], [], torch.device("meta"))
    return weight.requires_grad


def _edits() -> list[Edit]:
    upstream = _upstream()

    def move(parameters: list[Any], buffers: list[Any], *args: Any, **kwargs: Any) -> None:
        frozen = [each for each in (*parameters, *buffers) if not each.requires_grad]
        upstream(parameters, buffers, *args, **kwargs)
        for each in frozen:
            each.requires_grad_(False)

    users = [module for name, module in list(sys.modules.items()) if name.startswith("torch.distributed.")]
    return [Edit(module, _MOVE, move) for module in users if vars(module).get(_MOVE) is upstream]


PATCH = Patch(
    name="torch-fsdp-move",
    module=fsdp.PACKAGE,
    errors=["No error: FSDP2 unfreezes the FP8 weights that it moves from the CPU, and the first backward is refused"],
    has_defect=_has_defect,
    edits=_edits,
)
