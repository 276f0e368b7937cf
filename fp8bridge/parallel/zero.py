"""The parameters that DeepSpeed's ZeRO-3 has partitioned. Between their forwards they are empty."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from fp8bridge.errors import Error


def is_managed(parameter: object) -> bool:
    return hasattr(parameter, "ds_status")


def manages(model: nn.Module) -> bool:
    return any(map(is_managed, model.parameters()))


def is_partitioned(parameter: Any) -> bool:
    return is_managed(parameter) and parameter.ds_status.name == "NOT_AVAILABLE"


def partition_of(parameter: Any) -> Any:
    """What this rank holds of it."""
    return parameter.ds_tensor if is_managed(parameter) else parameter


@contextlib.contextmanager
def full_shapes(model: nn.Module) -> Iterator[None]:
    """For code that decides by shapes. Inside, a partitioned parameter has its whole shape, and no memory or values."""
    partitioned: list[Any] = [each for each in model.parameters() if is_partitioned(each)]
    before = [each.data for each in partitioned]
    try:
        for each in partitioned:
            each.data = each.new_zeros(()).expand(each.ds_shape)
        yield
    finally:
        for each, data in zip(partitioned, before, strict=True):
            each.data = data


@contextlib.contextmanager
def gathered(parameter: Any) -> Iterator[None]:
    """For reading. It is a collective if the parameter is partitioned, and else does nothing."""
    if not is_partitioned(parameter):
        yield
        return
    before = parameter.data
    parameter.all_gather()
    try:
        yield
    finally:
        parameter.partition(has_been_updated=False)
        parameter.data = before


def check_gathered(model: nn.Module) -> None:
    parameters: list[Any] = list(model.parameters())
    if any(is_partitioned(each) and each.shape != each.ds_shape for each in parameters):
        raise Error(
            "ZeRO-3 has partitioned this model's parameters. For a checkpoint, use DeepSpeed's own. For anything else, "
            "enter deepspeed.zero.GatheredParameters(model.parameters()) on every rank, and make this call on one."
        )
