"""The kernels of the STAND-IN for Transformer Engine's compiled extension, in torch, by their definitions.

It has casts with one scale and by blocks, plain and grouped products, norms and activations, and no MXFP8.
"""

import functools
import importlib

import torch
from torch.nn import functional

DTYPES = {
    "kByte": (0, torch.uint8),
    "kInt32": (2, torch.int32),
    "kFloat32": (4, torch.float32),
    "kFloat16": (5, torch.float16),
    "kBFloat16": (6, torch.bfloat16),
    "kFloat8E4M3": (7, torch.float8_e4m3fn),
    "kFloat8E5M2": (8, torch.float8_e5m2),
    "kFloat8E8M0": (9, None),
    "kFloat4E2M1": (10, None),
    "kFloat8UE5M3": (11, None),
}
_TORCH_DTYPE = dict(DTYPES.values())
_BLOCK = 128


def _classes(name):
    return importlib.import_module(f"transformer_engine.pytorch.tensor.{name}")


def quantize(x, quantizer, *unused):
    if quantizer is None:
        return x
    if hasattr(quantizer, "block_scaling_dim"):
        return _quantize_by_blocks(x, quantizer)
    classes = _classes("float8_tensor")
    dtype, amax = _TORCH_DTYPE[int(quantizer.dtype)], x.abs().max().float() if x.numel() else torch.zeros(())
    largest = torch.finfo(dtype).max
    if isinstance(quantizer, classes.Float8Quantizer):  # delayed: it uses the scale that it is given
        factor = quantizer.scale.clone()
        quantizer.amax.clamp_(min=amax)
    else:
        assert isinstance(quantizer, classes.Float8CurrentScalingQuantizer) and not quantizer.with_amax_reduction
        factor = torch.where(amax > 0, torch.full_like(amax, largest) / amax, 1.0)
    codes = (x.float() * factor).clamp(-largest, largest).to(dtype).view(torch.uint8)
    parts = {
        "data": codes if quantizer.rowwise_usage else None,
        "data_transpose": fp8_transpose(codes) if quantizer.columnwise_usage else None,
        "fp8_scale_inv": factor.reciprocal().reshape(1),
        "fp8_dtype": quantizer.dtype,
        "quantizer": quantizer,
    }
    if quantizer.internal:
        return (getattr(classes, "Float8TensorStorage", None) or classes.Float8TensorBase)(**parts)
    return classes.Float8Tensor(shape=x.shape, dtype=x.dtype, **parts)


def _quantize_by_blocks(x, quantizer):
    dtype, is_square = _TORCH_DTYPE[int(quantizer.dtype)], quantizer.block_scaling_dim == 2
    largest, height = torch.finfo(dtype).max, _BLOCK if is_square else 1

    def cast(matrix):
        amax = functional.max_pool2d(matrix.abs()[None], (height, _BLOCK), ceil_mode=True)[0]
        factor = torch.where(amax > 0, torch.full_like(amax, largest) / amax.clamp(min=quantizer.amax_epsilon), 1.0)
        factor = torch.exp2(torch.frexp(factor)[1] - 1.0) if quantizer.force_pow_2_scales else factor
        codes = (matrix * _spread(factor, matrix.shape, height)).clamp(-largest, largest).to(dtype).view(torch.uint8)
        scale = factor.reciprocal() if is_square else factor.reciprocal().t()
        return codes.contiguous(), functional.pad(scale, (0, -scale.shape[1] % 4))

    parts = dict.fromkeys(("rowwise_data", "rowwise_scale_inv", "columnwise_data", "columnwise_scale_inv"))
    if quantizer.rowwise_usage:
        codes, parts["rowwise_scale_inv"] = cast(x.float().flatten(0, -2))
        parts["rowwise_data"] = codes.view(x.shape)
    if quantizer.columnwise_usage:
        codes, parts["columnwise_scale_inv"] = cast(x.float().flatten(0, -2).t())
        parts["columnwise_data"] = codes.view(x.shape[-1], *x.shape[:-1])
    parts |= {"fp8_dtype": quantizer.dtype, "quantizer": quantizer, "is_2D_scaled": is_square}
    classes = _classes("float8_blockwise_tensor")
    if quantizer.internal:
        return classes.Float8BlockwiseQTensorStorage(**parts)
    return classes.Float8BlockwiseQTensor(shape=x.shape, dtype=x.dtype, **parts)


