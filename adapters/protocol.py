"""What `prepare` and `report` ask of a backend."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8bridge import kernels
from fp8bridge.errors import Error
from fp8bridge.kernels.formats import Cast, block_count
from fp8bridge.layers import classes
from fp8bridge.tensor.recipes import TrainingRecipe
from fp8bridge.tensor.splits import Split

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
    shard_dim: int | None = None  # the one of those that FSDP splits
    tp_dim: int | None = None  # and the one that tensor parallelism splits
    tp_size: int = 1
    stored: Cast | None = None  # the blocks and codes of a stored weight, as its forward meets them
    activation: Cast | None = None  # and how that weight has its input cast

    def kernel(self, activation: Cast | None, weight: Cast | None = None) -> str:
        """The name of the kernel of ours that such operands get here."""
        if (weight := weight or self.stored) is None:
            return "torch, in float"
        return kernels.choose(self.device, activation and self._cut(activation), self._cut(weight)).name

    def _cut(self, cast: Cast) -> Cast:
        height, width = cast.block
        if self.tp_dim == 1 and width:
            width = math.gcd(width, block_count(self.shape[1], self.tp_size))
        return Cast((height, width), cast.dtype, cast.rule)


class Job(NamedTuple):
    """One call of `prepare`, for a backend that works on a whole model."""

    model: nn.Module
    scheme: Scheme
    new: dict[str, nn.Module]  # the layers to convert
    present: dict[str, nn.Module]  # those in FP8 already
    unwanted: set[nn.Module]  # matched skip=
    input_shards: dict[str, int]  # over how many ranks tensor parallelism splits a layer's inputs
    calibration: Any
    sparsity: object
    mesh: Any  # given or adopted
    experts: Collection[nn.Module] = ()  # the stacked ones to convert


class Moment(NamedTuple):
    """An optimizer's state in one byte per element. A value is its code, or that entry of `table`, times a scale."""

    codes: Tensor
    scale: Tensor  # one for each of so many equal runs of the flattened codes
    table: Tensor | None


