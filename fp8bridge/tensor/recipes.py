"""Which cast each operand of a linear layer gets. The names of recipes are presets."""

from typing import Any, NamedTuple

from torch import Tensor

from fp8bridge.kernels.scaling import (
    E4M3,
    E5M2,
    E8M0,
    MX,
    PER_ROW,
    PER_STRIP,
    PER_TENSOR,
    PER_TILE,
    POWER_OF_TWO,
    RECIPROCAL,
    Cast,
)


class Product(NamedTuple):
    """The casts for `a @ b.T`, in which the inner dimension runs along each row. Without casts it runs in float."""

    a: Cast | None
    b: Cast | None
    fast_accumulation: bool = False


class TrainingRecipe(NamedTuple):
    output: Product  # input, weight
    input_gradient: Product  # gradient, weight.T
    weight_gradient: Product  # gradient.T, input.T

    def input_cast(self, dithered: Cast | None) -> Cast | None:
        """Returns the forward's cast of the input. A weight that keeps a file's exact scales gets a stored layer's."""
        cast = self.output.a
        return cast._replace(rule=RECIPROCAL) if cast and dithered and dithered.rule == RECIPROCAL else cast

    @property
    def is_weight_only(self) -> bool:
        return self == TRAINING["weight_only"]

    @property
    def casts_weight_once(self) -> bool:
        """Whether the backward multiplies by the forward's codes, transposed."""
        cast = self.output.b
        return cast is not None and cast == self.input_gradient.b and cast.block[0] == cast.block[1]

    @property
    def can_gather_fp8(self) -> bool:
        """Scales that are powers of two move only the exponent, so the backward can cast the forward's codes again."""
        casts = (self.output.b, self.input_gradient.b)
        return self.casts_weight_once or all(
            cast and cast.dtype == E4M3 and cast.rule == POWER_OF_TWO for cast in casts
        )


class StorageRecipe(NamedTuple):
    weight: Cast
    activation: Cast | None
    input_scale: float | None = None  # fixed, in place of the one that the activation's cast would measure
    input_bound: float | None = None  # at which the input is clipped first, so that no outlier sets its scale
    fp8_gradients: bool = False

    @property
    def rounds_gradients(self) -> bool:
        """A layer whose file keeps its input in float keeps its gradient so too."""
        return self.fp8_gradients and self.activation is not None

    @property
    def is_mx(self) -> bool:
        return self.weight.scale_dtype == E8M0

    def following(self, saved: "StorageRecipe | None") -> "StorageRecipe":
        """Returns the recipe after a write. A fixed scale is that of the new values, and floats bring none."""
        if saved is None or saved.activation != self.activation:
            return self._replace(input_scale=None)
        return self._replace(input_scale=saved.input_scale, input_bound=saved.input_bound)

    def clipped(self, x: Tensor) -> Tensor:
        return x if self.input_bound is None else x.clamp(-self.input_bound, self.input_bound)


_TENSOR, _STRIP, _TILE = Cast(PER_TENSOR), Cast(PER_STRIP), Cast(PER_TILE)
_WIDE_TENSOR = Cast(PER_TENSOR, E5M2)  # one scale must cover a whole gradient, so it trades precision for range
_EXACT_ROW = Cast(PER_ROW, rule=POWER_OF_TWO)  # a value then gets the same rounding by row as by column

TRAINING = {
    "tensorwise": TrainingRecipe(
        Product(_TENSOR, _TENSOR, True), Product(_WIDE_TENSOR, _TENSOR), Product(_WIDE_TENSOR, _TENSOR)
    ),
    "rowwise": TrainingRecipe(
        Product(_EXACT_ROW, _EXACT_ROW, True), Product(_EXACT_ROW, _EXACT_ROW), Product(_EXACT_ROW, _EXACT_ROW)
    ),
    "blockwise": TrainingRecipe(Product(_STRIP, _TILE), Product(_STRIP, _TILE), Product(_STRIP, _STRIP)),
    "mxfp8": TrainingRecipe(Product(MX, MX), Product(MX, MX), Product(MX, MX)),
    "weight_only": TrainingRecipe(Product(None, Cast(PER_ROW)), Product(None, None), Product(None, None)),
}

STORAGE = {
    "weight_only": StorageRecipe(Cast(PER_ROW), None),
    "tensorwise": StorageRecipe(_TENSOR, _TENSOR),
    "rowwise": StorageRecipe(Cast(PER_ROW), Cast(PER_ROW)),
    "blockwise": StorageRecipe(_TILE, _STRIP),
    "mxfp8": StorageRecipe(MX, MX),
}


def name_of(recipe: TrainingRecipe | StorageRecipe) -> str:
    """A stored weight goes by how it rounds its input, because one from a file keeps the blocks that it had there."""
    if isinstance(recipe, StorageRecipe):
        return next((name for name, preset in STORAGE.items() if preset.activation == recipe.activation), "custom")
    return next((name for name, preset in TRAINING.items() if preset == recipe), "custom")


def to_tuples(recipe: StorageRecipe) -> tuple[Any, ...]:
    return tuple(recipe.weight), recipe.activation and tuple(recipe.activation), *recipe[2:]


def from_tuples(fields: tuple[Any, ...]) -> StorageRecipe:
    weight, activation, *numbers = fields
    return StorageRecipe(Cast(*weight), activation and Cast(*activation), *numbers)
