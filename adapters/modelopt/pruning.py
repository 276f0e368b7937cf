"""Choosing 2:4 masks by magnitude, for `prepare`."""

import glob
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge.adapters.modelopt import masks
from fp8bridge.errors import Error
from fp8bridge.parallel import dtensors


def fits(module: Any) -> bool:
    """ModelOpt's rule, which is that of sparse tensor cores."""
    if not isinstance(module, (nn.Linear, nn.Conv2d)):
        return False
    rows, columns = masks.shape_of(module)[:2]
    return rows % 8 == 0 and columns % 16 == 0


def mask_for(weight: Tensor) -> Tensor:
    if weight.is_meta:  # a checkpoint will fill it
        return torch.ones_like(weight, dtype=torch.bool)
    mask: Tensor = masks.upstream("magnitude").create_asp_mask(weight, "2:4 sparsity")
    return mask


def choose_masks(model: nn.Module, names: list[str]) -> None:
    """Without ModelOpt's search, which would zero the pruned weights while calibration can still be refused."""
    from modelopt.torch.opt import apply_mode

    if not names:
        raise Error(
            "No layer can be pruned: 2:4 needs outputs in multiples of 8, and inputs in multiples of 16. "
            "Leave sparsity unset."
        )
    masks.upstream("mode")  # importing it registers the mode
    rules: dict[str, Any] = {"*": None} | {glob.escape(name): {} for name in names}
    try:
        apply_mode(model, [("sparse_magnitude", {"nn.Linear": rules, "nn.Conv2d": rules})])
    except AssertionError as error:
        raise Error(f"ModelOpt refuses to prune this model: {error}") from error
    for module in map(model.get_submodule, names):
        if not masks.raw_weight(module).is_meta:
            module.set_mask(dtensors.through_whole(masks.raw_weight(module), mask_for))  # type: ignore[operator]
