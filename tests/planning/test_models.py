"""Kinds of model: which layers are converted, what is kept, and whether the result is right."""

import copy
import json

import pytest
import torch
from support import (
    DATA,
    EVERY,
    FP8_GRADIENT,
    FP8_OUTPUT,
    data,
    error,
    forward_backward,
    held_bytes,
    label,
    llama,
    mlp,
    tokens,
)
from torch import nn

import fp8bridge

pytestmark = pytest.mark.expects_warning("The same recipe runs on fp8bridge's")

transformers = pytest.importorskip("transformers")
every = pytest.mark.parametrize("options", EVERY, ids=label)
backends = pytest.mark.parametrize("backend", ["native", "torchao"])
modes = pytest.mark.parametrize("mode", ["train", "inference"])


class CallsSuper(nn.Linear):
    def forward(self, x, gain=2.0):
        return gain * super().forward(x)


class CallsLinear(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, weight=self.weight, bias=self.bias).relu()


class CallsMatmul(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Inherits(nn.Linear):
    pass


class CallsEinsum(nn.Linear):
    def forward(self, x):
        return torch.einsum("ti,oi->to", x, self.weight)


class ReadsChild(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.called = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        return self.called(self.project(x).to(self.called.weight.dtype))

    def project(self, x):
        return nn.functional.linear(x, self.read.weight)


@backends
@modes
@pytest.mark.parametrize("kind", [CallsSuper, CallsLinear, CallsMatmul, Inherits])
def test_a_subclass_keeps_its_forward_and_runs_in_fp8(kind, backend, mode):
    torch.manual_seed(0)
    reference, x = kind(40, 24), data(9, 40)
    model = fp8bridge.prepare(copy.deepcopy(reference), backend, mode=mode)
    assert isinstance(model, kind)
    assert 0.005 < error(model(x), reference(x)) < FP8_OUTPUT
    assert torch.equal(copy.deepcopy(model)(x), model(x))
    assert forward_backward(model, x)["input"].any()


def test_a_multiplication_that_training_cannot_catch_is_reported():
    class Sliced(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight[:4])

    for kind in (CallsEinsum, Sliced):
        floats, x = kind(32, 32), data(2, 32)
        model = fp8bridge.prepare(nn.Sequential(copy.deepcopy(floats)))
        with pytest.warns(fp8bridge.Fp8Warning, match="runs in float") as said:
            assert all(torch.equal(model(x), floats(x)) for _ in range(2))
        report = fp8bridge.report(model)
        assert len(said) == 1 and not report.converted and "without F.linear" in report.skipped["0"]


@backends
def test_stored_weights_serve_those_who_read_them(backend):
    reference, x = nn.Sequential(CallsEinsum(32, 32), ReadsChild()), data(9, 32)
    model = fp8bridge.prepare(copy.deepcopy(reference), backend, mode="inference")
    assert fp8bridge.report(model).converted == ["0", "1.read", "1.called"]
    assert 0.005 < error(model(x), reference(x)) < FP8_OUTPUT


@every
def test_conv1d_gives_what_the_same_linear_gives(options):
    linear, conv, x = mlp(136, 200)[0], transformers.pytorch_utils.Conv1D(200, 136), data(2, 5, 136)
    conv.load_state_dict({"weight": linear.weight.t(), "bias": linear.bias})
    got, want = (forward_backward(fp8bridge.prepare(layer, **options), x) for layer in (conv, linear))
    assert conv.weight.shape == (136, 200) and not isinstance(conv, nn.Linear)
    assert all(error(got[name].t() if name == "weight" else got[name], want[name]) < 1e-6 for name in want)


@backends
@modes
def test_gpt2(backend, mode):
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_embd=64, n_layer=2, n_head=2, vocab_size=128, n_positions=16)
    reference = transformers.GPT2LMHeadModel(config).eval()
    model = fp8bridge.prepare(copy.deepcopy(reference), backend, mode=mode)
    assert len(fp8bridge.report(model).converted) == 8
    assert model.lm_head.weight is model.transformer.wte.weight
    assert 1e-3 < error(model(tokens(2, 9)).logits, reference(tokens(2, 9)).logits) < FP8_OUTPUT


@every
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_the_encoder_does_not_take_its_float_fast_path(options, context):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    reference, x = nn.TransformerEncoder(layer, 2).eval(), data(2, 6, 32)
    padding = torch.arange(6) >= torch.tensor([[6], [4]])
    model = fp8bridge.prepare(copy.deepcopy(reference), **options)
    with_grad = model(x.clone().requires_grad_(), src_key_padding_mask=padding)
    with context():
        got, want = (module(x, src_key_padding_mask=padding) for module in (model, reference))
    assert 1e-3 < error(got[~padding], want[~padding]) < FP8_OUTPUT
    assert error(got, with_grad) < 1e-5
    report = fp8bridge.report(model)
    assert "layers.0.self_attn" in report.skipped
    assert ("layers.0.self_attn.out_proj" in report.converted) == (options["mode"] == "inference")


@pytest.mark.parametrize("options", [o for o in EVERY if o["mode"] == "inference"], ids=label)
@pytest.mark.expects_warning("of the weights are in FP8")
def test_gradients_cross_multihead_attention(options):
    torch.manual_seed(0)
    reference = nn.MultiheadAttention(32, 2)
    model, gradients = fp8bridge.prepare(copy.deepcopy(reference), **options), []
    for module in (model, reference):
        x = data(6, 2, 32).requires_grad_()
        module(x, x, x)[0].backward(data(6, 2, 32, seed=1))
        gradients.append(x.grad)
    assert 0.005 < error(*gradients) < FP8_GRADIENT


@backends
@modes
def test_the_model_keeps_what_it_had(backend, mode):
    model, calls = llama().eval(), []
    layer = model.model.layers[0].mlp.up_proj
    layer.register_forward_hook(lambda *_: calls.append(1))
    model.model.layers[1].requires_grad_(False)
    keys, parameters, rng = list(model.state_dict()), dict(model.named_parameters()), torch.get_rng_state()
    assert fp8bridge.prepare(model, backend, mode=mode) is model
    assert torch.equal(torch.get_rng_state(), rng)
    model(tokens(1, 4))
    assert calls == [1] and model.model.layers[0].mlp.up_proj is layer
    assert list(model.state_dict()) == keys and not any(module.training for module in model.modules())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert not any(p.requires_grad for p in model.model.layers[1].parameters())
    if mode == "train":
        assert all(p is parameters[name] for name, p in model.named_parameters())


@backends
def test_ties_between_layers_survive_storing(backend):
    def tied():
        model = mlp(32, 32, 32, 32)
        model[2].weight = model[0].weight
        return model

    model = fp8bridge.prepare(tied(), backend, mode="inference")
    assert model[2].weight is model[0].weight and held_bytes(model[0].weight) < 2 * 32 * 32
    model = fp8bridge.prepare(tied(), backend, mode="inference", skip="0")
    assert model[2].weight is model[0].weight
    assert fp8bridge.report(model).skipped["2"] == "tied to 0, which stays float"


@backends
def test_an_included_head_takes_its_tied_embedding_along(backend):
    reference = llama()
    model = fp8bridge.prepare(copy.deepcopy(reference), backend, mode="inference", include="lm_head")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert fp8bridge.report(model).share == 1
    assert torch.equal(model.model.embed_tokens(tokens(2, 9)), model.lm_head.weight.dequantize()[tokens(2, 9)])
    assert error(model(tokens(2, 9)).logits, reference(tokens(2, 9)).logits) < FP8_OUTPUT


def test_default_skips_each_have_a_reason():
    model = nn.ModuleDict({"first": nn.Linear(64, 256), "embed": nn.Embedding(10, 8), "conv": nn.Conv2d(2, 2, 1)})
    model["moe"] = nn.ModuleDict({"gate": nn.Linear(8, 2), "experts": nn.Module(), "gate_proj": nn.Linear(8, 8)})
    model["moe"]["experts"].up = nn.Parameter(torch.zeros(2, 8, 8))
    model["moe"]["router"] = nn.Bilinear(2, 2, 2)
    model["lora_A"], model["gate"] = nn.ModuleDict({"default": nn.Linear(8, 2)}), nn.Linear(8, 8)
    model["normed"], model["wide"] = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), nn.Linear(8, 8).double()
    model["norm"], model["output"] = nn.LayerNorm(8), nn.Linear(8, 10)
    report = fp8bridge.report(fp8bridge.prepare(model))
    assert report.converted == ["first", "moe.gate_proj", "gate"]
    assert report.skipped == {
        "embed": "embedding",
        "conv": "convolution",
        "moe.gate": "mixture-of-experts router",
        "moe.experts": "stacked experts",
        "moe.router": "mixture-of-experts router, and not a linear layer",
        "lora_A.default": "LoRA adapter",
        "normed": "its weight is computed, by a parametrization or by pruning",
        "normed.parametrizations.weight": "ParametrizationList is not a linear layer, so its original1 stays float",
        "wide": "its weight is torch.float64, not float32, bfloat16 or float16",
        "output": "output head",
    }


