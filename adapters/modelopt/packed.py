"""The layers whose weights `mtq.compress` has packed. This file needs no ModelOpt."""

from typing import Any

from torch import Tensor, nn

from fp8bridge._torch.modules import own_buffers, own_children, own_parameters, replace_tables
from fp8bridge.kernels.scaling import WHOLE, Block


def parts(layer: nn.Module) -> tuple[Tensor, Tensor, Block, Any] | None:
    """The codes, the scales, the block and the dtype of a weight that is packed in FP8."""
    weight: Any = own_parameters(layer).get("weight")
    quantizer: Any = own_children(layer).get("weight_quantizer")
    if not hasattr(weight, "metadata") or not hasattr(quantizer, "_scale") or quantizer.num_bits != (4, 3):
        return None
    return weight.data, quantizer._scale, block_of(quantizer), weight.metadata["dtype"]


def block_of(quantizer: Any) -> Block:
    sizes = {dim % 2: size for dim, size in (quantizer.block_sizes or {}).items() if isinstance(dim, int)}
    if sizes:
        return sizes.get(0, 1) or WHOLE, sizes.get(1, 1) or WHOLE
    axes = (quantizer.axis,) if isinstance(quantizer.axis, int) else quantizer.axis or ()
    return tuple(1 if dim in {axis % 2 for axis in axes} else WHOLE for dim in range(2))


def changed_by_unpacking(layer: nn.Module) -> tuple[nn.Module, ...]:
    return layer, own_children(layer)["weight_quantizer"]


def unpack(layer: nn.Module, weight: Tensor) -> None:
    """Makes it a layer that `prepare` has stored. It replaces attributes, and changes none of their values."""
    quantizer = own_children(layer)["weight_quantizer"]
    replace_tables(layer, {**own_parameters(layer), "weight": nn.Parameter(weight, False)}, own_buffers(layer))
    vars(layer).pop("_load_from_state_dict", None)  # it would swallow missing keys
    vars(layer)["_use_real_quant_gemm"] = False
    kept = {key: each for key, each in own_buffers(quantizer).items() if key not in ("_scale", "_amax")}
    replace_tables(quantizer, own_parameters(quantizer), kept)
    vars(quantizer).update(_disabled=True, _fake_quant=True, _dequantize=False)
