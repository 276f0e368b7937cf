"""What a backend implements. `native.py` is the shortest example.

Every backend has `resolve`, `existing_scheme` and `kernel`. One that trains adds `convert` and `training_recipe`, and
one that stores weights adds `quantize`. The other methods have defaults.
"""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8bridge import kernels
from fp8bridge.errors import Error
from fp8bridge.kernels import grouped
from fp8bridge.kernels.scaling import POWER_OF_TWO, RECIPROCAL, ROUND_UP, Cast, Scaled, block_count
from fp8bridge.layers import classes, experts, kinds
from fp8bridge.tensor.recipes import Product, TrainingRecipe
from fp8bridge.tensor.splits import Split

DEFAULT_RECIPES = {"train": "tensorwise", "inference": "weight_only"}
MASK = "_weight_mask"  # the buffer that ModelOpt multiplies a sparse weight by
CARRIED = "_fp8bridge_history"  # of a weight in a state dict: its layer's hidden state, which has no key there


class Scheme(NamedTuple):
    """How a layer runs in FP8."""

    backend: str
    mode: str
    recipe: str
    config: Any = None  # the backend's own object for the recipe, if it has one
    fp8_gradients: bool = False  # of stored layers
    input_scale: float | None = None  # that a config gives all stored layers

    def __str__(self) -> str:
        return f"backend='{self.backend}', mode='{self.mode}', recipe='{self.recipe}'"


class Site(NamedTuple):
    """Where a layer runs, as far as that decides its kernel."""

    device: torch.device
    dtype: torch.dtype
    shape: tuple[int, ...]  # outputs, inputs
    shard_dim: int | None = None  # the one of those that FSDP splits
    tp_dim: int | None = None  # and the one that tensor parallelism splits
    tp_size: int = 1
    stored: Cast | None = None  # the blocks and codes of a stored weight, as its forward meets them
    activation: Cast | None = None  # and how that weight has its input cast
    experts: nn.Module | None = None  # the module, if the weight is a stack of them
    is_expert_parallel: bool = False
    observed: str | None = None  # the kernel of ours that last multiplied by a stored weight

    def kernel(self, casts: Product | None = None) -> str:
        """The name of the kernel of ours that runs here: for the casts of training, or else for the stored weight."""
        activation, weight = (self.activation, self.stored) if casts is None else casts[:2]
        if weight is None:
            return "torch, in float"
        if self.experts is not None:
            return self.observed or grouped.kernel_name(self.device, activation, weight)
        forms = activation and self._cut(activation), self._cut(weight)
        return self.observed or kernels.choose(self.device, *forms, self.dtype).name

    def _cut(self, cast: Cast) -> Cast:
        height, width = cast.block
        if self.tp_dim == 1 and width:
            width = math.gcd(width, block_count(self.shape[1], self.tp_size))
        return Cast((height, width), cast.dtype, cast.rule)


class PrepareJob(NamedTuple):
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
    experts: Collection[nn.Module]  # the stacked ones to convert
    adopted: Collection[nn.Module]  # those of `present` that the user has converted with the backend's own tools


class Packed(NamedTuple):
    """A weight that a backend holds in an FP8 tensor which fp8bridge does not shard or save as it is."""

    matrix: Scaled
    input_scale: float | None = None


class Description(NamedTuple):
    """What reports, checkpoints and exports must know of a module, beyond its scheme."""

    scales: str = "dynamic"  # of the input: "dynamic", "calibrated" or "delayed"
    amaxes: Mapping[str, Tensor] = {}  # above which its "weight", "input", "k" and "v" saturate, unless dynamic
    sparsity: Callable[[], float | None] = lambda: None  # counts the pruned share of this rank's weight
    variant: str | None = None  # what a checkpoint must have in common with it, beyond its recipe's name
    served_recipe: str | None = None  # for an export, where the recipe's name is not that of a stored one
    stored_recipe: str | None = None  # that it has trained for, and is stored in by default
    expert_amaxes: Sequence[Tensor | None] = ()  # of a stack's weights, unless dynamic
    is_transformed: bool = False  # its weight is right only beside a rescaled or rotated input, or a further branch
    other_format: str | None = None  # what the backend rounds it to, if that is not FP8
    is_chosen_by_config: bool = False  # or by its class, so that a checkpoint which has it in float changes nothing
    irreversible_reason: str | None = None  # why it cannot be stored after training
    rounds: bool = False  # the backend's own tool rounds its weights, though it need not be a layer with a scheme
    bookkeeping: Collection[str] = ()  # its own keys in a state dict that mean nothing to other programs
    # Its children that round attention's inputs. "k" and "v" mark those that an FP8 KV cache can stand for.
    attention: Mapping[str, str | None] = {}
    calibrated: Collection[str] = ()  # the buffers that calibration gives it, which a checkpoint may add or take away


