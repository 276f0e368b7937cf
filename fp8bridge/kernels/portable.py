"""FP8 in the ops that every graph exporter and runtime knows: no bit tricks, and no size read from an input."""

from typing import Any

import torch
from torch import Tensor

from fp8bridge.kernels import reference
from fp8bridge.kernels.scaling import (
    E4M3,
    E5M2,
    PER_ROW,
    PER_TENSOR,
    QUOTIENT,
    ROUND_UP,
    WHOLE,
    Block,
    Cast,
    block_count,
)


def dequantize(codes: Tensor, scale: Tensor, block: Block, shape: tuple[int, int]) -> Tensor:
    """In fp32, for a matrix of that shape with fp32 scales."""
    if block in (PER_TENSOR, PER_ROW):
        return _by_rows(codes, scale.reshape(() if block == PER_TENSOR else -1))
    values = _by_rows(codes, scale.new_ones(()))
    (rows, columns), (height, width) = shape, (block[0] or shape[0], block[1] or shape[1])
    down, across = block_count(rows, height), block_count(columns, width)
    # By broadcasting, because an optimizer would fold repeated scales into a constant as large as the float weight.
    padded = torch.nn.functional.pad(values, (0, across * width - columns, 0, down * height - rows))
    tiles = padded.reshape(down, height, across, width) * scale.reshape(down, 1, across, 1)
    return tiles.reshape(down * height, across * width)[:rows, :columns]


def rounded(x: Tensor, cast: Cast, columns: int, fixed_scale: float | None) -> Tensor:
    """The values that a layer's input of that many columns has once it is cast."""
    largest, (height, width) = torch.finfo(cast.dtype).max, cast.block
    width = width or columns
    groups = torch.nn.functional.pad(x.float(), (0, -columns % width)).reshape(-1, width)
    if fixed_scale is not None:
        amax = groups.new_full((), fixed_scale * largest)
    else:
        amax = groups.abs().max() if height == WHOLE else groups.abs().amax(1, keepdim=True)
    if cast.rule == ROUND_UP:
        scale = torch.pow(2.0, (amax / largest).log2().ceil().clamp(min=-126))
        factor = scale.reciprocal()
    else:
        scale, factor = reference.scaling(amax, cast, x.dtype)
    scaled = groups / factor if cast.rule == QUOTIENT else groups * factor
    values = _nearest_codes(scaled.clamp(-largest, largest), cast.dtype) * scale
    return values.reshape(-1, block_count(columns, width) * width)[:, :columns].reshape_as(x).to(x.dtype)


def _nearest_codes(x: Tensor, dtype: torch.dtype) -> Tensor:
    if torch.onnx.is_in_onnx_export() and not torch.compiler.is_compiling():
        return _Cast.apply(x, dtype == E5M2)  # type: ignore[no-untyped-call,no-any-return]
    return x.to(dtype).float()


def _by_rows(codes: Tensor, scale: Tensor) -> Tensor:
    """With one scale, or one for each row. ONNX's optimizers would fold a plain cast, and leave a float weight."""
    if not torch.onnx.is_in_onnx_export():
        return _scaled(codes, scale)
    if torch.compiler.is_compiling():
        options: dict[str, Any] = {"dtype": torch.float32, "shape": codes.shape}
        return torch.onnx.ops.symbolic("DequantizeLinear", (codes, scale), {"axis": 0}, **options)
    out: Tensor = _DequantizeLinear.apply(codes, scale)  # type: ignore[no-untyped-call]
    return out


def _scaled(codes: Tensor, scale: Tensor) -> Tensor:
    return codes.float() * scale.reshape(-1, 1)


class _DequantizeLinear(torch.autograd.Function):
    """For the exporter that traces, with `dynamo=False`."""

    @staticmethod
    def forward(ctx: Any, codes: Tensor, scale: Tensor) -> Tensor:
        return _scaled(codes, scale)

    @staticmethod
    def symbolic(graph: Any, codes: Any, scale: Any) -> Any:
        return graph.op("DequantizeLinear", codes, scale, axis_i=0)


class _Cast(torch.autograd.Function):
    """That exporter knows no cast to FP8."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, is_e5m2: bool) -> Tensor:
        return x.to(E5M2 if is_e5m2 else E4M3).float()

    @staticmethod
    def symbolic(graph: Any, x: Any, is_e5m2: bool) -> Any:
        types = torch.onnx.TensorProtoDataType
        codes = graph.op("Cast", x, to_i=types.FLOAT8E5M2 if is_e5m2 else types.FLOAT8E4M3FN)
        return graph.op("Cast", codes, to_i=types.FLOAT)
