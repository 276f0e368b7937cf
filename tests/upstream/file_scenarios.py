"""Loading and saving FP8 files with transformers, diffusers and Accelerate, and the failure that each patch cures."""

import functools
import json
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from scripts import cures
from support import data, error, flux, flux_loss, llama, mlp, tokens

import fp8bridge
from fp8bridge.integrations.transformers import fp8_files


def in_a_folder(scenario):
    @functools.wraps(scenario)
    def run():
        with tempfile.TemporaryDirectory() as folder:
            scenario(Path(folder))

    return run


def scaled(model, name):
    """The state dict with a scale for each layer inside a block. The model gets the values of that."""
    tensors = {key: each.clone() for key, each in model.state_dict().items()}
    for key, weight in model.state_dict().items():
        if ".0." in key and weight.dim() == 2:
            scale = tensors[key.removesuffix("weight") + name] = weight.abs().max() / 448
            tensors[key] = (weight / scale).to(torch.float8_e4m3fn)
            weight.copy_(tensors[key].float() * scale)
    return tensors


@cures("transformers-fp8-files", "without their scales")
@in_a_folder
def modelopts_files(folder):
    model = llama(tie_word_embeddings=False).eval()
    model.config.save_pretrained(folder)
    save_file(scaled(model, "weight_scale"), folder / "model.safetensors", {"format": "pt"})
    if not fp8_files.is_supported():
        pytest.skip("plain loads are repaired from transformers 5 on")
    loaded = type(model).from_pretrained(folder)
    assert torch.equal(loaded(tokens(1, 5)).logits, model(tokens(1, 5)).logits), "without their scales"


@cures("transformers-fp8-config", "object has no attribute")
@in_a_folder
def a_float_folder_with_a_config(folder):
    llama().save_pretrained(folder)
    if not fp8_files.is_supported():
        with pytest.raises(fp8bridge.Error, match="needs transformers 5"):
            type(llama()).from_pretrained(folder, quantization_config=fp8bridge.Fp8Config())
        return
    loaded, stored = type(llama()).from_pretrained(folder, quantization_config=fp8bridge.Fp8Config()), llama()
    assert torch.equal(loaded(tokens(1, 5)).logits, fp8bridge.prepare(stored, mode="inference")(tokens(1, 5)).logits)


@cures("diffusers-fp8-config")
@in_a_folder
def a_float_diffusers_folder_with_a_config(folder):
    flux().save_pretrained(folder)
    loaded = type(flux()).from_pretrained(folder, quantization_config=fp8bridge.Fp8Config())
    assert error(flux_loss(loaded, 0), flux_loss(fp8bridge.prepare(flux(), mode="inference"), 0)) < 1e-6


@cures("transformers-compressed-ranks", needs="compressed_tensors")
@in_a_folder
def compressed_tensors_on_ranks(folder):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    model = fp8bridge.prepare(llama(), mode="inference").eval()
    fp8bridge.export(model, folder)
    # Only the first rank fails. A real second one would wait for it until the timeout.
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        assert error(type(model).from_pretrained(folder)(tokens(1, 5)).logits, model(tokens(1, 5)).logits) < 1e-5
    finally:
        dist.destroy_process_group()


@cures("transformers-save-pretrained")
@in_a_folder
def saving_a_language_model(folder):
    def build(seed):
        model = llama(seed, hidden_size=128, intermediate_size=128, num_key_value_heads=4)
        return fp8bridge.prepare(model, mode="inference", recipe="blockwise")

    model, loaded = build(0), build(1)
    model.save_pretrained(folder)
    assert json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"] == "fp8"
    fp8bridge.load(loaded, folder)
    assert torch.equal(loaded(tokens(1, 5)).logits, model(tokens(1, 5)).logits)


@cures("diffusers-fp8-files", "without their scales")
@in_a_folder
def a_scaled_folder(folder):
    model = flux()
    model.save_config(folder)
    save_file(scaled(model, "scale_weight"), folder / "diffusion_pytorch_model.safetensors")
    assert error(flux_loss(type(model).from_pretrained(folder), 0), flux_loss(model, 0)) < 1e-5, "without their scales"
    stored = type(model).from_pretrained(folder, quantization_config=fp8bridge.Fp8Config())
    assert fp8bridge.report(stored).converted and error(flux_loss(stored, 0), flux_loss(model, 0)) < 1e-5


@cures("diffusers-single-file", "without their scales")
@in_a_folder
def a_scaled_single_file(folder):

    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    model, path = flux(), str(folder / "flux.safetensors")
    model.save_config(folder)
    save_file(scaled(model, "scale_weight"), path)
    # Flux's own mapping takes only the widths of the real model.
    with mock.patch.dict(
        SINGLE_FILE_LOADABLE_CLASSES[type(model).__name__], checkpoint_mapping_fn=lambda checkpoint, **_: checkpoint
    ):
        for config in (None, fp8bridge.Fp8Config()):
            loaded = type(model).from_single_file(path, config=str(folder), quantization_config=config)
            assert error(flux_loss(loaded, 0), flux_loss(model, 0)) < 1e-5, "without their scales"
    assert fp8bridge.report(loaded).converted


@cures("diffusers-save-pretrained")
@in_a_folder
def saving_a_diffusion_model(folder):
    model = fp8bridge.prepare(flux(), mode="inference", recipe="rowwise")
    model.save_pretrained(folder)
    assert load_file(folder / "diffusion_pytorch_model.safetensors")["proj_out.weight"].itemsize == 1
    assert torch.equal(flux_loss(type(model).from_pretrained(folder), 0), flux_loss(model, 0))


@cures("accelerate-disk-offload", "as floats")
@in_a_folder
def offloading_to_disk(folder):
    from accelerate import disk_offload

    model = fp8bridge.prepare(mlp(256, 256, 256), mode="inference")
    want = model(data(3, 256))
    disk_offload(model, folder, execution_device=torch.device("cpu"))
    assert sum(each.stat().st_size for each in folder.iterdir()) < 1.1 * 2 * 256 * 256, "as floats"
    assert model[0].weight.is_meta and torch.equal(model(data(3, 256)), want)


@cures("compressed-tensors-gradients")
def gradients_pass_a_rounded_input():
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme

    model, x = mlp(32, 16).requires_grad_(False), data(5, 32).requires_grad_()
    apply_quantization_config(
        model, QuantizationConfig(config_groups={"all": preset_name_to_scheme("FP8_DYNAMIC", ["Linear"])})
    )
    model[0].weight_scale.data.fill_(1e-3)
    with torch.no_grad():
        want = model(x)
    (out := model(x)).backward(data(5, 16))
    assert torch.equal(out, want) and error(x.grad, data(5, 16) @ model[0].weight) < 0.05
