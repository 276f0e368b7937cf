"""Casts to FP8 and back, each on the fastest kernel that takes it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8bridge.kernels import devices, miniatures, ops, plans, proofs, reference, self_tests
from fp8bridge.kernels.plans import KNOWN
from fp8bridge.kernels.scaling import (
    ALIGNMENT,
    E4M3,
    FAST_CODES,
    FLOAT_DTYPES,
    PER_GROUP,
    PER_ROW,
    PER_STRIP,
    PER_TENSOR,
    PER_TILE,
    WHOLE,
    Block,
    Cast,
    Scaled,
    Shard,
    allocate_operands,
    check_float,
    check_scales,
    pad_codes,
    round_up,
)

FAST_BLOCKS = (PER_TENSOR, PER_ROW, PER_STRIP, PER_TILE, PER_GROUP)


class Deferred(NamedTuple):
    """A float matrix that need not be made, because a GPU kernel converts its source as it reads."""

    source: Tensor | Scaled
    dtype: torch.dtype

    def floats(self) -> Tensor:
        source = self.source
        return dequantize(source, self.dtype) if isinstance(source, Scaled) else source.to(self.dtype)


class Shared(NamedTuple):
    """The ranks split a dimension, and have at most `step` of it each. `maximum` reduces in place, across them."""

    dim: int
    step: int
    maximum: Callable[[Tensor], object]


def quantize(x: Tensor | Deferred, cast: Cast) -> Scaled:
    return _quantize(x, cast, True, False, 1)[0]


def operands(
    x: Tensor | Deferred, plain: Cast | None, transposed: Cast | None, shared: Shared | None = None
) -> tuple[Scaled | None, Scaled | None]:
    """`x` and `x.T`, each quantized if it has a cast, and padded with zero codes to a width that tensor cores take."""
    if plain is not None and plain == transposed:
        first, second = _quantize(x, plain, True, True, ALIGNMENT, shared)
        return first, second
    return (
        None if plain is None else _quantize(x, plain, True, False, ALIGNMENT, shared)[0],
        None if transposed is None else _quantize(x, transposed, False, True, ALIGNMENT, shared)[0],
    )


def can_share(x: Tensor | Deferred, cast: Cast) -> bool:
    """Whether `operands` can exchange amaxes between its two passes. The answer is the same on every rank."""
    return cast.block in (PER_TENSOR, PER_ROW) and reads_directly(x, cast)


def encode(x: Tensor | Deferred, amax: Tensor, cast: Cast, align: int = 1) -> Scaled:
    """Quantizes part of a larger matrix, with the amax that each block has in the whole."""
    check_float(x.dtype)
    if isinstance(x, Deferred):
        source, dtype = x
        if (
            isinstance(source, Tensor)
            and source.numel()
            and reads_directly(x, cast)
            and _can_encode(source, cast, dtype, align)
        ):
            out: Scaled = ops.kernels_of("gpu").encode(source, amax, cast, align, dtype)
            return out
        x = x.floats()
    tier = _tier(x, cast)
    if tier == "reference" or (tier == "gpu" and not _can_encode(x, cast, x.dtype, align)):
        return reference.quantize(x.detach(), cast, align, amax)
    return ops.encode(tier, x, amax, cast, align)


def quantize_product(x: Tensor, factors: Tensor, cast: Cast) -> Scaled:
    """Of `x` times an fp32 factor for each column."""
    is_fused = reads_directly(x, cast) and ops.kernels_of("gpu").casts.takes_whole_rows(x, cast)
    if is_fused and proofs.passes_self_test(
        "cast", self_tests.quantize_product, x.device, cast, x.dtype, _like(x, cast)
    ):
        out: Scaled = ops.kernels_of("gpu").quantize_product(x, factors.contiguous(), cast)
        return out
    return quantize(x.float() * factors, cast)


def quantize_with_scale(x: Tensor, cast: Cast, scale: float) -> Scaled:
    """With one fixed scale, past which values saturate. NaN or inf in `x` still makes the scale non-finite."""
    amax = reference.block_amax(x.detach(), PER_TENSOR) * 0 + scale * torch.finfo(cast.dtype).max
    return encode(x, amax, Cast(PER_TENSOR, cast.dtype, cast.rule, cast.least_amax))


def dequantize(matrix: Scaled, dtype: torch.dtype) -> Tensor:
    check_scales(matrix)
    codes, tier = matrix.codes, devices.tier(matrix.codes.device)
    if tier == "reference" or codes.numel() == 0 or codes.dtype not in FAST_CODES or dtype not in FLOAT_DTYPES:
        return reference.dequantize(matrix, dtype)
    if tier == "gpu" and not proofs.passes_self_test(
        "dequantize", self_tests.dequantize, codes.device, matrix.form(), dtype, _like(codes)
    ):
        return reference.dequantize(matrix, dtype)
    return ops.dequantize(tier, matrix, dtype)


def aligned(matrix: Scaled, align: int) -> Scaled:
    """Padded with zero codes to a multiple of `align`, and on a GPU row-major: tensor cores read along a row."""
    codes, width = matrix.codes, round_up(matrix.codes.shape[1], align)
    tier, is_ready = devices.tier(codes.device), width == codes.shape[1] and codes.is_contiguous()
    is_copied = tier == "gpu" and not is_ready and codes.numel() and ops.is_plain_eager(codes)
    if is_copied and proofs.passes_self_test("transpose", self_tests.row_major, codes.device, _like(codes), align):
        return Scaled(ops.kernels_of(tier).row_major(codes, width), matrix.scale, matrix.block)
    codes = pad_codes(codes, codes.shape[0], width)
    return Scaled(codes if tier == "cpu" else codes.contiguous(), matrix.scale, matrix.block)


def measure(shards: Sequence[Shard], block: Block, dtype: torch.dtype, out: Tensor) -> None:
    """Enters the amax of each shard's blocks, as `dtype` rounds it, into `out`: zeroed int32, for the bits of fp32."""
    is_plain = all(each.data.device == out.device and each.data.stride(1) == 1 for each in shards)
    first = shards[0].data
    is_fused = is_plain and reads_directly(first, Cast(block)) and ops.kernels_of("gpu").amax.takes_shards(block)
    if is_fused and proofs.passes_self_test(
        "amax of shards", self_tests.measure, out.device, block, first.dtype, dtype
    ):
        ops.kernels_of("gpu").amax.of_shards(shards, block, dtype, out)
        return
    for shard in shards:
        reference.measure(shard, block, dtype, out)


