"""One pass through what each dependency is used for. `nox -s lowest` runs it on the lowest versions that we allow."""

import copy

import pytest
import torch
from expert_checks import moe
from published_files import logits, pretrained
from safetensors.torch import load_file, save_file
from support import error, flux, flux_loss, llama, tokens

import fp8bridge
from fp8bridge.integrations.transformers import fp8_files

WIDE = {"hidden_size": 128, "intermediate_size": 128, "num_key_value_heads": 4}


def test_a_plain_load_with_the_patches_on(tmp_path):
    fp8bridge.patch()
    (model := llama().eval()).save_pretrained(tmp_path)
    assert torch.equal(logits(pretrained(tmp_path)), logits(model))
    fp8bridge.load(stored := fp8bridge.prepare(llama(1), mode="inference"), tmp_path)
    assert torch.equal(logits(stored), logits(fp8bridge.prepare(model, mode="inference")))
    if not fp8_files.is_supported():
        with pytest.raises(fp8bridge.Error, match=r"needs transformers 5\.4"):
            pretrained(tmp_path, quantization_config=fp8bridge.Fp8Config())


@pytest.mark.parametrize("build", [llama, moe])
@pytest.mark.expects_warning("has no tokenizer")
def test_a_round_trip_through_compressed_tensors(tmp_path, build):
    config = fp8bridge.Fp8Config(recipe="rowwise")
    build().save_pretrained(tmp_path / "floats")
    model = pretrained(tmp_path / "floats", quantization_config=config, device_map="cpu")
    fp8bridge.export(model, tmp_path / "fp8")
    loaded = pretrained(tmp_path / "fp8", quantization_config=config)
    # Float weights are mapped from their file, and MKL's rounding depends on their alignment. A copy aligns them.
    assert torch.equal(logits(copy.deepcopy(loaded)), logits(copy.deepcopy(model)))


@pytest.mark.expects_warning("has no tokenizer", "vLLM cannot load")
def test_scales_that_a_file_types_as_e8m0(tmp_path):
    model, loaded = (fp8bridge.prepare(llama(seed, **WIDE), mode="inference", recipe="mxfp8") for seed in range(2))
    fp8bridge.export(model, tmp_path, "fp8")
    (shard,) = tmp_path.glob("*.safetensors")
    tensors = {k: v.view(torch.float8_e8m0fnu) if v.dtype == torch.uint8 else v for k, v in load_file(shard).items()}
    save_file({key: each.clone() for key, each in tensors.items()}, shard)
    fp8bridge.load(loaded, tmp_path)
    assert torch.equal(logits(loaded), logits(model))


def test_a_checkpoint_of_an_adapter_and_its_merge(tmp_path):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model, loaded = (get_peft_model(fp8bridge.prepare(llama(seed), mode="inference"), config) for seed in range(2))
    fp8bridge.save(model, tmp_path, wait=False).result()
    fp8bridge.load(loaded, tmp_path)
    assert torch.equal(logits(loaded), logits(model)) and error(logits(loaded.merge_and_unload()), logits(model)) < 0.05
    assert error(logits(fp8bridge.prepare(llama(), mode="inference")), logits(model)) > 0.1, "the adapter matters"


def test_a_diffusers_folder(tmp_path):
    (model := fp8bridge.prepare(flux(), mode="inference")).save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, quantization_config=fp8bridge.Fp8Config())
    assert error(flux_loss(loaded, 0), flux_loss(model, 0)) < 1e-6


def test_the_tables_and_the_plot():
    model = fp8bridge.prepare(llama(), mode="inference")
    comparison = fp8bridge.compare(model, llama(), tokens(2, 5))
    assert "q_proj" in str(fp8bridge.report(model)) and "SNR" in str(comparison) and comparison.plot().axes
