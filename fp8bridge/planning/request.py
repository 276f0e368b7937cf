"""The arguments of `prepare`, and the checks that need no model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fp8bridge import adapters
from fp8bridge.adapters.protocol import DEFAULT_RECIPES
from fp8bridge.errors import Error

Pattern = str | Callable[[str, nn.Module], bool]
Patterns = Pattern | Iterable[Pattern] | None


class Default(str):
    """A default that can be told from the same value given by the caller."""


@dataclass(frozen=True)
class Request:
    backend: str
    mesh: Any = None
    mode: str = "train"
    recipe: object = None
    tp_plan: object = "auto"
    fsdp: Mapping[str, Any] | bool | None = None
    skip: Patterns = None
    include: Patterns = None
    calibration: object = None
    sparsity: object = None
    fallback: bool = True
    # For the weights that are about to be read from a file: why each stays float, or None if it is FP8 there.
    by_file: Mapping[tuple[nn.Module, str], str | None] = field(default_factory=dict)

    def check(self) -> None:
        backends = ", ".join(map(repr, ("auto", *adapters.NAMES)))
        if self.backend not in ("auto", *adapters.NAMES):
            raise Error(f"Unknown backend {self.backend!r}. Choose from {backends}.")
        if self.mode not in tuple(DEFAULT_RECIPES):
            raise Error(f"Unknown mode {self.mode!r}. Choose from {', '.join(map(repr, DEFAULT_RECIPES))}.")
        if not (isinstance(self.tp_plan, Mapping) and self.tp_plan) and self.tp_plan != "auto":
            raise Error(f"tp_plan must be 'auto' or a dict from globs to styles, not {self.tp_plan!r}.")
        if self.tp_plan != "auto" and self.mesh is None:
            raise Error("tp_plan= has no effect without a mesh. Pass mesh=, with a dimension named 'tp'.")
        if not isinstance(self.fallback, bool):
            raise Error(f"fallback must be True or False, not {self.fallback!r}.")
        if not (self.fsdp is None or isinstance(self.fsdp, (bool, Mapping))):
            raise Error(f"fsdp must be a dict of fully_shard's options, False or None, not {type(self.fsdp).__name__}.")
        if self.fsdp and self.mesh is None:
            raise Error("fsdp= has no effect without a mesh. Pass mesh=, or leave fsdp unset.")
