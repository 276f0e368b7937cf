"""diffusers' folders, pipelines and single files."""

import copy
import json
from unittest import mock

import diffusers
import pytest
import torch
from expert_checks import twin_of
from published_files import E4M3, quantized
from ranks import mesh
from safetensors.torch import load_file, save_file
from support import STORED, data, error, flux, flux_loss, label, unet, unet_loss

import fp8bridge
from fp8bridge import Fp8Config
from fp8bridge.tensor.wrappers import is_fp8

Flux = diffusers.FluxTransformer2DModel


@torch.no_grad()
def output(model):
    inputs = data(2, 6, 16), data(2, 5, 32), data(2, 32), torch.tensor([0.1, 0.7]), data(6, 3), data(5, 3)
    return model(*(each.to(model.proj_out.bias.dtype) for each in inputs)).sample


@pytest.mark.parametrize("options", STORED, ids=label)
@pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
@pytest.mark.pairwise(quick=2)
def test_a_float_folder_in_and_an_fp8_folder_out(tmp_path, options):
    flux().save_pretrained(tmp_path / "floats", max_shard_size="100KB")
    model = Flux.from_pretrained(
        tmp_path / "floats", quantization_config=Fp8Config(**options), torch_dtype=torch.bfloat16
    )
    want = fp8bridge.prepare(flux().bfloat16(), **options)
    assert torch.equal(output(model), output(want))
    assert fp8bridge.report(model).converted == fp8bridge.report(want).converted

    model.float().save_pretrained(tmp_path / "fp8", max_shard_size="50KB")
    assert "quantization_config" not in model.config
    loaded = Flux.from_pretrained(tmp_path / "fp8")
    assert {each.recipe for each in fp8bridge.report(loaded).layers} == {options["recipe"]}
    assert torch.equal(output(twin_of(loaded, flux())), output(twin_of(model, flux())))
    assert options["backend"] != "native" or torch.equal(output(loaded), output(model))


def test_convolutions_and_calibrated_scales_are_saved(tmp_path):
    fp8bridge.patch()
    model = fp8bridge.prepare(unet(), mode="inference", include="*conv*")
    model.save_pretrained(tmp_path / "unet")
    loaded = type(model).from_pretrained(tmp_path / "unet")
    assert is_fp8(loaded.conv_in.weight) and torch.equal(unet_loss(loaded), unet_loss(model))

    model = fp8bridge.prepare(flux(), "modelopt", mode="inference", recipe="tensorwise", calibration=output)
    model.save_pretrained(tmp_path / "flux")
    loaded, x = Flux.from_pretrained(tmp_path / "flux"), data(4, 16) * 3
    assert {each.scales for each in fp8bridge.report(loaded).layers} == {"calibrated"}
    assert error(loaded.x_embedder(x), model.x_embedder(x)) < 1e-5


def saved_from_ranks(folder):
    fp8bridge.prepare(flux(), mesh=mesh(), mode="inference", recipe="blockwise").save_pretrained(folder)


def test_a_sharded_model_is_saved_whole(tmp_path, two):
    two.run(saved_from_ranks, tmp_path)
    want = fp8bridge.prepare(flux(), mode="inference", recipe="blockwise")
    assert torch.equal(
        output(Flux.from_pretrained(tmp_path, quantization_config=Fp8Config(recipe="blockwise"))), output(want)
    )


def diverged_on_one_rank(folder):
    model = fp8bridge.prepare(flux(), mesh=mesh(), mode="inference")
    model.x_embedder.weight.to_local().scale[0] = torch.nan if torch.distributed.get_rank() else 1
    with pytest.raises(fp8bridge.Error, match="x_embedder holds NaN"):
        model.save_pretrained(folder)


def test_a_refusal_to_save_reaches_every_rank(tmp_path, two):
    two.run(diverged_on_one_rank, tmp_path)
    assert not any(tmp_path.iterdir())


