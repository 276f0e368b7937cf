"""torch's FP8 matmuls for the CPU, as strict as CUDA's. They read the scales as its kernels do."""

import contextlib
import itertools
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

from fp8bridge.kernels import devices
from fp8bridge.kernels.scaling import E4M3, E5M2


def _with_mx_scales(codes, scale):
    """By cuBLAS's formula for the place of each scale."""
    r, c, across = torch.arange(len(codes))[:, None], torch.arange(codes.shape[1]) // 32, -(-codes.shape[1] // 128)
    place = 512 * (r // 128 * across + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
    return codes.float() * scale.flatten().float()[place]


@contextlib.contextmanager
def strict_scaled_mm():
    """Each call is checked under fake CUDA tensors, then computed in float. Yields the list of calls."""
    seen = []

    def on_cuda(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")

    def checked(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False):
        with FakeTensorMode():
            operands = tree_map_only(torch.Tensor, on_cuda, (a, b, scale_a, scale_b, bias))
            torch.ops.aten._scaled_mm(*operands, out_dtype=out_dtype)
        # The rules that fake tensors leave out.
        is_mx = scale_b.dtype != torch.float32
        has_row_result = out_dtype == torch.bfloat16 or devices.has_cublas_scaling(a.device)
        assert (a.dtype, b.dtype) != (E5M2, E5M2) and (is_mx or scale_b.numel() == 1 or has_row_result)
        assert bias is None or bias.dtype == out_dtype != torch.float32
        seen.append(a.shape)
        if is_mx:
            out = _with_mx_scales(a, scale_a) @ _with_mx_scales(b.t(), scale_b).t()
        else:
            out = a.float() @ b.float() * scale_a.reshape(-1, 1) * scale_b.reshape(1, -1)
        return (out if bias is None else out + bias).to(out_dtype)

    with mock.patch.object(torch, "_scaled_mm", checked):
        yield seen


def _with_block_scales(codes, scale, recipe):
    """`codes` has the inner dimension last."""
    (rows, inner), blocks = codes.shape, -(-codes.shape[1] // 128)
    r, c = torch.arange(rows)[:, None], torch.arange(inner) // 128
    if recipe == torch.nn.functional.ScalingType.BlockWise1x128:
        shape, place = (rows, blocks), c * rows + r
    else:
        shape = (-(-blocks // 4) * 4, -(-rows // 128))
        place = r // 128 * shape[0] + c
    assert (scale.shape, scale.stride(), scale.dtype) == (shape, (1, shape[0]), torch.float32)
    return codes.float() * scale.as_strided((scale.numel(),), (1,))[place]


@contextlib.contextmanager
def strict_block_scaled_mm():
    """`F.scaled_mm`. Yields the list of calls."""
    seen = []

    def checked(a, b, scale_a, recipe_a, scale_b, recipe_b, bias=None, output_dtype=torch.bfloat16):
        assert a.stride() == (a.shape[1], 1) and b.stride() == (1, b.shape[0]) and a.dtype == b.dtype == E4M3
        assert len(a) % 4 == b.shape[0] % 16 == b.shape[1] % 16 == 0
        assert bias is None or bias.dtype == output_dtype != torch.float32
        seen.append(a.shape)
        out = _with_block_scales(a, scale_a, recipe_a) @ _with_block_scales(b.t(), scale_b, recipe_b).t()
        return (out if bias is None else out + bias).to(output_dtype)

    with mock.patch.object(torch.nn.functional, "scaled_mm", checked):
        yield seen


@contextlib.contextmanager
def strict_scaled_grouped_mm():
    """Yields each call's number of dimensions in `b`. What CUDA leaves unwritten is NaN."""
    seen, upstream = [], torch._scaled_grouped_mm

    def checked(a, b, scale_a, scale_b, ends, out_dtype):
        tensors = (a, b, scale_a, scale_b, ends)
        like = upstream(
            *(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in tensors),
            out_dtype=out_dtype,
        )
        assert a.stride(-1) == b.stride(-2) == 1 and a.dtype == b.dtype == E4M3 and out_dtype == torch.bfloat16
        seen.append(b.dim())
        out = torch.full(like.shape, torch.nan)
        for group, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
            if b.dim() == 3:
                out[start:end] = a[start:end].float() @ b[group].float() * scale_a[start:end, None] * scale_b[group]
            else:
                assert end > start and (end - start) % 16 == 0, "an assert on the device"
                scales = scale_a.view(len(ends), -1, 1)[group] * scale_b.view(len(ends), -1)[group]
                out[group] = a[:, start:end].float() @ b[start:end].float() * scales
        return out.to(out_dtype)

    with mock.patch.object(torch, "_scaled_grouped_mm", checked):
        yield seen
