"""torchao's training pads the inner dimension on request, and the output width never. A GPU needs both."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fp8bridge.kernels.scaling import ALIGNMENT, pad_codes, round_up
from fp8bridge.patches.ledger import Edit, Patch


class _ScaledProducts(TorchFunctionMode):
    """Notes the sizes of the second operand of an FP8 product, and runs none."""

    sizes: tuple[int, ...] = ()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "scaled_mm" not in func.__name__:
            return func(*args, **(kwargs or {}))
        self.sizes = args[1].shape
        return torch.zeros(len(args[0]), self.sizes[1], device="cpu")


def _has_defect() -> bool:
    from torchao.float8 import float8_ops

    codes, scale = torch.empty(1, 1, dtype=torch.float8_e4m3fn, device="cpu"), torch.ones((), device="cpu")
    with _ScaledProducts() as products:
        float8_ops.addmm_float8_unwrapped(codes, scale, codes, scale, torch.bfloat16)
    return any(size % ALIGNMENT for size in products.sizes)


def _edits() -> list[Edit]:
    from torchao.float8 import float8_ops

    upstream = float8_ops.addmm_float8_unwrapped

    def multiply(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, *args: Any, **kwargs: Any) -> Any:
        columns = b.shape[1]
        inner, padded = round_up(b.shape[0], ALIGNMENT), round_up(columns, ALIGNMENT)
        if (inner, padded) == b.shape:
            return upstream(a, a_scale, b, b_scale, *args, **kwargs)
        a, b = pad_codes(a, a.shape[0], inner).contiguous(), pad_codes(b.t(), padded, inner).contiguous().t()
        if b_scale.dim() == 2:
            b_scale = nn.functional.pad(b_scale, (0, padded - columns), value=1.0)
        if kwargs.get("bias") is not None:
            kwargs["bias"] = nn.functional.pad(kwargs["bias"], (0, padded - columns))
        return upstream(a, a_scale, b, b_scale, *args, **kwargs)[:, :columns].contiguous()

    return [Edit(float8_ops, "addmm_float8_unwrapped", multiply)]


PATCH = Patch(
    name="torchao-token-count",
    module="torchao",
    errors=[
        "Expected trailing dimension of mat1 to be divisible by 16",
        "Expected self.size(1) to be divisible by 16",
        "Expected both dimensions of mat2 to be divisible by 16",
    ],
    has_defect=_has_defect,
    edits=_edits,
)