def test_training_from_an_fp8_folder_saves_floats(tmp_path):
    stored = fp8bridge.prepare(flux(), mode="inference")
    stored.save_pretrained(tmp_path / "fp8")
    model = Flux.from_pretrained(tmp_path / "fp8", quantization_config=Fp8Config(mode="train"))
    want = fp8bridge.prepare(twin_of(stored, flux()))
    for each in (model, want):
        flux_loss(each, 0).backward()
    assert torch.equal(model.x_embedder.weight.grad, want.x_embedder.weight.grad)
    model.save_pretrained(tmp_path / "floats")
    assert "quantization_config" not in json.loads((tmp_path / "floats" / "config.json").read_text())
    assert torch.equal(output(Flux.from_pretrained(tmp_path / "floats")), output(twin_of(stored, flux())))


def test_a_device_map_with_the_disk(tmp_path):
    flux().save_pretrained(tmp_path)
    places = {name: "disk" if name == "transformer_blocks" else "cpu" for name, _ in flux().named_children()}
    model = Flux.from_pretrained(
        tmp_path, quantization_config=Fp8Config(), device_map=places, offload_folder=tmp_path / "disk"
    )
    assert model.transformer_blocks[0].attn.to_q.weight.is_meta and any((tmp_path / "disk").glob("*.fp8"))
    assert torch.equal(output(model), output(fp8bridge.prepare(flux(), mode="inference")))


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_pipeline(tmp_path, is_mapped):
    from transformers import T5Config, T5EncoderModel

    class Pipeline(diffusers.DiffusionPipeline):
        def __init__(self, transformer, text_encoder):
            super().__init__()
            self.register_modules(transformer=transformer, text_encoder=text_encoder)

    Pipeline(flux(), T5EncoderModel(T5Config(vocab_size=8, d_model=32, d_ff=32, num_layers=1))).save_pretrained(
        tmp_path
    )
    fp8bridge.patch()
    options = {"quant_mapping": dict.fromkeys(("transformer", "text_encoder"), Fp8Config(recipe="rowwise"))}
    options = options if is_mapped else {"quant_backend": "fp8bridge", "quant_kwargs": {"recipe": "rowwise"}}
    pipeline = Pipeline.from_pretrained(tmp_path, quantization_config=diffusers.PipelineQuantizationConfig(**options))
    want = output(fp8bridge.prepare(flux(), mode="inference", recipe="rowwise"))
    assert (
        torch.equal(output(pipeline.to("cpu").transformer), want) and fp8bridge.report(pipeline.text_encoder).converted
    )
    pipeline.save_pretrained(tmp_path / "fp8")
    assert torch.equal(output(Pipeline.from_pretrained(tmp_path / "fp8").transformer), want)


@pytest.mark.parametrize("has_hook", [False, True])
def test_a_model_that_modelopt_has_compressed(tmp_path, has_hook):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.opt.plugins.diffusers import modelmixin_patch_methods

    fp8bridge.patch()
    config = copy.deepcopy(mtq.FP8_DEFAULT_CFG)
    config["quant_cfg"] += [] if has_hook else [{"quantizer_name": "*input_quantizer", "enable": False}]
    mtq.compress(model := mtq.quantize(flux(), config, output))
    # What mto.enable_huggingface_checkpointing() does, which has no way back.
    own = {name: getattr(diffusers.ModelMixin, name) for name, _ in modelmixin_patch_methods}
    hooks = {"_modelopt_cache": own} | (dict(modelmixin_patch_methods) if has_hook else {})
    with mock.patch.multiple(diffusers.ModelMixin, create=True, **hooks):
        model.save_pretrained(tmp_path)
        assert error(output(Flux.from_pretrained(tmp_path)), output(model)) < 1e-5


def wan():
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "text_dim": 32, "freq_dim": 32, "ffn_dim": 128}
    return diffusers.WanTransformer3DModel(
        in_channels=4, out_channels=4, num_layers=1, rope_max_seq_len=32, **sizes
    ).eval()


