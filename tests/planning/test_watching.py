"""The report says what really runs, and a layer that falls out of FP8 is warned of once."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import data, error, llama, mlp, tokens
from torch import nn

import fp8bridge

pytestmark = pytest.mark.expects_warning("The same recipe runs on fp8bridge's")

X = data(4, 32)
backends = pytest.mark.parametrize("backend", ["native", "torchao"])


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        return self.a(self.b(x.to(self.a.weight.dtype)))


class Bypassing(Pair):
    def forward(self, x):
        return self.multiply(self.b(x))

    def multiply(self, x):
        return nn.functional.linear(x, self.a.weight, self.a.bias)


class ThroughAVariable(Pair):
    def forward(self, x):
        layer = self.a
        return nn.functional.linear(self.b(x), layer.weight, layer.bias)


class InALoop(Pair):
    def forward(self, x):
        return self.b(x) @ torch.cat([layer.weight for layer in (self.a, self.a)], 1)


def with_weight_of(layer, x):
    return nn.functional.linear(x, layer.weight, layer.bias)


class ThroughAFunction(Pair):
    def forward(self, x):
        return with_weight_of(self.a, self.b(x))


class FromAList(Pair):
    def __init__(self):
        super().__init__()
        self.a = nn.ModuleList([self.a])

    def forward(self, x):
        return self.b(x) @ self.a[0].weight.T


class InALoopOverAList(FromAList):
    def forward(self, x):
        return sum(self.b(x) @ layer.weight.T for layer in self.a)


class OfAGrandchild(Pair):
    def __init__(self):
        super().__init__()
        self.a = nn.Module()
        self.a.layer = nn.Linear(32, 32)

    def forward(self, x):
        return self.b(x) @ self.a.layer.weight.T


class ThroughParameters(Pair):
    def forward(self, x):
        return nn.functional.linear(self.b(x), *self.a.parameters())


BYPASSED = dict.fromkeys((Bypassing, ThroughAVariable, InALoop, ThroughAFunction, ThroughParameters), "a")
BYPASSED |= {OfAGrandchild: "a.layer", FromAList: "a.0", InALoopOverAList: "a.0"}


def warned(step):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        step()
    return [str(each.message) for each in seen if "runs in float" in str(each.message)]


@pytest.mark.parametrize("backend", ["native", "torchao", "modelopt"])
@pytest.mark.parametrize("kind", BYPASSED)
def test_a_layer_that_no_forward_has_called_is_not_counted(backend, kind, nothing_compiled):
    model, name = fp8bridge.prepare(kind(), backend, recipe="mxfp8"), BYPASSED[kind]
    assert fp8bridge.report(model).converted == [name, "b"]
    model(X)
    report = fp8bridge.report(model)
    assert report.converted == ["b"] and not report.planned and "no forward has called it" in report.skipped[name]
    model.get_submodule(name)(X)
    assert fp8bridge.report(model).converted == [name, "b"] and not model.b._forward_pre_hooks


@backends
@pytest.mark.parametrize("mode", ["train", "inference"])
def test_before_a_forward_the_report_is_only_a_plan(backend, mode):
    model = fp8bridge.prepare(Pair(), backend, mode=mode)
    assert fp8bridge.report(model).to_dict()["planned"] == ["a", "b"] and "only the plan" in str(
        fp8bridge.report(model)
    )
    model(X)
    assert not fp8bridge.report(model).planned and "plan" not in str(fp8bridge.report(model))


def test_a_compiled_layer_is_not_taken_for_an_uncalled_one(nothing_compiled):
    model = fp8bridge.prepare(nn.Sequential(nn.Linear(32, 32), Pair()))
    torch.compiler.reset()
    model[1].compile(backend="eager", fullgraph=True)
    model(X)
    report = fp8bridge.report(model)
    assert (
        report.converted == ["0", "1.a", "1.b"] and report.planned == ("1.a", "1.b") and "Only planned" in str(report)
    )


class Adapted(nn.Module):
    """As torchtune's LoRA layer, it is no `nn.Linear`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.weight, self.out_dim, self.in_dim = nn.Parameter(data(48, 32) / 6), 48, 32
        self.down, self.up = nn.Linear(32, 16, bias=False), nn.Linear(16, 48, bias=False)

    def forward(self, x):
        return nn.functional.linear(x, self.weight), self.up(self.down(x))