def reads_directly(x: Tensor | Deferred, cast: Cast) -> bool:
    """Whether a GPU kernel can be launched on it, with no op in between."""
    source = x.source if isinstance(x, Deferred) else x
    if isinstance(source, Scaled):
        codes, scale, block = source
        if (block, codes.dtype, scale.dtype) != (PER_ROW, E4M3, torch.float32) or not scale.is_contiguous():
            return False
        source = codes
    elif source.dtype not in FLOAT_DTYPES:
        return False
    return devices.tier(source.device) == "gpu" and cast.dtype in FAST_CODES and ops.is_plain_eager(source)


def _like(x: Tensor, by_rows: Cast | None = None) -> miniatures.Miniature:
    """A compiled graph must not depend on the sizes, and so tests the usual form."""
    if not (ops.is_plain_eager(x) and proofs.is_required(x.device)):
        return miniatures.DENSE
    in_one_pass = by_rows is not None and by_rows.block == PER_ROW and x.stride(1) == 1
    return miniatures.of_whole_rows(x) if in_one_pass else miniatures.of(x)


def _can_encode(x: Tensor, cast: Cast, dtype: torch.dtype, align: int) -> bool:
    return proofs.passes_self_test("encode", self_tests.encode, x.device, cast, x.dtype, dtype, _like(x), align)


def _can_quantize(
    x: Tensor, cast: Cast, dtype: torch.dtype, plain: bool, transposed: bool, align: int, shared: Shared | None = None
) -> bool:
    like, shared_dim = _like(x, None if transposed else cast) if x.numel() else miniatures.DENSE, shared and shared.dim
    form = cast, x.dtype, dtype, plain, transposed, like, align, shared_dim
    return proofs.passes_self_test("cast", self_tests.quantize, x.device, *form)


