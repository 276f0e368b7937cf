"""`torch.func` gives what autograd and a loop give, on stored and on training layers."""

import pytest
import torch
from expert_checks import OwnExperts
from support import FP8_GRADIENT, data, error, llama, mlp, tokens
from torch import nn
from torch.func import functional_call, grad, hessian, jvp, vmap

import fp8bridge

pytestmark = pytest.mark.expects_warning("The same recipe runs on fp8bridge's")

BATCHES, DIRECTION = data(3, 16, 64), data(16, 48)
RECIPES = ("tensorwise", "rowwise", "blockwise", "mxfp8")
STORED = [{"mode": "inference", "recipe": each} for each in ("weight_only", *RECIPES)]
STORED += [{"mode": "inference", "recipe": "tensorwise", "calibration": [BATCHES / 2]}]
STORED += [{"mode": "inference", "backend": "torchao"}]
TRAINING = [*({"recipe": each} for each in RECIPES), {"backend": "torchao"}]
every = pytest.mark.parametrize("options", STORED + TRAINING, ids=lambda each: "-".join(map(str, each.values()))[:30])


def trainable(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


@every
def test_per_sample_outputs_and_gradients_are_those_of_a_loop(options):
    model = fp8bridge.prepare(mlp(64, 48), **options)

    def loss(parameters, x):
        return (functional_call(model, parameters, x) * DIRECTION).sum()

    assert error(vmap(model)(BATCHES), torch.stack([model(each) for each in BATCHES])) < 1e-5
    detached = {name: each.detach() for name, each in trainable(model).items()}
    of_parameters, of_input = vmap(grad(loss, (0, 1)), (None, 0))(detached, BATCHES)
    for index, x in enumerate(each.clone().requires_grad_() for each in BATCHES):
        wanted = torch.autograd.grad(loss({}, x), [*trainable(model).values(), x])
        for got, want in zip([*of_parameters.values(), of_input], wanted, strict=True):
            assert error(got[index], want) < 1e-5


@every
def test_forward_mode_is_near_floats(options):
    def derivative(model):
        return jvp(vmap(model), (BATCHES / 2,), (100 * data(3, 16, 64, seed=1),))[1]  # which no scale may clip

    assert error(derivative(fp8bridge.prepare(mlp(64, 48), **options)), derivative(mlp(64, 48))) < FP8_GRADIENT


def test_a_second_derivative_is_right_or_refused():
    def curvature(model):
        return hessian(lambda x: model(x).square().sum())(BATCHES[0, 0])

    assert error(curvature(fp8bridge.prepare(mlp(64, 48), mode="inference")), curvature(mlp(64, 48))) < FP8_GRADIENT
    with pytest.raises(fp8bridge.Error, match="no second derivative"):
        curvature(fp8bridge.prepare(mlp(64, 48)))


@pytest.mark.parametrize("mode", ["train", "inference"])
def test_the_gradient_of_experts(mode):
    model = fp8bridge.prepare(nn.Sequential(OwnExperts()), mode=mode, include="0")
    x, counts = data(9, 32).requires_grad_(), torch.tensor([4, 0, 5])

    def loss(x):
        return model[0](x, counts).square().sum()

    assert error(grad(loss)(x.detach()), torch.autograd.grad(loss(x), x)[0]) < 1e-5


@pytest.mark.parametrize("options", [{}, {"mode": "inference", "include": "model.embed_tokens"}], ids=str)
def test_the_gradient_of_a_language_model(options):
    model, ids = fp8bridge.prepare(llama(), **options), tokens(2, 9)
    got = grad(lambda each: functional_call(model, each, ids, {"labels": ids}).loss)(trainable(model))
    model(ids, labels=ids).loss.backward()
    assert all(error(got[name], each.grad) < 1e-4 for name, each in trainable(model).items())
