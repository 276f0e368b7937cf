"""The C and Triton kernels as `torch.library` ops, for the compiler, fake tensors and dispatch modes.

Plain eager calls go straight to the kernel: on a small layer, the dispatcher costs as much as the work.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fp8bridge._torch.dispatch import is_intercepted
from fp8bridge.kernels import plans
from fp8bridge.kernels.scaling import Cast, Scaled, allocate, allocate_operands

_SCHEMAS = {
    "quantize": "(Tensor x, int[] block, ScalarType dtype, int rule, float least_amax, bool plain, bool transposed, "
    "int align, str tier) -> Tensor[]",
    "encode": "(Tensor x, Tensor amax, int[] block, ScalarType dtype, int rule, float least_amax, int align, str tier) "
    "-> (Tensor, Tensor)",
    "dequantize": "(Tensor codes, Tensor scale, int[] block, ScalarType dtype, str tier) -> Tensor",
}


def quantize(tier: str, x: Tensor, cast: Cast, plain: bool, transposed: bool, align: int) -> list[Scaled]:
    flat = torch.ops.fp8bridge.quantize(x.detach(), *cast, plain, transposed, align, tier)
    return [Scaled(flat[i], flat[i + 1], cast.block) for i in range(0, len(flat), 2)]


def encode(tier: str, x: Tensor, amax: Tensor, cast: Cast, align: int) -> Scaled:
    if is_plain_eager(x):
        result: Scaled = kernels_of(tier).encode(x, amax, cast, align)
        return result
    codes, scale = torch.ops.fp8bridge.encode(x.detach(), amax, *cast, align, tier)
    return Scaled(codes, scale, cast.block)


def dequantize(tier: str, matrix: Scaled, dtype: torch.dtype) -> Tensor:
    if is_plain_eager(matrix.codes):
        out: Tensor = kernels_of(tier).dequantize(matrix, dtype)
    else:
        out = torch.ops.fp8bridge.dequantize(*matrix, dtype, tier)
    return out


PLAIN = (Tensor, torch.nn.Parameter, type(None))


def is_plain_eager(x: Tensor, second: Tensor | None = None, third: Tensor | None = None) -> bool:
    if is_compiling():
        return False
    return type(x) in PLAIN and type(second) in PLAIN and type(third) in PLAIN and not (x.is_neg() or is_intercepted())


@functools.cache
def kernels_of(tier: str) -> ModuleType:
    return importlib.import_module(f"fp8bridge.kernels.{tier}")


def _quantize(
    x: Tensor, block: list[int], dtype: torch.dtype, rule: int, least_amax: float, plain: bool, transposed: bool,
    align: int, tier: str,
) -> list[Tensor]:  # fmt: skip
    how = (Cast(tuple(block), dtype, rule, least_amax), plain, transposed, align)
    key = (tier, plans.layout(x), *how)
    run = plans.KNOWN.get(key) or plans.remember(key, kernels_of(tier).plan_quantize(x, *how))
    return [part for result in run(x) for part in result[:2]]


def _fake_quantize(
    x: Tensor, block: list[int], dtype: torch.dtype, rule: int, least_amax: float, plain: bool, transposed: bool,
    align: int, tier: str,
) -> list[Tensor]:  # fmt: skip
    operands = allocate_operands(x, Cast(tuple(block), dtype, rule), plain, transposed, align)
    return [part for each in operands for part in each[:2]]


def _encode(
    x: Tensor, amax: Tensor, block: list[int], dtype: torch.dtype, rule: int, least_amax: float, align: int, tier: str
) -> object:
    codes, scale, _ = kernels_of(tier).encode(x, amax, Cast(tuple(block), dtype, rule, least_amax), align)
    return codes, scale.contiguous()


def _fake_encode(
    x: Tensor, amax: Tensor, block: list[int], dtype: torch.dtype, rule: int, least_amax: float, align: int, tier: str
) -> object:
    codes, scale, _ = allocate(x, x.shape[0], x.shape[1], Cast(tuple(block), dtype, rule), align)
    return codes, scale.contiguous()


def _dequantize(codes: Tensor, scale: Tensor, block: list[int], dtype: torch.dtype, tier: str) -> object:
    return kernels_of(tier).dequantize(Scaled(codes, scale, tuple(block)), dtype)


def _fake_dequantize(codes: Tensor, scale: Tensor, block: list[int], dtype: torch.dtype, tier: str) -> Tensor:
    return codes.new_empty(codes.shape, dtype=dtype)


_library = torch.library.Library("fp8bridge", "DEF")


def define(name: str, schema: str, real: Callable[..., object], fake: Callable[..., object]) -> None:
    _library.define(name + schema)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fp8bridge::{name}", fake, lib=_library)


for _name, _real, _fake in (
    ("quantize", _quantize, _fake_quantize),
    ("encode", _encode, _fake_encode),
    ("dequantize", _dequantize, _fake_dequantize),
):
    define(_name, _SCHEMAS[_name], _real, _fake)
