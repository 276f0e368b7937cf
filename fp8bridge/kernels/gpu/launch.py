"""What every Triton launch goes through. A kernel takes its pointers first, then its sizes, then its constants.

Triton compiles a kernel anew for a size that is 1, or a multiple of 16. Only the shapes and strides of the data need
that, so all other sizes are `do_not_specialize`. A self-test with data of the same kind then runs the same binary.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8bridge.kernels import plans
from fp8bridge.kernels.scaling import FAST_CODES, Scaled

FLOATS = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_UNBOUNDED = 2**30
_ALIGNED = 16  # Triton compiles another kernel for an address that is no multiple of this


class Launch:
    """A kernel with all its arguments but the pointers. Every call must give tensors of the same dtypes and device.

    The first call goes through Triton, which works out from the arguments which kernel to compile. That takes longer
    than a small kernel runs, so later calls hand the addresses straight to what it compiled.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], *sizes: float, **constants: Any) -> None:
        self.kernel, self.grid, self.sizes, self.constants = kernel, (*grid, 1, 1)[:3], sizes, constants
        self.compiled: Any = None

    def __call__(self, *tensors: Tensor | None) -> None:
        addresses = [0 if each is None else each.data_ptr() for each in tensors]
        is_aligned = math.gcd(_ALIGNED, *addresses) == _ALIGNED
        if self.compiled is not None and is_aligned and self.driver.get_current_device() == self.device:
            self.compiled(*addresses, *self.rest, stream=self.driver.get_current_stream(self.device))
        elif (index := tensors[0].get_device()) >= 0 and index != torch.cuda.current_device():  # type: ignore[union-attr]
            with torch.cuda.device(index):
                self(*tensors)
        elif (compiled := self._through_triton(tensors)) is not None and is_aligned:  # the interpreter compiles none
            self._remember(compiled, len(tensors))

    def _through_triton(self, tensors: tuple[Tensor | None, ...]) -> Any:
        if not self.constants.get("FP8_CORES"):  # only their operands have an FP8 type, which sm80 lacks
            tensors = tuple(x.view(torch.uint8) if x is not None and x.dtype in FAST_CODES else x for x in tensors)
        return self.kernel[self.grid](*tensors, *self.sizes, **self.constants)

    def _remember(self, compiled: Any, pointers: int) -> None:
        names = self.kernel.arg_names[pointers + len(self.sizes) : len(compiled.src.signature)]  # none before 3.3
        self.rest = (*self.sizes, *(self.constants[name] for name in names))
        self.driver = triton.runtime.driver.active
        self.device = self.driver.get_current_device()
        self.compiled = compiled[self.grid]


def launch(kernel: Any, grid: tuple[int, ...], tensors: tuple[Any, ...], *sizes: float, **constants: Any) -> None:
    """For a caller that does not keep its `Launch`."""
    kinds = [None if each is None else each.dtype for each in tensors]
    key = (id(kernel), grid, tensors[0].device, *kinds, *sizes, *constants.values())
    (plans.KNOWN.get(key) or plans.remember(key, Launch(kernel, grid, *sizes, **constants)))(*tensors)


def scale_layout(matrix: Scaled) -> tuple[int, int, int]:
    """The two strides of the scales, and the number of rows that share one."""
    down, across = matrix.scale.stride()
    return down, across if matrix.block[1] else 0, matrix.block[0] or _UNBOUNDED
