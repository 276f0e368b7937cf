"""The torchao backend gives torchao's numbers."""

import copy
import dataclasses
from unittest import mock

import pytest
import torch
from support import FP8_OUTPUT, data, error, forward_backward, mlp

import fp8bridge
from fp8bridge import patches
from fp8bridge.adapters.torchao.training import TorchaoLayer
from fp8bridge.kernels import devices

float8 = pytest.importorskip("torchao.float8")
q = pytest.importorskip("torchao.quantization")
GRANULARITIES = {
    "tensorwise": [q.PerTensor(), q.PerTensor()],
    "rowwise": [q.PerRow(), q.PerRow()],
    "blockwise": [q.PerBlock([1, 128]), q.PerBlock([128, 128])],
}


@pytest.fixture
def unpatched():
    patches.disable(patches.REGISTRY)


def by_hand(model, config):
    model = copy.deepcopy(model)
    if isinstance(config, float8.Float8LinearConfig):
        return float8.convert_to_float8_training(model, config=config)
    q.quantize_(model, config)
    return model


@pytest.mark.parametrize("name", ["tensorwise", "rowwise", "rowwise_with_gw_hp"])
def test_training_on_our_kernels_matches_torchaos_emulation(name):
    config, model, x = float8.Float8LinearConfig.from_recipe_name(name), mlp(70, 50), data(3, 7, 70)
    want = forward_backward(by_hand(model, dataclasses.replace(config, emulate=True)), x)
    with pytest.warns(UserWarning, match="sm89") as warned:
        fp8bridge.prepare(model, "torchao", recipe=config if name.endswith("hp") else name)
    got, record = forward_backward(model, x), fp8bridge.report(model).layers[0]
    assert all(error(got[key], want[key]) < 1e-6 for key in want)
    assert len(warned) == 1 and record.recipe == name and "fallback" in record.kernel
    assert isinstance(model[0], float8.float8_linear.Float8Linear) and model[0].config == config


def test_a_model_on_the_meta_device_is_judged_by_the_machines_gpu(monkeypatch):
    with pytest.raises(fp8bridge.Error, match="sm89"), monkeypatch.context() as machine:
        machine.setattr(torch.cuda, "is_available", lambda: False)
        fp8bridge.prepare(mlp(32, 32).to("meta"), "torchao", fallback=False)
    model = mlp(32, 32).to("meta")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(devices, "_read_capability", lambda index: 90)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *device: (9, 0))
    assert fp8bridge.report(fp8bridge.prepare(model, "torchao", fallback=False)).converted == ["0"]


def test_emulation_runs_torchaos_own_code():
    config, model, x = float8.Float8LinearConfig(emulate=True), mlp(70, 50), data(21, 70)
    want = forward_backward(by_hand(model, config), x)
    with mock.patch.object(TorchaoLayer, "_on_torchao", autospec=True, side_effect=TorchaoLayer._on_torchao) as theirs:
        got = forward_backward(fp8bridge.prepare(model, "torchao", recipe=config, fallback=False), x)
    assert theirs.call_count == 1 and all(error(got[key], want[key]) < 1e-6 for key in want)
    assert fp8bridge.report(model).layers[0].kernel == "torchao (emulated)"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("recipe", ["weight_only", *GRANULARITIES])
@pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
def test_inference_on_our_kernels_uses_torchaos_codes(recipe, dtype, unpatched):
    model, x = mlp(256, 128, dtype=dtype), data(9, 256, dtype=dtype)
    for_input, for_weight = GRANULARITIES.get(recipe, [None, q.PerRow()])
    weight = q.Float8Tensor.from_hp(model[0].weight.detach(), granularity=for_weight)
    rounded = q.Float8Tensor.from_hp(x, granularity=for_input).dequantize(torch.float32) if for_input else x.float()
    want = rounded @ weight.dequantize(torch.float32).t() + model[0].bias
    stored = fp8bridge.prepare(model, "torchao", mode="inference", recipe=recipe)[0].weight
    assert type(stored) is q.Float8Tensor and stored.block_size == weight.block_size
    assert torch.equal(stored.qdata.view(torch.uint8), weight.qdata.view(torch.uint8))
    assert torch.equal(stored.scale, weight.scale)
    assert error(model(x), want.to(dtype)) < (1e-6 if dtype == torch.float32 else 3e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_training_on_a_gpu_is_torchaos_own(recipe):
    model, x = mlp(256, 128, dtype=torch.bfloat16).cuda(), data(2, 32, 256, dtype=torch.bfloat16, device="cuda")
    want = forward_backward(by_hand(model, float8.Float8LinearConfig.from_recipe_name(recipe)), x)
    got = forward_backward(fp8bridge.prepare(model, "torchao", recipe=recipe, fallback=False), x)
    assert all(torch.equal(got[key], want[key]) for key in want)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", GRANULARITIES)
@torch.no_grad()
def test_inference_on_a_gpu_is_torchaos_own(recipe, unpatched):
    model, x = mlp(256, 384, dtype=torch.bfloat16).cuda(), data(32, 256, dtype=torch.bfloat16, device="cuda")
    config = q.Float8DynamicActivationFloat8WeightConfig(granularity=GRANULARITIES[recipe], set_inductor_config=False)
    want = by_hand(model, config)(x)
    assert torch.equal(fp8bridge.prepare(model, "torchao", mode="inference", recipe=recipe, fallback=False)(x), want)
    assert fp8bridge.report(model).layers[0].kernel == "torchao"


def test_torchaos_own_inference_configs():
    for config in (
        q.Float8WeightOnlyConfig(weight_dtype=torch.float8_e5m2, granularity=q.PerTensor(), set_inductor_config=False),
        q.Float8WeightOnlyConfig(granularity=q.PerGroup(32), set_inductor_config=False),
    ):
        model, x = mlp(64, 48), data(5, 64)
        weight = by_hand(model, config)[0].weight
        want = x @ (weight.qdata.float() * weight.scale.repeat_interleave(64 // weight.scale.shape[1], 1)).t()
        fp8bridge.prepare(model, "torchao", mode="inference", recipe=config)
        assert error(model(x), want + model[0].bias) < 1e-6


@pytest.mark.parametrize(
    ("mode", "config", "message"),
    [
        ("inference", q.Float8DynamicActivationFloat8WeightConfig(activation_value_ub=9.0), "activation_value_ub"),
        ("inference", float8.Float8LinearConfig(), "no recipe of type Float8LinearConfig"),
    ],
)
def test_config_options_that_cannot_be_honoured_are_refused(mode, config, message):
    with pytest.raises(fp8bridge.Error, match=message):
        fp8bridge.prepare(mlp(16, 16), "torchao", mode=mode, recipe=config)


def test_auto_adopts_stored_weights_and_mends_their_zero_rows(unpatched):
    reference, x = mlp(32, 32, 32), data(5, 32)
    reference[0].weight.data[5] = 0
    model = copy.deepcopy(reference)
    q.quantize_(model, q.Float8WeightOnlyConfig(set_inductor_config=False), lambda _, name: name == "0")
    assert model(x).isnan().all()
    report = fp8bridge.report(fp8bridge.prepare(model))
    assert [(r.name, r.backend, r.mode, r.recipe) for r in report.layers] == [
        ("0", "torchao", "inference", "weight_only")
    ]
    assert report.skipped == {"2": "left in float by torchao"}
    assert error(model(x), reference(x)) < FP8_OUTPUT and model[0].weight.dequantize().isfinite().all()


@pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
def test_auto_adopts_training_layers():
    config = float8.Float8LinearConfig.from_recipe_name("rowwise")
    model, x = by_hand(mlp(32, 32), config), data(5, 32)
    with pytest.raises(fp8bridge.Error, match="already has backend='torchao'"):
        fp8bridge.prepare(model, "native")
    assert torch.equal(fp8bridge.prepare(model)(x), fp8bridge.prepare(mlp(32, 32), "torchao", recipe=config)(x))


def test_unpatch_waits_for_prepared_models_and_their_copies():
    patches._needs.clear()  # ModelOpt never lets go of the models of earlier tests
    model = fp8bridge.prepare(mlp(16, 16), "torchao", mode="inference")
    survivor = copy.deepcopy(model)
    del model
    with pytest.raises(fp8bridge.Error, match=r"still alive.*torchao-tensor-ops"):
        fp8bridge.unpatch()
    assert survivor[0].weight.abs().any()
    del survivor
    fp8bridge.unpatch()
    assert not hasattr(q.Float8Tensor, "fsdp_pre_all_gather")


def test_prepare_refuses_to_go_without_a_patch_that_it_needs(monkeypatch):
    monkeypatch.setenv("FP8BRIDGE_DISABLE", "torchao-zero-amax")
    with pytest.raises(fp8bridge.Error, match=r"torchao-zero-amax.*FP8BRIDGE_DISABLE"):
        fp8bridge.prepare(mlp(16, 16), "torchao", mode="inference")
