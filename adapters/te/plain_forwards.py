"""What each of Transformer Engine's fused modules computes, in torch, around a product that the caller gives.

They run where its kernels cannot: on a stored weight, on a DTensor, and on a device without FP8.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fp8bridge.parallel import dtensors

Product = Callable[[Tensor, Sequence[str], Tensor | None], Tensor]
"""Takes an input, the names of the weights whose outputs lie side by side, and a bias."""

_gelu = functools.partial(functional.gelu, approximate="tanh")


def _quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


def _squared_relu(x: Tensor) -> Tensor:
    return x.relu().square()


def _gated(gate: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return gate(first) * second


def _clamped_swiglu(x: Tensor, limit: float = 7.0, alpha: float = 1.702, glu_linear_offset: float = 1.0) -> Tensor:
    first, second = x.chunk(2, -1)
    first = first.clamp(max=limit)
    return first * torch.sigmoid(alpha * first) * (second.clamp(-limit, limit) + glu_linear_offset)


_PLAIN: dict[str, Any] = {"gelu": _gelu, "qgelu": _quick_gelu, "relu": torch.relu, "srelu": _squared_relu}
_GATES: dict[str, Any] = {"geglu": _gelu, "qgeglu": _quick_gelu, "reglu": torch.relu, "sreglu": _squared_relu}
_GATES |= {"swiglu": functional.silu, "glu": torch.sigmoid}
ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    **_PLAIN,
    "silu": functional.silu,
    **{name: functools.partial(_gated, gate) for name, gate in _GATES.items()},
    "clamped_swiglu": _clamped_swiglu,
}


def linear(layer: Any, product: Product, x: Tensor, *unused: object, **options: object) -> Any:
    bias = _joined_bias(layer)
    out = product(x, layer.weight_names, None if layer.return_bias else bias)
    return (out, _returned(bias, out)) if layer.return_bias else out


def layer_norm_linear(layer: Any, product: Product, x: Tensor, *unused: object, **options: object) -> Any:
    normed = _normed(layer, x)
    out = linear(layer, product, normed)
    return _with_normed(layer, out, normed)


def layer_norm_mlp(layer: Any, product: Product, x: Tensor, *unused: object, **options: object) -> Any:
    first, second = (layer.fc1_bias, layer.fc2_bias) if layer.use_bias else (None, None)
    hidden = product(normed := _normed(layer, x), ["fc1_weight"], first)
    active = ACTIVATIONS[layer.activation](hidden.float(), **getattr(layer, "activation_params", None) or {})
    out = product(active.to(hidden.dtype), ["fc2_weight"], None if layer.return_bias else second)
    return _with_normed(layer, (out, _returned(second, out)) if layer.return_bias else out, normed)


def grouped_linear(layer: Any, product: Product, x: Tensor, m_splits: Any, *unused: object, **options: Any) -> Any:
    biases = [getattr(layer, f"bias{index}") if layer.use_bias else None for index in range(layer.num_gemms)]
    groups = x.flatten(0, -2).split([int(count) for count in m_splits])
    parts = [
        product(tokens, [f"weight{index}"], None if layer.return_bias else bias)
        for index, (tokens, bias) in enumerate(zip(groups, biases, strict=True))
    ]
    out = torch.cat(parts).view(*x.shape[:-1], layer.out_features)
    if options.get("out") is not None:
        out = options["out"].copy_(out)
    return (out, [_returned(bias, out) for bias in biases]) if layer.return_bias else out


def _joined_bias(layer: Any) -> Tensor | None:
    if not layer.use_bias:
        return None
    parts: list[Tensor] = [getattr(layer, name) for name in layer.bias_names]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _returned(bias: Tensor | None, out: Tensor) -> Tensor:
    return torch.empty(0, dtype=out.dtype, device=out.device) if bias is None else bias.to(out.dtype)


def _normed(layer: Any, x: Tensor) -> Tensor:
    weight, bias = (_whole(each) for each in (layer.layer_norm_weight, layer.layer_norm_bias))
    weight = weight + 1 if layer.zero_centered_gamma else weight
    if layer.normalization == "RMSNorm":
        return functional.rms_norm(x.float(), x.shape[-1:], weight, layer.eps).to(x.dtype)
    return functional.layer_norm(x.float(), x.shape[-1:], weight, bias, layer.eps).to(x.dtype)


def _whole(parameter: Any) -> Any:
    """torch's column style splits every parameter of a layer, and so the norm's too."""
    from torch.distributed.tensor import Replicate

    if dtensors.is_sharded(parameter):
        parameter = parameter.redistribute(placements=[Replicate()] * parameter.device_mesh.ndim)
    return None if parameter is None else parameter.float()


def _with_normed(layer: Any, out: Any, normed: Tensor) -> Any:
    if not layer.return_layernorm_output:
        return out
    return (*out, normed) if isinstance(out, tuple) else (out, normed)
