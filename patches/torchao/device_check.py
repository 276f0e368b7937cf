"""`quantize_` refuses dynamic activations on any device below sm89. Our kernels run them there."""

import contextlib
import functools
from typing import Any

import torch

from fp8bridge.errors import warn
from fp8bridge.kernels import devices
from fp8bridge.patches import ledger
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.patches.torchao import tensor_ops


def _has_defect() -> bool:
    from torchao.quantization import quant_api

    # 0.6 has no check, and fails in its first forward instead. It gets the warning alone.
    return any(hasattr(quant_api, name) for name in ("is_sm_at_least_89", "_normalize_granularity"))


def _edits() -> list[Edit]:
    from torchao.quantization import quant_api

    @functools.cache
    def warn_once() -> None:
        warn("torchao has no FP8 kernels for this device. The same recipe runs on fp8bridge's.")

    def passing(upstream: Any) -> Any:
        def check(*args: Any) -> Any:
            with contextlib.suppress(AssertionError):
                if upstream(*args) is not False:
                    return True
            if not ledger.is_on(tensor_ops.PATCH):  # without it, nothing would lead to our kernels
                return upstream(*args)
            warn_once()
            return True

        return check

    def warning(upstream: Any) -> Any:
        def normalize(*args: Any) -> Any:
            if not (torch.cuda.is_available() and devices.has_fp8_cores(torch.device("cuda"))):
                warn_once()
            return upstream(*args)

        return normalize

    checks = [name for name in ("is_sm_at_least_89", "_check_hardware_support") if hasattr(quant_api, name)]
    if checks and quant_api._normalize_granularity.__module__ == quant_api.__name__:
        checks.append("is_sm_at_least_90")  # which that function asks, for row scales
    if not checks:
        return [Edit(quant_api, "_normalize_granularity", warning(quant_api._normalize_granularity))]
    return [Edit(quant_api, name, passing(getattr(quant_api, name))) for name in checks]


PATCH = Patch(
    name="torchao-device-check",
    module="torchao",
    errors=[
        "Float8 dynamic activation quantization is only supported on CUDA>=8.9 and MI300+",
        "Float8 dynamic quantization requires CUDA compute capability ≥8.9 or MI300+",
    ],
    has_defect=_has_defect,
    edits=_edits,
)
