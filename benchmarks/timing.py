"""Paired timings and peak memory."""

import statistics
import time
from pathlib import Path

import rehearsal
import torch

from fp8bridge import kernels
from fp8bridge.tensor.recipes import STORAGE

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HAS_CUDA = DEVICE.type == "cuda"
ON_GPU = HAS_CUDA or rehearsal.IS_ON
HAS_BF16 = torch.cpu.get_capabilities().get("avx512_bf16", False) if hasattr(torch.cpu, "get_capabilities") else False
LEAST_SECONDS = 0.02  # per sample


def machine():
    hardware = torch.cuda.get_device_name() if HAS_CUDA else f"{_processor()}, {torch.get_num_threads()} threads"
    kernel = kernels.choose(DEVICE, None, STORAGE["weight_only"].weight).name
    rehearsed = ". A rehearsal, under Triton's interpreter: its times mean nothing" * rehearsal.IS_ON
    return f"{hardware}; torch {torch.__version__}; kernel: {kernel}{rehearsed}"


def paired(steps, rounds=7):
    """Runs the steps in turn, round after round, so that drift hits all alike. Returns each one's seconds per round."""
    if rehearsal.IS_ON:
        return {name: [_seconds(step, 1)] for name, step in steps.items()}
    repeats = {}
    for name, step in steps.items():
        for _ in range(2):
            seconds = _seconds(step, 1)
        repeats[name] = max(1, round(LEAST_SECONDS / seconds))
    samples = {name: [] for name in steps}
    for turn in range(rounds):
        for name in reversed(steps) if turn % 2 else steps:
            samples[name].append(_seconds(steps[name], repeats[name]))
    return samples


def speedup(samples, name, over):
    """The median of the ratios within each round."""
    if name not in samples or over not in samples:
        return "-"
    return f"{statistics.median(b / a for a, b in zip(samples[name], samples[over], strict=True)):.2f}x"


def as_graph(step):
    """Replays a step as a CUDA graph, which leaves out the host's time."""
    _set_up(step)
    return rehearsal.as_graph(step)


def peak_megabytes(step, module):
    """The module's weights, plus the most that a step allocates through torch."""
    if HAS_CUDA:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        peak = torch.cuda.max_memory_allocated() - before
    else:
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            step()
        live = peak = 0
        for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns()):
            live += event.nbytes() if event.name() == "[memory]" else 0
            peak = max(peak, live)
    return f"{(peak + sum(_held(parameter) for parameter in module.parameters())) / 1e6:.0f}"


def added_resident_bytes(step):
    """How far a step raises the memory of the process, by Linux's record of its peak."""

    def field(name):
        return 1024 * int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0])

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = field("VmRSS")
    step()
    return field("VmHWM") - before


def read_bandwidth(count):
    """Bytes per second, for a sum over far more memory than any cache holds."""
    block = torch.randn(count, device=DEVICE)
    return block.nbytes / min(paired({"read": block.sum})["read"])


def _processor():
    return torch.cpu.get_capabilities()["cpu_name"] if hasattr(torch.cpu, "get_capabilities") else "CPU"


def _set_up(step):
    if hasattr(step, "set_up"):
        step.set_up()


def _held(tensor):
    parts = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else None
    return tensor.nbytes if parts is None else sum(getattr(tensor, name).nbytes for name in parts)


def _seconds(step, repeats):
    synchronize = torch.cuda.synchronize if HAS_CUDA else lambda: None
    _set_up(step)
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    synchronize()
    return (time.perf_counter() - start) / repeats
