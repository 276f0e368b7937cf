"""The native backend's FP8 weight."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from fp8bridge.kernels.formats import Block, Cast, Scaled
from fp8bridge.scaled import gathering, ops, splits
from fp8bridge.scaled.functions import FUNCTIONS
from fp8bridge.scaled.recipes import STORAGE
from fp8bridge.scaled.wrappers import WRAPPERS, Wrapper, dequantized


class Fp8Tensor(Tensor):
    """Poses as a float tensor, and holds one byte per element.

    `torch.save` writes this class's path and its four attributes, so users' files depend on those names.
    """

    codes: Tensor
    scale: Tensor
    block: Block
    recipe: str

    def __new__(
        cls,
        matrix: "Scaled | Fp8Tensor",
        recipe: str = "weight_only",
        dtype: torch.dtype = torch.float32,
        shape: Sequence[int] = (),
        requires_grad: bool = False,
    ) -> "Fp8Tensor":
        if isinstance(matrix, Tensor):  # how Accelerate's offloading makes a parameter of the old one's class
            return cast(Fp8Tensor, torch.nn.Parameter(matrix, requires_grad))
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=matrix.codes.device)
        self.codes, self.scale, self.block = matrix
        self.recipe = recipe
        return self

    def dequantize(self) -> Tensor:
        return dequantized(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Fp8Tensor({self.recipe}, shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Block, str, torch.dtype]]:
        return ["codes", "scale"], (self.block, self.recipe, self.dtype)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], meta: Any, shape: Sequence[int], stride: object) -> "Fp8Tensor":
        block, recipe, dtype = meta
        return Fp8Tensor(Scaled(parts["codes"], parts["scale"], block), recipe, dtype, shape)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return FUNCTIONS.get(func, func)(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return ops.dispatch(func, args, kwargs or {})

    fsdp_pre_all_gather = gathering.fsdp_pre_all_gather
    fsdp_post_all_gather = gathering.fsdp_post_all_gather


class _NativeWrapper(Wrapper):
    def unpack(self, tensor: Fp8Tensor) -> Scaled:
        return Scaled(tensor.codes, tensor.scale, tensor.block)

    def pack(self, matrix: Scaled, like: Fp8Tensor, dtype: torch.dtype) -> Tensor:
        return Fp8Tensor(matrix, like.recipe, dtype, matrix.codes.shape)

    def reshape(self, tensor: Fp8Tensor, shape: Sequence[int]) -> Tensor:
        return Fp8Tensor(self.unpack(tensor), tensor.recipe, tensor.dtype, shape)

    def round_input(self, x: Tensor, tensor: Fp8Tensor, split: splits.Split | None) -> Tensor | Scaled:
        activation = STORAGE[tensor.recipe].activation
        return x if activation is None else splits.quantize(x, activation, split)

    def weight_cast(self, matrix: Scaled) -> Cast:
        return Cast(matrix.block, matrix.codes.dtype)


WRAPPERS[Fp8Tensor] = _NativeWrapper()
torch.serialization.add_safe_globals([Fp8Tensor])
