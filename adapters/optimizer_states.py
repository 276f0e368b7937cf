"""The state of torchao's 8-bit and FP8 optimizers, as a checkpoint holds it."""

from typing import Any, NamedTuple

from torch import Tensor


class Moment(NamedTuple):
    """An optimizer's state in one byte per element. A value is its code, or that entry of `table`, times a scale."""

    codes: Tensor
    scale: Tensor  # one for each of so many equal runs of the flattened codes
    table: Tensor | None


def moment(tensor: Any) -> Moment | None:
    """The parts of such a tensor, which can be written to."""
    if type(tensor).__name__ not in ("OptimState8bit", "OptimStateFp8"):
        return None
    return Moment(tensor.codes, tensor.scale, getattr(tensor, "qmap", None))


def new_moment(optimizer: Any, parameter: Tensor, key: str) -> Tensor | None:
    """What such an optimizer would hold under that key. The size of this rank's shard decides if that is quantized."""
    is_torchaos = any(cls.__module__.startswith("torchao.") for cls in type(optimizer).__mro__)
    if not (is_torchaos and hasattr(optimizer, "_new_buffer")) or key not in (
        "exp_avg",
        "exp_avg_sq",
        "max_exp_avg_sq",
    ):
        return None
    buffer: Tensor = optimizer._new_buffer(parameter, key == "exp_avg")
    return buffer
