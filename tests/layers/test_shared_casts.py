"""Layers that read one input share its cast and its saved copy, and never get a stale one."""

import contextlib
import copy
import io
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from support import data, forward_backward, llama, tokens, with_lora
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8bridge
from fp8bridge.kernels import cast_cache, casts
from fp8bridge.layers import shared_casts

OPTIONS = [{"recipe": each} for each in ("tensorwise", "rowwise", "blockwise", "mxfp8")]
OPTIONS += [{"mode": "inference", "recipe": "rowwise"}]
every = pytest.mark.parametrize("options", OPTIONS, ids=str)


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.between = nn.ModuleList(nn.Linear(64, 48) for _ in range(3)), None

    def forward(self, x):
        outputs = []
        for layer in self.layers:
            outputs.append(layer(x))
            x = self.between(x) if self.between else x
        return torch.cat(outputs, -1)


@pytest.fixture(autouse=True)
def known_package(monkeypatch):
    """Has this file count as one of the packages whose modules may share."""
    monkeypatch.setattr(shared_casts, "_KNOWN", {*shared_casts._KNOWN, __name__})


def unshared(model):
    """The same layers, outside the forward that shares."""
    return lambda x: Projections.forward(model, x)


@pytest.fixture
def casts_of_inputs(monkeypatch):
    made, cast = [], casts._quantize

    def noting(x, *args):
        results = cast(x, *args)
        if x.shape == (10, 64):
            made.append(weakref.ref(results[-1].codes))
        return results

    monkeypatch.setattr(casts, "_quantize", noting)
    return made


@every
@pytest.mark.parametrize("autocast", [False, True])
def test_one_cast_serves_all_with_the_same_values(options, autocast, casts_of_inputs):
    model, x = fp8bridge.prepare(Projections(), **options), data(2, 5, 64).requires_grad_()
    results, counts = [], []
    for run in (model, unshared(model)):
        casts_of_inputs.clear()
        with torch.autocast("cpu", enabled=autocast):
            out = run(x)
        leaves = [x, *(each for each in model.parameters() if each.requires_grad)]
        results.append([out, *torch.autograd.grad(out.square().sum(), leaves)])
        counts.append(len(casts_of_inputs))
    assert all(map(torch.equal, *results)) and counts[1] == 3 * counts[0] > 0


@every
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_is_seen(options, mode):
    def through_a_view(x):
        x[0].mul_(3)
        return x

    def to_new_memory(x):
        x.data = x.data + 1
        return x

    model = fp8bridge.prepare(Projections(), **options)
    with mode():
        for model.between in (torch.Tensor.neg_, through_a_view, to_new_memory, lambda x: x.flip(0), lambda x: x + 1):
            assert torch.equal(model(data(10, 64)), unshared(model)(data(10, 64)))
        model.between, x = None, data(10, 64)
        model(x)
        x.numpy()[:] = 1  # which no version shows
        assert torch.equal(model(x), unshared(model)(torch.ones(10, 64)))


FOREIGN = {"__name__": "script"}
exec(  # so that their globals are no known package's
    """
import functools
from torch import nn

def double(x):
    x.data.mul_(2)
    return x

def hook(module, args):
    double(args[0]) if getattr(module, "doubles", False) else None

class Doubling(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(double(x))

def around(forward):
    return functools.wraps(forward)(lambda *args: forward(*args[:-1], double(args[-1])))
""",
    FOREIGN,
)


def with_a_module(layers):
    layers[1] = FOREIGN["Doubling"](layers[1])


def with_a_hook(layers):
    return layers[1].register_forward_pre_hook(FOREIGN["hook"])


def with_a_global_hook(layers):
    return nn.modules.module.register_module_forward_pre_hook(FOREIGN["hook"])


def with_a_forward(layers):
    layers[1].forward = FOREIGN["around"](layers[1].forward)


@pytest.mark.parametrize("change", [with_a_module, with_a_hook, with_a_global_hook, with_a_forward])
def test_nothing_is_shared_once_foreign_code_runs_inside(change):
    model = fp8bridge.prepare(Projections())
    want, model.layers[1].doubles = model.layers[1](2 * data(10, 64)), True
    with change(model.layers) or contextlib.nullcontext():
        assert torch.equal(model(data(10, 64))[:, 48:96], want)


def test_a_class_of_another_package_shares_nothing(casts_of_inputs):
    fp8bridge.prepare(type("Own", (Projections,), {"__module__": "script"})())(data(10, 64))
    assert len(casts_of_inputs) == 3


@pytest.mark.parametrize("options", [{}, {"fallback": False}], ids=str)
def test_the_blocks_of_transformers_share_also_under_an_adapter(casts_of_inputs, options):
    model = fp8bridge.prepare(llama(), **options)
    for _ in range(2):
        casts_of_inputs.clear()
        model(tokens(1, 10))
        assert len(casts_of_inputs) == 2 * 3  # in each block: for q, k and v, for o, and for gate and up
        model = with_lora(model) if not hasattr(model, "peft_config") else model


@pytest.mark.parametrize("exception", [ZeroDivisionError, KeyboardInterrupt])
def test_nothing_outlives_the_forward(casts_of_inputs, exception):
    def fail(x):
        raise exception

    model = fp8bridge.prepare(Projections())
    with torch.no_grad():
        model(data(10, 64))
        model.between = fail
        with pytest.raises(exception):
            model(data(10, 64))
    assert [each() for each in casts_of_inputs] == [None, None] and not cast_cache._cache.is_open


@pytest.mark.parametrize("in_place", [False, True])
def test_blocks_that_are_compiled_one_by_one_have_one_graph(in_place):
    graphs, x = [], data(10, 64)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for _ in range(3):
        want = (block := fp8bridge.prepare(Projections()))(x)
        if in_place:
            block.compile(backend=backend, fullgraph=True)
        compiled = block if in_place else torch.compile(block, backend=backend, fullgraph=True)
        assert torch.allclose(compiled(x), want, atol=1e-5)
    assert len(graphs) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation(reentrant):
    model = fp8bridge.prepare(Projections())
    want = forward_backward(model, data(10, 64))
    model.zero_grad()
    out = checkpoint(model, x := data(10, 64).requires_grad_(), use_reentrant=reentrant)
    out.backward(data(*out.shape, seed=1))
    assert torch.equal(x.grad, want["input"]) and torch.equal(model.layers[2].weight.grad, want["layers.2.weight"])


def test_threads_that_take_turns():
    model, turn = fp8bridge.prepare(Projections()), Barrier(2, timeout=60)
    inputs = [data(10, 64, seed=seed) for seed in range(2)]
    wanted = [model(x) for x in inputs]
    model.between = lambda x: (turn.wait(), x)[1]
    with ThreadPoolExecutor(2) as pool:
        assert all(map(torch.equal, pool.map(model, inputs), wanted))


def test_copies_and_pickles_share_too(casts_of_inputs):
    model = fp8bridge.prepare(fp8bridge.prepare(Projections()))
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for each in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        casts_of_inputs.clear()
        assert torch.equal(each(data(10, 64)), model(data(10, 64))) and len(casts_of_inputs) == 2
