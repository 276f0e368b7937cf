"""Each FP8 preset and algorithm that ModelOpt has, applied by its own `mtq.quantize`."""

import copy
import functools

import pytest
import torch
from adoption_checks import assert_keeps_its_values, assert_two_ranks_equal_one, exported_weight, needs_pinned
from expert_checks import EXPERTS, moe
from library_lists import ADOPTED, EXCUSED
from ranks import mesh, values
from safetensors.torch import load_file
from support import data, error, flux, flux_loss, llama, mlp, tokens

import fp8bridge
from fp8bridge import patches

pytestmark = [needs_pinned("nvidia-modelopt"), pytest.mark.expects_warning("cut its blocks")]
X = data(32, 256)
NAMES = [name for name in ADOPTED["modelopt"] if name != "auto_quantize"]


@pytest.fixture(autouse=True)
def with_patches():
    need = patches.enable_for("modelopt", "train", False)
    yield
    del need


def library():
    import modelopt.torch.quantization as mtq

    return mtq


def config_for(name, preset="FP8_DEFAULT_CFG"):
    config = copy.deepcopy(getattr(library(), name if name.endswith("_CFG") and "_KV_" not in name else preset))
    if "_KV_" in name:  # these add to another preset
        config["quant_cfg"] += copy.deepcopy(getattr(library(), name)["quant_cfg"])
    return config if name.endswith("_CFG") else config | {"algorithm": name}


def floats(seed=0):
    return mlp(256, 384, 128, seed=seed)


def build(name, seed, **options):
    return library().quantize(floats(seed), config_for(name, **options), lambda model: model(X))


def own_weight(layer):
    return layer.weight_quantizer(layer.weight).detach()


def test_every_fp8_preset_and_algorithm_is_adopted_or_excused():
    config = library().config
    classes = [
        each
        for each in vars(config).values()
        if isinstance(each, type) and issubclass(each, config.QuantizeAlgorithmConfig)
    ]
    offered = {name for name in config.choices if "FP8" in name} | {
        each.model_fields["method"].default for each in classes
    }
    assert offered - {None} | {"auto_quantize"} == {*ADOPTED["modelopt"], *EXCUSED["modelopt"]}


@pytest.mark.parametrize("name", NAMES)
def test_it_keeps_modelopts_values(name):
    own, recipe = build(name, 0), ADOPTED["modelopt"][name]
    weight, want = own_weight(own[0]), own(X)
    assert torch.equal(fp8bridge.prepare(own)(X), want)
    assert_keeps_its_values(functools.partial(build, name), lambda model: model(X), "0.weight", weight, recipe)
    for mode in ("train", "inference"):
        model = fp8bridge.prepare(floats(), mode=mode, recipe=config_for(name), calibration=[X])
        assert error(model[0](X), own[0](X)) < 1e-5 and error(exported_weight(model, "0.weight"), weight) < 1e-6


def on_two_ranks(name):
    need, want = patches.enable_for("modelopt", "train", False), build(name, 0)
    assert_two_ranks_equal_one(lambda seed: copy.deepcopy(want), X)
    for sharding in ({"mesh": mesh()}, {"mesh": mesh(tp=2), "tp_plan": {"0": "colwise", "2": "rowwise"}}):
        model = fp8bridge.prepare(copy.deepcopy(want), **sharding)
        fp8bridge.prepare(model, mode="inference")
        assert all(error(values(model[index].weight), own_weight(want[index])) < 1e-6 for index in (0, 2))
    del need


@pytest.mark.parametrize("name", NAMES)
def test_two_ranks_equal_one_process(two, name):
    two.run(on_two_ranks, name)


def quantized_experts(preset, algorithm, seed=0):
    config = config_for(algorithm, preset)
    return library().quantize(moe(seed=seed), config, lambda model: model(tokens(4, 32)))


def own_expert(model, index):
    experts = model.get_submodule(EXPERTS)
    return experts.down_proj_weight_quantizers[index](experts.down_proj[index]).detach()