class Adapter(ABC):
    stores = True  # it has mode="inference"
    converts_single_layers = True  # False if its own tool converts a whole model, once, each layer as a config says
    scales_each_shard = False  # under tensor parallelism, in place of the whole tensor

    @abstractmethod
    def resolve(self, mode: str, recipe: object) -> Scheme:
        """Checks a recipe's name or a config object, and raises `Error` if the backend cannot honour it."""

    @abstractmethod
    def existing_scheme(self, module: nn.Module, parameter: str = "weight") -> Scheme | None:
        """Returns how a weight runs, if this backend has made it FP8. In a module with several, "weight" is any."""

    @abstractmethod
    def kernel(self, scheme: Scheme, site: Site) -> str:
        """Its name, for the report."""

    def open(self, module: nn.Module) -> None:
        """Puts one of the library's own modules into a form that `prepare` knows, before that plans.

        It replaces attributes and changes none of their values, so that a refusal can put them back.
        """

    def packed(self, weight: Tensor) -> Packed | None:
        """Returns the codes of a weight that `prepare` must store as a native tensor, or make float to train it."""
        return None

    def recipe_in_use(self, module: nn.Module) -> object:
        """Returns the recipe that one of the library's own modules was built with or has run in, if it shows one."""
        return None

    def convert(self, module: nn.Module, scheme: Scheme) -> None:
        """Makes a layer train in FP8."""

    def training_recipe(self, scheme: Scheme) -> TrainingRecipe:
        """The same casts, for our kernels."""
        raise NotImplementedError

    def weight_casts(self, module: nn.Module, scheme: Scheme) -> list[Cast]:
        """Returns the cast that a training forward gives the weight, and after it any that it could give instead.

        A file's scales may be powers of two where the recipe's are not, or the other way round.
        """
        cast = self.training_recipe(scheme).output.b
        if cast is None or cast.rule == ROUND_UP:
            return [cast] if cast else []
        return [cast, cast._replace(rule=RECIPROCAL if cast.rule == POWER_OF_TWO else POWER_OF_TWO)]

    def set_dither(self, module: nn.Module, cast: Cast | None) -> None:
        """Has the forward dither the weights by one of `weight_casts`, or with None take the nearest codes."""
        vars(module).pop("fp8_dither", None)
        if cast is not None:
            vars(module)["fp8_dither"] = cast

    def static_scales(self, module: nn.Module) -> dict[str, Tensor]:
        """Returns what the backend has calibrated for the inputs of a stored layer, and keeps beside its weights."""
        return {}

    def drop_static_scales(self, module: nn.Module) -> None:
        """Makes all that a module of a stored model has calibrated dynamic."""

    def quantize(self, weight: Tensor, scheme: Scheme, module: nn.Module) -> Tensor:
        """Stores a layer's whole weight, of shape (outputs, inputs), in FP8."""
        raise NotImplementedError

    def check(self, job: PrepareJob) -> None:
        """Refuses what the backend cannot honour. It changes nothing."""
        for name, backends in (("calibration", "'native' or 'modelopt'"), ("sparsity", "'modelopt'")):
            if getattr(job, name) is not None:
                raise Error(
                    f"backend='{job.scheme.backend}' has no {name}=. Use backend={backends}, or leave it unset."
                )

    def skip_reason(self, scheme: Scheme, site: Site) -> str | None:
        """Why a layer must stay float there."""
        return None

    def fallback_reason(self, scheme: Scheme, site: Site) -> str | None:
        """Why the backend's own kernels cannot run there, so that ours stand in."""
        return None

    @contextlib.contextmanager
    def starting(self, job: PrepareJob) -> Iterator[Collection[nn.Module]]:
        """Work on the whole model, before any layer is converted. It yields the layers that it leaves in float.

        It may still refuse, on all ranks, and so may the body. Either leaves the model as it was.
        """
        yield ()

    def convert_experts(self, module: nn.Module, scheme: Scheme) -> None:
        """Sends a module's stacked experts to our grouped kernels. Stored ones go through `quantize` afterwards."""
        enter_experts(module, scheme, self.training_recipe(scheme) if scheme.mode == "train" else None, {})

    def finish(self, job: PrepareJob, splits: Mapping[nn.Module, Split]) -> None:
        """After sharding. `splits` has the layers that are tensor parallel."""

    def revert(self, module: nn.Module, to_store: bool = False) -> None:
        """Undoes `convert`. If the weight is about to be stored, whatever rounds the input may stay."""
        if isinstance(module, classes.Fp8Layer):
            classes.revert(module)

    def describe(self, module: nn.Module, parameter: str = "weight") -> Description:
        return Description()

    def hidden_state(self, module: nn.Module) -> dict[str, Tensor]:
        """What a checkpoint must hold of a layer beyond its `state_dict`. The tensors can be written to."""
        return {}


def enter_experts(module: nn.Module, scheme: Scheme, recipe: TrainingRecipe | None, rounding: dict[str, str]) -> None:
    """Without a recipe, training is left to the backend's own forward. `rounding` is for `experts.convert`."""
    claimed = kinds.claimed(module)
    kind: Any = next(iter(claimed.values()))
    shapes = {name: tuple(getattr(module, name).shape) for name in claimed}
    converted = experts.Converted(scheme, recipe, shapes, scheme.mode == "train" and recipe is None)
    experts.convert(module, converted, kind.is_transposed if kind.is_default else None, rounding)


def check_recipe(backend: str, mode: str, recipe: object, valid: Collection[str], config: str | None = None) -> str:
    if isinstance(recipe, str) and recipe in valid:
        return recipe
    given = repr(recipe) if isinstance(recipe, str) else f"of type {type(recipe).__name__}"
    choices = ", ".join([*map(repr, valid), *([f"a {config}"] if config else [])])
    hint = ""
    if recipe in ("weight_only", "blockwise", "mxfp8"):
        hint = f" backend='native' has {recipe!r}."
    raise Error(f"backend='{backend}' has no recipe {given} for mode='{mode}'. Choose from {choices}.{hint}")
