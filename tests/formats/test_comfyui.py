"""Diffusion models on their way to diffusers and ComfyUI. diffusers' own reader of the original names is the judge."""

import json
from unittest import mock

import diffusers
import pytest
import torch
from checkpoint_checks import assert_identical
from peft import LoraConfig, get_peft_model
from published_files import E4M3
from ranks import mesh, values
from safetensors.torch import load_file, save_file
from support import FP8_OUTPUT, data, error, flux, flux_inputs, llama, mlp
from tuning import kept

import fp8bridge
from fp8bridge import Fp8Warning, patches
from fp8bridge.integrations.diffusers.quantizer import DiffusersFp8Quantizer
from fp8bridge.kernels import swizzle

pytestmark = pytest.mark.expects_warning("of the weights are in FP8")


def wan():
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "text_dim": 32, "freq_dim": 32, "ffn_dim": 128}
    image = {"image_dim": 32, "added_kv_proj_dim": 64}
    return diffusers.WanTransformer3DModel(in_channels=4, num_layers=2, rope_max_seq_len=32, **sizes, **image)


def read_back(model, file, **options):
    """diffusers splits Flux's joined layers at the real model's widths, so those are scaled to the small one's."""
    split = torch.split

    def in_proportion(tensor, sizes, dim=0):
        return split(tensor, [size * len(tensor) // sum(sizes) for size in sizes], dim)

    model.save_config(folder := file.parent / "config")
    with mock.patch("torch.split", in_proportion):
        config = fp8bridge.Fp8Config(**options)
        return type(model).from_single_file(str(file), config=str(folder), quantization_config=config)


def weights(model):
    return {name: values(each).detach().float() for name, each in model.named_parameters()}


def notes(file):
    return [json.loads(bytes(each)) for key, each in load_file(file).items() if key.endswith(".comfy_quant")]


@pytest.mark.parametrize("recipe", ["tensorwise", "mxfp8"])
def test_a_file_holds_the_models_own_values_where_the_format_can(tmp_path, recipe):
    model = fp8bridge.prepare(wan(), mode="inference", recipe=recipe)
    fp8bridge.export(model, file := tmp_path / "model.safetensors")
    got, want = weights(read_back(model, file)), weights(model)
    assert got.keys() == want.keys() and all(each.equal(want[name]) for name, each in got.items())
    assert load_file(file)["blocks.1.cross_attn.k_img.weight"].dtype == E4M3
    assert all(each.get("full_precision_matrix_mult", False) == (recipe != "mxfp8") for each in notes(file))
    assert [each.name for each in tmp_path.glob(".*")] == []


@pytest.mark.parametrize("mode", ["inference", "train"])
@pytest.mark.parametrize("given", [str, load_file], ids=["path", "tensors"])
def test_the_first_config_may_be_made_in_the_arguments_of_the_call(tmp_path, given, mode):
    model = fp8bridge.prepare(wan(), mode="inference", recipe="mxfp8")
    fp8bridge.export(model, file := tmp_path / "model.safetensors")
    model.save_config(tmp_path)
    patches.disable(patches.names_for("Fp8Config"))
    loaded = type(model).from_single_file(
        given(file), config=str(tmp_path), quantization_config=fp8bridge.Fp8Config(mode=mode)
    )
    assert_identical(weights(loaded), weights(model))


def test_codes_that_reach_the_model_without_their_scales_are_refused(tmp_path, monkeypatch):
    """As in versions of diffusers that show a quantizer no tensors before they rename them."""
    model = fp8bridge.prepare(wan(), mode="inference", recipe="tensorwise")
    fp8bridge.export(model, file := tmp_path / "model.safetensors")
    model.save_config(tmp_path)
    monkeypatch.setattr(DiffusersFp8Quantizer, "maybe_update_state_dict", lambda self, tensors: tensors)
    patches.disable(patches.names_for("Fp8Config"))
    with pytest.raises(fp8bridge.Error, match=r"would drop the scales.*on a line before"):
        type(model).from_single_file(load_file(file), config=str(tmp_path), quantization_config=fp8bridge.Fp8Config())


@pytest.mark.parametrize("way", ["export", "convert", "trained"])
def test_float_weights_are_rounded_once_though_flux_joins_them(tmp_path, way):
    file, model = tmp_path / "flux.safetensors", flux()
    if way == "convert":
        model.save_pretrained(tmp_path / "source")
        fp8bridge.convert(tmp_path / "source", file)
    elif way == "trained":
        fp8bridge.export(fp8bridge.prepare(flux(), recipe="rowwise"), file, "comfyui")
    else:
        fp8bridge.export(model, file, recipe="weight_only")
    tensors, back = load_file(file), read_back(model, file)
    assert tensors["single_blocks.1.linear1.weight"].dtype == E4M3
    assert tensors["double_blocks.0.txt_attn.qkv.weight_scale"].shape == ()
    assert max(error(each, weights(model)[name]) for name, each in weights(back).items()) < 0.03
    assert error(back(*flux_inputs(0)).sample, model(*flux_inputs(0)).sample) < FP8_OUTPUT


def test_a_light_tuning_survives_the_second_rounding(tmp_path):
    def exported(model):
        with pytest.warns(Fp8Warning, match="rounded to FP8 a second time"):
            fp8bridge.export(model, tmp_path / "model.safetensors")
        return torch.cat(
            [each.flatten() for each in weights(read_back(flux(), tmp_path / "model.safetensors")).values()]
        )

    stored = fp8bridge.prepare(flux(), mode="inference")
    before, floats = exported(stored), weights(stored)
    tuned = get_peft_model(stored, LoraConfig(lora_alpha=0.2, target_modules="all-linear", init_lora_weights=False))
    layers = {f"{name}.weight": each for name, each in stored.named_modules() if hasattr(each, "get_delta_weight")}
    deltas = [layers[name].get_delta_weight("default") if name in layers else 0 * each for name, each in floats.items()]
    update = torch.cat([each.detach().flatten() for each in deltas])
    assert update.norm() < 0.02 * before.norm()
    assert 0.95 < kept(before, exported(tuned), update) < 1.05


def test_calibrated_inputs_keep_their_scales(tmp_path):
    model = fp8bridge.prepare(mlp(64, 64, 32), mode="inference", recipe="tensorwise", calibration=[data(8, 64)])
    fp8bridge.export(model, file := tmp_path / "model.safetensors")
    assert load_file(file)["0.input_scale"] == pytest.approx(data(8, 64).abs().max() / 448)
    assert notes(file) == [{"format": "float8_e4m3fn"}] * 2


def check_sharded(file):
    fp8bridge.export(fp8bridge.prepare(wan(), mesh=mesh(), mode="inference", recipe="tensorwise"), file)


def test_two_ranks_write_the_file_of_one(two, tmp_path):
    two.run(check_sharded, sharded := tmp_path / "two.safetensors")
    fp8bridge.export(fp8bridge.prepare(wan(), mode="inference", recipe="tensorwise"), tmp_path / "one.safetensors")
    want = load_file(tmp_path / "one.safetensors")
    assert all(each.float().equal(want.pop(key).float()) for key, each in load_file(sharded).items()) and not want


def test_only_an_earlier_export_is_replaced(tmp_path):
    save_file({"own": data(2)}, file := tmp_path / "model.safetensors")
    with pytest.raises(fp8bridge.Error, match="is no export"):
        fp8bridge.export(wan(), file, recipe="tensorwise")
    assert list(load_file(file)) == ["own"]
    with pytest.raises(fp8bridge.Error, match="written as a file"):
        fp8bridge.export(wan(), tmp_path / "folder", "comfyui", recipe="tensorwise")
    with pytest.raises(fp8bridge.Error, match="diffusers cannot load a Llama"):
        fp8bridge.export(llama(), tmp_path / "folder", "diffusers", recipe="tensorwise")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_diffusers_loads_the_default_export(tmp_path, dtype):
    flux().save_pretrained(tmp_path / "source")
    model = type(flux()).from_pretrained(tmp_path / "source", quantization_config=fp8bridge.Fp8Config(), dtype=dtype)
    fp8bridge.export(model, tmp_path / "out")
    back = type(model).from_pretrained(tmp_path / "out", dtype=dtype)
    assert fp8bridge.report(back).converted == fp8bridge.report(model).converted
    assert all(each.equal(weights(model)[name]) for name, each in weights(back).items())


@pytest.mark.parametrize(("outputs", "inputs"), [(256, 256), (80, 160), (64, 48)])
def test_comfyuis_padded_mxfp8_loads_with_its_values(tmp_path, outputs, inputs):
    rows, groups = -(-outputs // 32) * 32, -(-inputs // 32)
    codes, exponents = (data(rows, groups * 32) * 50).to(E4M3), torch.randint(112, 120, (rows, groups))
    scale = swizzle.swizzled(exponents.to(torch.uint8)).view(-(-rows // 128) * 128, -1)
    note = torch.tensor(list(b'{"format": "mxfp8"}'), dtype=torch.uint8)
    tensors = {"0.weight": codes, "0.weight_scale": scale.view(torch.float8_e8m0fnu), "0.comfy_quant": note}
    save_file(tensors, tmp_path / "model.safetensors")
    fp8bridge.load(
        model := torch.nn.Sequential(torch.nn.Linear(inputs, outputs, False)), tmp_path / "model.safetensors"
    )
    assert model[0].weight.equal(
        (codes.float() * (2.0 ** (exponents - 127)).repeat_interleave(32, 1))[:outputs, :inputs]
    )


def test_scales_for_runs_of_a_row_load_with_their_values(tmp_path):
    codes, scale = (data(48, 192) * 50).to(E4M3), data(48, 3, 1).abs() / 100
    save_file({"0.weight": codes, "0.scale_weight": scale}, tmp_path / "model.safetensors")
    model = fp8bridge.prepare(torch.nn.Sequential(torch.nn.Linear(192, 48, False)), mode="inference")
    fp8bridge.load(model, tmp_path / "model.safetensors")
    want = (codes.float().view(48, 3, 64) * scale).flatten(1)
    assert model[0].weight.dequantize().equal(want) and error(model(data(4, 192)), data(4, 192) @ want.t()) < 1e-5
