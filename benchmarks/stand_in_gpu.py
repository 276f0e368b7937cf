"""A stand-in for Triton's driver, for the tests and for the benchmark of the host's time. No kernel runs on it.

Triton compiles for the given architecture, with the specialisation that a real launch would get, and goes through its
own Python up to the call of the CUDA launcher.
"""

import contextlib
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import triton
from torch.torch_version import TorchVersion
from triton.backends.compiler import GPUTarget

from fp8bridge.kernels import devices, plans

SHARED_MEMORY = {80: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # per block. sm86 runs the code of sm80, with less.
SHARED_MEMORY |= {"gfx942": 64 * 1024, "gfx950": 160 * 1024}


class Launched(NamedTuple):
    kernel: object  # as Triton compiled it
    arguments: tuple  # all that the launcher got


@contextlib.contextmanager
def passing_for(card, records=True):
    """Within this, any device passes for a GPU of that capability or AMD architecture. Yields the list of launches."""
    capability, instinct = (0, card) if isinstance(card, str) else (card, None)
    launches, compile_kernel = [], triton.compiler.CompiledKernel.__init__

    def noting(kernel, *args):
        compile_kernel(kernel, *args)
        _KERNELS[kernel.metadata.hash] = kernel

    def launcher(source, metadata):
        def launch(*arguments):
            if _recording:
                _recording[-1].append(Launched(_KERNELS[metadata.hash], arguments))

        return launch

    handles = (1, 1, 0, 0, 1024)[: 5 if TorchVersion(triton.__version__) >= "3.4" else 4]
    driver = SimpleNamespace(
        get_current_device=lambda: card,  # keeps each target's kernels apart in Triton's cache
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("hip", card, 64) if instinct else GPUTarget("cuda", card, 32),
        launcher_cls=launcher,
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": SHARED_MEMORY[device]},
            load_binary=lambda *args: handles,
            unload_module=lambda module: None,
        ),
    )
    config = triton.runtime.driver
    with (
        mock.patch.object(config, "_active" if hasattr(config, "_active") else "active", driver),
        mock.patch.object(triton.compiler.CompiledKernel, "__init__", noting),
        mock.patch.object(triton.compiler.CompiledKernel, "__del__", lambda kernel: None, create=True),
        mock.patch.multiple(devices, capability=lambda device: capability, tier=lambda device: "gpu"),
        mock.patch.object(devices, "instinct", lambda device: instinct),
        mock.patch.dict(plans.KNOWN, clear=True),
    ):
        _recording[:] = [launches] * records
        yield launches


_KERNELS, _recording = {}, []  # Triton keeps a kernel, and its launcher, from one context to the next