class Adapter(ABC):
    """The steps of `prepare`, in their order. A backend fills in those that it needs."""

    rewrites_model = False  # the backend's own tool converts the whole model, convolutions too
    stores = True  # it has mode="inference"
    mixes_recipes = False  # one config may give each layer another recipe
    scales_each_shard = False  # under tensor parallelism, in place of the whole tensor

    @abstractmethod
    def resolve(self, mode: str, recipe: object) -> Scheme:
        """Checks a recipe's name or a config object, and raises `Error` if the backend cannot honour it."""

    @abstractmethod
    def existing_scheme(self, module: nn.Module) -> Scheme | None: ...

    def rounds(self, module: nn.Module) -> bool:
        """Whether the backend's own tool rounds a module's weights to FP8. It need not be a linear layer."""
        return False

    def unsupported_shape_reason(self, scheme: Scheme, site: Site) -> str | None:
        """Why a layer of that size must stay float."""
        return None

    def fallback_reason(self, scheme: Scheme, site: Site) -> str | None:
        """Why the backend's own kernels cannot run there, so that ours stand in."""
        return None

    def float_experts_reason(self, scheme: Scheme, module: nn.Module, under_ep: bool) -> str | None:
        """Why a module's stacked experts stay float."""
        return f"backend='{scheme.backend}' leaves stacked experts in float, and backend='native' converts them"

    def experts_fallback_reason(self, scheme: Scheme) -> str | None:
        """Why stacked experts run on our kernels, where that is a fallback."""
        return None

    def store_experts(self, module: nn.Module) -> dict[str, str]:
        """Before their stacks are stored. Returns, for each, the name of a child that is to round its input."""
        return {}

    def training_recipe(self, scheme: Scheme) -> TrainingRecipe:
        """For our grouped kernels."""
        raise NotImplementedError

    def check(self, job: Job) -> None:
        """Refuses what the backend cannot honour. It changes nothing."""
        for name in ("calibration", "sparsity"):
            if getattr(job, name) is not None:
                raise Error(
                    f"backend='{job.scheme.backend}' has no {name}=. Use backend='modelopt', or leave it unset."
                )

    def undoing_on_failure(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Around `rewrite` and `calibrate`."""
        return contextlib.nullcontext()

    def rewrite(self, job: Job) -> None:
        """May still refuse, on all ranks. Modules are then restored, so it must not write to tensors."""

    def calibrate(self, job: Job) -> None:
        """The last step that may refuse, because some algorithms end by editing the weights."""

    def commit(self, job: Job) -> None:
        """Makes the writes that `rewrite` could not."""

    def convert(self, module: nn.Module, scheme: Scheme) -> None:
        """Makes a layer train in FP8."""

    def irreversible_reason(self, module: nn.Module) -> str | None:
        """Why `revert` cannot take a layer that trains in FP8."""
        return classes.irreversible_reason(module)

    def revert(self, module: nn.Module) -> None:
        """Undoes `convert`, as far as is needed to store the layer's weight."""
        classes.revert(module)

    def stop_rounding(self, module: nn.Module) -> None:
        """In a model that has got its float weights back: whatever the module itself still rounds."""

    def quantize(self, weight: Tensor, scheme: Scheme, module: nn.Module) -> Tensor:
        """Stores a layer's whole weight, of shape (outputs, inputs), in FP8."""
        raise NotImplementedError

    def adopt(self, weight: Tensor) -> None:
        """Takes over a weight that is stored in FP8 already."""

    def finish(self, job: Job, splits: Mapping[nn.Module, Split]) -> None:
        """After sharding. `splits` has the layers that are tensor parallel."""

    def hidden_state(self, module: nn.Module) -> dict[str, Tensor]:
        """What a checkpoint must hold of a layer beyond its `state_dict`. The tensors can be written to."""
        return {}

    def moment(self, tensor: Tensor) -> Moment | None:
        """The parts of the state of one of the backend's optimizers. They can be written to."""
        return None

    def new_moment(self, optimizer: Any, parameter: Tensor, key: str) -> Tensor | None:
        """What one of the backend's optimizers would hold under that key, for a parameter on its present mesh."""
        return None

    def is_bookkeeping(self, module: nn.Module, key: str) -> bool:
        """Whether an entry of a module's own `state_dict` is the backend's, and means nothing to other programs."""
        return False

    def calibration_buffers(self, module: nn.Module) -> tuple[str, ...]:
        """The buffers that calibration gives a module. A checkpoint may add them, or take them away."""
        return ()

    def rounds_attention(self, module: nn.Module, name: str) -> bool:
        """Whether a module of that name rounds an input of attention, which no serving format can say."""
        return False

    def served_recipe(self, scheme: Scheme) -> str:
        """The stored recipe that comes closest, for an export."""
        return scheme.recipe

    def variant(self, module: nn.Module) -> str | None:
        """What a checkpoint must have in common with a layer, beyond its recipe's name."""
        return None

    def fixed_amaxes(self, module: nn.Module, parameter: str = "weight") -> dict[str, Tensor]:
        """Those of a layer's "weight" and "input" that calibration has fixed."""
        return {}

    def clipping(self, module: nn.Module) -> dict[str, Tensor]:
        """The magnitudes above which a layer's "weight" and "input" saturate. A dynamic scale has none."""
        return self.fixed_amaxes(module)

    @abstractmethod
    def kernel(self, scheme: Scheme, site: Site) -> str: ...

    def scales(self, module: nn.Module) -> str:
        """Where the scales of a layer's input come from."""
        return "dynamic"

    def sparsity(self, module: nn.Module) -> float | None:
        """The share of this rank's weights that is pruned."""
        return None


def check_recipe(backend: str, mode: str, recipe: object, valid: Collection[str], config: str | None = None) -> str:
    if isinstance(recipe, str) and recipe in valid:
        return recipe
    given = repr(recipe) if isinstance(recipe, str) else f"of type {type(recipe).__name__}"
    choices = ", ".join([*map(repr, valid), *([f"a {config}"] if config else [])])
    hint = ""
    if recipe == "weight_only":
        hint = " 'weight_only' needs mode='inference'."
    elif recipe in ("blockwise", "mxfp8"):
        hint = f" backend='native' has {recipe!r}."
    raise Error(f"backend='{backend}' has no recipe {given} for mode='{mode}'. Choose from {choices}.{hint}")