def comfy_file(folder, style):
    """Under the names of Wan's own code. Returns the model that has its values."""
    names = {
        "condition_embedder.time_embedder.linear_1": "time_embedding.0",
        "attn1": "self_attn",
        "attn2": "cross_attn",
    }
    names |= {"condition_embedder.time_embedder.linear_2": "time_embedding.2", ".to_out.0.": ".o.", ".to_": "."}
    names |= {f"condition_embedder.text_embedder.linear_{n}": f"text_embedding.{2 * n - 2}" for n in (1, 2)}
    names |= {"condition_embedder.time_proj": "time_projection.1", "ffn.net.0.proj": "ffn.0", "ffn.net.2": "ffn.2"}
    names |= {"proj_out": "head.head", "norm2": "norm3", "scale_shift_table": "modulation"}
    twin, tensors, layers = wan(), {}, {}
    for key, value in twin.state_dict().items():
        key = "head.modulation" if key == "scale_shift_table" else key
        for new, old in names.items():
            key = key.replace(new, old)
        tensors[key], layer = value.clone(), key.removesuffix(".weight")
        if style == "unscaled":
            tensors[key] = value.to(E4M3)
            value.copy_(tensors[key])
        elif key.startswith("blocks") and value.dim() == 2:
            codes, scale = quantized(value, "tensor")
            value.copy_(codes.float() * scale)
            tensors[key], layers[layer] = (
                codes if style == "old" else codes.view(torch.uint8),
                {"format": "float8_e4m3fn"},
            )
            tensors[f"{layer}.{'scale_weight' if style == 'old' else 'weight_scale'}"] = scale.reshape(())
            if style == "notes":
                tensors[f"{layer}.comfy_quant"] = torch.tensor(
                    list(json.dumps(layers[layer]).encode()), dtype=torch.uint8
                )
    tensors |= {"scaled_fp8": torch.zeros(2).to(E4M3)} if style == "old" else {}
    header = {"_quantization_metadata": json.dumps({"layers": layers})} if style == "header" else None
    save_file(
        {f"model.diffusion_model.{key}": each for key, each in tensors.items()}, folder / "wan.safetensors", header
    )
    twin.save_config(folder)
    return twin


@pytest.mark.parametrize("style", ["unscaled", "old", "header", "notes"])
def test_comfyuis_single_files(tmp_path, style):
    fp8bridge.patch()
    twin, inputs = comfy_file(tmp_path, style), (data(1, 4, 2, 8, 8), torch.tensor([500]), data(1, 8, 32))
    for config in (None, Fp8Config(), Fp8Config(mode="train")):
        model = type(twin).from_single_file(
            str(tmp_path / "wan.safetensors"), config=str(tmp_path), quantization_config=config
        )
        assert all(map(torch.equal, twin_of(model, twin).parameters(), twin.parameters()))
        assert is_fp8(model.blocks[0].attn1.to_q.weight) == (config == Fp8Config())
        assert is_fp8(model.proj_out.weight) == (config == Fp8Config() and style == "unscaled")
        want = fp8bridge.prepare(copy.deepcopy(twin)) if config and config.mode == "train" else twin
        assert error(model(*inputs)[0], want(*inputs)[0]) < 1e-5