def with_adapted():
    return nn.ModuleDict({"q_proj": Adapted(), "o_proj": nn.Linear(32, 32)})


@backends
@pytest.mark.parametrize("mode", ["train", "inference"])
@pytest.mark.parametrize("include", ["q_proj", "*_proj*", lambda name, module: name == "q_proj"], ids=range(3))
def test_include_converts_a_module_with_a_linear_of_its_own(backend, mode, include, tmp_path):
    model, want = fp8bridge.prepare(with_adapted(), backend, mode=mode, include=include), Adapted()(X)
    base, adapter = model.q_proj(X)
    model.o_proj(X)
    assert 0.005 < error(base, want[0]) < 0.06 and torch.equal(adapter, want[1]) and "Adapted" in repr(model)
    report = fp8bridge.report(model)
    assert report.converted == ["q_proj", "o_proj"] and set(report.skipped.values()) == {"LoRA adapter"}
    fp8bridge.save(model, tmp_path)
    fp8bridge.load(loaded := fp8bridge.prepare(with_adapted(), backend, mode=mode, include=include), tmp_path)
    for each in (loaded, copy.deepcopy(model), fp8bridge.prepare(model, backend, mode=mode, include=include)):
        assert torch.equal(each.q_proj(X)[0], base)
    assert fp8bridge.report(fp8bridge.prepare(model, mode="inference")).converted == ["q_proj", "o_proj"]


@pytest.mark.parametrize("include", ["q_proj", lambda name, module: name == "q_proj"], ids=["glob", "predicate"])
def test_an_include_that_cannot_be_honoured_is_an_error(include):
    model = with_adapted()
    with pytest.raises(fp8bridge.Error, match="knows no Adapted"):
        fp8bridge.prepare(model, "modelopt", recipe="mxfp8", include=include)
    model.q_proj.weight.data = model.q_proj.weight.data.double()
    with pytest.raises(fp8bridge.Error, match=r"torch\.float64"):
        fp8bridge.prepare(model, include=include)
    assert not fp8bridge.report(model).converted and not hasattr(model.q_proj, "in_features")


def test_threads_leave_the_parameters_as_they_are(tmp_path):
    model, seen = fp8bridge.prepare(Pair()), set()
    model.b.register_forward_hook(lambda *_: seen.add(type(model.a._parameters["weight"])))
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(model, [X] * 200))
    assert seen == {nn.Parameter} and all(torch.equal(each, outputs[0]) for each in outputs)
    fp8bridge.save(model, tmp_path)


@backends
@pytest.mark.parametrize("notices", [lambda model: model(X), fp8bridge.report], ids=["forward", "report"])
def test_a_float_weight_that_is_assigned_stays_float(backend, notices):
    model = fp8bridge.prepare(mlp(32, 32, 32), backend, mode="inference")
    model(X)
    model.load_state_dict({"2.weight": (floats := data(32, 32))}, strict=False, assign=True)
    (message,) = warned(lambda: notices(model))
    assert "2 runs in float" in message and not warned(lambda: (model(X), fp8bridge.prepare(model)))
    assert fp8bridge.report(model).skipped == {"2": "its weight has been replaced by a float one"}
    assert torch.equal(model[2].weight, floats)
    assert fp8bridge.report(fp8bridge.prepare(model, include="2")).converted == ["0", "2"]


