"""Our own matmuls, in C and in Triton."""

from typing import Any

import torch
from torch import Tensor

from fp8bridge.kernels import devices, ops
from fp8bridge.kernels.protocol import DEQUANTIZING, Kernel, Operands, refusal_of_blocks, refusal_of_codes
from fp8bridge.kernels.scaling import Matmul, Scaled


class Compiled(Kernel):
    is_opaque = True

    def __init__(self, tier: str, needs: str) -> None:
        self.tier, self.needs = tier, needs

    @property
    def name(self) -> str:
        return str(ops.kernels_of(self.tier).name())

    def refusal(self, operands: Operands) -> str | None:
        if devices.tier(operands.device) != self.tier:
            return f"it needs {self.needs}"
        return refusal_of_blocks(operands) or refusal_of_codes(operands)

    def multiply(self, a: Any, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Tensor:
        return self.plan(a, b, bias, dtype, fast)(a, b, bias)

    def plan(self, a: Any, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Matmul:
        run: Matmul = ops.kernels_of(self.tier).plan_matmul(a, b, bias, dtype)
        return run


class FloatCopy(Compiled):
    """For so many float tokens that AMX or cuBLAS gains more than dequantizing the weight costs."""

    name = DEQUANTIZING

    def refusal(self, operands: Operands) -> str | None:
        if reason := super().refusal(operands):
            return reason
        is_quicker = operands.call is not None and ops.kernels_of(self.tier).copies_to_float(*operands.call)
        return None if is_quicker else "a float copy pays only for many float tokens"


_CPU, _GPU = (
    ("cpu", "a CPU, and a C compiler at installation"),
    ("gpu", "Triton, and a GPU that fp8bridge has kernels for"),
)
C, TRITON, AMX, CUBLAS = Compiled(*_CPU), Compiled(*_GPU), FloatCopy(*_CPU), FloatCopy(*_GPU)
