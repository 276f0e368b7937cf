"""`fp8_gradients=True`: the backward of a stored layer multiplies in FP8."""

import copy
import pickle

import gradient_checks as checks
import pytest
import torch
from expert_checks import moe
from ranks import mesh
from sharded_checks import assert_same_step, both
from support import FP8_OUTPUT, ROUNDING, Block, assert_compiles, data, error, forward_backward, llama, mlp, tokens
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

import fp8bridge
from fp8bridge import Error, Fp8Config

recipes = pytest.mark.parametrize("recipe", checks.RECIPES)


def options(recipe="rowwise"):
    return {"mode": "inference", "recipe": recipe, "fp8_gradients": True}


def gradient(model):
    embeds = data(2, 8, 64).requires_grad_()
    return torch.autograd.grad(model(inputs_embeds=embeds, labels=tokens(2, 8)).loss, embeds)[0]


@recipes
@pytest.mark.parametrize("dtype", ROUNDING, ids=str)
def test_it_multiplies_the_stored_codes_by_a_rounded_gradient(recipe, dtype):
    checks.linear_matches("cpu", recipe, dtype)
    for transposed in (False, True):
        checks.experts_match("cpu", recipe, dtype, transposed)


@recipes
def test_a_transposed_layer_gives_the_same(recipe):
    linear, turned = mlp(144, 200), torch.nn.Sequential(Conv1D(200, 144))
    turned.load_state_dict({"0.weight": linear[0].weight.t(), "0.bias": linear[0].bias})
    got, want = (
        forward_backward(fp8bridge.prepare(each, **options(recipe)), data(5, 144)) for each in (turned, linear)
    )
    assert error(got["input"], want["input"]) < ROUNDING[torch.float32]


@pytest.mark.parametrize("build", [llama, moe])
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_it_stays_on_through_copies_and_files(build, recipe, tmp_path):
    def fresh():
        return fp8bridge.prepare(build(seed=5), **options(recipe))

    model, plain = (
        fp8bridge.prepare(build(), **options(recipe)),
        fp8bridge.prepare(build(), mode="inference", recipe=recipe),
    )
    want = gradient(model)
    assert 1e-4 < error(want, gradient(plain)) < 2 * FP8_OUTPUT
    build().save_pretrained(tmp_path / "float")
    fp8bridge.save(plain, tmp_path / "checkpoint")
    ways = [
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        fp8bridge.prepare(model),
        fresh(),
        fresh(),
        fresh(),
    ]
    ways[3].load_state_dict(plain.state_dict())
    fp8bridge.load(ways[4], tmp_path / "checkpoint")
    fp8bridge.load(ways[5], tmp_path / "float")
    config = Fp8Config.from_dict(Fp8Config(**options(recipe)).to_dict())
    ways += [AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=config)]
    ways += [fp8bridge.prepare(fp8bridge.prepare(build()), **options(recipe))]
    for each in ways:
        assert torch.equal(gradient(each), want) and all(layer.fp8_gradients for layer in fp8bridge.report(each).layers)
    assert "FP8 gradients" in str(fp8bridge.report(model)) and "FP8 gradients" not in str(fp8bridge.report(plain))


def test_the_codes_of_a_published_file(tmp_path):
    model = fp8bridge.prepare(llama(), **options())
    with pytest.warns(fp8bridge.Fp8Warning, match="tokenizer"):
        fp8bridge.export(model, tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=Fp8Config(**options()))
    assert (
        torch.equal(gradient(loaded), gradient(model)) and "fp8_gradients" not in (tmp_path / "config.json").read_text()
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"mode": "inference"}, "recipe='rowwise'"),
        ({"mode": "train"}, "is for mode='inference'"),
        ({"mode": "inference", "recipe": "rowwise", "backend": "torchao"}, "Use backend='native'"),
        ({"fp8_gradients": "yes"}, "must be True or False"),
    ],
)
def test_what_cannot_honour_it_refuses(given, message):
    with pytest.raises(Error, match=message):
        fp8bridge.prepare(model := mlp(32, 32), **{"fp8_gradients": True} | given)
    assert type(model[0].weight) is torch.nn.Parameter


def test_a_later_prepare_and_a_second_derivative_are_refused():
    with pytest.raises(Error, match="to the first prepare"):
        fp8bridge.prepare(fp8bridge.prepare(mlp(32, 32), mode="inference", recipe="rowwise"), fp8_gradients=True)
    out = fp8bridge.prepare(mlp(32, 32), **options())(x := data(3, 32).requires_grad_())
    with pytest.raises(Error, match="no second derivative"):
        torch.autograd.grad(out.square().sum(), x, create_graph=True)


@recipes
def test_it_compiles(recipe):
    torch.compiler.reset()
    assert_compiles(fp8bridge.prepare(Block(mlp(64, 48)), **options(recipe)), "aot_eager", [data(5, 64)], 1e-5)


def sharded_layers_match(recipe):
    for width in (256, 144):  # whole blocks, and cut ones
        for plan in ("auto", {"0": "colwise_gather_output"}, {"0": "rowwise_split_input"}):
            model = mlp(width, width)
            model[0].weight.data *= torch.linspace(1, 3, width)[:, None]
            over = None if plan == "auto" else mesh(tp=2)
            assert_same_step(*both(model, options(recipe), over, plan), data(2, 5, width))


@recipes
@pytest.mark.expects_warning("cut its blocks")
def test_sharding_does_not_change_it(two, recipe):
    two.run(sharded_layers_match, recipe)