def test_the_checks_see_through_peft():
    from support import with_lora

    model = with_lora(fp8bridge.prepare(llama(), mode="inference"))
    model.base_model.model.model.layers[1].mlp.up_proj.weight = nn.Parameter(data(160, 64))
    assert len(warned(lambda: model(tokens(1, 4)))) == 1


@pytest.mark.parametrize("mode", ["train", "inference"])
def test_the_checks_break_no_graph_and_read_no_value(mode):
    model = fp8bridge.prepare(Pair(), mode=mode)
    torch.compiler.reset()
    outer = torch.compile(lambda x: model(x) * 2, backend="aot_eager", fullgraph=True)
    assert error(outer(X), model(X) * 2) < 1e-6
    assert fp8bridge.prepare(Bypassing(), mode=mode).to("meta")(X.to("meta")).shape == X.shape


@pytest.mark.parametrize("multiply", [lambda layer, x: layer(x), lambda layer, x: x @ layer.weight.t() + layer.bias])
def test_a_skipped_child_of_a_converted_layer_runs_in_float(multiply):
    class WithChild(nn.Linear):
        def __init__(self):
            super().__init__(32, 32)
            self.extra = nn.Linear(32, 32)

        def forward(self, x):
            return nn.functional.linear(x, self.weight, self.bias), multiply(self.extra, x)

    exact = nn.Sequential(WithChild())
    own, child = fp8bridge.prepare(copy.deepcopy(exact), skip="0.extra")(X)
    assert torch.equal(child, exact(X)[1]) and error(own, exact(X)[0]) > 0.005


@pytest.mark.parametrize("package", ["project.te.encoder", "te.encoder", "lab.modelopt.layers", "lab.torchao"])
def test_a_package_that_shares_a_backends_name(package):
    layer = type("Encoder", (nn.Linear,), {"__module__": package})(32, 32)
    assert [each.backend for each in fp8bridge.report(fp8bridge.prepare(layer)).layers] == ["native"]


@backends
@pytest.mark.parametrize("mode", ["train", "inference"])
@pytest.mark.parametrize("tied", [False, True])
def test_resizing_the_vocabulary_keeps_the_head_in_fp8(backend, mode, tied):
    model = fp8bridge.prepare(llama(tie_word_embeddings=tied), backend, mode=mode, include="lm_head")
    before, want = fp8bridge.report(model), model(tokens(2, 9)).logits
    assert not warned(lambda: model.resize_token_embeddings(136, mean_resizing=False))
    got, after = model(tokens(2, 9)).logits, fp8bridge.report(model)
    assert after.converted == before.converted and after.layers[-1].shape == (136, 64)
    assert after.layers[-1].backend == backend and (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert error(got[..., :128], want) < (1e-5 if mode == "inference" else 0.05)


@backends
def test_diffusers_layerwise_casting_keeps_the_scales(backend):
    from diffusers.hooks import apply_layerwise_casting

    model = mlp(32, 32, dtype=torch.bfloat16)
    model[0].weight.data *= 1e-3  # in raw FP8 these would all be zero
    model[0].bias = None
    want = fp8bridge.prepare(model, backend, mode="inference")(X.bfloat16())
    apply_layerwise_casting(model, torch.float8_e4m3fn, torch.bfloat16)
    assert all(torch.equal(model(X.bfloat16()), want) for _ in range(2))
    assert fp8bridge.report(model).converted == ["0"]


def test_the_report_lists_the_patches_that_are_on():
    from fp8bridge import patches

    model = fp8bridge.prepare(mlp(32, 32), "torchao", mode="inference")
    report = fp8bridge.report(model)
    assert {"torchao-tensor-ops", "torch-tp-stored"} < set(report.patches) and "torch-tp-stored" in str(report)
    patches.disable(["torchao-tensor-ops"])
    report = fp8bridge.report(model)
    assert "torchao-tensor-ops" not in report.to_dict()["patches"] and report.layers[0].kernel == "torchao"
    patches.enable(["torchao-tensor-ops"])
