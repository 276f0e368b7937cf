"""Training with a `Float8BlockwiseLinearConfig`: blocks of 128 x 128 for weights, and of 1 x 128 for the rest."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge.adapters.protocol import Scheme, Site
from fp8bridge.adapters.torchao.own_layers import is_theirs
from fp8bridge.adapters.torchao.weights import PER_SHARD
from fp8bridge.functional import training, transforms
from fp8bridge.functional.activations import as_tokens, shaped_like, with_padding
from fp8bridge.kernels.scaling import BLOCK_WIDTH, block_count
from fp8bridge.layers import classes
from fp8bridge.parallel import sharded
from fp8bridge.tensor import dither
from fp8bridge.tensor.recipes import TRAINING, TrainingRecipe
from fp8bridge.tensor.splits import Split

MODULE = "torchao.prototype.blockwise_fp8_training.linear"
_SCHEME = Scheme("torchao", "train", "blockwise", "blockwise")  # the config has no settings


def upstream() -> ModuleType:
    """Imports torchao's layer, which needs Triton, and so only where its kernels are going to run."""
    return importlib.import_module(MODULE)


def takes(recipe: object) -> bool:
    return type(recipe).__name__ == "Float8BlockwiseLinearConfig" or (isinstance(recipe, str) and recipe == "blockwise")


def resolve(recipe: object) -> Scheme:
    return _SCHEME


def existing_scheme(module: nn.Module) -> Scheme | None:
    return _SCHEME if isinstance(module, TorchaoBlockLayer) or is_theirs(module, "Float8BlockwiseLinear") else None


def fallback_reason(config: object, site: Site) -> str | None:
    if not (site.device.type == "cuda" and torch.version.cuda and _is_hopper(site.device)):
        return "torchao's blockwise kernels need an NVIDIA GPU with sm90"
    if site.dtype != torch.bfloat16:
        return "torchao's blockwise kernels need bfloat16"
    is_cut = site.tp_dim is not None and block_count(site.shape[site.tp_dim], site.tp_size) % BLOCK_WIDTH
    return PER_SHARD if is_cut else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_hopper(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] == 9


def as_recipe(config: object) -> TrainingRecipe:
    return TRAINING["blockwise"]


def convert(module: nn.Module, config: object) -> None:
    classes.convert(module, TorchaoBlockLayer, TRAINING["blockwise"])
    vars(module)["gathered_cast"] = None  # its kernels cast the weight themselves


def linear(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None, split: Split | None) -> Tensor:
    """Multiplies on torchao's kernels where they run, and else on ours."""
    tokens, dithered = as_tokens(x), getattr(layer, "fp8_dither", None)
    is_fit = x.numel() and x.shape[-1] == weight.shape[1] and not (split and split.step % BLOCK_WIDTH)
    if not is_fit or transforms.are_active() or fallback_reason(None, Site(x.device, tokens.dtype, (0, 0))):
        keep = sharded.keeps_cast_weight(layer, weight)
        out = training.linear(x, weight, None, TRAINING["blockwise"], keep, split, dithered)
    else:
        padded = functools.partial(with_padding, _on_torchao, multiple=BLOCK_WIDTH)
        out = shaped_like(dither.around(padded, tokens, weight, dithered, split), x)
    return out if bias is None else out + bias.to(out.dtype)


def _on_torchao(tokens: Tensor, weight: Tensor) -> Tensor:
    operands = tokens.contiguous(), weight.to(tokens.dtype).contiguous()
    out: Tensor = upstream().fp8_blockwise_mm.apply(*operands, BLOCK_WIDTH, tokens.dtype, False)
    return out


class TorchaoBlockLayer(classes.Fp8Layer):
    replaces_forwards_in = ("torchao.",)
    local_linear = linear