@pytest.mark.expects_warning("will have the recipe")
@pytest.mark.parametrize("preset", ["FP8_DEFAULT_CFG", "FP8_PER_CHANNEL_PER_TOKEN_CFG"])
def test_experts_that_its_config_chose_are_exported_and_stored_with_their_scales(preset):
    model, key = quantized_experts(preset, "mse"), f"{EXPERTS}.3.down_proj.weight"
    want, logits = own_expert(model, 3), model(tokens(2, 8)).logits
    assert EXPERTS in fp8bridge.report(fp8bridge.prepare(model)).converted
    assert torch.equal(model(tokens(2, 8)).logits, logits) and error(exported_weight(model, key), want) < 1e-6
    fp8bridge.prepare(model, mode="inference")
    assert error(model.get_submodule(EXPERTS).down_proj.dequantize()[3], want) < 1e-6
    assert error(model(tokens(2, 8)).logits, logits) < 0.03


def experts_on_two_ranks():
    model = fp8bridge.prepare(quantized_experts("FP8_DEFAULT_CFG", "mse"), mesh=mesh())
    stack = values(fp8bridge.prepare(model, mode="inference").get_submodule(EXPERTS).down_proj)
    want = quantized_experts("FP8_DEFAULT_CFG", "mse")
    assert all(error(stack[index], own_expert(want, index)) < 1e-6 for index in range(4))


def test_sharded_experts_are_stored_with_their_own_scales(two):
    two.run(experts_on_two_ranks)


def test_a_checkpoint_that_does_not_list_its_configs_experts_leaves_them_rounded(tmp_path, monkeypatch):
    from fp8bridge.adapters.modelopt import backend

    saved = quantized_experts("FP8_DEFAULT_CFG", "max")
    with monkeypatch.context() as patch:
        patch.setattr(backend, "_has_scale_for_each_expert", lambda module: False)
        fp8bridge.save(saved, tmp_path)
    fp8bridge.load(model := fp8bridge.prepare(quantized_experts("FP8_DEFAULT_CFG", "max", 1)), tmp_path)
    assert torch.equal(model(tokens(2, 8)).logits, saved(tokens(2, 8)).logits)


@pytest.mark.expects_warning("of the weights are in FP8")
def test_a_mixed_model_keeps_its_other_layers(tmp_path):
    ids = tokens(2, 16)
    search = {"data_loader": [ids], "forward_step": lambda model, batch: model(batch, labels=batch)}
    search |= {"loss_func": lambda out, batch: out.loss, "num_calib_steps": 1, "num_score_steps": 1}
    formats = ["FP8_DEFAULT_CFG", "INT4_BLOCKWISE_WEIGHT_ONLY_CFG"]
    model, _ = library().auto_quantize(llama(), {"effective_bits": 7.9}, formats, **search)
    bits = {
        name: each.weight_quantizer.num_bits
        for name, each in model.named_modules()
        if name.endswith("_proj") and each.weight_quantizer.is_enabled
    }
    want, report = model(ids).logits, fp8bridge.report(fp8bridge.prepare(model))
    assert report.converted == [name for name in bits if bits[name] == (4, 3)] != []
    assert (
        {name for name, reason in report.skipped.items() if "int4" in reason}
        == bits.keys() - {*report.converted}
        != set()
    )
    assert torch.equal(model(ids).logits, want)
    assert error(fp8bridge.prepare(model, mode="inference")(ids).logits, want) < 0.03
    with pytest.raises(fp8bridge.Error, match="is quantized to int4"):
        fp8bridge.export(model, tmp_path)


@pytest.mark.parametrize("name", ["smoothquant", "awq_lite", "awq_full", "svdquant"])
def test_rescaled_inputs_train_and_are_not_exported(tmp_path, name):
    want, model = build(name, 0)(X), fp8bridge.prepare(build(name, 0))
    assert torch.equal(model(X), want)
    for recipe in (None, "rowwise") if name != "smoothquant" else (None,):  # that one leaves FP8 weights as they are
        with pytest.raises(fp8bridge.Error, match="o serving format holds"):
            fp8bridge.export(model, tmp_path, recipe=recipe)


@pytest.mark.expects_warning("of the weights are in FP8")
def test_comfyuis_joined_layers_are_not_clipped_at_one_parts_amax(tmp_path):
    attention = (model := flux()).transformer_blocks[0].attn
    attention.to_v.weight.data *= 3
    want = torch.cat([each.weight.data for each in (attention.to_q, attention.to_k, attention.to_v)])
    fp8bridge.prepare(model, "modelopt", calibration=lambda model: flux_loss(model, 0))
    fp8bridge.export(model, file := tmp_path / "flux.safetensors")
    tensors, key = load_file(file), "double_blocks.0.img_attn.qkv.weight"
    assert error(tensors[key].float() * tensors[f"{key}_scale"], want) < 0.03
