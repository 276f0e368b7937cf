"""How a matrix is held in FP8, and how a float matrix gets there."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from fp8bridge.errors import Error

E4M3: Final = torch.float8_e4m3fn
E5M2: Final = torch.float8_e5m2
E8M0: Final = torch.uint8  # a scale of 2 ** (byte - 127), or NaN for 255. Older torch has no such dtype.
FAST_CODES: Final = (E4M3, E5M2)
FLOAT_DTYPES: Final = (torch.float32, torch.bfloat16, torch.float16)

Block = tuple[int, ...]
"""Along each dimension, how many values share one scale. The last block along a dimension may be short."""

WHOLE: Final = 0  # a block extent: the entire dimension, whatever its size
BLOCK_WIDTH: Final = 128
PER_TENSOR: Final[Block] = (WHOLE, WHOLE)
PER_ROW: Final[Block] = (1, WHOLE)
PER_STRIP: Final[Block] = (1, BLOCK_WIDTH)
PER_TILE: Final[Block] = (BLOCK_WIDTH, BLOCK_WIDTH)
MX_WIDTH: Final = 32
PER_GROUP: Final[Block] = (1, MX_WIDTH)
# The widths of a block that the fast matmuls apply to their sums. 64 comes from a shard that cuts a block.
MATMUL_WIDTHS: Final = (WHOLE, MX_WIDTH, 64, BLOCK_WIDTH)

ALIGNMENT: Final = 16  # FP8 tensor cores take widths in multiples of this
LONGEST_ROW: Final = 32768  # that one program of a GPU holds in registers, and so casts in one pass
FEW_TOKENS: Final = 16  # for each expert. Up to here a grouped matmul, and so its self-test, takes small tiles.

# The rules that turn a block's largest magnitude (amax) into its scale and codes. They differ by a rounding at most,
# but that flips codes, and a backend's recipe must give that backend's codes.
RECIPROCAL: Final = 0  # code = x * (largest / amax)
POWER_OF_TWO: Final = 1  # the same, with the factor rounded down to a power of two
QUOTIENT: Final = 2  # code = x / (amax / largest), with the divisor rounded to x's dtype
ROUND_UP: Final = 3  # code = x / 2 ** ceil(log2(amax / largest)), with that divisor held as E8M0


class Cast(NamedTuple):
    """Describes a way to quantize a matrix."""

    block: Block
    dtype: torch.dtype = E4M3
    rule: int = RECIPROCAL
    least_amax: float = 1e-24  # keeps the scale of an all-zero block finite

    @property
    def scale_dtype(self) -> torch.dtype:
        return E8M0 if self.rule == ROUND_UP else torch.float32


MX: Final = Cast(PER_GROUP, E4M3, ROUND_UP, 0.0)  # the cast of MXFP8


class Scaled(NamedTuple):
    """Holds `codes` and the `scale` of each block, fp32 or E8M0, whose product is the values. Kernels take matrices.

    A block with a NaN or infinite code has a non-finite scale. The fast matmuls rely on that: they decode by shifting
    bits, which reads e4m3's NaN as a number.
    """

    codes: Tensor
    scale: Tensor
    block: Block

    def t(self) -> "Scaled":
        return Scaled(self.codes.t(), self.scale.t(), (self.block[1], self.block[0]))

    def form(self) -> Cast:
        """Returns as much of the matrix's cast as decides the kernel."""
        return Cast(self.block, self.codes.dtype, ROUND_UP if self.scale.dtype == E8M0 else RECIPROCAL)


class Stack(NamedTuple):
    """Holds matrices of one shape, along a first dimension. Each has scales of its own."""

    codes: Tensor
    scale: Tensor
    block: Block

    def t(self) -> "Stack":
        return Stack(self.codes.transpose(1, 2), self.scale.transpose(1, 2), (self.block[1], self.block[0]))

    def form(self) -> Cast:
        return Scaled(*self).form()

    def matrix(self, index: int) -> Scaled:
        return Scaled(self.codes[index], self.scale[index], self.block)


class Shard(NamedTuple):
    """Holds a rank's part of a matrix, and where the amaxes of that matrix's blocks lie in a flat buffer."""

    data: Tensor
    start: tuple[int, int]  # its first row and column, in the whole
    grid: tuple[int, int]  # the number of blocks down and across the whole
    offset: int


Matmul = Callable[[Any, Scaled, Tensor | None], Tensor]
"""`a @ b.T + bias`, for operands that are laid out as those it was planned for."""


def check_scales(matrix: Scaled) -> None:
    """Refuses scales that do not fit their codes, as those from a file may not."""
    (rows, columns), (height, width), scale = matrix.codes.shape, matrix.block, matrix.scale
    fits = scale.shape == (block_count(rows, height), block_count(columns, width))
    if scale.dtype not in (torch.float32, E8M0) or scale.device != matrix.codes.device or not fits:
        raise Error(
            f"An FP8 matrix of {rows} x {columns} in blocks of {matrix.block} on {matrix.codes.device} cannot have "
            f"{scale.dtype} scales of shape {tuple(scale.shape)} on {scale.device}. "
            "Quantize it again from the float weight."
        )


def has_nan_codes(codes: Tensor) -> bool:
    """Returns whether any code is NaN, and allocates nothing.

    Without its sign, a NaN is the largest byte, and so the largest int8 or the largest uint8.
    """
    least = 0x7D if codes.dtype == E5M2 else 0x7F
    if codes.dtype not in FAST_CODES or not codes.numel():
        return False
    return bool(codes.view(torch.int8).amax() >= least or codes.view(torch.uint8).amax() >= 0x80 + least)


