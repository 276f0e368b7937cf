"""A step as a CUDA graph. In rehearsal a STAND-IN repeats the launches, and none of the Python."""

import functools
from unittest import mock

import rehearsal
import torch
from pretend_gpu import ALLOCATIONS, HOST_SYNCS
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from fp8bridge.kernels import ops
from fp8bridge.kernels.gpu.launch import Launch


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(cls not in (torch.Tensor, torch.nn.Parameter) for cls in types):
            return NotImplemented  # look inside tensor subclasses
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        assert name not in HOST_SYNCS, f"{func} waits for the device, which a capture forbids"
        out = func(*args, **kwargs)
        if not (name in ALLOCATIONS or func.is_view or torch.Tag.inplace_view in func.tags):
            memory = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, out))
            self.launches.append(functools.partial(_run_into, func, *memory))
        return out


def _run_into(func, args, kwargs, out):
    for old, new in zip(tree_leaves(out), tree_leaves(func(*args, **kwargs)), strict=True):
        if isinstance(old, torch.Tensor):
            old.copy_(new)


def captured(step):
    """Returns what replays the step on the memory that it used."""
    if not rehearsal.IS_ON:
        return rehearsal.as_graph(step)
    recorder, interpret = _Recorder(), Launch.__call__

    def launch(*arguments):
        recorder.launches.append(functools.partial(interpret, *arguments))
        with _disable_current_modes():
            interpret(*arguments)

    with mock.patch.object(Launch, "__call__", launch), mock.patch.object(ops, "is_intercepted", bool), recorder:
        out = step()

    @torch.no_grad()
    def replay():
        for each in recorder.launches:
            each()
        return out

    return replay
