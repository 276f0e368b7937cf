"""`convert` of diffusers' models, whole pipelines and single files."""

import json
import shutil
from unittest import mock

import diffusers
import pytest
import torch
import transformers
from huggingface_hub.errors import EntryNotFoundError
from published_files import plant_files
from ranks import values
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import data, error, flux, flux_loss, unet

import fp8bridge
from fp8bridge.converter import shards
from fp8bridge.io import folders

BLOCK = "model.diffusion_model.blocks.0"


@pytest.fixture(autouse=True)
def patched():
    """A converted folder loads in a plain `from_pretrained` once the patches are on."""
    fp8bridge.patch()


def test_a_model_gets_the_codes_of_prepare_and_comes_back_as_floats(tmp_path):
    flux().save_pretrained(tmp_path / "source")
    with mock.patch.object(shards, "SHARD_BYTES", 2**16):
        fp8bridge.convert(tmp_path / "source", tmp_path / "fp8")
    want = fp8bridge.prepare(flux(), mode="inference", recipe="rowwise")
    got = diffusers.FluxTransformer2DModel.from_pretrained(tmp_path / "fp8")
    assert fp8bridge.report(got).converted == fp8bridge.report(want).converted
    assert flux_loss(got, 0) == flux_loss(want, 0)
    fp8bridge.convert(tmp_path / "fp8", tmp_path / "floats", format="float")
    floats = load_file(tmp_path / "floats" / "diffusion_pytorch_model.safetensors")
    assert all(torch.equal(floats[name], values(each)) for name, each in want.state_dict().items())
    assert "quantization_config" not in (tmp_path / "floats" / "config.json").read_text()


@pytest.fixture(scope="module")
def pipeline(tiny_model, tmp_path_factory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model, model_max_length=16)
    clip = transformers.CLIPTextConfig(
        vocab_size=len(tokenizer), hidden_size=32, intermediate_size=32, num_hidden_layers=1
    )
    t5 = transformers.T5Config(vocab_size=len(tokenizer), d_model=32, d_ff=32, num_layers=1)
    blocks = {"down_block_types": ["DownEncoderBlock2D"], "up_block_types": ["UpDecoderBlock2D"]}
    vae = diffusers.AutoencoderKL(**blocks, block_out_channels=[4], norm_num_groups=1, shift_factor=0.0)
    encoders = (transformers.CLIPTextModel(clip), tokenizer, transformers.T5EncoderModel(t5), tokenizer)
    folder = tmp_path_factory.mktemp("pipeline")
    diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), vae, *encoders, flux()).save_pretrained(folder)
    (folder / "LICENSE.md").write_text("Terms")
    save_file({"weight": data(4)}, folder / "flux1-dev.safetensors")
    return folder


def picture(folder):
    options = {"height": 8, "width": 8, "num_inference_steps": 2, "max_sequence_length": 16, "output_type": "pt"}
    loaded = diffusers.DiffusionPipeline.from_pretrained(folder)
    return loaded, loaded("A bridge", generator=torch.Generator().manual_seed(0), **options).images


@pytest.mark.expects_warning("of the weights are in FP8", "no part of the pipeline")
@pytest.mark.sweep
def test_a_pipeline_with_a_variant_and_a_strangers_weights_that_was_stopped_at_its_end(pipeline, tmp_path):
    source, commit = shutil.copytree(pipeline, tmp_path / "source"), folders.commit
    for path in source.glob("*/*.safetensors"):
        path.rename(path.with_suffix(".fp16.safetensors"))
    (source / "scheduler" / "weights.pt").write_bytes(b"its own")

    def failing(draft, path):
        if path.name == "model_index.json":
            raise OSError("the disk is gone")
        commit(draft, path)

    with mock.patch.object(folders, "commit", failing), pytest.raises(fp8bridge.Error, match="disk is gone"):
        fp8bridge.convert(source, tmp_path / "fp8")
    save_file({"weight": data(4)}, source / "transformer" / "extra.safetensors")
    with pytest.warns(fp8bridge.Fp8Warning, match=r"extra\.safetensors in .* is not written"):
        summary = fp8bridge.convert(source, tmp_path / "fp8")
    assert "import fp8bridge.auto" in str(summary) and not (tmp_path / "fp8" / "scheduler" / "weights.pt").exists()
    assert summary.left_behind.keys() == {
        "scheduler/weights.pt",
        "transformer/extra.safetensors",
        "flux1-dev.safetensors",
    }
    assert 0 < error(picture(tmp_path / "fp8")[1], picture(pipeline)[1]) < 0.08


@pytest.mark.expects_warning("of the weights are in FP8", "no part of the pipeline")
@pytest.mark.sweep
def test_a_whole_pipeline(pipeline, tmp_path):
    with pytest.warns(fp8bridge.Fp8Warning, match=r"flux1-dev\.safetensors in .* is not written"):
        summary = fp8bridge.convert(pipeline, tmp_path / "fp8", skip=["text_encoder", "transformer.proj_out"])
    assert {name.partition(".")[0] for name in summary.converted} == {"transformer", "text_encoder_2"}
    assert {"vae", "text_encoder", "transformer.proj_out"} <= summary.skipped.keys()
    assert {each.name for each in (tmp_path / "fp8").iterdir()} == {each.name for each in pipeline.iterdir()} - {
        "flux1-dev.safetensors"
    }
    loaded, got = picture(tmp_path / "fp8")
    assert 0 < error(got, picture(pipeline)[1]) < 0.08 and fp8bridge.report(loaded.transformer).share > 0.9
    fp8bridge.convert(tmp_path / "fp8", tmp_path / "floats", format="float")
    assert error(picture(tmp_path / "floats")[1], got) < 0.08
    assert "quantization_config" not in (tmp_path / "floats" / "transformer" / "config.json").read_text()
    for target, options, message in (
        ("fp8", {}, "holds another model"),
        ("new", {"skip": "unet"}, "matches no module"),
        ("new.safetensors", {}, "whole pipeline"),
    ):
        with pytest.raises(fp8bridge.Error, match=message):
            fp8bridge.convert(pipeline, tmp_path / target, **options)
    assert not (tmp_path / "new").exists()