def is_finite(values: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Returns whether all values are finite, also once they are cast to `dtype`. It allocates nothing."""
    return not values.numel() or all(math.isfinite(each.to(dtype or each.dtype)) for each in values.aminmax())


def has_finite_scales(matrix: Scaled) -> bool:
    scale = matrix.scale
    return is_finite(scales_as(scale.amax(), torch.float32) if scale.dtype == E8M0 and scale.numel() else scale)


def check_codes(matrix: Scaled, what: str) -> None:
    """Refuses NaN among codes that came from a file. It does no harm under a scale that is zero or not finite."""
    if not matrix.codes.is_meta and has_nan_codes(matrix.codes):
        scales = element_scales(with_float_scales(matrix).scale, matrix.block, matrix.codes.shape)
        if (matrix.codes.float().isnan() & scales.isfinite() & (scales != 0)).any():
            raise Error(
                f"{what} holds a NaN code, which the kernels would read as a number. "
                "Copy its file again, or quantize the float weight again."
            )


def check_float(dtype: torch.dtype) -> None:
    if dtype in FLOAT_DTYPES:
        return
    if dtype.is_floating_point and dtype.itemsize == 1:
        raise Error(
            f"An FP8 layer got an input or bias in raw {dtype}, with no scale. If FSDP's MixedPrecisionPolicy has that "
            "param_dtype, give it cast_forward_inputs=False, and list the float parameters in ignored_params."
        )
    raise Error(f"FP8 layers take float32, bfloat16 or float16, not {dtype}. Convert the model and its input.")


def with_float_scales(matrix: Scaled) -> Scaled:
    return Scaled(matrix.codes, scales_as(matrix.scale, torch.float32), matrix.block)


def scales_as(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts scales between fp32 and E8M0. To become E8M0, they must be powers of two."""
    if (scale.dtype, dtype) == (E8M0, torch.float32):
        exponent = scale.to(torch.int32)
        # An fp32 with that exponent. The first mantissa bit makes 2 ** -127 of the least, and NaN of the greatest.
        return ((exponent << 23) | (((exponent == 0) | (exponent == 255)).to(torch.int32) << 22)).view(torch.float32)
    return (scale.view(torch.int32) >> 23).to(E8M0) if (scale.dtype, dtype) == (torch.float32, E8M0) else scale


def block_count(size: int, extent: int) -> int:
    return 1 if extent == WHOLE else (size + extent - 1) // extent


def grid(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    """Returns the shape of the scales for codes of that shape."""
    return tuple(block_count(size, extent) for size, extent in zip(shape, block, strict=True))


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def least_quotient(dtype: torch.dtype) -> float:
    """Returns the smallest scale that QUOTIENT gives, which stands in where the division underflows to zero."""
    return 2.0**-24 if dtype == torch.float16 else 2.0**-126


class Allocation(NamedTuple):
    shape: tuple[int, int]
    scale_shape: tuple[int, int]
    scale_strides: tuple[int, int]
    cast: Cast

    def __call__(self, like: Tensor) -> Scaled:
        """Allocates uninitialised codes and scales on `like`'s device."""
        shape, scale_shape, scale_strides, cast = self
        scale = like.new_empty_strided(scale_shape, scale_strides, dtype=cast.scale_dtype)
        return tuple.__new__(Scaled, (like.new_empty(*shape, dtype=cast.dtype), scale, cast.block))  # the quicker way

    def stacked(self, like: Tensor) -> Stack:
        """Allocates uninitialised codes and scales for each matrix of `like`."""
        strides = (math.prod(self.scale_shape), *self.scale_strides)
        scale = like.new_empty_strided((len(like), *self.scale_shape), strides, dtype=self.cast.scale_dtype)
        return Stack(like.new_empty(len(like), *self.shape, dtype=self.cast.dtype), scale, self.cast.block)


def allocator(rows: int, columns: int, cast: Cast, align: int = 1) -> Allocation:
    """Plans the memory of a cast's result, whose width is rounded up to `align`."""
    down, across = block_count(rows, cast.block[0]), block_count(columns, cast.block[1])
    # A matmul reads one column of a strip's scales per step.
    strides = (1, down) if cast.block == PER_STRIP and align > 1 else (across, 1)
    return Allocation((rows, round_up(columns, align)), (down, across), strides, cast)


def allocate(like: Tensor, rows: int, columns: int, cast: Cast, align: int = 1) -> Scaled:
    return allocator(rows, columns, cast, align)(like)


def allocate_operands(x: Tensor, cast: Cast, plain: bool, transposed: bool, align: int) -> list[Scaled]:
    """Allocates the result of casting `x`, its transpose, or both."""
    rows, columns = x.shape
    return [allocate(x, *shape, cast, align) for shape in [(rows, columns)] * plain + [(columns, rows)] * transposed]


def spread(scale: Tensor, dim: int, extent: int, size: int) -> Tensor:
    """Returns one scale per index along `dim`, or a single one that broadcasts."""
    if extent in (WHOLE, 1):
        return scale
    return scale.repeat_interleave(extent, dim).narrow(dim, 0, size)


def element_scales(scale: Tensor, block: Block, shape: tuple[int, ...]) -> Tensor:
    """Returns the scales in a form that broadcasts against a matrix of `shape`."""
    return spread(spread(scale, 1, block[1], shape[1]), 0, block[0], shape[0])


def pad_codes(codes: Tensor, rows: int, columns: int) -> Tensor:
    """Appends zero codes, up to the given size."""
    if codes.shape[0] == rows and codes.shape[1] == columns:
        return codes
    margins = (0, columns - codes.shape[1], 0, rows - codes.shape[0])
    return torch.nn.functional.pad(codes.view(torch.uint8), margins).view(codes.dtype)


def with_contiguous_rows(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else x.clone(memory_format=torch.contiguous_format)
