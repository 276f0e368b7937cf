"""The kernels that a device gets, against the reference."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from fp8bridge import kernels
from fp8bridge.kernels import devices, reference
from fp8bridge.kernels.formats import Cast, Scaled
from fp8bridge.tensor.recipes import STORAGE, TRAINING

_ROUNDING = {torch.float32: 1e-5, torch.bfloat16: 6e-3}  # of one result, in relative L2
_TENSOR_CORES = 6e-3  # they add with fewer bits, and give row-scaled results only in bf16


def differences(device: torch.device) -> list[str]:
    products = {product[:2] for recipe in TRAINING.values() for product in recipe}
    products |= {(recipe.activation, recipe.weight) for recipe in STORAGE.values()}
    found = []
    for (left, right), dtype, rows in itertools.product(sorted(products, key=repr), _ROUNDING, (1, 130)):
        assert right is not None
        case = f"{rows} x 272 of {dtype} in blocks of {left and left.block}, by blocks of {right.block}"
        try:
            found += [f"{what}: {case}" for what in _compare(device, left, right, dtype, rows)]
        except Exception as error:  # a kernel that fails to compile or to launch is what this is here to find
            found.append(f"{error!r}: {case}")
    return found


def _compare(device: torch.device, left: Cast | None, right: Cast, dtype: torch.dtype, rows: int) -> Iterator[str]:
    draw = torch.Generator().manual_seed(rows)
    x, weight = (torch.randn(size, 272, generator=draw).to(dtype) for size in (rows, 144))
    ours: list[Tensor | Scaled] = [x.to(device)]
    theirs: list[Tensor | Scaled] = [x]
    for values, cast in ((x, left), (weight, right)):
        if cast is not None:
            got, want = kernels.quantize(values.to(device), cast), reference.quantize(values, cast)
            if not (
                got.codes.cpu().view(torch.uint8).equal(want.codes.view(torch.uint8))
                and got.scale.cpu().equal(want.scale)
            ):
                yield "the cast differs"
            ours.append(got)
            theirs.append(want)
    wanted = reference.matmul(theirs[-2], want, None, torch.float32)
    error = float((kernels.matmul(ours[-2], got, None, dtype).cpu() - wanted).norm() / wanted.norm())
    if not error <= _ROUNDING[dtype] + _TENSOR_CORES * (left is not None and devices.has_fp8_cores(device)):
        yield f"the matmul is off by {error:.1e}"
