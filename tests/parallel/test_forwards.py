"""A forward that we have wrapped within a block compiles once for all blocks, and still copies and pickles."""

import copy
import functools
import inspect
import pickle
import types

import pytest
import torch
from support import Block, data, mlp
from torch import nn

import fp8bridge
from fp8bridge.layers import shared_casts, stored_shards
from fp8bridge.parallel import forwards


def doubled(module, forward, /, *args, **kwargs):
    return 2 * forward(*args, **kwargs)


def wrapped_blocks(count=2):
    model = nn.Sequential(*(Block(mlp(16, 16, seed=seed)) for seed in range(count)))
    for block in model:
        forwards.wrap(block.inner, doubled)
    return fp8bridge.prepare(model)


def wanted(index):
    return 2 * fp8bridge.prepare(mlp(16, 16, seed=index))(data(3, 16))


def test_more_blocks_than_the_compilers_limit_share_one_graph():
    torch.compiler.reset()
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward

    for index, block in enumerate(wrapped_blocks(10)):
        block.compile(backend=counting, fullgraph=True)
        assert torch.equal(block(data(3, 16)), wanted(index))
    assert len(graphs) == 1


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_runs_its_own_weights(copied):
    model = wrapped_blocks()
    twin = copied(model)
    model[1].inner[0].weight.data.zero_()
    assert torch.equal(twin[1](data(3, 16)), wanted(1))
    assert doubled in forwards.unwrapped(twin[1].inner)[0]
    assert list(inspect.signature(twin[1].inner.forward).parameters) == ["input"]


def test_foreign_code_behind_it_is_still_seen():
    model = mlp(16, 16, 16)
    model[2].forward = lambda x: x.mul_(2)
    for layer in (model[0], model[2]):
        stored_shards.reroute(layer)
    forwards.let_blocks_share_graphs(model)
    assert [shared_casts._is_safe(layer) for layer in (model[0], model[2])] == [True, False]


def test_it_cannot_be_bound_anew():
    layer = wrapped_blocks()[0].inner
    with pytest.raises(fp8bridge.Error, match="Give Accelerate the model that you have prepared"):
        types.MethodType(layer.forward.__func__, layer)(data(3, 16))


def test_a_partial_of_the_users_is_left_alone():
    model = nn.Sequential(Block(mlp(16, 16)), Block(mlp(16, 16)))
    theirs = model[0].forward = functools.partial(doubled, model[0], model[0].forward)
    fp8bridge.prepare(model)
    assert model[0].forward is theirs and torch.equal(model[0](data(3, 16)), wanted(0))