def _spread(scale, shape, height):
    return scale.repeat_interleave(height, 0).repeat_interleave(_BLOCK, 1)[: shape[0], : shape[1]]


def fp8_transpose(codes, *unused, **options):
    return codes.movedim(-1, 0).contiguous()


def dequantize(tensor, dtype=4, by_columns=False):
    if hasattr(tensor, "_is_2D_scaled"):
        return _dequantize_by_blocks(tensor, by_columns or tensor._rowwise_data is None).to(_TORCH_DTYPE[int(dtype)])
    if not hasattr(tensor, "_scale_inv"):
        return tensor.float()
    codes = tensor._transpose.movedim(0, -1) if tensor._data is None else tensor._data
    return (codes.view(_TORCH_DTYPE[int(tensor._fp8_dtype)]).float() * tensor._scale_inv).to(_TORCH_DTYPE[int(dtype)])


def _dequantize_by_blocks(tensor, by_columns):
    codes = tensor._columnwise_data if by_columns else tensor._rowwise_data
    scale = tensor._columnwise_scale_inv if by_columns else tensor._rowwise_scale_inv
    matrix = codes.view(_TORCH_DTYPE[int(tensor._fp8_dtype)]).float()
    matrix = matrix.flatten(1) if by_columns else matrix.flatten(0, -2)
    by_element = _spread(scale, matrix.shape, _BLOCK) if tensor._is_2D_scaled else _spread(scale.t(), matrix.shape, 1)
    values = (matrix * by_element).view(codes.shape)
    return values.movedim(0, -1) if by_columns else values


def generic_gemm(
    a, turn_a, b, turn_b, out, quantizer, dtype, bias, bias_dtype, gelu, gelu_input, is_gradient, *rest, **options
):
    """cuBLAS is column-major, so `b` is the left operand."""
    assert out is None and quantizer is None and (is_gradient or not gelu)
    left, right = dequantize(b, by_columns=turn_b), dequantize(a, by_columns=not turn_a).flatten(0, -2)
    is_fp8 = hasattr(a, "_fp8_dtype")
    assert not is_fp8 or not any(size % 16 for size in (*right.shape, *left.flatten(0, -2).shape))
    product = (left.flatten(0, -2).t() if turn_b else left) @ (right.t() if turn_a else right)
    has_bias = bias is not None and bias.numel() > 0
    if has_bias and not is_gradient:
        product = product + bias
    if gelu:
        product = _derivative(_ACTIVATIONS["gelu"], product, gelu_input.view(product.shape), None)
    bias_gradient = left.flatten(0, -2).sum(0).to(bias.dtype) if has_bias and is_gradient else None
    return product.to(_TORCH_DTYPE[int(dtype)]), bias_gradient, None, None


def te_general_grouped_gemm(
    a, turn_a, b, turn_b, out, dtype, counts, biases, bias_dtype, is_joined, gelu_inputs, is_gradient, *rest
):
    for index, part in enumerate(out[0].flatten(0, -2).split(list(counts)) if is_joined else out):
        operands, bias = (a[index], turn_a, b[index], turn_b), biases[index]
        product, of_bias, *_ = generic_gemm(*operands, None, None, dtype, bias, bias_dtype, False, None, is_gradient)
        part.copy_(product)
        if of_bias is not None:
            bias.copy_(of_bias)
    return biases


def split_quantize(x, counts, quantizers, **options):
    return [quantize(part, each) for part, each in zip(x.split(list(counts)), quantizers, strict=True)]


