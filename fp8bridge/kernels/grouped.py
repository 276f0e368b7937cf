"""The matmuls of stacked experts: one call for all groups of tokens, each with a matrix of its own.

The tokens are sorted by group, and `ends` has the index after each group's last. Any that follow give zeros.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from fp8bridge.errors import Error
from fp8bridge.kernels import choice, devices, miniatures, ops, proofs, scaled_grouped_mm, self_tests
from fp8bridge.kernels.scaling import (
    ALIGNMENT,
    E8M0,
    FAST_CODES,
    FEW_TOKENS,
    MATMUL_WIDTHS,
    PER_ROW,
    PER_STRIP,
    PER_TENSOR,
    WHOLE,
    Cast,
    Scaled,
    Stack,
    block_count,
    check_float,
)


def kernel_name(device: torch.device, a: Cast | None, weight: Cast) -> str:
    tier = _tier(device, weight)
    if tier == "cpu":
        return f"{choice.choose(device, None, Cast(PER_STRIP)).name}, grouped"
    kernels = gpu_kernels(device, a, weight, torch.bfloat16) if tier == "gpu" else []
    names = [each.NAME for each in kernels if not proofs.has_failed(each.NAME)]
    if names[:1] == [scaled_grouped_mm.NAME]:
        return f"{names[0]} for many bf16 tokens, or {[*names, 'a loop'][1]}"
    return names[0] if names else f"{choice.choose(device, None, weight).name}, an expert at a time"


def gpu_kernels(device: torch.device, a: Cast | None, b: Cast, dtype: torch.dtype) -> list[Any]:
    """Modules with a `NAME`, a `matmul` and an `outer`. The first to pass its self-test runs, or else a loop does."""
    ours = ops.kernels_of("gpu").grouped
    return [scaled_grouped_mm, ours] if scaled_grouped_mm.takes(device, a, b, dtype) else [ours]


def by_strips(cast: Cast) -> Cast:
    """The form in which `outer` meets a cast. Row scales stay, because they are the same in all strips of a group."""
    return cast._replace(block=PER_STRIP) if cast.block == PER_TENSOR else cast


def matmul(a: Tensor | Scaled, b: Stack, ends: Tensor, dtype: torch.dtype) -> Tensor:
    """`a[group] @ b[group].T`. `a` is float, or has one scale, or scales for each token."""
    left, a_scale, a_block = a if isinstance(a, Scaled) else (a, None, (WHOLE, WHOLE))
    if left.dim() != 2 or left.shape[1] != b.codes.shape[2] or ends.shape != b.codes.shape[:1]:
        raise Error(
            f"Cannot multiply tokens of shape {tuple(left.shape)}, with offsets of shape {tuple(ends.shape)}, by "
            f"{b.codes.shape[0]} experts that take {b.codes.shape[2]} inputs. Make the sizes agree."
        )
    if left.device != b.codes.device or ends.device != left.device:
        raise Error(f"The FP8 experts are on {b.codes.device}, and their input is not. Move them to one device.")
    check_float(dtype)
    run: Any = _matmul if _is_direct(left, b.codes) else torch.ops.fp8bridge.grouped_matmul
    out: Tensor = run(left, a_scale, a_block, b.codes, b.scale, b.block, ends.to(torch.int32).contiguous(), dtype)
    return out


def outer(a: Scaled, b: Scaled, ends: Tensor, dtype: torch.dtype, by_rows: bool = False) -> Tensor:
    """`a[:, group] @ b[:, group].T` for each group, stacked. All three come from `group_casts`, maybe `by_rows`."""
    run: Any = _outer if _is_direct(a.codes, b.codes) else torch.ops.fp8bridge.grouped_outer
    out: Tensor = run(a.codes, a.scale, b.codes, b.scale, ends, dtype, by_rows)
    return out


def float_outer(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """Returns `a[group].T @ b[group]` for each group of float tokens, stacked. It waits for the device."""
    out: Tensor = torch.ops.fp8bridge.grouped_float_outer(a, b, ends)
    return out


def _float_outer(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    out = a.new_zeros((len(ends), a.shape[1], b.shape[1]))
    for index, start, end in _spans(_edges(ends, len(a))):
        torch.mm(a[start:end].t(), b[start:end], out=out[index])
    return out


def _is_direct(left: Tensor, right: Tensor) -> bool:
    return ops.is_plain_eager(left, right) and not (left.is_meta and devices.tier(left.device) == "reference")


def _tier(device: torch.device, weight: Cast) -> str:
    tier = devices.tier(device)
    return tier if (tier == "gpu" or weight.block[1] in MATMUL_WIDTHS) and weight.dtype in FAST_CODES else "reference"


def _edges(ends: Tensor, size: int) -> list[int]:
    """It waits for the device."""
    edges = [0, *ends.tolist()]
    if edges != sorted(edges) or edges[-1] > size:
        raise Error(
            f"The offsets of a grouped matmul must rise from 0 to at most {size} tokens, not {edges[1:]}. "
            "Pass the running sum of the experts' token counts."
        )
    return edges


def _spans(edges: list[int]) -> list[tuple[int, int, int]]:
    """Each group that is not empty, with its start and end."""
    return [(index, start, end) for index, (start, end) in enumerate(itertools.pairwise(edges)) if start < end]


def _matmul(
    a: Tensor, a_scale: Tensor | None, a_block: Any, b: Tensor, b_scale: Tensor, b_block: Any, ends: Tensor,
    dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    left = a if a_scale is None else Scaled(a, a_scale, (a_block[0], a_block[1]))
    stack, tier = Stack(b, b_scale, (b_block[0], b_block[1])), _tier(a.device, Cast(b_block, b.dtype))
    if not (a.numel() and b.numel()):
        return a.new_zeros((a.shape[0], b.shape[1]), dtype=dtype)
    counts = (b.shape[0], block_count(b.shape[1], b_block[0]), block_count(b.shape[2], b_block[1]))
    # They are read by address.
    if (b_scale.shape, b_scale.device) != (counts, b.device) or b_scale.dtype not in (torch.float32, E8M0):
        raise Error(f"FP8 experts of shape {tuple(b.shape)} have scales that do not fit them. Quantize them again.")
    if tier == "gpu":
        cast, has_many = left.form() if isinstance(left, Scaled) else None, len(a) > FEW_TOKENS * len(b)
        kernels = gpu_kernels(a.device, cast, stack.form(), dtype)
        form = cast or a.dtype, stack.form(), dtype, b.stride(2) != 1, has_many
        # The kernel is compiled for each power of two of experts.
        least = 1 << len(b).bit_length() - 1
        sizes = least, miniatures.size(b.shape[1], self_tests.COLUMNS), miniatures.inner_size(b.shape[2])
        for kernel in kernels if has_many and scaled_grouped_mm.fits(a, b, len(b)) else kernels[-1:]:
            if proofs.passes_self_test(kernel.NAME, self_tests.grouped_matmul, a.device, *form, kernel.matmul, sizes):
                return kernel.matmul(left, stack, ends, dtype)  # type: ignore[no-any-return]
    out, edges = a.new_zeros((a.shape[0], b.shape[1]), dtype=dtype), _edges(ends, a.shape[0])
    # C reads along the inner dimension. Bytes that lie the other way are turned, an expert at a time.
    if tier == "cpu" and b.stride(2) == 1:
        ops.kernels_of(tier).grouped_matmul(left, stack, ends, out)
        return out
    for index, start, end in _spans(edges):
        rows: Tensor | Scaled = a[start:end]
        if isinstance(left, Scaled):
            rows = Scaled(a[start:end], left.scale[start:end] if left.block[0] else left.scale, left.block)
        out[start:end] = choice.matmul(rows, stack.matrix(index), None, dtype)
    return out


def _outer(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, ends: Tensor, dtype: torch.dtype, by_rows: bool
) -> Tensor:
    width, tier = a.shape[1] // a_scale.shape[1], devices.tier(a.device)
    operands = Scaled(a, a_scale, (1, width)), Scaled(b, b_scale, (1, width))
    if tier == "gpu":
        first, second = (each.form()._replace(block=PER_ROW) if by_rows else each.form() for each in operands)
        kernels = gpu_kernels(a.device, first, second, dtype)
        is_aligned = len(a) % ALIGNMENT == 0 and scaled_grouped_mm.fits(a, b, len(ends))
        columns = miniatures.size(len(b), 2 * self_tests.COLUMNS)
        for kernel in kernels if is_aligned else kernels[-1:]:
            if proofs.passes_self_test(
                kernel.NAME, self_tests.grouped_outer, a.device, first, second, dtype, kernel.outer, columns
            ):
                return kernel.outer(*operands, ends, dtype)  # type: ignore[no-any-return]
    out, edges = a.new_zeros((len(ends), a.shape[0], b.shape[0]), dtype=dtype), _edges(ends, a.shape[1])
    if tier == "cpu":
        ops.kernels_of(tier).grouped_outer(*operands, ends, out)
        return out
    for index, start, end in _spans(edges):
        strips = slice(start // width, end // width)
        left, right = (Scaled(each.codes[:, start:end], each.scale[:, strips], each.block) for each in operands)
        out[index] = choice.matmul(left, right, None, dtype)
    return out


ops.define(
    "grouped_matmul",
    "(Tensor a, Tensor? a_scale, int[] a_block, Tensor b, Tensor b_scale, int[] b_block, Tensor ends, "
    "ScalarType dtype) -> Tensor",
    _matmul,
    lambda a, a_scale, a_block, b, b_scale, b_block, ends, dtype: a.new_empty((a.shape[0], b.shape[1]), dtype=dtype),
)
ops.define(
    "grouped_outer",
    "(Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, Tensor ends, ScalarType dtype, bool by_rows) -> Tensor",
    _outer,
    lambda a, a_scale, b, b_scale, ends, dtype, _: a.new_empty((len(ends), a.shape[0], b.shape[0]), dtype=dtype),
)
ops.define(
    "grouped_float_outer",
    "(Tensor a, Tensor b, Tensor ends) -> Tensor",
    _float_outer,
    lambda a, b, ends: a.new_empty((len(ends), a.shape[1], b.shape[1])),
)