@pytest.mark.expects_warning("of the weights are in FP8")
def test_a_single_file_whose_projections_are_split_as_it_loads(tmp_path):
    torch.manual_seed(0)
    mapping = diffusers.loaders.single_file_model.SINGLE_FILE_LOADABLE_CLASSES["FluxTransformer2DModel"]
    twin, tensors = flux(), dict(flux().state_dict())
    keys = [f"transformer_blocks.0.attn.to_{each}.weight" for each in "qkv"]
    tensors["qkv.weight"], tensors["qkv.weight_scale"] = quantized(torch.cat([tensors.pop(key) for key in keys]), "row")
    for key, part in zip(keys, (tensors["qkv.weight"].float() * tensors["qkv.weight_scale"]).chunk(3), strict=True):
        twin.get_parameter(key).data = part
    twin.save_config(tmp_path)

    def convert(checkpoint, **options):
        return dict(zip(keys, checkpoint.pop("qkv.weight").chunk(3), strict=True)) | checkpoint

    with mock.patch.dict(mapping, checkpoint_mapping_fn=convert):
        model = Flux.from_single_file(
            tensors, config=str(tmp_path), quantization_config=Fp8Config(), torch_dtype=torch.bfloat16
        )
    assert len(fp8bridge.report(model).converted) == 3 and "qkv.weight_scale" in tensors
    assert all(torch.equal(model.get_parameter(key).dequantize(), twin.get_parameter(key).bfloat16()) for key in keys)
    assert error(output(model), output(twin.bfloat16())) < 0.02


def test_a_single_file_in_another_format_is_refused(tmp_path):
    twin, path = comfy_file(tmp_path, "header"), tmp_path / "wan.safetensors"
    header = {"_quantization_metadata": json.dumps({"layers": {"blocks.0.ffn.0": {"format": "nvfp4"}}})}
    save_file(load_file(path), tmp_path / "fp4.safetensors", header)
    with pytest.raises(fp8bridge.Error, match=r"blocks\.0\.ffn\.0 in .* nvfp4"):
        type(twin).from_single_file(
            str(tmp_path / "fp4.safetensors"), config=str(tmp_path), quantization_config=Fp8Config()
        )


@pytest.mark.parametrize("scaled", [True, False])
def test_a_single_files_text_encoder_gets_its_scales(tmp_path, scaled):
    import transformers

    class Pipeline(diffusers.DiffusionPipeline, diffusers.loaders.FromSingleFileMixin):
        def __init__(self, text_encoder: transformers.T5EncoderModel):
            self.register_modules(text_encoder=text_encoder)

    sizes = {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 1, "num_heads": 4, "vocab_size": 64}
    twin, tensors = transformers.T5EncoderModel(transformers.T5Config(**sizes)).eval(), {}
    for name, each in twin.state_dict().items():
        tensors[key := f"text_encoders.t5xxl.transformer.{name}"] = each.clone()
        if ".block." in name and each.dim() == 2 and "bias" not in name:
            tensors[key], scale = quantized(each, "tensor") if scaled else (each.to(E4M3), 1)
            tensors |= {key.removesuffix("weight") + "scale_weight": scale.reshape(())} if scaled else {}
            each.copy_(tensors[key].float() * scale)
    Pipeline(twin).save_pretrained(tmp_path)
    save_file(tensors, path := str(tmp_path / "all.safetensors"))
    fp8bridge.patches.enable(["diffusers-single-file"])
    loaded = Pipeline.from_single_file(path, config=str(tmp_path), local_files_only=True).text_encoder
    assert all(torch.equal(each, twin.get_parameter(name)) for name, each in loaded.named_parameters())


def test_a_folders_unused_tensor_is_saved_again_and_a_missing_one_is_refused(tmp_path):
    fp8bridge.prepare(flux(), mode="inference").save_pretrained(tmp_path / "source")
    (path,) = (tmp_path / "source").glob("*.safetensors")
    tensors = {key: each.clone() for key, each in load_file(path).items()} | {"extra.weight": data(4, 4)}
    save_file(tensors, path)
    type(flux()).from_pretrained(path.parent, quantization_config=Fp8Config()).save_pretrained(tmp_path / "out")
    assert torch.equal(load_file(tmp_path / "out" / path.name)["extra.weight"], data(4, 4))
    save_file({key: each for key, each in tensors.items() if key != "proj_out.bias"}, path)
    with pytest.raises(fp8bridge.Error, match=r"lacks proj_out\.bias"):
        type(flux()).from_pretrained(path.parent, quantization_config=Fp8Config())
