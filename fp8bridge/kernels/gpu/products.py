"""Triton functions for the matmuls of two FP8 operands: the order of their tiles, and the loop along one."""

from typing import Any

import triton
import triton.language as tl

from fp8bridge.kernels.devices import IS_INTERPRETED, Gpu
from fp8bridge.kernels.gpu.codes import as_float, decode
from fp8bridge.kernels.scaling import BLOCK_WIDTH, E5M2, E8M0, MX_WIDTH, Cast

_MX = tl.constexpr(MX_WIDTH)
_MX_DEPTH = 64


@triton.jit
def tile_of(program, tiles_down, tiles_across, GROUP: tl.constexpr):
    """Returns a program's row and column of tiles. GROUP rows run together, and so share operands in the L2 cache."""
    first = program // (GROUP * tiles_across) * GROUP
    place, height = program % (GROUP * tiles_across), min(tiles_down - first, GROUP)
    return first + place % height, place // height


@triton.jit
def _codes(pointers, mask, FP8_CORES: tl.constexpr):
    """With NVIDIA's FP8 tensor cores the pointers have an FP8 type. Bytes would take a detour through registers."""
    if mask is None:
        codes = tl.load(pointers)
    elif FP8_CORES:
        codes = tl.load(pointers, mask=mask, other=0.0)
    else:
        codes = tl.load(pointers, mask=mask, other=0)
    return codes


@triton.jit
def _operand(codes, E5M2: tl.constexpr, FP8_CORES: tl.constexpr, FNUZ: tl.constexpr, PACKED: tl.constexpr):
    """As fnuz, a byte has half its value, but for minus zero, which would be NaN."""
    if FNUZ:
        values = (
            tl.where(codes == 0x80, 0, codes).to(tl.uint8).to(tl.float8e5b16 if E5M2 else tl.float8e4b8, bitcast=True)
        )
    elif FP8_CORES:
        values = codes
    else:
        values = decode(codes, tl.float16, E5M2, PACKED)
    return values


@triton.jit
def _mx_operand(codes, scales, across, start, inner, E5M2: tl.constexpr, MX: tl.constexpr, PACKED: tl.constexpr):
    """Has the inner dimension last. A code times a power of two is exact in bf16."""
    ROWS: tl.constexpr = codes.shape[0]
    DEPTH: tl.constexpr = codes.shape[1]
    groups = tl.minimum(start // _MX + tl.arange(0, DEPTH // _MX), (inner - 1) // _MX)
    scale = as_float(tl.load(scales[:, None] + groups[None, :] * across)).to(MX)
    values = tl.reshape(decode(codes, MX, E5M2, PACKED), (ROWS, DEPTH // _MX, _MX))
    return tl.reshape(values * scale[:, :, None], (ROWS, DEPTH))


@triton.jit
def scaled_product(
    a, a_scales, a_across, b, b_scales, b_across, b_step, inner,
    A_E5M2: tl.constexpr, B_E5M2: tl.constexpr, A_WIDTH: tl.constexpr, B_WIDTH: tl.constexpr, MX: tl.constexpr,
    ONE_B_SCALE: tl.constexpr, RAGGED: tl.constexpr, FP8_CORES: tl.constexpr, FNUZ: tl.constexpr, PACKED: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    """Returns a tile of `a @ b.T`. `a` and `b` point at the start of each row, and so do their scales.

    With MX, which is then a float type, the scales go onto the operands. Otherwise each step's sums are scaled.
    """
    k = tl.arange(0, DEPTH)
    total = tl.zeros((a.shape[0], b.shape[0]), tl.float32)
    lefts, rights = a[:, None] + k[None, :], b[:, None] + k[None, :].to(tl.int64) * b_step
    for start in range(0, inner, DEPTH):
        if RAGGED:
            inside = k[None, :] < inner - start
            left, right = _codes(lefts, inside, FP8_CORES), _codes(rights, inside, FP8_CORES)
        else:
            left, right = _codes(lefts, None, FP8_CORES), _codes(rights, None, FP8_CORES)
        if MX is not None:
            x = _mx_operand(left, a_scales, a_across, start, inner, A_E5M2, MX, PACKED)
            y = _mx_operand(right, b_scales, b_across, start, inner, B_E5M2, MX, PACKED)
            total = tl.dot(x, tl.trans(y), total)
        else:
            # Before the product, so that they arrive while the tensor cores work.
            a_scale = as_float(tl.load(a_scales + start // A_WIDTH * a_across))
            b_scale = as_float(tl.load(b_scales + start // B_WIDTH * b_across))
            x = _operand(left, A_E5M2, FP8_CORES, FNUZ, PACKED)
            sums = tl.dot(x, tl.trans(_operand(right, B_E5M2, FP8_CORES, FNUZ, PACKED)))
            if ONE_B_SCALE:
                total += sums * (a_scale * b_scale)[:, None]
            else:
                total += sums * a_scale[:, None] * b_scale[None, :]
        lefts += DEPTH
        rights += DEPTH * b_step
    if FNUZ:
        total *= 4
    return total


def is_mx(a: Cast, b: Cast) -> bool:
    """Returns whether the loop multiplies in bf16. FP8 cores would wait for a rescaling every 32 values."""
    return all(each.block[1] == MX_WIDTH and each.scale_dtype == E8M0 for each in (a, b))


def constants(a: Cast, b: Cast, inner: int, tile_width: int, gpu: Gpu) -> dict[str, Any]:
    """Returns those of `scaled_product`."""
    a_width, b_width, in_bf16 = a.block[1] or BLOCK_WIDTH, b.block[1] or BLOCK_WIDTH, is_mx(a, b)
    depth = _MX_DEPTH if in_bf16 else min(a_width, b_width)
    return {
        "A_E5M2": a.dtype == E5M2,
        "B_E5M2": b.dtype == E5M2,
        "A_WIDTH": a_width,
        "B_WIDTH": b_width,
        "MX": (tl.float32 if IS_INTERPRETED else tl.bfloat16) if in_bf16 else None,  # the interpreter has no bf16
        "ONE_B_SCALE": b.block[0] % tile_width == 0 and not in_bf16,
        "RAGGED": inner % depth != 0,
        "FP8_CORES": gpu.fp8_cores and not (gpu.is_fnuz or in_bf16),
        "FNUZ": gpu.is_fnuz and not in_bf16,
        "PACKED": gpu.has_ptx,
        "DEPTH": depth,
    }
