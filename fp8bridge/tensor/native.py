"""The native backend's FP8 weight."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from fp8bridge._torch.dispatch import shell
from fp8bridge.errors import Error
from fp8bridge.kernels.scaling import Block, Scaled, check_scales
from fp8bridge.tensor import collectives, ops, recipes, serialization  # noqa: F401  it adds its rules to the table
from fp8bridge.tensor.recipes import STORAGE, StorageRecipe
from fp8bridge.tensor.subclass import Subclass
from fp8bridge.tensor.views import Fp8View
from fp8bridge.tensor.wrappers import WRAPPERS, Wrapper, base_of


class Fp8Tensor(Subclass):
    """Poses as a float tensor, and holds one byte per element.

    `torch.save` writes this class's path and its codes, scale, block and recipe, so users' files depend on those names.
    """

    codes: Tensor
    scale: Tensor
    block: Block
    shared_recipe: list[StorageRecipe]  # with its views, so that a scale that is copied into one reaches all

    def __new__(
        cls,
        matrix: "Scaled | Fp8Tensor",
        recipe: StorageRecipe = STORAGE["weight_only"],
        dtype: torch.dtype = torch.float32,
        shape: Sequence[int] | None = None,
        stride: Sequence[int] | None = None,
        requires_grad: bool = False,
    ) -> "Fp8Tensor":
        if isinstance(matrix, Tensor):  # how Accelerate's offloading makes a parameter of the old one's class
            return cast(Fp8Tensor, torch.nn.Parameter(matrix, requires_grad))
        check_scales(matrix)
        shape = matrix.codes.shape if shape is None else shape
        if math.prod(shape) != matrix.codes.numel():
            raise Error(f"FP8 codes of shape {tuple(matrix.codes.shape)} cannot make a tensor of {tuple(shape)}.")
        self = cast(Fp8Tensor, shell(cls, shape, stride, dtype, matrix.codes.device))
        self.codes, self.scale, self.block = matrix
        self.shared_recipe = [recipe]
        return self

    @property
    def recipe(self) -> StorageRecipe:
        return self.shared_recipe[0]

    @recipe.setter
    def recipe(self, recipe: StorageRecipe) -> None:
        self.shared_recipe[0] = recipe

    def __repr__(self) -> str:  # type: ignore[override]
        name = recipes.name_of(self.recipe)
        return f"Fp8Tensor({name}, shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def storage(self) -> Any:
        """By its address, Accelerate and others look for ties, once `untyped_storage` has failed them."""
        return self.codes.storage()

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Block, StorageRecipe, torch.dtype]]:
        return ["codes", "scale"], (self.block, self.recipe, self.dtype)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], meta: Any, shape: Any, stride: Any) -> "Fp8Tensor":
        block, recipe, dtype = meta
        return Fp8Tensor(Scaled(parts["codes"], parts["scale"], block), recipe, dtype, shape, stride)


class _NativeWrapper(Wrapper):
    def unpack(self, tensor: Fp8Tensor) -> Scaled:
        return Scaled(tensor.codes, tensor.scale, tensor.block)

    def for_float_inputs(self, tensor: Fp8Tensor) -> Scaled | None:
        return Scaled(tensor.codes, tensor.scale, tensor.block) if tensor.recipe.activation is None else None

    def pack(self, matrix: Scaled, like: Fp8Tensor, dtype: torch.dtype) -> Tensor:
        return _sharing_recipe(Fp8Tensor(matrix, like.recipe, dtype), like)

    def recipe(self, tensor: Fp8Tensor) -> StorageRecipe:
        return tensor.recipe

    def reshape(self, tensor: Fp8Tensor, shape: Sequence[int]) -> Tensor:
        return _sharing_recipe(Fp8Tensor(self.unpack(tensor), tensor.recipe, tensor.dtype, shape), tensor)

    def follow_write(self, tensor: Fp8Tensor, source: Tensor) -> None:
        saved = base.recipe if type(base := base_of(source)) is Fp8Tensor else None
        tensor.recipe = tensor.recipe.following(saved)


def _sharing_recipe(tensor: Fp8Tensor, other: Fp8Tensor) -> Fp8Tensor:
    is_real = type(tensor.codes) is Tensor and type(other.codes) is Tensor and not torch.compiler.is_compiling()
    if other.recipe.activation and is_real and tensor.codes.untyped_storage() is other.codes.untyped_storage():
        tensor.shared_recipe = other.shared_recipe
    return tensor


WRAPPERS[Fp8Tensor] = _NativeWrapper()
Subclass.op_table = staticmethod(ops.dispatch)
torch.serialization.add_safe_globals([Fp8Tensor, Fp8View, serialization.rebuild])
