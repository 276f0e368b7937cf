"""Calls the C kernels. Importing this fails where the package was installed without a compiler."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8bridge.kernels import _cpu
from fp8bridge.kernels.formats import (
    E4M3,
    E5M2,
    Cast,
    Matmul,
    Scaled,
    Stack,
    allocate,
    least_quotient,
    with_contiguous_rows,
)

_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, E4M3: 3, E5M2: 4}
_LATER = 1  # in place of an address that each call brings


def name() -> str:
    return f"cpu ({_cpu.selected()}{'' if _cpu.threaded else ', one thread'})"


def plan_quantize(x: Tensor, cast: Cast, plain: bool, transposed: bool, align: int) -> Callable[[Tensor], list[Scaled]]:
    return functools.partial(quantize, cast=cast, plain=plain, transposed=transposed, align=align)


def quantize(x: Tensor, cast: Cast, plain: bool, transposed: bool, align: int) -> list[Scaled]:
    if x.stride(1) != 1 and x.stride(0) == 1 and plain != transposed:
        return quantize(x.t(), cast, transposed, plain, align)
    x = with_contiguous_rows(x)
    results = [_quantize(x, cast, align)] if plain else []
    if transposed:
        turned = (cast.block[1], cast.block[0])
        source = results[0] if plain and turned == cast.block else _quantize(x, cast._replace(block=turned), 1)
        results.append(_transposed(source._replace(codes=source.codes[:, : x.shape[1]]), cast, align))
    return results


def encode(x: Tensor, amax: Tensor, cast: Cast, align: int) -> Scaled:
    if x.stride(1) != 1 and x.stride(0) == 1:
        return _transposed(_quantize(x.t(), cast._replace(block=cast.block[::-1]), 1, amax.t()), cast, align)
    return _quantize(with_contiguous_rows(x), cast, align, amax)


def dequantize(matrix: Scaled, dtype: torch.dtype) -> Tensor:
    matrix = _row_major(matrix)
    out = matrix.codes.new_empty(matrix.codes.shape, dtype=dtype)
    _cpu.dequantize(_codes(matrix), _floats(out), torch.get_num_threads())
    return out


def plan_matmul(a: Any, b: Scaled, bias: Tensor | None, dtype: torch.dtype) -> Matmul:
    is_float, columns = not isinstance(a, Scaled), len(b.codes)
    shape = (*(a if is_float else a.codes).shape[:-1], columns)
    left, right = _by_rows(a), _by_rows(b)
    fields = _floats(left.flatten(0, -2)) if is_float else _codes(left)
    addend = None if bias is None else (_LATER, _TYPES[bias.dtype], 1, columns, 0)
    call = _cpu.describe(fields, _codes(right), addend, (_LATER, _TYPES[dtype], fields[2], columns, columns))
    multiply, threads = _cpu.matmul, torch.get_num_threads

    def run(a: Any, b: Scaled, bias: Tensor | None) -> Tensor:
        codes, scale, _ = b
        x, x_scale = (a, 0) if is_float else (a[0], a[1].data_ptr())
        out: Tensor = x.new_empty(shape, dtype=dtype)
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
    first = (*codes, b.scale.data_ptr(), *b.scale.stride()[1:], *b.block)
    _cpu.grouped_matmul(left, first, _floats(out), ends.data_ptr(), len(b.codes), *steps, torch.get_num_threads())


def grouped_outer(a: Scaled, b: Scaled, ends: Tensor, out: Tensor) -> None:
    a, b = _row_major(a), _row_major(b)
    _cpu.grouped_outer(_codes(a), _codes(b), _floats(out[0]), ends.data_ptr(), len(ends), torch.get_num_threads())


def _quantize(x: Tensor, cast: Cast, align: int, amax: Tensor | None = None) -> Scaled:
    out = allocate(x, x.shape[0], x.shape[1], cast, align)
    if amax is not None:
        out.scale.copy_(amax)
    scaling = (cast.rule, cast.least_amax, least_quotient(x.dtype), amax is not None)
    _cpu.quantize(_floats(x), _codes(out), *scaling, torch.get_num_threads())
    return out


def _transposed(source: Scaled, cast: Cast, align: int) -> Scaled:
    out = allocate(source.codes, source.codes.shape[1], source.codes.shape[0], cast, align)
    _cpu.transpose(_codes(source), _codes(out), torch.get_num_threads())
    out.scale.copy_(source.scale.t())
    return out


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
        *scale.stride(),
        *block,
    )
