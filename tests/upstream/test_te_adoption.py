"""Models that are built of Transformer Engine's own modules: over the stand-in, or compiled on a GPU."""

import copy
import functools
import tempfile

import pytest
import torch
from adoption_checks import assert_keeps_its_values, assert_two_ranks_equal_one, exported_weight, needs_pinned, step
from library_lists import ADOPTED, EXCUSED
from ranks import device, mesh
from support import FP8_GRADIENT, FP8_OUTPUT, data, error
from te_scenarios import delayed
from te_stand_in import CALLS
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8bridge

pytestmark = [needs_pinned("transformer-engine"), pytest.mark.expects_warning("The same recipe runs on fp8bridge's")]
RECIPES = [name for name in ADOPTED["te"] if name.endswith(("Scaling", "Recipe"))]
MODULES = [name for name in ADOPTED["te"] if name not in (*RECIPES, "quantized_model_init")]


def library():
    import transformer_engine.pytorch as te

    return te


def recipe_for(name):
    from transformer_engine.common import recipe

    if name != "CustomRecipe":
        return delayed() if name == "DelayedScaling" else getattr(recipe, name)()
    dtype = library().DType.kFloat8E4M3
    return recipe.CustomRecipe(qfactory=lambda role: library().Float8CurrentScalingQuantizer(dtype, device=device()))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.grouped = library().GroupedLinear(3, 128, 128)

    def forward(self, x):
        first = 16 if len(x) % 16 == 0 else 5
        return self.grouped(x, [first, 0, len(x) - first])


class Sequences(nn.Sequential):
    def forward(self, x):
        return super().forward(x[:, None])[:, 0]


def build(name, seed):
    te, quiet = library(), {"attention_dropout": 0}
    torch.manual_seed(seed)
    model = {
        "Linear": lambda: nn.Sequential(te.Linear(128, 256), nn.Tanh(), te.Linear(256, 128, bias=False)),
        "LayerNormLinear": lambda: nn.Sequential(te.LayerNormLinear(128, 256), nn.Tanh(), te.Linear(256, 128)),
        "LayerNormMLP": lambda: nn.Sequential(te.LayerNormMLP(128, 128, activation="swiglu", normalization="RMSNorm")),
        "GroupedLinear": Experts,
        "MultiheadAttention": lambda: Sequences(te.MultiheadAttention(128, 2, **quiet)),
        "TransformerLayer": lambda: Sequences(te.TransformerLayer(128, 128, 2, hidden_dropout=0, **quiet)),
        "ops.BasicLinear": lambda: te.ops.Sequential(
            te.ops.BasicLinear(128, 256), nn.Tanh(), te.ops.BasicLinear(256, 128)
        ),
        "ops.Linear": lambda: te.ops.Sequential(te.ops.LayerNorm(128), te.ops.Linear(128, 128), te.ops.GELU()),
    }[name]()
    for each in (each for each in model.parameters() if each.dim() == 1):
        each.data = (each + torch.randn_like(each) / 10).bfloat16().float()  # its kernels round a bias so
    return model


def inputs(count=32):
    return data(count, 128, device=device())


def in_own_autocast(model, x, recipe):
    def run(x):
        with library().autocast(enabled=recipe is not None, recipe=recipe):
            return type(model).forward(model, x)

    model.forward = run
    return step(model, x)


def assert_close(got, want, tolerance):
    for name, each in want.items():
        if name.endswith("key_bias"):  # softmax cancels it, so its gradient is only noise
            continue
        name = name if name in got else name.replace("1.", "1.basic_ops.0." if "weight" in name else "1.basic_ops.1.")
        assert error(got[name], each) < tolerance, (name, error(got[name], each))


def every_name_is_listed():
    from transformer_engine.common.recipe import Recipe

    te, offered = library(), {each.__name__ for each in Recipe.__subclasses__()} | {"quantized_model_init"}
    modules = {name: each for name, each in vars(te).items() if isinstance(each, type) and issubclass(each, nn.Module)}
    # The others multiply no weight: they are norms, paddings, and kinds of attention.
    weightless = (
        "Norm",
        "adding",
        "ProductAttention",
        "DeltaNetAttention",
        "DeltaNet2Attention",
        "DeltaAttention",
        "Embedding",
    )
    offered |= {name for name in modules if not name.endswith(weightless)}
    offered |= {f"ops.{name}" for name, each in vars(te.ops).items() if isinstance(each, type) and "Linear" in name}
    assert offered == {*ADOPTED["te"], *EXCUSED["te"]}, offered ^ {*ADOPTED["te"], *EXCUSED["te"]}


def test_every_recipe_and_module_is_adopted_or_excused(te_one):
    te_one.run(every_name_is_listed)


