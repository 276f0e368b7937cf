"""compressed-tensors rounds a layer's input under `no_grad`, so gradients stop at every quantized layer."""

import importlib
from typing import Any

import torch

from fp8bridge.patches.ledger import Edit, Patch

_MODULE = "compressed_tensors.quantization.lifecycle.forward"


def _has_defect() -> bool:
    from compressed_tensors.quantization import QuantizationArgs

    with torch.inference_mode(False), torch.enable_grad():
        x = torch.ones(1, 1, device="cpu", requires_grad=True)
        rounded = importlib.import_module(_MODULE).fake_quantize(x, x.detach(), None, QuantizationArgs(type="float"))
    return not rounded.requires_grad


def _edits() -> list[Edit]:
    module = importlib.import_module(_MODULE)
    upstream = module.forward_quantize

    def forward_quantize(module: Any, value: torch.Tensor, base_name: str, args: Any) -> Any:
        rounded = upstream(module, value, base_name, args)
        is_cut = torch.is_grad_enabled() and value.requires_grad and not rounded.requires_grad
        return _StraightThrough.apply(value, rounded) if is_cut and args.type == "float" else rounded  # type: ignore[no-untyped-call]

    return [Edit(module, "forward_quantize", forward_quantize)]


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, rounded: torch.Tensor) -> torch.Tensor:
        return rounded.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad, None


PATCH = Patch(
    name="compressed-tensors-gradients",
    module=_MODULE,
    errors=[
        "element 0 of tensors does not require grad",
        "No error: LoRA on an FP8 model with quantized inputs gets wrong gradients",
    ],
    has_defect=_has_defect,
    edits=_edits,
)
