"""What `prepare` and `report` ask of a backend."""

from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from fp8bridge.errors import Error

DEFAULT_RECIPES = {"train": "tensorwise", "inference": "weight_only"}


class Scheme(NamedTuple):
    """How a layer runs in FP8."""

    backend: str
    mode: str
    recipe: str
    config: Any = None  # the backend's own object for the recipe, if it has one

    def __str__(self) -> str:
        return f"backend='{self.backend}', mode='{self.mode}', recipe='{self.recipe}'"


class Site(NamedTuple):
    """Where a layer runs, as far as that decides its kernel."""

    device: torch.device
    dtype: torch.dtype
    shape: tuple[int, int]  # outputs, inputs
    shard_dim: int | None  # the one of those that FSDP splits
    tp_dim: int | None = None  # and the one that tensor parallelism splits


class Adapter(Protocol):
    def resolve(self, mode: str, recipe: object) -> Scheme:
        """Checks a recipe's name or a config object, and raises `Error` if the backend cannot honour it."""

    def carried(self, module: nn.Module) -> Scheme | None: ...

    def obstacle(self, scheme: Scheme, site: Site) -> str | None:
        """Why the backend's own kernels cannot run there, so that ours stand in."""

    def kernel(self, scheme: Scheme, site: Site) -> str: ...

    def convert(self, module: nn.Module, scheme: Scheme) -> None:
        """Makes a layer train in FP8."""

    def quantize(self, weight: Tensor, scheme: Scheme) -> Tensor:
        """Stores a weight of shape (outputs, inputs) in FP8."""

    def adopt(self, weight: Tensor) -> None:
        """Takes over a weight that the user has already stored in FP8."""


def check_recipe(backend: str, mode: str, recipe: object, valid: Collection[str], config: str | None = None) -> str:
    if isinstance(recipe, str) and recipe in valid:
        return recipe
    given = repr(recipe) if isinstance(recipe, str) else f"of type {type(recipe).__name__}"
    choices = ", ".join([*map(repr, valid), *([f"a {config}"] if config else [])])
    hint = ""
    if recipe == "weight_only":
        hint = " 'weight_only' needs mode='inference'."
    elif recipe == "blockwise":
        hint = " backend='native' trains with 'blockwise'."
    raise Error(f"backend='{backend}' has no recipe {given} for mode='{mode}'. Choose from {choices}.{hint}")
