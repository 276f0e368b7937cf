"""PEFT's merges, unmerges and initialisations on stored weights, and the way back to floats."""

import copy
import io

import accelerate
import peft
import pytest
import torch
import tuning
from expert_checks import moe, twin_of
from published_files import logits
from ranks import mesh, values
from support import FP8_OUTPUT, data, error, flux, flux_loss, llama, mlp
from torch import nn

import fp8bridge
from fp8bridge.tensor.wrappers import is_fp8

LAYERS = {
    "linear": lambda: nn.Linear(256, 256),
    "conv": lambda: nn.Conv2d(64, 128, 3),
    "embedding": lambda: nn.Embedding(256, 256),
}
ADAPTERS = [
    *((layer, "Lora", {}) for layer in LAYERS),
    *((layer, name, {}) for layer in ("linear", "conv") for name in ("LoHa", "LoKr")),
    ("linear", "Lora", {"use_dora": True}),
    ("linear", "Lora", {"lora_bias": True}),
    ("linear", "IA3", {"feedforward_modules": ["0"]}),
    ("linear", "OFT", {"oft_block_size": 8}),
    *(("linear", name, {}) for name in ("Vera", "HRA", "FourierFT", "RandLora", "Miss")),
]


def stored(model, **options):
    return fp8bridge.prepare(model, mode="inference", **options)


def nudged(model, size=0.003):
    for seed, each in enumerate(each for each in model.parameters() if each.requires_grad):
        each.data += data(*each.shape, seed=seed, dtype=each.dtype) * size
    return model


def weights(model):
    return [values(each.float()).detach().clone() for each in model.parameters()]


def assert_equal(got, want):
    assert all(torch.equal(a, b) for a, b in zip(got, want, strict=True))


def kept(change, wanted):
    return float((change * wanted).sum() / wanted.square().sum())


@pytest.mark.parametrize(("dtype", "backend"), [(torch.float32, "torchao"), (torch.bfloat16, "native")], ids=str)
@pytest.mark.parametrize(("layer", "name", "options"), ADAPTERS, ids=str)
@torch.no_grad()
@pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
def test_a_merge_is_kept_and_an_unmerge_is_exact(layer, name, options, dtype, backend):
    torch.manual_seed(0)
    floats = nn.Sequential(LAYERS[layer](), nn.Linear(8, 8))
    base = stored(copy.deepcopy(floats).to(dtype), backend=backend, include="0", recipe="blockwise")
    floats.load_state_dict(dict(zip(floats.state_dict(), weights(base), strict=True)))
    config = getattr(peft, f"{name}Config")(target_modules=["0"], **options)
    model, twin = (peft.get_peft_model(each, copy.deepcopy(config)).eval() for each in (base, floats))
    nudged(model, {"Vera": 0.3, "FourierFT": 0.3, "LoHa": 0.08}.get(name, 0.02))
    twin.load_state_dict({key: values(each.float()) for key, each in model.state_dict().items()})
    before, old = weights(model), floats[0].base_layer.weight.clone()
    twin.merge_adapter()
    for safe in (False, True, False):
        model.merge_adapter(safe_merge=safe)
        new = base[0].base_layer.weight
        assert is_fp8(new) and kept(values(new.float()) - old, floats[0].base_layer.weight - old) == pytest.approx(
            1, abs=0.1
        )
        model.unmerge_adapter()
        assert_equal(weights(model), before)


def unmerges(build, sizes):
    model = nudged(tuning.with_lora(stored(build(), recipe="tensorwise")), 0.02)
    before = weights(stored(model, mesh=sizes and mesh(**sizes)))
    for _ in range(2):
        model.merge_adapter()
        assert not all(map(torch.equal, weights(model), before))
        model.unmerge_adapter()
        assert_equal(weights(model), before)


@pytest.mark.sweep
def test_an_unmerge_of_experts_and_of_shards_is_exact(two):
    unmerges(moe, None)
    for build, sizes in ((moe, {"dp_shard": 2}), (llama, {"dp_shard": 2}), (llama, {"tp": 2})):
        two.run(unmerges, build, sizes)


def test_two_adapters_on_tied_layers_unmerge_exactly_in_a_copy():
    base = mlp(64, 64, 64)
    base[2].weight = base[0].weight
    model = peft.get_peft_model(
        stored(base), config := peft.LoraConfig(target_modules=["0", "2"], init_lora_weights=False)
    )
    model.add_adapter("other", config)
    model.add_adapter("untrained", peft.LoraConfig(target_modules=["0", "2"]))
    before = weights(model)
    for name in ("untrained", "default", "other"):
        model.merge_adapter([name])
    torch.save(model, file := io.BytesIO())
    for each in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False), model):
        each.unmerge_adapter()
        assert_equal(weights(each), before)


