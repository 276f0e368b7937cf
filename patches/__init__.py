"""Repairs to upstream packages: one file per defect, grouped by package."""

import warnings

from fp8bridge.errors import Fp8Warning
from fp8bridge.patches import ledger
from fp8bridge.patches.torchao import fsdp_hooks, tensor_ops, zero_amax

REGISTRY = (tensor_ops.PATCH, fsdp_hooks.PATCH, zero_amax.PATCH)


def apply(package: str) -> None:
    for patch in REGISTRY:
        if patch.package == package:
            try:
                ledger.apply(patch)
            except (AttributeError, ImportError) as error:
                message = f"Patch {patch.name} does not fit the installed {package}, and stays off: {error}"
                warnings.warn(message, Fp8Warning, stacklevel=2)
