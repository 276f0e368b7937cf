"""torchao's training matmul, given a weight that FSDP has gathered in FP8."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torchao.float8 import GemmInputRole
from torchao.float8.float8_linear import matmul_with_hp_or_float8_args as upstream

from fp8bridge.adapters.torchao.training_tensor import TrainingTensor
from fp8bridge.kernels.formats import PER_TENSOR
from fp8bridge.tensor import training_weight


@torch.compiler.allow_in_graph
class Matmul(torch.autograd.Function):
    """It saves the gathered weight itself, which FSDP frees and fills again, and makes torchao's tensor at each use."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight_t: Any, mm_config: Any, config: Any) -> Any:
        ctx.save_for_backward(x, weight_t)
        ctx.configs = {"linear_mm_config": mm_config, "config": config}
        unsaved = SimpleNamespace(save_for_backward=lambda *tensors: None)
        return upstream.forward(unsaved, x, _as_theirs(weight_t, mm_config), mm_config, config)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight_t), config = ctx.saved_tensors, ctx.configs["config"]
        if weight_t.block == PER_TENSOR and config.cast_config_weight == config.cast_config_weight_for_grad_input:
            weight_t = _as_theirs(weight_t, ctx.configs["linear_mm_config"])
        else:  # the backward scales the other axis
            weight_t = training_weight.dequantized(weight_t.t()).t()
        return upstream.backward(SimpleNamespace(saved_tensors=(x, weight_t), **ctx.configs), grad)


def _as_theirs(weight_t: Any, mm_config: Any) -> Any:
    codes, scale, block = training_weight.unpack(weight_t)
    scale, axis = (scale.view(()), None) if block == PER_TENSOR else (scale, 0)
    return TrainingTensor(codes, scale.reciprocal(), weight_t.dtype, mm_config, GemmInputRole.WEIGHT, axis)
