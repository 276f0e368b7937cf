"""The meta device as a stand-in for an H100, to see what a step would launch there and which devices it mixes."""

import contextlib
import os
import sys
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fp8bridge
from fp8bridge.kernels import devices, ops, plans
from fp8bridge.kernels.gpu.launch import Launch

OUR_FOLDERS = tuple(os.path.dirname(each.__file__) for each in (fp8bridge, fp8bridge.adapters, fp8bridge.patches))
ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
WITHOUT_A_KERNEL = (*ALLOCATIONS, "_unsafe_view", "lift_fresh", "wait_tensor", "_wrap_tensor_autograd", "device")
HOST_SYNCS = ("_local_scalar_dense", "item", "nonzero", "equal", "masked_select", "_unique2", "bincount")
# Frames that stand between an op and the code that asked for it.
_IN_BETWEEN = (
    "pretend_gpu.py",
    "_dynamo",
    "_compile.py",
    "_ops.py",
    "c10d_logger.py",
    "distributed_c10d.py",
    "_tensor.py",
)


def _is_ours():
    frame = sys._getframe()
    while any(part in frame.f_code.co_filename for part in (*_IN_BETWEEN, "nn/functional.py", "_functional_coll")):
        frame = frame.f_back
    return frame.f_code.co_filename.startswith(OUR_FOLDERS)


class Watcher(TorchDispatchMode):
    """Lists what fp8bridge launches. Like CUDA it refuses mixed devices, and like NCCL a collective on the CPU."""

    def __init__(self):
        super().__init__()
        self.launches, self.collectives = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(cls.__name__ not in ("Tensor", "Parameter", "FakeTensor") for cls in types):
            return NotImplemented  # look inside tensor subclasses
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if name in WITHOUT_A_KERNEL or func.is_view:
            return func(*args, **kwargs)
        on_host = [each.device.type == "cpu" for each in tensors if each.dim() or "c10d" in func.namespace]
        if "c10d" in func.namespace:
            assert not any(on_host), f"{func} got a CPU tensor"
            self.collectives += [name] * _is_ours()
        elif name not in ("copy_", "index"):
            assert all(on_host) or not any(on_host), f"{func} mixes devices"
        if _is_ours() and any(each.device.type != "cpu" for each in tensors):
            to_host = kwargs.get("device") == torch.device("cpu") or (name == "copy_" and args[0].is_cpu)
            assert name not in HOST_SYNCS and not to_host, f"{func} waits for the device"
        out = func(*args, **kwargs)
        if _is_ours() and "c10d" not in func.namespace:
            self.launches += [name] * any(not getattr(each, "is_cpu", True) for each in tree_leaves(out))
        return out


@contextlib.contextmanager
def as_h100(kind):
    """Lets a kind of device pass for one."""
    with (
        mock.patch.object(devices, "capability", lambda device: 90 * (device.type == kind)),
        mock.patch.object(Launch, "__call__", lambda *args: None),
        mock.patch.dict(plans.KNOWN, clear=True),
    ):
        yield


@contextlib.contextmanager
def watching():
    """Within `as_h100("meta")`, where the kernels are called as in plain eager mode."""
    watcher = Watcher()

    def launch(self, *tensors):
        assert all(each is None or (each.is_meta and type(each) in ops.PLAIN) for each in tensors), self.kernel
        watcher.launches.append(self.kernel.__name__)

    with mock.patch.object(Launch, "__call__", launch), mock.patch.object(ops, "is_intercepted", bool), watcher:
        yield watcher
