"""Casts and matmuls on plain local matrices, and the choice of kernel for each. Nothing here records gradients."""

from fp8bridge.kernels.casts import Deferred, dequantize, encode, operands, quantize, quantize_with_scale
from fp8bridge.kernels.choice import choose, matmul

__all__ = ["Deferred", "choose", "dequantize", "encode", "matmul", "operands", "quantize", "quantize_with_scale"]
