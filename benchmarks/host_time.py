"""The time that Python takes on a GPU's path, which bounds a small layer there. No kernel runs, so no GPU is needed."""

import copy
import importlib.util
import statistics
from unittest import mock

import torch
from suites import each, training_step
from timing import paired, speedup
from torch import nn

import fp8bridge

WIDTH = 32  # so narrow that the time of `nn.Linear` is all overhead too


def _no_matmul(a, b, a_scale, b_scale, bias, out_dtype, use_fast_accum):
    return a.new_empty((a.shape[0], b.shape[1]), dtype=out_dtype)


def host_time(quick):
    yield (
        "Python's time on an H100's path, with launches stubbed",
        ["work", "recipe", "us", "nn.Linear us", "times its time"],
    )
    if quick or importlib.util.find_spec("triton") is None:
        return
    from stand_in_gpu import passing_for

    dense = nn.Linear(WIDTH, WIDTH, bias=False)
    cases = [("inference", recipe) for recipe in ("weight_only", "tensorwise", "rowwise", "blockwise")]
    with passing_for(90, records=False), mock.patch.object(torch, "_scaled_mm", _no_matmul):
        for mode, recipe in cases + [("train", recipe) for _, recipe in cases[1:]]:
            # Taken out of a model, whose hooks run once for all its layers.
            ours = fp8bridge.prepare(nn.Sequential(copy.deepcopy(dense)).bfloat16(), mode=mode, recipe=recipe)[0]
            steps, calls = {}, 1 if mode == "train" else 32
            for name, layer in (("ours", ours), ("dense", dense)):
                x = torch.randn(1, 16 if mode == "train" else 1, WIDTH, dtype=layer.weight.dtype)
                trains = mode == "train"
                steps[name] = (
                    training_step(layer, x.clone().requires_grad_(), x) if trains else each([layer] * calls, x)
                )
            samples = paired(steps, 41)
            times = (f"{statistics.median(samples[name]) / calls * 1e6:.1f}" for name in steps)
            yield "training step" if mode == "train" else "decoding", recipe, *times, speedup(samples, "dense", "ours")


SUITES = {"host_time": host_time}
