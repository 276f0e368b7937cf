"""Stacked experts in one process."""

import copy
import functools
import io
import warnings

import pytest
import torch
from expert_checks import EXPERTS, OwnExperts, moe, twin_of
from support import EVERY, FP8_GRADIENT, FP8_OUTPUT, STORED, TRAINED, data, error, held_bytes, label, tokens
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fp8bridge
from fp8bridge import Fp8Warning
from fp8bridge.tensor.native import Fp8Tensor
from fp8bridge.tensor.wrappers import is_fp8

pytestmark = pytest.mark.expects_warning("The same recipe runs on fp8bridge's", "of the weights are in FP8")

X = tokens(2, 9)
LAYOUTS = ["qwen3_moe", "gpt_oss", "llama4_text"]


def experts_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def as_linears(stack, is_transposed, options):
    layers = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in stack)
    for layer, matrix in zip(layers, stack.detach(), strict=True):
        layer.weight = nn.Parameter((matrix.t() if is_transposed else matrix).contiguous())
    return fp8bridge.prepare(layers, **options)


@pytest.mark.parametrize("options", EVERY, ids=label)
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_they_equal_a_loop_of_fp8_linear_layers(family, options):
    model = moe(family, hidden_size=192, intermediate_size=160, moe_intermediate_size=160)
    experts = experts_of(model)
    up, down = (as_linears(each, experts.is_transposed, options) for each in (experts.gate_up_proj, experts.down_proj))
    parameters = list(experts.parameters())
    fp8bridge.prepare(model, **options)
    x, index = data(7, 192).requires_grad_(), torch.tensor([[0, 3]] * 3 + [[3, 0]] * 3 + [[1, 3]])
    weights, grad = data(7, 2, seed=1).requires_grad_(), data(7, 192, seed=2)
    want = torch.zeros(7, 192)
    for expert in range(4):
        token, slot = torch.where(index == expert)
        biases = (experts.gate_up_proj_bias[expert], experts.down_proj_bias[expert]) if experts.has_bias else (0, 0)
        out = down[expert](experts._apply_gate(up[expert](x[token]) + biases[0])) + biases[1]
        want = want.index_add(0, token, out * weights[token, slot, None])
    got = experts(x, index, weights)
    assert error(got, want) < 1e-5
    pairs = zip(
        *(torch.autograd.grad(each, (x, weights), grad, retain_graph=True) for each in (got, want)), strict=True
    )
    assert all(error(*pair) < 1e-5 for pair in pairs)
    if options["mode"] == "train":
        assert list(map(id, experts.parameters())) == list(map(id, parameters))
        (got + want).backward(grad)
        for stack, layers in ((experts.gate_up_proj, up), (experts.down_proj, down)):
            looped = torch.stack([layer.weight.grad for layer in layers])
            assert error(stack.grad.mT if experts.is_transposed else stack.grad, looped) < 1e-5
    else:
        assert (
            type(experts.down_proj) is (Fp8Tensor if options["recipe"] == "mxfp8" else type(down[0].weight))
            and experts.down_proj.dim() == 3
        )
        assert held_bytes(experts.down_proj) < 1.04 * experts.down_proj.numel()
        assert torch.equal(experts.down_proj[1].t() if experts.is_transposed else experts.down_proj[1], down[1].weight)