def keeps_its_values(name):
    recipe, model = recipe_for("Float8CurrentScaling"), build(name, 0)
    keys, parameters = list(model.state_dict()), set(model.parameters())
    want = in_own_autocast(build(name, 0), inputs(), recipe)
    assert_close(step(fp8bridge.prepare(model, fallback=False), inputs()), want, 1e-5 if "ops" not in name else 5e-3)
    report = fp8bridge.report(model)
    assert (report.share, report.planned) == (1, ()) and {each.kernel for each in report.layers} == {
        "Transformer Engine"
    }
    assert list(model.state_dict()) == keys and set(model.parameters()) == parameters
    model.zero_grad()
    assert_close(step(model, inputs(23)), in_own_autocast(build(name, 0), inputs(23), None), FP8_GRADIENT)

    key = [key for key, each in model.state_dict().items() if each.dim() == 2][-1]
    quantizer = library().Float8CurrentScalingQuantizer(library().DType.kFloat8E4M3, device=device())
    weight = quantizer(model.state_dict()[key]).dequantize()
    stored = assert_keeps_its_values(
        functools.partial(build, name), lambda each: each(inputs()), key, weight, "tensorwise"
    )
    CALLS.clear()
    with library().autocast(enabled=True, recipe=recipe):
        assert error(stored(inputs()), want["output"]) < FP8_OUTPUT and not CALLS["generic_gemm"]
    assert error(fp8bridge.prepare(build(name, 0), mode="inference")(inputs()), want["output"]) < FP8_OUTPUT


@pytest.mark.parametrize("name", MODULES)
def test_a_module_keeps_its_values(te_one, name):
    te_one.run(keeps_its_values, name)


def shards(name):
    assert_two_ranks_equal_one(functools.partial(build, name), inputs(), None)
    model = fp8bridge.prepare(build(name, 0), mesh=mesh())
    step(model, inputs())
    assert "fp8" in {layer.gathered for layer in fp8bridge.report(model).layers}
    want = fp8bridge.prepare(build(name, 0), mode="inference", recipe="tensorwise")(inputs())
    assert error(fp8bridge.prepare(model, mode="inference", recipe="tensorwise")(inputs()), want) < 1e-5
    if name in ("Linear", "LayerNormLinear", "ops.BasicLinear"):
        split = {"mesh": mesh(tp=2), "tp_plan": {"0": "colwise", "2": "rowwise"}}
        floats = in_own_autocast(build(name, 0), inputs(), None)
        assert_close(step(fp8bridge.prepare(build(name, 0), **split), inputs()), floats, FP8_GRADIENT)
        stored = fp8bridge.prepare(build(name, 0), mode="inference", recipe="tensorwise", **split)
        assert error(stored(inputs()), want) < 1e-3


@pytest.mark.parametrize("name", MODULES)
def test_two_ranks_equal_one_process(te_two, name):
    te_two.run(shards, name)


def trains_in(name):
    def steps(model, run):
        for _ in range(3):
            model.zero_grad()
            found = run(model)
        return found

    recipe, x = recipe_for(name), inputs(128)
    has_kernels = name != "MXFP8BlockScaling" or library().is_mxfp8_available()
    model = fp8bridge.prepare(build("LayerNormMLP", 0), recipe=recipe)
    assert {layer.recipe for layer in fp8bridge.report(model).layers} == {ADOPTED["te"][name]}
    got, own = steps(model, lambda model: step(model, x)), build("LayerNormMLP", 0)
    want = steps(own, lambda model: in_own_autocast(model, x, recipe if has_kernels else None))
    assert_close(got, want, 1e-5 if has_kernels else FP8_GRADIENT)
    if has_kernels:
        del own.forward
        assert fp8bridge.report(fp8bridge.prepare(own)).layers[0].recipe == ADOPTED["te"][name]
    if name == "CustomRecipe":
        return
    with tempfile.TemporaryDirectory() as folder:
        fp8bridge.save(model, folder)
        fp8bridge.load(resumed := fp8bridge.prepare(build("LayerNormMLP", 1), recipe=recipe), folder)
    model.zero_grad()
    assert_close(step(resumed, x), step(model, x), 1e-6)
    if name == "Float8BlockScaling":
        quantizer = library().Float8BlockQuantizer(library().DType.kFloat8E4M3, rowwise=True, columnwise=False)
        weight = quantizer(model[0].fc1_weight.detach()).dequantize()
        assert torch.equal(exported_weight(model, "0.fc1_weight"), weight)
        assert torch.equal(
            fp8bridge.prepare(model, mode="inference", recipe="blockwise")[0].fc1_weight.dequantize(), weight
        )


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_gives_what_its_own_autocast_gives(te_one, name):
    te_one.run(trains_in, name)


