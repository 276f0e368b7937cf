"""The self-tests of the kernels that a device gets for the named recipes."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from fp8bridge.kernels import choice, devices, grouped, proofs, self_tests
from fp8bridge.kernels.protocol import Operands
from fp8bridge.tensor.recipes import STORAGE, TRAINING

_DTYPES = (torch.float32, torch.bfloat16)


def differences(device: torch.device) -> list[str]:
    failures = (proofs.attempt(kernel, self_test, device, *form) for kernel, self_test, *form in _self_tests(device))
    return list(dict.fromkeys(str(each) for each in failures if each is not None))


def _self_tests(device: torch.device) -> Iterator[tuple[Any, ...]]:
    """Each is a kernel's name, its self-test and a form."""
    products: set[tuple[Any, Any]] = {product[:2] for recipe in TRAINING.values() for product in recipe if product.b}
    products |= {(recipe.activation, recipe.weight) for recipe in STORAGE.values()}
    tier = devices.tier(device)
    casts = {cast for product in products for cast in product if cast and tier != "reference"}
    for cast, dtype in itertools.product(sorted(casts, key=repr), _DTYPES):
        yield "cast", self_tests.quantize, cast, dtype, dtype, True, True
        yield "dequantize", self_tests.dequantize, cast, dtype
    for (a, b), dtype in itertools.product(sorted(products, key=repr), _DTYPES):
        for kernel in choice.KERNELS:
            if kernel.needs_self_test and kernel.refusal(Operands(device, a, b, None, dtype)) is None:
                for rows in (16, self_tests.ROWS):
                    sizes = rows, self_tests.COLUMNS, self_tests.RAGGED_INNER
                    yield (
                        kernel.name,
                        functools.partial(self_tests.matmul, kernel),
                        a or dtype,
                        b,
                        dtype,
                        dtype,
                        False,
                        sizes,
                    )
    if tier == "gpu":
        yield from _self_tests_of_experts(device)


def _self_tests_of_experts(device: torch.device) -> Iterator[tuple[Any, ...]]:
    dtype = torch.bfloat16
    yield "combine", self_tests.combine, dtype, dtype, dtype
    for output, to_input, to_weight in (each for each in TRAINING.values() if not each.is_weight_only):
        assert output.a and output.b and to_weight.a and to_weight.b
        yield "grouped cast", self_tests.quantize_groups, to_input.a, dtype, True, True, True, False
        yield "stacked cast", self_tests.quantize_stack, output.b, dtype, True, True
        for kernel in grouped.gpu_kernels(device, output.a, output.b, dtype):
            yield kernel.NAME, self_tests.grouped_matmul, output.a, output.b, dtype, False, True, kernel.matmul
            left, right = (grouped.by_strips(each) for each in (to_weight.a, to_weight.b))
            yield kernel.NAME, self_tests.grouped_outer, left, right, dtype, kernel.outer
