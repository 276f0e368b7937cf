"""Training with `recipe="weight_only"`, against a float model that holds the stored weights' values."""

import copy

import pytest
import torch
from expert_checks import moe, twin_of
from ranks import mesh, values
from support import assert_compiles, data, error, llama, mlp, tokens

import fp8bridge

IDS = tokens(2, 16)
OPTIONS = {"backend": "native", "mode": "train", "recipe": "weight_only"}


def gradients(model):
    out = model(IDS, labels=IDS, use_cache=False)
    out.loss.backward()
    return out.logits, {name: values(each.grad) for name, each in model.named_parameters()}


def matches_the_twin(build, sizes=None):
    twin = twin_of(fp8bridge.prepare(build(), mode="inference"), build()).requires_grad_()
    model = fp8bridge.prepare(build(), mesh=sizes and mesh(**sizes), recipe="weight_only")
    (got, got_gradients), (want, want_gradients) = gradients(model), gradients(twin)
    assert error(got, want) < 1e-5 < error(got, build()(IDS).logits)
    assert max(error(each, want_gradients[name]) for name, each in got_gradients.items()) < 1e-4


@pytest.mark.parametrize("build", [llama, moe])
@pytest.mark.covers("one process", options=OPTIONS)
def test_the_forward_is_the_stored_models_and_gradients_pass_straight_through(build):
    matches_the_twin(build)


@pytest.mark.parametrize(("build", "dimension"), [(llama, "tp"), (llama, "dp_shard"), (moe, "dp_shard"), (moe, "ep")])
@pytest.mark.covers("FSDP2", "TP", options=OPTIONS)
@pytest.mark.sweep
def test_on_ranks(two, build, dimension):
    two.run(matches_the_twin, build, {dimension: 2})


def test_under_autocast_the_codes_are_those_of_the_fp32_weight():
    model, x = fp8bridge.prepare(mlp(32, 48), recipe="weight_only"), data(5, 32)
    stored = fp8bridge.prepare(copy.deepcopy(model), mode="inference")
    with torch.autocast("cpu", torch.bfloat16):
        got, want = model(x), stored(x)
    got.sum().backward()
    assert got.equal(want) and error(model[0].weight.grad, x.sum(0).expand(48, -1)) < 1e-2


@pytest.mark.sweep
def test_it_compiles():
    assert_compiles(fp8bridge.prepare(mlp(32, 48, 16), recipe="weight_only"), "aot_eager", [data(5, 32)], 1e-5)
