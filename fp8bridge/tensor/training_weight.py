"""A training weight as FSDP has gathered it: already cast for the forward, and still taking a float gradient."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from fp8bridge import kernels
from fp8bridge._torch.dispatch import no_torch_function, shell, written_arguments
from fp8bridge._torch.pytree import tree_map_only
from fp8bridge.errors import Error
from fp8bridge.kernels import group_casts
from fp8bridge.kernels.scaling import Block, Scaled, Stack

aten = torch.ops.aten


class GatheredWeight(Tensor):
    """A matrix or a stack. Any op but the few that FSDP, DTensor and the layer need gets the dequantized values."""

    codes: Tensor
    scale: Tensor
    block: Block

    def __new__(
        cls, matrix: Scaled | Stack, dtype: torch.dtype, stride: Sequence[int] | None = None
    ) -> "GatheredWeight":
        shape, device = matrix.codes.shape, matrix.codes.device
        self = cast(GatheredWeight, shell(cls, shape, stride or matrix.codes.stride(), dtype, device))
        self.codes, self.scale, self.block = matrix
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Block, torch.dtype]]:
        return ["codes", "scale"], (self.block, self.dtype)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], meta: Any, shape: object, stride: Any) -> "GatheredWeight":
        return GatheredWeight(Scaled(parts["codes"], parts["scale"], meta[0]), meta[1], stride)

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        weight = args[0]
        if func is aten.t.default:
            return cls(unpack(weight).t(), weight.dtype)
        if func is aten.transpose.int and weight.dim() == 3 and {dim % 3 for dim in args[1:]} == {1, 2}:
            return cls(Stack(*unpack(weight)).t(), weight.dtype)
        keeps_shape = func in (aten.view.default, aten.as_strided.default) and tuple(args[1]) == weight.shape
        if keeps_shape or func in (aten.detach.default, aten.alias.default):
            return cls(Scaled(aten.alias(weight.codes), aten.alias(weight.scale), weight.block), weight.dtype)
        if any(isinstance(each, cls) for each in written_arguments(func, args, kwargs or {})):
            raise Error(
                f"{func} would change a weight that FSDP has gathered in FP8. Change it between steps, "
                "or set FP8BRIDGE_DISABLE=torch-fsdp-fp8-gather to gather floats."
            )
        args, kwargs = tree_map_only(cls, dequantized, (args, kwargs))
        return func(*args, **kwargs or {})


def dequantized(weight: GatheredWeight) -> Tensor:
    if weight.dim() == 3:
        return group_casts.dequantize(Stack(*unpack(weight)), weight.dtype)
    return kernels.dequantize(unpack(weight), weight.dtype)


def unpack(weight: GatheredWeight) -> Scaled:
    return Scaled(weight.codes, weight.scale, weight.block)
