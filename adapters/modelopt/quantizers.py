"""The quantizers that ModelOpt puts into a model, and the configs that set them up."""

import copy
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from modelopt.torch import quantization as mtq
from modelopt.torch.quantization.nn import TensorQuantizer as TensorQuantizer
from torch import Tensor, nn

from fp8bridge._torch.modules import own_buffers, own_children
from fp8bridge.errors import Error
from fp8bridge.kernels import scaling
from fp8bridge.kernels.scaling import MX_WIDTH, Cast
from fp8bridge.parallel import dtensors
from fp8bridge.tensor import dither
from fp8bridge.tensor.splits import Split

E4M3 = (4, 3)
PER_TENSOR = {"num_bits": E4M3, "axis": None}
PER_ROW = {"num_bits": E4M3, "axis": 0}
PER_TOKEN = {"num_bits": E4M3, "type": "dynamic", "block_sizes": {-1: None}}
MX = {"num_bits": E4M3, "block_sizes": {-1: MX_WIDTH, "type": "dynamic", "scale_bits": (8, 0)}}
RECIPES = {
    "tensorwise": (PER_TENSOR, PER_TENSOR),
    "rowwise": (PER_ROW, PER_TOKEN),
    "weight_only": (PER_ROW, None),
    "mxfp8": (MX, MX),
}
ATTENTION = ("q_bmm_quantizer", "k_bmm_quantizer", "v_bmm_quantizer")

SPLITS: "weakref.WeakKeyDictionary[nn.Module, list[Split]]" = weakref.WeakKeyDictionary()
"""For a quantizer that is given a plain shard, how that was cut. Not an attribute, because ModelOpt saves those."""


def config_for(recipe: str) -> dict[str, Any]:
    weight, activation = RECIPES[recipe]
    if activation is PER_TOKEN and not hasattr(mtq, "FP8_PER_CHANNEL_PER_TOKEN_CFG"):
        raise Error("This ModelOpt has no scale per token. Upgrade nvidia-modelopt, or use recipe='tensorwise'.")
    if activation is MX and not hasattr(mtq, "MXFP8_DEFAULT_CFG"):
        raise Error("This ModelOpt has no MXFP8. Upgrade nvidia-modelopt, or use backend='native'.")
    entries = {"*weight_quantizer": weight} | ({"*input_quantizer": activation} if activation else {})
    if isinstance(mtq.FP8_DEFAULT_CFG["quant_cfg"], dict):
        return {"quant_cfg": copy.deepcopy(entries) | {"default": {"enable": False}}, "algorithm": "max"}
    listed = [{"quantizer_name": name, "cfg": copy.deepcopy(settings)} for name, settings in entries.items()]
    return {"quant_cfg": [{"quantizer_name": "*", "enable": False}, *listed], "algorithm": "max"}


def enabled(model: nn.Module) -> Iterator[tuple[str, Any]]:
    return (
        (name, each) for name, each in model.named_modules() if isinstance(each, TensorQuantizer) and each.is_enabled
    )


def own(module: nn.Module, kind: str = "") -> list[Any]:
    """A module's own quantizers. Some keep them in lists."""
    holders = (child for name, child in module.named_children() if f"{kind}quantizer" in name)
    return [each for holder in holders for each in holder.modules() if isinstance(each, TensorQuantizer)]


def switch_off(chosen: list[Any]) -> None:
    for each in chosen:
        each.disable()
        own_buffers(each).pop("_amax", None)


def is_mx(quantizer: Any) -> bool:
    return bool(quantizer.num_bits == E4M3 and quantizer.block_sizes == MX["block_sizes"])


def cast_of(quantizer: Any) -> Cast | None:
    """Returns the cast that a weight's quantizer simulates, if it is one of ours."""
    if is_mx(quantizer):
        return scaling.MX
    if quantizer.num_bits != E4M3 or quantizer.block_sizes or quantizer.axis not in (None, 0, (0,)):
        return None
    return Cast(scaling.PER_TENSOR if quantizer.axis is None else scaling.PER_ROW)


def dither_weight(quantizer: Any, args: tuple[Any, ...]) -> tuple[Tensor] | None:
    """Dithers a weight on its way into its quantizer. Pickled models name this hook."""
    weight, cast = args[0], cast_of(quantizer)
    if cast is None or not quantizer.is_enabled or weight.dim() != 2:
        return None
    split = dtensors.split_of(weight) or next(iter(SPLITS.get(quantizer, ())), None)

    def dithered(local: Tensor) -> Tensor:
        amax = getattr(quantizer, "_amax", None)
        if amax is not None and split is not None and split.dim == 0 and amax.numel() == split.size:
            amax = amax.narrow(0, split.start, len(local))
        return dither.straight_through(local, cast, split, amax)

    return (dtensors.on_local(weight, dithered),)


def cache_amax(quantizer: Any) -> Tensor | None:
    """Of one that rounds keys or values as an FP8 KV cache does: to e4m3, with one fixed scale and no offset."""
    if not quantizer.is_enabled or quantizer.num_bits != E4M3 or quantizer.block_sizes or quantizer._dynamic:
        return None
    if getattr(quantizer, "bias", None) or getattr(quantizer, "rotate_is_enabled", False):
        return None
    if getattr(quantizer, "_use_constant_amax", False):
        return torch.tensor(quantizer.maxbound)
    amax: Tensor | None = getattr(quantizer, "_amax", None)
    return amax if amax is not None and amax.numel() == 1 else None


def recipe_of(module: Any) -> str | None:
    """By its quantizers. A layer whose weight is stored has only the input's."""
    weight: Any = own_children(module).get("weight_quantizer")
    activation: Any = own_children(module).get("input_quantizer")
    if not isinstance(weight, TensorQuantizer) or weight.num_bits != E4M3:
        return None
    if hasattr(activation, "_pre_quant_scale") or getattr(activation, "rotate_is_enabled", False):
        return "custom"  # the weight is right only for an input that is transformed first
    if is_mx(weight) and is_mx(activation) and activation.is_enabled:
        return "mxfp8"
    by_row = weight.axis in (0, (0,)) and not weight.block_sizes
    if not activation.is_enabled:
        return "weight_only" if by_row else "custom"
    by_token = activation._dynamic and not isinstance(activation.axis, int)
    if by_row and (by_token or not isinstance(module, nn.Linear)):
        return "rowwise"
    return (
        "tensorwise"
        if (weight.axis, weight.block_sizes, activation.axis, activation.block_sizes) == (None,) * 4
        else "custom"
    )


def rounds_weight(module: Any) -> bool:
    return recipe_of(module) is not None and bool(module.weight_quantizer.is_enabled)