class LargestFloat(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(cls is not torch.Tensor and issubclass(cls, torch.Tensor) for cls in types):
            return NotImplemented  # look inside tensor subclasses
        out = func(*args, **kwargs or {})
        if type(out) is torch.Tensor and out.itemsize > 1 and not out.is_meta:
            self.size = max(self.size, out.numel())
        return out


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm", "auto"])
@pytest.mark.parametrize("family", LAYOUTS)
def test_stored_experts_equal_their_twin_and_are_never_dequantized_whole(family, implementation):
    floats = moe(family, vocab_size=8)
    floats.config._experts_implementation = implementation
    model = fp8bridge.prepare(copy.deepcopy(floats), mode="inference")
    twin, x = twin_of(model, floats), data(1, 3, 64).requires_grad_()
    with LargestFloat() as seen:
        (got_grad,) = torch.autograd.grad(got := model(inputs_embeds=x).logits, x, data(1, 3, 8))
    (want_grad,) = torch.autograd.grad(want := twin(inputs_embeds=x).logits, x, data(1, 3, 8))
    assert error(got, want) < 1e-5 and error(got_grad, want_grad) < 1e-5
    assert seen.size < experts_of(model).down_proj.numel() / 2
    assert model.config._experts_implementation == implementation


@pytest.mark.parametrize("options", [TRAINED[0], TRAINED[3], STORED[3], STORED[4]], ids=label)
@pytest.mark.parametrize("family", LAYOUTS)
@pytest.mark.expects_warning("will have the recipe", "will be float", "has no tokenizer")
@pytest.mark.pairwise(quick=4)
def test_what_users_do_next(family, options, tmp_path):
    # With block scales on a width of 64, no layer of the export could stay FP8.
    sizes = {"hidden_size": 128, "head_dim": 32} if options["recipe"] == "blockwise" else {}
    build = functools.partial(moe, family, **sizes)
    model, other = (fp8bridge.prepare(build(seed), **options) for seed in range(2))
    want, report = model(X).logits, fp8bridge.report(model)
    (layer,) = [each for each in report.layers if each.name.endswith(".experts")]
    assert (layer.backend, layer.recipe) == (options["backend"], options["recipe"]) and "grouped" in layer.kernel
    assert layer.bytes == held_bytes(experts_of(model).gate_up_proj) + held_bytes(experts_of(model).down_proj)
    torch.save(model, file := io.BytesIO())
    for each in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(each(X).logits, want) and fp8bridge.report(fp8bridge.prepare(each)) == report
    fp8bridge.save(model, tmp_path / "saved")
    build().save_pretrained(tmp_path / "floats")
    torch.save(model.state_dict(), file := io.BytesIO())
    for load in (
        lambda: fp8bridge.load(other, tmp_path / "saved"),
        lambda: fp8bridge.load(other, tmp_path / "floats"),
        lambda: other.load_state_dict(torch.load(io.BytesIO(file.getvalue()))),
        lambda: other.load_state_dict(build().state_dict()),
    ):
        other.load_state_dict(build(seed=2).state_dict())
        load()
        assert torch.equal(other(X).logits, want)
    errors = {each.name: each.snr_db for each in fp8bridge.compare(model, build(), X).layers}
    assert 20 < errors[layer.name] < 32
    fp8bridge.export(model, tmp_path / "served")
    fp8bridge.load(served := build(seed=1), tmp_path / "served")
    assert error(experts_of(served).down_proj, experts_of(model).down_proj) < (
        0.04 if options["mode"] == "train" else 1e-7
    )
    with torch.autocast("cpu", torch.bfloat16):
        assert error(model(X).logits, want) < 0.2
    assert error(model.bfloat16()(X).logits, want) < 0.2 and fp8bridge.report(model).converted == report.converted


@pytest.mark.parametrize("family", LAYOUTS)
def test_trained_experts_are_near_float_and_can_be_stored(family, tmp_path):
    model, floats = (moe(family) for _ in range(2))
    name = next(name for name, module in model.named_modules() if module is experts_of(model))
    fp8bridge.prepare(model, skip=lambda path, module: isinstance(module, nn.Linear))
    assert fp8bridge.report(model).converted == [name]
    for each in (model, floats):
        each(X, labels=X).loss.backward()
    assert 0.01 < error(experts_of(model).down_proj.grad, experts_of(floats).down_proj.grad) < FP8_GRADIENT
    fp8bridge.save(model := fp8bridge.prepare(moe(family)), tmp_path)
    fp8bridge.load(loaded := fp8bridge.prepare(moe(family, seed=1), mode="inference"), tmp_path)
    want = fp8bridge.prepare(floats, mode="inference")(X).logits
    assert all(torch.equal(each(X).logits, want) for each in (loaded, fp8bridge.prepare(model, mode="inference")))


@pytest.mark.parametrize("mode", ["train", "inference"])
def test_anyones_module_that_calls_grouped_mm_is_taken_on_request(mode):
    def build(**options):
        return fp8bridge.prepare(nn.ModuleDict({"own": OwnExperts(), "dense": nn.Linear(4, 4)}), mode=mode, **options)

    assert "named in include=" in fp8bridge.report(build(include="*")).skipped["own"]
    model, x, counts = build(include="own"), data(9, 32).requires_grad_(), torch.tensor([4, 0, 5])
    got, want = model["own"](x, counts), OwnExperts()(x, counts)
    model["dense"](data(2, 4))
    assert fp8bridge.report(model).converted == ["own", "dense"] and 0.01 < error(got, want) < FP8_OUTPUT
    assert error(*(torch.autograd.grad(each, x, data(9, 32))[0] for each in (got, want))) < FP8_GRADIENT


def test_what_cannot_take_them_leaves_them_in_float_with_the_reason():
    from torchao.float8 import Float8LinearConfig

    for options, reason in (
        ({"skip": "*.experts"}, "matched skip="),
        ({"backend": "torchao", "recipe": Float8LinearConfig(emulate=True), "fallback": False}, "fallback=False"),
        ({"backend": "torchao", "recipe": Float8LinearConfig.from_recipe_name("rowwise_with_gw_hp")}, "all three"),
    ):
        model, arguments = fp8bridge.prepare(moe(), **options), (data(2, 64), torch.tensor([[0, 1]] * 2), data(2, 2))
        assert reason in fp8bridge.report(model).skipped[EXPERTS]
        assert torch.equal(experts_of(model)(*arguments), experts_of(moe())(*arguments))


def test_stacks_that_are_replaced_by_floats_run_as_floats_and_are_reported():
    model = fp8bridge.prepare(moe(), mode="inference")
    want = model(X).logits
    for name in ("down_proj", "gate_up_proj"):
        setattr(experts_of(model), name, nn.Parameter(getattr(experts_of(model), name).dequantize()))
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            assert error(model(X).logits, want) < 1e-5
        assert any("experts runs in float" in str(each.message) for each in seen) == (name == "down_proj")
        assert (f"{EXPERTS}.down_proj" in fp8bridge.report(model).skipped) == (name == "down_proj")
    assert "replaced" in fp8bridge.report(model).skipped[EXPERTS] and EXPERTS not in fp8bridge.report(model).converted


def test_lora_on_experts_takes_the_users_implementation_and_shows_in_the_report():
    from peft import LoraConfig, get_peft_model

    def kernel():
        return next(each.kernel for each in fp8bridge.report(model).layers if "experts" in each.name)

    (floats := moe(moe_intermediate_size=50)).set_experts_implementation("eager")  # grouped_mm refuses that width
    model = fp8bridge.prepare(copy.deepcopy(floats), mode="inference")
    want = twin_of(model, floats)(X).logits
    model = get_peft_model(model, LoraConfig(r=4, target_modules=[], target_parameters=["experts.down_proj"]))
    assert error(model(X).logits, want) < 1e-5 and "dequantized" in kernel()
    model = model.merge_and_unload()
    assert error(model(X).logits, want) < 1e-5 and "dequantized" not in kernel()


def test_stored_experts_have_a_second_derivative():
    (floats := moe()).set_experts_implementation("eager")
    model, results = fp8bridge.prepare(copy.deepcopy(floats), mode="inference"), []
    for each in (model, twin_of(model, floats)):
        x = data(5, 64).requires_grad_()
        (grad,) = torch.autograd.grad(experts_of(each)(x, tokens(5, 2) % 4, data(5, 2)).sum(), x, create_graph=True)
        results += torch.autograd.grad(grad.square().sum(), x)
    assert error(*results) < 1e-5


def test_compare_finds_flushed_experts():
    floats = moe()
    experts_of(floats).gate_up_proj.data[:, 0, 0] = 1e6
    model = fp8bridge.prepare(copy.deepcopy(floats), mode="inference", recipe="tensorwise")
    (layer,) = [each for each in fp8bridge.compare(model, floats, X).layers if each.name == EXPERTS]
    assert layer.weight_flushed == pytest.approx(2 / 3, abs=0.01)


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_training_experts_that_lose_their_way_in_are_reported(family):
    model = fp8bridge.prepare(moe(family), skip=lambda name, module: isinstance(module, nn.Linear))
    (name,) = fp8bridge.report(model).converted
    if family == "qwen3_moe":
        experts_of(model).config = model.config
    else:
        del experts_of(model).forward
    assert torch.equal(model(X).logits, moe(family)(X).logits)
    with pytest.warns(Fp8Warning, match="experts runs in float"):
        report = fp8bridge.report(model)
    assert not report.converted and "switched off" in report.skipped[name]


def test_a_forward_that_another_library_will_put_back_is_not_wrapped():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    add_hook_to_module(experts_of(model := moe("llama4_text")), AlignDevicesHook("cpu"))
    assert "replaced" in fp8bridge.report(fp8bridge.prepare(model)).skipped["model.layers.0.feed_forward.experts"]


@pytest.mark.parametrize("backend", ["native", "torchao"])
@pytest.mark.parametrize("on_experts", [False, True])
def test_lora_on_a_stored_model(backend, on_experts):
    from peft import LoraConfig, get_peft_model

    def with_lora(model):
        torch.manual_seed(1)
        stacks = ["experts.gate_up_proj", "experts.down_proj"] * on_experts
        config = LoraConfig(r=4, target_modules=["q_proj"], target_parameters=stacks, init_lora_weights=False)
        (model := get_peft_model(model, config))(X, labels=X).loss.backward()
        return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}

    model = fp8bridge.prepare(moe(), backend, mode="inference")
    experts, want = experts_of(model), with_lora(twin_of(model, moe()))
    got = with_lora(model)
    assert len(want) == 2 + 4 * on_experts and all(error(got[name], want[name]) < 1e-4 for name in want)
    assert is_fp8(experts.gate_up_proj) and is_fp8(experts.down_proj)