@modes
@pytest.mark.parametrize(
    "wrapped",
    [
        {"target_modules": ["lm_head", "shared_expert_gate"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "shared_expert_gate"]},
    ],
    ids=["lora", "copy"],
)
@pytest.mark.expects_warning("of the weights are in FP8")
def test_a_head_and_a_router_stay_float_whether_peft_comes_before_prepare_or_after(mode, wrapped):
    def with_peft(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **wrapped))

    peft = pytest.importorskip("peft")
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(DATA / "release_3_peft")
    )
    before = fp8bridge.prepare(with_peft(copy.deepcopy(model)), mode=mode)
    after = with_peft(fp8bridge.prepare(model, mode=mode))
    assert fp8bridge.report(before).converted == fp8bridge.report(after).converted
    assert torch.equal(before(tokens(2, 5)).logits, after(tokens(2, 5)).logits)


@pytest.mark.parametrize("name", ["output", "declared"])
def test_a_head_that_is_not_called_lm_head_is_found_under_a_lora(name):
    peft = pytest.importorskip("peft")
    model = nn.ModuleDict({"first": nn.Linear(64, 256), "embed": nn.Embedding(10, 8), name: nn.Linear(8, 10)})
    model.get_output_embeddings = lambda: getattr(model, "declared", None)
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=[name]), model)
    assert fp8bridge.report(fp8bridge.prepare(model)).skipped[f"{name}.base_layer"] == "output head"


