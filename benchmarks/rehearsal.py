"""`make gpu-rehearsal` runs the GPU's tests and benchmarks on the CPU, under Triton's interpreter.

The interpreter rounds to FP8 and to bf16 wrongly, so the CPU passes for sm80, which encodes with integers, and fp16
stands in for bf16.
"""

import dataclasses
import os

import torch

from fp8bridge.kernels import devices

IS_ON = os.environ.get("TRITON_INTERPRET") == "1"
GPU, HALF, COMPILER = ("cpu", torch.float16, "aot_eager") if IS_ON else ("cuda", torch.bfloat16, "inductor")
DTYPES = tuple(dict.fromkeys((torch.float32, HALF, torch.float16)))


def _mend_loop_bounds():
    """Triton 3.6 reads one by `int(array)`, which newer NumPy refuses for an array of one element."""
    from triton.runtime import interpreter

    upstream = interpreter._patch_lang_tensor

    def patch(tensor, *args):
        upstream(tensor, *args)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = patch


def _spare_idle_work():
    """The interpreter patches all of Triton's language again at each call within a kernel, though it is still patched.

    It also computes checks for overflow, which it drops unless it is debugging.
    """
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_anew(*args, **kwargs):
        patched.clear()  # the last launch has undone its patch
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


if IS_ON:
    devices.capability, devices.tier = (lambda device: 80), (lambda device: "gpu")
    _mend_loop_bounds()
    _spare_idle_work()


def as_graph(step):
    """Captures a step as a CUDA graph, and returns what replays it. The capture fails on any host synchronisation."""
    if IS_ON:
        return step
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        out = step()

    def replay(keeps_alive=step):
        graph.replay()
        return out

    return replay