@pytest.mark.parametrize("options", [STORED[0], TRAINED[0], STORED[5]], ids=label)
@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
@pytest.mark.pairwise(quick=0)
def test_they_compile_into_one_graph(family, options):
    torch.compiler.reset()
    experts = experts_of(fp8bridge.prepare(moe(family), **options))
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=True)
    for count in (4, 12):
        x = data(count, 64).requires_grad_()
        routes = () if family == "llama4_text" else (tokens(count, 2) % 4, data(count, 2))
        wanted = [x, *(each for each in experts.parameters() if each.requires_grad)]
        got, want = ((out := run(x, *routes), *torch.autograd.grad(out, wanted, x)) for run in (compiled, experts))
        assert all(error(*pair) < 1e-5 for pair in zip(got, want, strict=True))


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("qwen3_moe", {"num_hidden_layers": 48, "head_dim": 128}), ("deepseek_v3", {}), ("gpt_oss", {})],
    ids=["Qwen3-30B-A3B", "DeepSeek-V3", "gpt-oss-120b"],
)
@pytest.mark.parametrize("mode", ["inference", pytest.param("train", marks=pytest.mark.sweep)])
def test_nearly_all_of_a_large_model_is_converted(family, sizes, mode):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes), dtype=torch.bfloat16)
    print(f"{(share := fp8bridge.report(fp8bridge.prepare(model, mode=mode)).share):.1%}")
    assert share > 0.95