def plain_forwards_match():
    from fp8bridge.adapters.te.plain_forwards import ACTIVATIONS

    te, x = library(), inputs() * 3
    tuples = {"return_bias": True, "return_layernorm_output": True, "zero_centered_gamma": True}
    makers = [functools.partial(te.LayerNormMLP, 128, 64, activation=name) for name in ACTIVATIONS]
    makers += [functools.partial(cls, 128, 64, **tuples) for cls in (te.LayerNormMLP, te.LayerNormLinear)]
    makers += [functools.partial(te.Linear, 128, 96, parameters_split=("q", "k", "v"))]
    for make in makers:
        twin = make()
        for each in twin.parameters():
            each.data += torch.randn_like(each) / 5
        stored = fp8bridge.prepare(copy.deepcopy(twin), mode="inference")
        for name, each in twin.named_parameters():
            each.data.copy_(stored.get_parameter(name).float())
        pairs = zip(*(each if isinstance(each, tuple) else [each] for each in (stored(x), twin(x))), strict=True)
        assert all(error(got, want) < (1e-5 if device() == "cpu" else 2e-3) for got, want in pairs), make


def test_a_stored_module_computes_what_the_fused_one_does(te_one):
    te_one.run(plain_forwards_match)


def built_in_fp8(name):
    recipe = recipe_for(name)

    def make():
        torch.manual_seed(0)
        with library().quantized_model_init(recipe=recipe):
            return nn.Sequential(library().LayerNormLinear(128, 256))

    own, weight = make(), make()[0].weight.dequantize().detach()
    with library().autocast(enabled=True, recipe=recipe):
        want = own(inputs(128))
    model = make()
    with pytest.raises(fp8bridge.Error, match="matches no module"):
        fp8bridge.prepare(model, skip="absent")
    assert type(model[0]) is type(own[0]) and type(model[0].weight) is type(own[0].weight)
    parameter = model[0].weight
    assert error(fp8bridge.prepare(model)(inputs(128)), want) < 1e-5 and model[0].weight is parameter
    assert fp8bridge.report(model).layers[0].recipe == ADOPTED["te"][name]
    assert torch.equal(fp8bridge.prepare(make(), mode="inference")[0].weight.dequantize(), weight)


@pytest.mark.parametrize("name", ["Float8CurrentScaling", "Float8BlockScaling"])
def test_weights_from_quantized_model_init_keep_their_values(te_one, name):
    te_one.run(built_in_fp8, name)


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.is_reentrant)


def beside_other_features():
    for is_reentrant in (False, True):
        plain, recomputed = nn.Sequential(*build("LayerNormMLP", 0)), Recomputed(*build("LayerNormMLP", 0))
        recomputed.is_reentrant = is_reentrant
        models = [fp8bridge.prepare(each, recipe=delayed()) for each in (plain, recomputed)]
        for _ in range(3):
            assert_close(*(step(each, inputs()) for each in models), 1e-6)

    model, floats = fp8bridge.prepare(build("Linear", 0), skip="2"), build("Linear", 0)
    assert torch.equal(model(inputs()), floats[2](model[0](inputs()).tanh()))
    mixed = fp8bridge.prepare(nn.Sequential(*floats, nn.Linear(128, 1024, device=device())), "native")
    assert "backend='native' does not convert" in fp8bridge.report(mixed).skipped["0"]
    with pytest.raises(fp8bridge.Error, match=r"Use te\.GroupedLinear"):
        fp8bridge.prepare(library().ops.Sequential(library().ops.GroupedLinear(2, 32, 32)))
    with pytest.raises(fp8bridge.Error, match="without tensor parallelism"):
        fp8bridge.prepare(library().Linear(32, 32, parallel_mode="column", tp_size=2))


def calibrates_after_the_norm():
    x = inputs() / 100
    for name in ("LayerNormLinear", "LayerNormMLP", "MultiheadAttention"):
        CALLS.clear()
        model = fp8bridge.prepare(build(name, 0), mode="inference", recipe="tensorwise", calibration=[x])
        assert not CALLS["generic_gemm"] and {layer.scales for layer in fp8bridge.report(model).layers} == {
            "calibrated"
        }
        assert error(model(x), build(name, 0)(x)) < FP8_OUTPUT


def test_calibration_sees_what_each_weight_multiplies(te_one):
    te_one.run(calibrates_after_the_norm)


def resumes_layers_that_a_checkpoint_does_not_list():
    def mixed(seed):
        return nn.Sequential(*build("LayerNormMLP", seed), nn.Linear(128, 128, device=device()))

    with tempfile.TemporaryDirectory() as folder:
        fp8bridge.save(saved := fp8bridge.prepare(mixed(0), recipe=delayed(), skip="0"), folder)
        fp8bridge.load(model := fp8bridge.prepare(mixed(1), recipe=delayed()), folder)
    assert model[0].fc1_weight.equal(saved[0].fc1_weight) and fp8bridge.report(model).converted == ["0", "1"]


def test_its_own_layers_stay_in_fp8_if_a_checkpoint_does_not_list_them(te_one):
    te_one.run(resumes_layers_that_a_checkpoint_does_not_list)


def test_recomputing_skipping_and_refusals(te_one):
    te_one.run(beside_other_features)