def _tier(x: Tensor, cast: Cast) -> str:
    """Plain torch code lets the compiler fuse the pass that finds an amax into whatever produced `x`."""
    is_fused = torch.compiler.is_compiling() and cast.block[1] == WHOLE and devices.compiler_rounds_once(x.device)
    return "reference" if is_fused or x.numel() == 0 or cast.dtype not in FAST_CODES else devices.tier(x.device)


def _quantize(
    x: Tensor | Deferred, cast: Cast, plain: bool, transposed: bool, align: int, shared: Shared | None = None
) -> list[Scaled]:
    if shared is not None or isinstance(x, Deferred):
        return _fused(x if isinstance(x, Deferred) else Deferred(x, x.dtype), cast, plain, transposed, align, shared)
    if not ops.is_plain_eager(x):
        return _plan(x, cast, plain, transposed, align, False)(x)
    key = (x.shape, x.stride(), x.dtype, x.device, cast, plain, transposed, align)
    out: list[Scaled] = (KNOWN.get(key) or plans.remember(key, _plan(x, cast, plain, transposed, align, True)))(x)
    return out


def _plan(
    x: Tensor, cast: Cast, plain: bool, transposed: bool, align: int, is_direct: bool
) -> Callable[[Tensor], list[Scaled]]:
    check_float(x.dtype)
    tier = _tier(x, cast)
    if tier == "reference" and is_direct and x.is_meta:  # it has no values, and torch's arithmetic on it is slow
        return lambda x: allocate_operands(x, cast, plain, transposed, align)
    is_fast = tier != "reference" and cast.block in FAST_BLOCKS
    if not is_fast or (tier == "gpu" and not _can_quantize(x, cast, x.dtype, plain, transposed, align)):
        return lambda x: reference.operands(x.detach(), cast, plain, transposed, align)
    if not is_direct:
        return lambda x: ops.quantize(tier, x, cast, plain, transposed, align)
    run: Callable[[Tensor], list[Scaled]] = ops.kernels_of(tier).plan_quantize(x, cast, plain, transposed, align)
    return run


def _fused(x: Deferred, cast: Cast, plain: bool, transposed: bool, align: int, shared: Shared | None) -> list[Scaled]:
    check_float(x.dtype)
    data, row_scales = x.source[:2] if isinstance(x.source, Scaled) else (x.source, None)
    if shared is None and not (data.numel() and cast.block in FAST_BLOCKS and reads_directly(x, cast)):
        return _quantize(x.floats(), cast, plain, transposed, align)
    how = (cast, plain, transposed, align, x.dtype, shared and shared[:2])
    key = (plans.layout(data), *how)
    if (run := KNOWN.get(key)) is None:
        if not _can_quantize(data, cast, x.dtype, plain, transposed, align, shared):
            sides = [False] * plain + [True] * transposed
            return _by_the_reference(x.floats().detach(), cast, sides, align, shared)
        run = plans.remember(key, ops.kernels_of("gpu").plan_quantize(data, *how))
    out: list[Scaled] = run(data, row_scales, shared and shared.maximum)
    return out


def _by_the_reference(x: Tensor, cast: Cast, sides: list[bool], align: int, shared: Shared | None) -> list[Scaled]:
    """It makes the kernel's own exchange, because on other ranks the kernel may have passed its self-test."""
    results, amax = [], None
    for is_turned in sides:
        source = x.t() if is_turned else x
        if amax is None or cast.block != PER_TENSOR:
            amax = reference.block_amax(source, cast.block)
            if shared is not None and (cast.block == PER_TENSOR or shared.dim != is_turned):
                count = ops.kernels_of("gpu").exchanged_parts(x, cast.block, shared[:2])
                parts = amax.view(torch.int32).flatten().repeat(count)
                shared.maximum(parts)
                amax = parts.view(count, *amax.shape).amax(0).view(torch.float32)
        results.append(reference.quantize(source, cast, align, amax))
    return results
