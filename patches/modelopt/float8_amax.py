"""`reduce_amax` calls `torch.max`, which has no FP8 kernel."""

import types
from typing import Any

import torch

from fp8bridge.patches.ledger import Edit, Patch


def _has_defect() -> bool:
    from modelopt.torch.quantization.utils import reduce_amax

    codes = torch.ones(2, 2, device="cpu").to(torch.float8_e4m3fn)
    try:
        return any(bool((reduce_amax(codes, axis).float() != 1).any()) for axis in (None, 0))
    except RuntimeError:
        return True


def _edits() -> list[Edit]:
    from modelopt.torch.quantization import utils

    class Widening(types.ModuleType):
        """torch as that file sees it. The function itself is public, and others may hold it already."""

        def __getattr__(self, name: str) -> Any:
            found = getattr(torch, name)
            if name not in ("max", "min", "amax", "amin"):
                return found
            return lambda x, *args, **kwargs: found(_widened(x), *args, **kwargs)

    return [Edit(utils, "torch", Widening("torch"))]


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.is_floating_point() and x.element_size() == 1 else x


PATCH = Patch(
    name="modelopt-float8-amax",
    module="modelopt.torch.quantization",
    errors=[
        "\"max_all\" not implemented for 'Float8_e4m3fn'",
        "\"max_values_cpu\" not implemented for 'Float8_e4m3fn'",
    ],
    has_defect=_has_defect,
    edits=_edits,
)
