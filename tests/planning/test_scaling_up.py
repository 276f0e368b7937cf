"""What `prepare` costs as models grow. Work is counted here; benchmarks/ has the time."""

import cProfile
import gc
import pstats

import pytest
import torch
from ranks import mesh
from support import STORED, TRAINED, label
from torch import nn

import fp8bridge

PLAN = {"*.0": "colwise", "*.1": "rowwise"}
CASES = pytest.mark.parametrize(
    ("options", "name"),
    [(TRAINED[0], "dp_shard"), (STORED[0], "dp_shard"), (TRAINED[0], "tp"), (STORED[5], "tp")],
    ids=lambda value: value if isinstance(value, str) else label(value),
)


def stack(layers, width):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Linear(width, width)) for _ in range(layers // 2)))


def prepare(model, options, name):
    fp8bridge.prepare(model, mesh=mesh(**{name: 2}), tp_plan=PLAN if name == "tp" else "auto", **options)


def work_is_linear(options, name):
    calls = {}
    for layers in (2, 20, 110, 200):  # the first pays for the imports
        model = stack(layers, 16)
        gc.collect()  # or the finalizers of the last model would be counted
        with cProfile.Profile() as profile:
            prepare(model, options, name)
        calls[layers] = pstats.Stats(profile).total_calls
    # Any term that grows with the square would make the second 90 layers cost more than the first.
    assert calls[200] - calls[110] <= 1.01 * (calls[110] - calls[20]) and calls[200] <= 11 * calls[20]


@CASES
@pytest.mark.sweep
@pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
def test_each_further_layer_takes_the_same_number_of_calls(two, options, name):
    two.run(work_is_linear, options, name)


def memory_stays_low(options, name):
    prepare(stack(2, 16), options, name)
    gc.collect()  # an earlier case's model, freed in the middle of this one, would lower the peak
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        model = stack(12, 512)
        prepare(model, options, name)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = max(torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0))
    layer = 4 * 512 * 513
    assert 12 * layer <= peak <= 14 * layer, peak / layer


@CASES
@pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
def test_peak_memory_is_the_model_and_two_layers(two, options, name):
    two.run(memory_stays_low, options, name)
