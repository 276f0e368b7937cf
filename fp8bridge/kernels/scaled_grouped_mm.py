"""torch's grouped FP8 matmul, which takes row scales. It has the functions of `gpu/grouped.py`."""

import torch
from torch import Tensor

from fp8bridge._torch.dispatch import scaled_grouped_mm
from fp8bridge.kernels import devices, ops
from fp8bridge.kernels.scaled_mm import dense
from fp8bridge.kernels.scaling import ALIGNMENT, BLOCK_WIDTH, E4M3, E8M0, PER_ROW, Cast, Scaled, Stack

NAME = "scaled_grouped_mm"
_MOST_GROUPS = 1023


def takes(device: torch.device, a: Cast | None, b: Cast, dtype: torch.dtype) -> bool:
    by_rows = all(each and each[:2] == (PER_ROW, E4M3) and each.scale_dtype != E8M0 for each in (a, b))
    return by_rows and dtype == torch.bfloat16 and devices.has_grouped_row_scaling(device)


def fits(a: Tensor, b: Tensor, groups: int) -> bool:
    """Whether the codes lie as it needs them, with the inner dimension last."""
    sizes = (*b.shape[-2:], a.data_ptr(), b.data_ptr())
    is_dense = a.is_contiguous() and b.is_contiguous()
    return is_dense and groups <= _MOST_GROUPS and all(size % ALIGNMENT == 0 for size in sizes)


def matmul(a: Scaled, b: Stack, ends: Tensor, dtype: torch.dtype) -> Tensor:
    out = scaled_grouped_mm(a.codes, b.codes.mT, dense(a.scale[:, 0]), dense(b.scale[..., 0]), ends, out_dtype=dtype)
    ops.kernels_of("gpu").grouped.zero_tail(out, ends)  # torch leaves those rows unwritten
    return out


def outer(a: Scaled, b: Scaled, ends: Tensor, dtype: torch.dtype) -> Tensor:
    """`group_casts` pads each group to whole strips, and to one at least. Other sizes trip an assert on the device."""
    last_strips = (ends - 1) // BLOCK_WIDTH
    a_scale, b_scale = (each.scale.t().index_select(0, last_strips).flatten() for each in (a, b))
    return scaled_grouped_mm(a.codes, b.codes.t(), a_scale, b_scale, ends, out_dtype=dtype)