@pytest.mark.expects_warning("of the weights are in FP8")
def test_a_pipeline_by_its_name(pipeline, tmp_path):
    """The Hub is a stand-in, which copies into a cache."""
    snapshot, fetched = tmp_path / "models--maker--flux" / "snapshots" / ("a" * 40), []

    def download(repository, name, **options):
        if not (pipeline / name).is_file():
            raise EntryNotFoundError(name)
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).write_bytes((pipeline / name).read_bytes())
        fetched.append(name)
        return str(snapshot / name)

    names = [path.relative_to(pipeline).as_posix() for path in pipeline.rglob("*") if path.is_file()]
    with mock.patch.multiple(
        "huggingface_hub", hf_hub_download=download, list_repo_files=lambda *args, **options: names
    ):
        fp8bridge.convert("maker/flux", tmp_path / "fp8")
    assert set(names) - set(fetched) == {"flux1-dev.safetensors"}
    assert 0 < error(picture(tmp_path / "fp8")[1], picture(pipeline)[1]) < 0.08


@pytest.mark.expects_warning("of the weights are in FP8")
def test_a_single_file_for_comfyui_and_back(tmp_path):
    linear = [f"{BLOCK}.attn.qkv", f"{BLOCK}.ffn.0", "model.diffusion_model.time_embed.0"]
    others = [
        f"{BLOCK}.relative_attention_bias",
        "model.diffusion_model.label_table",
        "first_stage_model.mid.0.to",
        f"{BLOCK}.ffn.2",
    ]
    tensors = {f"{name}.weight": data(48, 32, seed=seed).half() for seed, name in enumerate(linear + others)}
    tensors |= {f"{linear[2]}.bias": data(48), f"{BLOCK}.conv.weight": data(4, 4, 3, 3), "steps": torch.arange(3)}
    save_file(tensors, source := tmp_path / "model-fp16.safetensors", {"modelspec.title": "Bridges"})
    with mock.patch.object(shards, "SHARD_BYTES", 2**12):
        summary = fp8bridge.convert(source, target := tmp_path / "fp8.safetensors", skip="*.ffn.2")
    got = load_file(target)
    assert sorted(summary.converted) == linear and sorted(tmp_path.iterdir()) == [target, source]
    assert summary.skipped["first_stage_model.mid.0.to"] == "not known to be a linear layer"
    for name in linear:
        want = tensors.pop(f"{name}.weight").float()
        assert json.loads(bytes(got.pop(f"{name}.comfy_quant"))) == {
            "format": "float8_e4m3fn",
            "full_precision_matrix_mult": True,
        }
        assert (scale := got.pop(f"{name}.weight_scale")).shape == () and scale == pytest.approx(want.abs().max() / 448)
        assert error(got.pop(f"{name}.weight").float() * scale, want) < 0.03
    assert got.keys() == tensors.keys() and all(torch.equal(each, tensors[key]) for key, each in got.items())
    with safe_open(target, "pt") as file:
        assert file.metadata()["modelspec.title"] == "Bridges"

    assert fp8bridge.convert(target, tmp_path / "again.safetensors").worst_layer is None
    fp8bridge.convert(target, tmp_path / "floats.safetensors", format="float")
    floats, original = load_file(tmp_path / "floats.safetensors"), load_file(source)
    assert floats.keys() == original.keys() and all(error(each, original[key]) < 0.03 for key, each in floats.items())
    with pytest.raises(fp8bridge.Error, match="holds the source"):
        fp8bridge.convert(source, source)
    with pytest.raises(fp8bridge.Error, match="holds another model"):
        fp8bridge.convert(target, source)


@pytest.mark.expects_warning("of the weights are in FP8")
def test_a_model_whose_original_names_are_not_known_keeps_diffusers_own(tmp_path):
    unet().save_pretrained(tmp_path)
    with pytest.warns(fp8bridge.Fp8Warning, match="diffusers' names"):
        fp8bridge.convert(tmp_path, target := tmp_path / "out" / "unet.safetensors")
    got = type(unet()).from_single_file(str(target), config=str(tmp_path), quantization_config=fp8bridge.Fp8Config())
    want = fp8bridge.prepare(unet(), mode="inference", recipe="tensorwise")
    assert all(torch.equal(a.float(), b.float()) for a, b in zip(got.parameters(), want.parameters(), strict=True))


@pytest.mark.expects_warning("of the weights are in FP8", "no part of the pipeline")
def test_no_stray_file_of_a_pipeline_travels(pipeline, tmp_path):
    source, out = shutil.copytree(pipeline, tmp_path / "source"), tmp_path / "fp8"
    parts = ["", *(f"{each.name}/" for each in source.iterdir() if each.is_dir())]
    planted = [name for seed, part in enumerate(parts) for name in plant_files(source, seed, part)]
    left = fp8bridge.convert(source, out).left_behind
    assert not [name for name in planted if (out / name).exists()]
    assert all(name in left or name.rpartition("/")[0] in left for name in planted)
    assert 0 < error(picture(out)[1], picture(pipeline)[1]) < 0.08
