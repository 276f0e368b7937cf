"""The backward of the FP8 quantizer passes a tensor to `torch.tensor`, which warns at every step."""

from typing import Any

import torch

from fp8bridge.patches.ledger import Edit, Patch


def _has_defect() -> bool:
    from modelopt.torch.quantization import tensor_quant

    return not hasattr(tensor_quant, "_fake_quant_backward_function")  # which all quantizers have shared since


def _edits() -> list[Edit]:
    from modelopt.torch.quantization.tensor_quant import ScaledE4M3Function

    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (inputs,) = ctx.saved_tensors
        amax = torch.as_tensor(448.0 if ctx.amax is None else ctx.amax, dtype=torch.float32, device=inputs.device)
        return torch.where(inputs.abs() <= amax, grad, 0), *[None] * (len(ctx.needs_input_grad) - 1)

    return [Edit(ScaledE4M3Function, "backward", staticmethod(backward))]


PATCH = Patch(
    name="modelopt-amax-copy",
    module="modelopt.torch.quantization",
    errors=["To copy construct from a tensor, it is recommended to use sourceTensor"],
    has_defect=_has_defect,
    edits=_edits,
)
