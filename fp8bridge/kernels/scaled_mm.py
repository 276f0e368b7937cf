"""The one call to `torch._scaled_mm`."""

import math

import torch
from torch import Tensor

from fp8bridge._torch.dispatch import scaled_mm
from fp8bridge.kernels import devices, swizzle
from fp8bridge.kernels.protocol import Kernel, Operands, refusal_of_codes
from fp8bridge.kernels.scaling import (
    ALIGNMENT,
    E5M2,
    MX,
    MX_WIDTH,
    PER_GROUP,
    PER_ROW,
    PER_TENSOR,
    WHOLE,
    Matmul,
    Scaled,
    pad_codes,
    round_up,
    spread,
    with_float_scales,
)


class ScaledMm(Kernel):
    @property
    def name(self) -> str:
        return f"{'triton' if devices.HAS_TRITON else 'reference'} + scaled_mm"  # the first makes the casts

    def refusal(self, operands: Operands) -> str | None:
        device, a, b, _, dtype = operands
        if a is None:
            return "it needs both operands in FP8"
        if a[:3] == b[:3] == MX[:3]:
            return None if devices.has_mx_scaling(device) else "MX scales need sm100 and torch 2.8"
        if a.block[1] != WHOLE or b.block[1] != WHOLE or (a.dtype == E5M2 and b.dtype == E5M2):
            return "it takes neither block scales nor two e5m2 operands"
        if not devices.has_fp8_cores(device):
            return "it needs an NVIDIA GPU from sm89 on"
        if a.block == b.block == PER_TENSOR:
            return refusal_of_codes(operands)
        if not devices.has_row_scaling(device):
            return "this torch has no row scales for this GPU"
        if b.dtype == E5M2 or not (dtype == torch.bfloat16 or devices.has_cublas_scaling(device)):
            return "with row scales it takes no e5m2 weight, and here it gives only bf16"
        return refusal_of_codes(operands)

    def multiply(self, a: Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Tensor:
        return matmul(a, b, bias, dtype, fast)

    def plan(self, a: Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Matmul | None:
        """Operands that need no padding and no copy go straight to the call."""
        per_row = a.block == b.block == PER_ROW
        is_ready = (
            (per_row or a.block == b.block == PER_TENSOR)
            and all(size % ALIGNMENT == 0 for size in b.codes.shape)
            and all(_is_row_major(each) for each in (*a[:2], *b[:2]))
            and a.scale.dtype == b.scale.dtype == torch.float32
            and (bias is None or (bias.dtype == dtype != torch.float32 and bias.is_contiguous()))
        )

        def run(a: Scaled, b: Scaled, bias: Tensor | None) -> Tensor:
            (left, a_scale, _), (right, b_scale, _) = a, b
            addresses = left.data_ptr(), a_scale.data_ptr(), right.data_ptr(), b_scale.data_ptr()
            if math.gcd(ALIGNMENT, *addresses, 0 if bias is None else bias.data_ptr()) != ALIGNMENT:
                return matmul(a, b, bias, dtype, fast)
            b_scale = b_scale.view(1, -1) if per_row else b_scale
            return scaled_mm(left, right.t(), a_scale, b_scale, bias=bias, out_dtype=dtype, use_fast_accum=fast)

        return run if is_ready else None


def matmul(a: Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast_accumulation: bool) -> Tensor:
    """`a @ b.T + bias` for any sizes and strides."""
    rows, columns = a.codes.shape[0], b.codes.shape[0]
    is_mx, padded_columns = a.block == PER_GROUP, round_up(columns, ALIGNMENT)
    inner = round_up(a.codes.shape[1], MX_WIDTH if is_mx else ALIGNMENT)
    left = dense(pad_codes(a.codes, rows, inner))
    right = dense(pad_codes(b.codes, padded_columns, inner)).t()
    a_scale, b_scale = (
        swizzle.swizzled(each.scale).view(torch.float8_e8m0fnu) if is_mx else with_float_scales(each).scale
        for each in (a, b)
    )
    per_row = not is_mx and (a.block != PER_TENSOR or b.block != PER_TENSOR)
    if per_row:
        a_scale = spread(a_scale, 0, a.block[0], rows).expand(rows, 1)
        b_scale = spread(b_scale, 0, b.block[0], columns).expand(columns, 1).t()
    a_scale, b_scale, fast_accumulation = dense(a_scale), dense(b_scale), fast_accumulation and not is_mx

    if per_row and padded_columns != columns:
        b_scale = torch.nn.functional.pad(b_scale, (0, padded_columns - columns))
    if bias is not None and bias.dtype == dtype != torch.float32 and padded_columns == columns:
        return _call(left, right, a_scale, b_scale, dense(bias), dtype, fast_accumulation)
    out = _call(left, right, a_scale, b_scale, None, dtype, fast_accumulation)
    if padded_columns != columns:
        out = out[:, :columns].contiguous()
    return (out if bias is None else out + bias).to(dtype)


def _is_row_major(matrix: Tensor) -> bool:
    return matrix.stride() == (matrix.shape[1], 1)


def dense(tensor: Tensor) -> Tensor:
    """Row-major by its strides, even along a dimension of one, and on the 16-byte boundary that cuBLAS wants."""
    is_aligned = torch.compiler.is_compiling() or tensor.storage_offset() * tensor.element_size() % ALIGNMENT == 0
    if is_aligned and tensor.is_contiguous():
        return tensor.view(-1).view(tensor.shape)
    return tensor.clone(memory_format=torch.contiguous_format)


def _call(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype, fast: bool
) -> Tensor:
    # CUDA's rules, asserted on every device: the CPU version accepts anything, and would hide a GPU error from tests.
    assert a.shape[1] % ALIGNMENT == 0 and b.shape[1] % ALIGNMENT == 0, "widths must be multiples of 16"
    assert a.stride(1) == 1 and b.stride(0) == 1, "a must be row-major and b column-major"
    assert not (a.dtype == E5M2 and b.dtype == E5M2), "e5m2 cannot multiply e5m2"
    assert a_scale.dtype == b_scale.dtype, "both scales must be fp32, or both E8M0"
    if a_scale.dtype != torch.float32:
        blocks, rest = divmod(a.shape[1], MX_WIDTH)
        assert rest == 0 and not fast, "MX needs whole blocks, and has no fast accumulation"
        assert a_scale.shape == (swizzle.size(a.shape[0], blocks),), "MX scales must be padded and swizzled"
        assert b_scale.shape == (swizzle.size(b.shape[1], blocks),), "MX scales must be padded and swizzled"
    elif b_scale.numel() > 1:
        assert a_scale.shape == (a.shape[0], 1) and b_scale.shape == (1, b.shape[1]), "one scale per row and column"
        assert dtype == torch.bfloat16 or devices.has_cublas_scaling(a.device), "row scales need a bf16 result"
    else:
        assert a_scale.numel() == 1, "both scales must be scalars, or neither"
    assert bias is None or bias.dtype == dtype != torch.float32, "a bias needs a 16-bit result of its own dtype"
    return scaled_mm(a, b, a_scale, b_scale, bias=bias, out_dtype=dtype, use_fast_accum=fast)
