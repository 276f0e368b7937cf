"""A rank that never ran an expert has no amax for it, and so pairs the ranks' later all-reduces up wrongly."""

import collections
import functools
from typing import Any

import torch.distributed as dist

from fp8bridge.patches.ledger import Edit, Patch


def _has_defect() -> bool:
    from modelopt.torch.quantization import mode, model_calib

    has_seam = hasattr(getattr(mode, "MaxCalibrateModeDescriptor", None), "_calib_func")
    return has_seam and not hasattr(model_calib, "_check_moe_calibration_complete")


def _edits() -> list[Edit]:
    from modelopt.torch.quantization.mode import MaxCalibrateModeDescriptor

    upstream = MaxCalibrateModeDescriptor._calib_func

    @functools.wraps(upstream)
    def calibrate(model: Any, forward_loop: Any = None, **options: Any) -> Any:
        def run_and_share(model: Any) -> None:
            forward_loop(model)
            _share(model)

        shares = forward_loop is not None and options.get("distributed_sync", True) and dist.is_initialized()
        return upstream(model, run_and_share if shares else forward_loop, **options)

    return [Edit(MaxCalibrateModeDescriptor, "_calib_func", calibrate)]


def _share(model: Any) -> None:
    """An idle quantizer starts from another rank's amax. ModelOpt's own all-reduce then finds the largest."""
    from fp8bridge.adapters.modelopt import quantizers

    by_group: dict[Any, list[Any]] = collections.defaultdict(list)
    for module in model.modules():
        ranks = getattr(getattr(module, "_parallel_state", None), "data_parallel_group", None)
        if ranks is not None and ranks.is_initialized():
            by_group[ranks.group] += [(module, each._calibrator) for each in quantizers.own(module)]
    for group, found in by_group.items():
        amaxes = [getattr(each, "_calib_amax", None) for _, each in found]
        gathered: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(gathered, [None if each is None else each.cpu() for each in amaxes], group)
        for (module, calibrator), own, *all_ranks in zip(found, amaxes, *gathered, strict=True):
            if own is None and (other := next((each for each in all_ranks if each is not None), None)) is not None:
                calibrator._calib_amax = other.to(next(module.parameters(), other).device)


PATCH = Patch(
    name="modelopt-idle-amax",
    module="modelopt.torch.quantization",
    errors=["No error: calibration hangs, or mixes up amaxes, when a rank never routes to an expert"],
    has_defect=_has_defect,
    edits=_edits,
)
