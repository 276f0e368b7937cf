"""Compiles Triton launches for a GPU that is not there, with the specialisation that a real launch would get."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # per block


@contextlib.contextmanager
def compiling_for(capability):
    """Within this, a launch compiles its kernel and runs nothing. Yields the list of compiled kernels."""
    compiled = []
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # keeps each target's kernels apart in Triton's cache
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def compile_only(kernel, grid):
        return lambda *args, **kwargs: compiled.append(kernel.run(*args, grid=grid, warmup=True, **kwargs))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "__getitem__", compile_only),
    ):
        yield compiled