def test_skip_and_include():
    def small(name, module):
        return name.endswith("k_proj")

    model = fp8bridge.prepare(llama(), skip=["model.layers.0", "*.mlp.*", small], include=["lm_head"])
    assert fp8bridge.report(model).converted == [f"model.layers.1.self_attn.{x}_proj" for x in "qvo"] + ["lm_head"]


def test_a_mostly_float_model_warns_unless_the_user_asked_for_it(recwarn):
    fp8bridge.prepare(mlp(8, 8, 800), skip="2")
    assert not recwarn
    with pytest.warns(UserWarning, match=r"Only 7% .* embedding"):
        fp8bridge.prepare(nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 8)))


def test_the_report():
    report = fp8bridge.report(fp8bridge.prepare(llama(), mode="inference"))
    assert json.loads(json.dumps(report.to_dict()))["layers"][0] == {
        "name": "model.layers.0.self_attn.q_proj",
        "backend": "native",
        "mode": "inference",
        "recipe": "weight_only",
        "kernel": report.layers[0].kernel,
        "shape": [64, 64],
        "placement": "whole",
        "bytes": 64 * 64 + 4 * 64,
        "gathered": None,
        "scales": "dynamic",
        "sparsity": None,
        "fp8_gradients": False,
    }
    assert report.share == pytest.approx(86016 / (86016 + 128 * 64))
    text = str(report)
    assert "14 layers in FP8, 91.3%" in text and "kernel: cpu (" in text
    assert text.count("q_proj") == 1 and "output head" in text
    assert fp8bridge.report(mlp(8, 8)).skipped == {"0": "not prepared"}


@backends
def test_a_layer_can_be_reparametrized_afterwards_and_included_twice(backend):
    model = fp8bridge.prepare(fp8bridge.prepare(mlp(16, 16), backend, include="0"), backend, include="0")
    want = model(data(3, 16))
    nn.utils.parametrize.register_parametrization(model[0], "weight", nn.Identity())
    assert fp8bridge.report(model).converted == ["0"] and torch.equal(model(data(3, 16)), want)


@backends
def test_accelerate_offloads_stored_weights(backend):
    from accelerate import cpu_offload

    model, x = fp8bridge.prepare(mlp(32, 48, 16), backend, mode="inference", recipe="rowwise"), data(5, 32)
    want = model(x)
    cpu_offload(model, execution_device="cpu")
    assert model[0].weight.is_meta and all(torch.equal(model(x), want) for _ in range(2))
