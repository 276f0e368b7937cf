"""ModelOpt decorates one function with `torch.jit.script`, which torch 2.16 no longer has."""

import importlib

import torch

from fp8bridge.patches.ledger import Edit, Patch

_USER = "modelopt.torch.quantization.tensor_quant"


def _has_defect() -> bool:
    return not hasattr(torch.jit, "script")


def _edits() -> list[Edit]:
    """Imports that module now, so that nothing has to stay changed in torch."""
    vars(torch.jit)["script"] = lambda function: function
    try:
        importlib.import_module(_USER)
    finally:
        del torch.jit.script
    return []


PATCH = Patch(
    name="modelopt-jit-script",
    module="modelopt",
    errors=["module 'torch.jit' has no attribute 'script'"],
    has_defect=_has_defect,
    edits=_edits,
)
