"""A `torch._scaled_mm` for the CPU that is as strict as CUDA's."""

import contextlib
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

from fp8bridge.kernels.formats import E5M2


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
        assert (a.dtype, b.dtype) != (E5M2, E5M2) and (is_mx or scale_b.numel() == 1 or out_dtype == torch.bfloat16)
        assert bias is None or bias.dtype == out_dtype != torch.float32
        seen.append(a.shape)
        if is_mx:
            out = _with_mx_scales(a, scale_a) @ _with_mx_scales(b.t(), scale_b).t()
        else:
            out = a.float() @ b.float() * scale_a.reshape(-1, 1) * scale_b.reshape(1, -1)
        return (out if bias is None else out + bias).to(out_dtype)

    with mock.patch.object(torch, "_scaled_mm", checked):
        yield seen