def test_an_unmerge_does_not_bring_back_the_base_from_before_a_load(tmp_path):
    model, other = (nudged(tuning.with_lora(stored(llama(seed)))) for seed in (0, 1))
    want = logits(other)
    for each in (model, other):
        each.merge_adapter()
    fp8bridge.save(other, tmp_path)
    fp8bridge.load(model, tmp_path)
    model.unmerge_adapter()
    assert error(logits(model), want) < FP8_OUTPUT


def test_a_safe_merge_that_fails_changes_nothing():
    model = peft.get_peft_model(
        stored(mlp(64, 64)), config := peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    )
    model.add_adapter("broken", config)
    layer = model.base_model.model[0]
    layer.lora_A.broken.weight.data[0, 0] = torch.nan
    before = weights(layer.base_layer)
    with pytest.raises(ValueError, match="NaNs detected"):
        model.merge_adapter(["default", "broken"], safe_merge=True)
    assert not layer.merged
    assert_equal(weights(layer.base_layer), before)


def test_a_merge_reaches_an_offloaded_weight():
    plain, offloaded = (nudged(tuning.with_lora(stored(llama())), 0.02) for _ in range(2))
    accelerate.cpu_offload(offloaded, torch.device("cpu"))
    for step in ("merge_adapter", "unmerge_adapter", "merge_and_unload"):
        for each in (plain, offloaded):
            getattr(each, step)()
        assert torch.equal(logits(offloaded), logits(plain))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("method", ["pissa", "pissa_niter_4", "olora"])
def test_what_an_initialisation_subtracts_is_kept(method, dtype):
    base = stored(mlp(1024, 1024, dtype=dtype))
    old = values(base[0].weight.float())
    peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=0.2, target_modules=["0"], init_lora_weights=method))
    new = base[0].base_layer.weight
    assert is_fp8(new) and kept(
        old - values(new.float()), base[0].get_delta_weight("default").detach()
    ) == pytest.approx(1, abs=0.05)


@pytest.mark.expects_warning("of the weights are in FP8", "runs in float")
def test_lora_on_torchs_attention():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.attention = nn.MultiheadAttention(64, 4)

        def forward(self, x):
            return self.attention(x, x, x)[0]

    base = stored(Attention())
    config = peft.LoraConfig(target_modules=["attention"], init_lora_weights=False)
    pair = [(torch.manual_seed(1), peft.get_peft_model(each, config))[1] for each in (twin_of(base, Attention()), base)]
    for _ in range(3):
        outputs = [each(data(5, 2, 64)) for each in pair]
        assert error(*outputs) < 1e-5
    for each in outputs:
        each.sum().backward()
    assert error(*(each.attention.base_layer.out_proj.lora_A.default.weight.grad for each in pair)) < 1e-4


def dequantizes(build, options, sizes=None):
    model = stored(build().eval(), mesh=sizes and mesh(**sizes), **options)
    twin = build().eval()
    twin.load_state_dict(dict(zip(dict(twin.named_parameters()), weights(model), strict=True)), strict=False)
    assert model.dequantize() is model and error(logits(model), logits(twin)) < 1e-5
    for each in (model, twin):
        each(torch.arange(9)[None]).logits.square().mean().backward()
    assert all(error(values(a.grad), b.grad) < 1e-4 for a, b in zip(model.parameters(), twin.parameters(), strict=True))
    return model


@pytest.mark.parametrize("build", [llama, moe])
@pytest.mark.parametrize("backend", ["native", "torchao", "modelopt"])
@pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
def test_dequantize_gives_a_float_model_that_trains_and_saves(tmp_path, build, backend):
    model = dequantizes(build, {"backend": backend, "recipe": "tensorwise"})
    model.save_pretrained(tmp_path)
    assert error(logits(type(build()).from_pretrained(tmp_path)), logits(model)) < 1e-5
    if backend != "modelopt":  # which converts a model only once
        assert (
            fp8bridge.report(fp8bridge.prepare(model)).converted
            == fp8bridge.report(fp8bridge.prepare(build())).converted
        )


def test_dequantize_on_shards(two):
    for sizes in ({"dp_shard": 2}, {"tp": 2}):
        two.run(dequantizes, llama, {}, sizes)


def test_dequantize_after_an_fp8config(tmp_path):
    for build, output in ((moe, logits), (flux, lambda model: flux_loss(model, 0))):
        build().save_pretrained(tmp_path / "floats" / build.__name__)
        model = type(build()).from_pretrained(
            tmp_path / "floats" / build.__name__, quantization_config=fp8bridge.Fp8Config()
        )
        want = output(model)
        model.dequantize().save_pretrained(folder := tmp_path / build.__name__)
        assert "quantization_config" not in (folder / "config.json").read_text()
        assert error(output(type(model).from_pretrained(folder)), want) < 1e-5
