"""Accelerate turns the parameters that tensor parallelism leaves whole into DTensors, with a class that
transformers 5 no longer has.
"""

from typing import Any

import torch
from torch import nn

from fp8bridge._torch import fsdp
from fp8bridge.parallel import replicas, tp
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.versions import installed


def _has_defect() -> bool:
    from accelerate import Accelerator

    if (installed("transformers") or "").startswith("4."):
        return False  # by its version, because transformers may be in the middle of importing Accelerate
    return hasattr(Accelerator, "_prepare_tp")


def _edits() -> list[Edit]:
    from accelerate import Accelerator

    upstream = Accelerator._prepare_tp

    def prepare_tp(accelerator: Any, *args: Any) -> Any:
        models = [each for each in args if isinstance(each, nn.Module) and tp.present_mesh(each) is not None]
        if not models:
            return upstream(accelerator, *args)
        for model in (model for model in models if not fsdp.records(model)):
            before = dict(model.named_parameters())
            replicas.replicate(model, tp.present_mesh(model), (), set())
            successors = {before[name]: parameter for name, parameter in model.named_parameters()}
            for optimizer in (each for each in args if isinstance(each, torch.optim.Optimizer)):
                for group in optimizer.param_groups:
                    group["params"] = [successors.get(each, each) for each in group["params"]]
        return args

    return [Edit(Accelerator, "_prepare_tp", prepare_tp)]


PATCH = Patch(
    name="accelerate-tp-replicas",
    module="accelerate",
    errors=["cannot import name 'ReplicateParallel' from 'transformers.integrations.tensor_parallel'"],
    has_defect=_has_defect,
    edits=_edits,
)
