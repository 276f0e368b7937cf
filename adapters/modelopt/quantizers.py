"""The quantizers that ModelOpt puts into a model, and the configs that set them up."""

import copy
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from modelopt.torch import quantization as mtq
from modelopt.torch.quantization.nn import TensorQuantizer as TensorQuantizer
from torch import Tensor, nn

from fp8bridge import kernels
from fp8bridge._torch.modules import Convolution, own_buffers, own_children
from fp8bridge.adapters.modelopt import packed
from fp8bridge.errors import Error
from fp8bridge.kernels import scaling
from fp8bridge.kernels.scaling import MX_WIDTH, Cast
from fp8bridge.parallel import dtensors
from fp8bridge.tensor import dither, splits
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
    if quantizer.num_bits != E4M3 or getattr(quantizer, "bias", None) or getattr(quantizer, "rotate_is_enabled", False):
        return None
    if has_static_blocks(quantizer):
        return Cast(packed.block_of(quantizer))
    if quantizer.block_sizes or quantizer.axis not in (None, 0, (0,)):
        return None
    return Cast(scaling.PER_TENSOR if quantizer.axis is None else scaling.PER_ROW)


def amax_of(quantizer: Any) -> Tensor | None:
    """Returns the calibrated amaxes that a quantizer rounds by. MXFP8 ignores the one that it may have."""
    return None if is_mx(quantizer) else getattr(quantizer, "_amax", None)


def has_static_blocks(quantizer: Any) -> bool:
    sizes = {key: size for key, size in (quantizer.block_sizes or {}).items() if (key, size) != ("type", "static")}
    return quantizer.num_bits == E4M3 and bool(sizes) and all(isinstance(key, int) and sizes[key] for key in sizes)


def dither_weight(quantizer: Any, args: tuple[Any, ...]) -> tuple[Tensor] | None:
    """Dithers a weight on its way into its quantizer. Pickled models name this hook."""
    weight, cast = args[0], cast_of(quantizer)
    if cast is None or not quantizer.is_enabled or weight.dim() != 2:
        return None
    split = dtensors.split_of(weight) or next(iter(SPLITS.get(quantizer, ())), None)

    def dithered(local: Tensor) -> Tensor:
        own, amax = _for_shard(quantizer, cast, local, split)
        return dither.straight_through(local, own, split, amax)

    return (dtensors.on_local(weight, dithered),)


def rounded_in_blocks(quantizer: Any, shard: Tensor, split: Split) -> Tensor:
    """Returns a shard's values under its quantizer's blocks, which ModelOpt lays out only for a whole weight."""
    cast, amax = _for_shard(quantizer, Cast(packed.block_of(quantizer)), shard, split)
    with torch.no_grad():
        matrix = (
            splits.quantize(shard.detach(), cast, split) if amax is None else kernels.encode(shard.detach(), amax, cast)
        )
    return kernels.dequantize(matrix, shard.dtype) + (shard - shard.detach())


def _for_shard(quantizer: Any, cast: Cast, shard: Tensor, split: Split | None) -> tuple[Cast, Tensor | None]:
    """Returns the blocks and the calibrated amaxes that a shard has within the whole weight."""
    amax = amax_of(quantizer)
    if amax is None or split is None:
        return cast, amax
    whole = [split.size if dim == split.dim else size for dim, size in enumerate(shard.shape)]
    own = split.from_whole(amax.float().reshape(scaling.grid(whole, cast.block)), cast.block, shard.shape)
    return cast._replace(block=split.refined(cast.block)), own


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


def pair_of(module: nn.Module, parameter: str = "weight") -> tuple[Any, Any]:
    """Returns the quantizers of a weight and of its input. A stack has one for each expert, and gives the first."""
    children = own_children(module)
    if "weight_quantizer" in children:
        return children["weight_quantizer"], children.get("input_quantizer")
    stacks = [name.removesuffix("_weight_quantizers") for name in children if name.endswith("_weight_quantizers")]
    stack = parameter if parameter in stacks else next(iter(stacks), None) if parameter == "weight" else None
    if stack is None:
        return None, None
    return next(children[f"{stack}_weight_quantizers"].children()), children.get(f"{stack}_input_quantizer")


def other_format(module: nn.Module) -> str | None:
    """Names what a module's weights are rounded to, if that is not FP8."""
    bits = next((each.num_bits for each in own(module, "weight_") if each.is_enabled and each.num_bits != E4M3), None)
    return None if bits is None else f"int{bits}" if isinstance(bits, int) else f"e{bits[0]}m{bits[1]}"


def served_recipe(module: nn.Module, parameter: str = "weight") -> str | None:
    """Returns the recipe that a file would name. Beside float inputs, that is the same for any blocks."""
    recipe, (weight, activation) = recipe_of(module, parameter), pair_of(module, parameter)
    return "weight_only" if recipe and not activation.is_enabled and cast_of(weight) else recipe


def is_transformed(module: nn.Module) -> bool:
    """Returns whether a weight is right only for an input that is rescaled or rotated first, or beside a branch."""
    activation = pair_of(module)[1]
    is_rescaled = hasattr(activation, "_pre_quant_scale") or getattr(activation, "rotate_is_enabled", False)
    return bool(is_rescaled) or has_low_rank_branch(module)


def has_low_rank_branch(module: nn.Module) -> bool:
    return getattr(pair_of(module)[0], "svdquant_lora_a", None) is not None


def recipe_of(module: Any, parameter: str = "weight") -> str | None:
    """By its quantizers. A layer whose weight is stored has only the input's."""
    weight, activation = pair_of(module, parameter)
    if not isinstance(weight, TensorQuantizer) or weight.num_bits != E4M3:
        return None
    if is_transformed(module) or (activation.is_enabled and activation.num_bits != E4M3):
        return "custom"
    if is_mx(weight) and is_mx(activation) and activation.is_enabled:
        return "mxfp8"
    by_row = weight.axis in (0, (0,)) and not weight.block_sizes
    if not activation.is_enabled:
        return "weight_only" if by_row else "custom"
    by_token = activation._dynamic and not isinstance(activation.axis, int)
    if by_row and (by_token or isinstance(module, Convolution)):
        return "rowwise"
    return (
        "tensorwise"
        if (weight.axis, weight.block_sizes, activation.axis, activation.block_sizes) == (None,) * 4
        else "custom"
    )


def rounds_weight(module: Any, parameter: str = "weight") -> bool:
    return recipe_of(module, parameter) is not None and bool(pair_of(module, parameter)[0].is_enabled)