def bgrad_quantize(grad, quantizer):
    return grad.flatten(0, -2).sum(0), quantize(grad, quantizer)


def layernorm_fwd(x, gamma, beta, eps, out, quantizer, dtype, margin, is_centered, subtracts_mean=True):
    mean = x.float().mean(-1) * subtracts_mean
    inverse = ((x.float() - mean[..., None]).square().mean(-1) + eps).rsqrt()
    normed = (x.float() - mean[..., None]) * inverse[..., None] * (gamma.float() + is_centered) + beta
    return quantize(normed.to(x.dtype), quantizer), mean, inverse


def rmsnorm_fwd(x, gamma, eps, *rest):
    out, _, inverse = layernorm_fwd(x, gamma, 0, eps, *rest, subtracts_mean=False)
    return out, None, inverse


def layernorm_bwd(grad, x, mean, inverse, gamma, margin, is_centered):
    normed = (x.float() if mean is None else x.float() - mean[..., None]) * inverse[..., None]
    grad = grad.float().view(normed.shape)
    scaled = grad * (gamma.float() + is_centered)
    of_mean = 0 if mean is None else scaled.mean(-1, keepdim=True)
    of_x = (scaled - of_mean - normed * (scaled * normed).mean(-1, keepdim=True)) * inverse[..., None]
    return of_x.to(x.dtype), *(each.flatten(0, -2).sum(0).to(gamma.dtype) for each in (grad * normed, grad))


def rmsnorm_bwd(grad, x, *rest):
    return layernorm_bwd(grad, x, None, *rest)[:2]


_ACTIVATIONS = {
    "gelu": lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))),
    "qgelu": lambda x: x / (1 + torch.exp(-1.702 * x)),
    "relu": lambda x: x.clamp(min=0),
    "srelu": lambda x: x.clamp(min=0) ** 2,
    "silu": lambda x: x / (1 + torch.exp(-x)),
}
_GATES = {"geglu": "gelu", "qgeglu": "qgelu", "reglu": "relu", "sreglu": "srelu", "swiglu": "silu"}


def _gated(gate, x):
    return gate(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :]


def _clamped_swiglu(x, limit=7.0, alpha=1.702, glu_linear_offset=1.0):
    gate, linear = x[..., : x.shape[-1] // 2].clamp(max=limit), x[..., x.shape[-1] // 2 :].clamp(-limit, limit)
    return gate / (1 + torch.exp(-alpha * gate)) * (linear + glu_linear_offset)


def _activated(function, x, quantizer, **options):
    return quantize(function(x.float(), **options).to(x.dtype), quantizer)


def _derivative(function, grad, x, quantizer, **options):
    with torch.enable_grad():
        out = function(leaf := x.detach().float().requires_grad_(), **options)
    return quantize(torch.autograd.grad(out, leaf, grad.float().view(out.shape))[0].to(x.dtype), quantizer)


def _with_bias_gradient(function, grad, x, quantizer):
    return bgrad_quantize(_derivative(function, grad, x, None), quantizer)


def by_name():
    plain = (quantize, dequantize, fp8_transpose, generic_gemm, te_general_grouped_gemm, split_quantize, bgrad_quantize)
    found = {each.__name__: each for each in (*plain, layernorm_fwd, layernorm_bwd, rmsnorm_fwd, rmsnorm_bwd)}
    gates = {name: _ACTIVATIONS[gate] for name, gate in _GATES.items()} | {"glu": torch.sigmoid}
    functions = _ACTIVATIONS | {name: functools.partial(_gated, gate) for name, gate in gates.items()}
    for name, function in (functions | {"clamped_swiglu": _clamped_swiglu}).items():
        found[name] = functools.partial(_activated, function)
        found["clamped_dswiglu" if name == "clamped_swiglu" else f"d{name}"] = functools.partial(_derivative, function)
        found[f"dbias_d{name}"] = functools.partial(_with_bias_gradient, function)
    return found
