"""Calls the C kernels. Importing this fails where the package was installed without a compiler."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8bridge._torch.dispatch import empty_on_cpu
from fp8bridge.kernels import _cpu, panels
from fp8bridge.kernels.scaling import (
    E4M3,
    E5M2,
    E8M0,
    Cast,
    Matmul,
    Scaled,
    Stack,
    allocator,
    least_quotient,
    with_contiguous_rows,
)

_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, E4M3: 3, E5M2: 4, E8M0: 5}
_LATER = 1  # in place of an address that each call brings
_AMX_TOKENS = 64  # from here on, AMX should gain more than dequantizing the weight costs


def name() -> str:
    return f"cpu ({_cpu.selected()}{'' if _cpu.threaded else ', one thread'})"


def plan_quantize(x: Tensor, cast: Cast, plain: bool, transposed: bool, align: int) -> Callable[..., list[Scaled]]:
    if _lies_by_columns(x):
        turned = plan_quantize(x.t(), cast, transposed, plain, align)
        return lambda x: turned(x.t())[::-1]
    run = _plan_cast(with_contiguous_rows(x), cast, plain, transposed, align, False)
    return run if x.stride(1) == 1 else lambda x: run(with_contiguous_rows(x))


def encode(x: Tensor, amax: Tensor, cast: Cast, align: int) -> Scaled:
    amax, is_turned = amax.float().expand(allocator(len(x), x.shape[1], cast).scale_shape), _lies_by_columns(x)
    x, amax = (x.t(), amax.t().contiguous()) if is_turned else (with_contiguous_rows(x), amax.contiguous())
    return _plan_cast(x, cast, not is_turned, is_turned, align, True)(x, amax.data_ptr())[0]


def dequantize(matrix: Scaled, dtype: torch.dtype) -> Tensor:
    matrix = _row_major(matrix)
    out = matrix.codes.new_empty(matrix.codes.shape, dtype=dtype)
    _cpu.dequantize(_codes(matrix), _floats(out), torch.get_num_threads())
    return out


def copies_to_float(a: Tensor | Scaled, b: Scaled, dtype: torch.dtype) -> bool:
    if isinstance(a, Scaled) or not (_cpu.has_amx and torch.backends.mkldnn.is_available()):
        return False
    return a.dtype == dtype == torch.bfloat16 and a.shape[:-1].numel() >= _AMX_TOKENS


def plan_matmul(a: Any, b: Scaled, bias: Tensor | None, dtype: torch.dtype) -> Matmul:
    is_float, columns = not isinstance(a, Scaled), len(b.codes)
    if copies_to_float(a, b, dtype):
        return lambda a, b, bias: panels.matmul(a, b, bias, dtype)
    shape = (*(a if is_float else a.codes).shape[:-1], columns)
    left, right = _by_rows(a), _by_rows(b)
    fields = _floats(left.flatten(0, -2)) if is_float else _codes(left)
    addend = None if bias is None else (_LATER, _TYPES[bias.dtype], 1, columns, 0)
    call = _cpu.describe(fields, _codes(right), addend, (_LATER, _TYPES[dtype], fields[2], columns, columns))
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    multiply, threads = _cpu.matmul, torch.get_num_threads

    def run(a: Any, b: Scaled, bias: Tensor | None) -> Tensor:
        codes, scale, _ = b
        x, x_scale = (a, 0) if is_float else (a[0], a[1].data_ptr())
        out = empty_on_cpu(shape, strides, dtype)
        addend = 0 if bias is None else bias.data_ptr()
        multiply(
            call, x.data_ptr(), x_scale, codes.data_ptr(), scale.data_ptr(), addend, 0, out.data_ptr(), 0, threads()
        )
        return out

    if left is a and right is b and (bias is None or bias.is_contiguous()):
        return run
    return lambda a, b, bias: run(_by_rows(a), _by_rows(b), None if bias is None else bias.contiguous())


def grouped_matmul(a: Tensor | Scaled, b: Stack, ends: Tensor, out: Tensor) -> None:
    a = _by_rows(a)
    left, steps = _codes(a) if isinstance(a, Scaled) else _floats(a), (b.codes.stride(0), b.scale.stride(0))
    codes = (b.codes.data_ptr(), _TYPES[b.codes.dtype], *b.codes.shape[1:], b.codes.stride(1))
    first = (*codes, b.scale.data_ptr(), _TYPES[b.scale.dtype], *b.scale.stride()[1:], *b.block)
    _cpu.grouped_matmul(left, first, _floats(out), ends.data_ptr(), len(b.codes), *steps, torch.get_num_threads())


def grouped_outer(a: Scaled, b: Scaled, ends: Tensor, out: Tensor) -> None:
    a, b = _row_major(a), _row_major(b)
    _cpu.grouped_outer(_codes(a), _codes(b), _floats(out[0]), ends.data_ptr(), len(ends), torch.get_num_threads())


def _plan_cast(
    x: Tensor, cast: Cast, plain: bool, transposed: bool, align: int, has_amax: bool
) -> Callable[..., list[Scaled]]:
    outputs: list[tuple[int, ...] | None] = [None, None]
    wanted = []
    for turned in [0] * plain + [1] * transposed:
        shape, scale_shape, scale_strides, _ = allocator(x.shape[turned], x.shape[1 - turned], cast, align)
        codes = (_LATER, _TYPES[cast.dtype], *shape, shape[1])
        outputs[turned] = (*codes, _LATER, _TYPES[cast.scale_dtype], *scale_strides, *cast.block)
        wanted.append((turned, (shape, (shape[1], 1), cast.dtype), (scale_shape, scale_strides, cast.scale_dtype)))
    amax = (_LATER, 0, 0, 0, 0) if has_amax else None
    call = _cpu.describe(_floats(x), *outputs, amax, cast.rule, cast.least_amax, least_quotient(x.dtype))
    quantize, threads, block = _cpu.quantize, torch.get_num_threads, cast.block

    def run(x: Tensor, amax: int = 0) -> list[Scaled]:
        results, addresses = [], [(0, 0), (0, 0)]
        for turned, of_codes, of_scale in wanted:
            codes, scale = empty_on_cpu(*of_codes), empty_on_cpu(*of_scale)
            addresses[turned] = codes.data_ptr(), scale.data_ptr()
            results.append(tuple.__new__(Scaled, (codes, scale, block)))  # quicker than the class's own way
        quantize(call, x.data_ptr(), 0, *addresses[0], *addresses[1], amax, 0, threads())
        return results

    return run


def _lies_by_columns(x: Tensor) -> bool:
    return x.stride(1) != 1 and x.stride(0) == 1


def _by_rows(x: Any) -> Any:
    return _row_major(x) if isinstance(x, Scaled) else with_contiguous_rows(x) if x.dim() == 2 else x


def _row_major(matrix: Scaled) -> Scaled:
    down, across = matrix.codes.stride()
    if across == 1:
        return matrix
    out = matrix._replace(codes=matrix.codes.new_empty(matrix.codes.shape))
    if down == 1:
        _cpu.transpose(_codes(matrix.t()), _codes(out), torch.get_num_threads())
    else:
        out.codes.copy_(matrix.codes)
    return out


def _floats(x: Tensor) -> tuple[int, ...]:
    return (x.data_ptr(), _TYPES[x.dtype], *x.shape, x.stride(0))


def _codes(matrix: Scaled) -> tuple[int, ...]:
    codes, scale, block = matrix
    return (
        codes.data_ptr(),
        _TYPES[codes.dtype],
        *codes.shape,
        codes.stride(0),
        scale.data_ptr(),
        _TYPES[scale.dtype],
        *scale.stride(),
        *block,
    )
