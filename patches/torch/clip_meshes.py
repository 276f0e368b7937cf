"""`clip_grad_norm_` takes DTensors of one mesh only, and under expert parallelism the experts have one of their own.
Parameters that stay whole beside FSDP, such as fp32 routers in a bf16 model, have none.
"""

import collections
import importlib
from typing import Any

import torch
from torch import Tensor

from fp8bridge.parallel import dtensors
from fp8bridge.parallel.fsdp import late_parameters
from fp8bridge.patches.ledger import Edit, Patch

_MODULE = "torch.nn.utils.clip_grad"


def _by_mesh(tensors: list[Any]) -> list[list[Tensor]]:
    """Returns one group, unless there are several meshes, or tensors that we keep whole beside one."""
    groups = collections.defaultdict(list)
    for each in tensors:
        groups[getattr(each, "device_mesh", None)].append(each)
    is_mixed = len(groups.keys() - {None}) > 1 or any(map(late_parameters.is_averaged, groups.get(None, ())))
    return list(groups.values()) if is_mixed else [tensors]


def _edits() -> list[Edit]:
    upstream = importlib.import_module(_MODULE)
    measure, clip = upstream._get_total_norm, upstream._clip_grads_with_norm_

    def total_norm(
        tensors: Any, norm_type: float = 2.0, error_if_nonfinite: bool = False, foreach: bool | None = None
    ) -> Any:
        tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        if len(groups := _by_mesh(tensors)) > 1:
            tensors = [dtensors.whole(measure(group, norm_type, False, foreach)) for group in groups]
        return measure(tensors, norm_type, error_if_nonfinite, foreach)

    def clip_each(parameters: Any, max_norm: float, total_norm: Tensor, foreach: bool | None = None) -> None:
        for group in _by_mesh([parameters] if isinstance(parameters, Tensor) else list(parameters)):
            clip(group, max_norm, total_norm, foreach)

    return [Edit(upstream, "_get_total_norm", total_norm), Edit(upstream, "_clip_grads_with_norm_", clip_each)]


PATCH = Patch(
    name="torch-clip-meshes",
    module="torch",
    errors=[
        "All operands in aten.stack.default must have the same mesh",
        "aten.stack.default… got mixed torch.Tensor and DTensor",
    ],
    has_defect=lambda: hasattr(torch.nn.utils, "get_total_norm"),  # before that, the function had no parts to mend
    edits=_edits,
)
