"""Which cast each operand of a linear layer gets."""

from typing import NamedTuple

from fp8bridge.kernels.formats import E4M3, E5M2, PER_ROW, PER_STRIP, PER_TENSOR, PER_TILE, POWER_OF_TWO, Cast


class Product(NamedTuple):
    """The casts for `a @ b.T`, in which the inner dimension runs along each row. Without casts it runs in float."""

    a: Cast | None
    b: Cast | None
    fast_accumulation: bool = False


class TrainingRecipe(NamedTuple):
    output: Product  # input, weight
    input_gradient: Product  # gradient, weight.T
    weight_gradient: Product  # gradient.T, input.T

    @property
    def casts_weight_once(self) -> bool:
        """Whether the backward multiplies by the forward's codes, transposed."""
        cast = self.output.b
        return cast is not None and cast == self.input_gradient.b and cast.block[0] == cast.block[1]

    @property
    def can_gather_fp8(self) -> bool:
        """Scales that are powers of two move only the exponent, so the backward can cast the forward's codes again."""
        casts = (self.output.b, self.input_gradient.b)
        return self.casts_weight_once or all(cast and cast[1:3] == (E4M3, POWER_OF_TWO) for cast in casts)


class StorageRecipe(NamedTuple):
    weight: Cast
    activation: Cast | None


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
}

STORAGE = {
    "weight_only": StorageRecipe(Cast(PER_ROW), None),
    "tensorwise": StorageRecipe(_TENSOR, _TENSOR),
    "rowwise": StorageRecipe(Cast(PER_ROW), Cast(PER_ROW)),
    "blockwise": StorageRecipe(_TILE, _STRIP),
}
