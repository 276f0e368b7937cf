"""transformers' `from_pretrained`, with an `Fp8Config` and without, and `prepare` on what it has loaded in FP8."""

import copy
import io
import json
import pickle
import warnings
from unittest import mock

import fresh_python
import pytest
import torch
import torch.distributed as dist
import transformers
from expert_checks import FAMILIES, moe, twin_of
from published_files import FLOAT_LAYER, build, edit_config, logits, on_meta, pretrained, write
from ranks import mesh, values
from safetensors.torch import load_file, save_file
from support import SMOLLM, STORED, error, held_bytes, label, llama, tokens, with_lora

import fp8bridge
from fp8bridge import Fp8Config, Fp8Warning
from fp8bridge.tensor.wrappers import is_fp8

pytestmark = pytest.mark.expects_warning("The same recipe runs on fp8bridge's")

UP = "model.layers.0.mlp.up_proj"


def files(root, convention, family="llama", width=192):
    return write(build(family, width), convention, root), pretrained(root / "twin")


def has_values_of(model, twin):
    ours = model.state_dict()
    return all(torch.equal(values(ours[name]), values(each)) for name, each in twin.state_dict().items())


@pytest.mark.parametrize("options", STORED, ids=label)
@pytest.mark.parametrize("family", [*FAMILIES, "llama"])
@pytest.mark.pairwise(quick=6)
def test_a_float_file_gives_what_prepare_gives(tmp_path, family, options):
    (llama() if family == "llama" else moe(family)).bfloat16().save_pretrained(tmp_path)
    model, want = (
        pretrained(tmp_path, quantization_config=Fp8Config(**options)),
        fp8bridge.prepare(pretrained(tmp_path), **options),
    )
    assert fp8bridge.report(model).to_dict() == fp8bridge.report(want).to_dict()
    assert has_values_of(model, want) and torch.equal(logits(model), logits(want))


@pytest.mark.parametrize("backend", ["native", "torchao", "modelopt"])
def test_every_backend_keeps_a_files_codes(tmp_path, backend):
    folder, twin = files(tmp_path, "hub-block", "qwen3_moe")
    model = pretrained(folder, quantization_config=Fp8Config(backend))
    assert {each.backend for each in fp8bridge.report(model).layers} == {backend}
    assert has_values_of(model, twin) and error(logits(model), logits(twin)) < 1e-5


@pytest.mark.parametrize("convention", ["hub-mx", "compressed-mx", "modelopt-mx"])
@pytest.mark.parametrize("options", [{}, {"recipe": "mxfp8"}, {"backend": "torchao", "recipe": "mxfp8"}], ids=label)
def test_an_mxfp8_file_keeps_its_one_byte_scales_through_saves_and_loads(tmp_path, convention, options):
    folder, twin = files(tmp_path, convention, "qwen3_moe", 128)
    model = pretrained(folder, quantization_config=Fp8Config(**options))
    model.save_pretrained(tmp_path / "saved")
    fp8bridge.save(model, tmp_path / "checkpoint")
    resumed = fp8bridge.prepare(copy.deepcopy(twin), mode="inference", skip=FLOAT_LAYER, **options)
    fp8bridge.load(resumed, tmp_path / "checkpoint")
    for each in (model, resumed, pretrained(tmp_path / "saved", quantization_config=Fp8Config(**options))):
        stored = [weight for weight in each.parameters() if is_fp8(weight)]
        assert len(stored) == 5 and all(held_bytes(weight) == weight.numel() * 33 // 32 for weight in stored)
        assert has_values_of(each, twin) and torch.equal(logits(each), logits(model))


@pytest.mark.parametrize(
    ("convention", "recipe"),
    [
        ("compressed-static", "tensorwise"),
        ("compressed-row", "rowwise"),
        ("compressed-block", "blockwise"),
        ("compressed-mx", "mxfp8"),
    ],
)
def test_a_matching_recipe_rounds_inputs_as_the_files_own_library_does(tmp_path, convention, recipe):
    folder, twin = files(tmp_path, convention, width=256)
    with warnings.catch_warnings():
        warnings.simplefilter("error", Fp8Warning)
        model = pretrained(folder, quantization_config=Fp8Config(recipe=recipe))
    theirs = pretrained(folder, **{"dtype": torch.bfloat16} if recipe == "mxfp8" else {})  # it has MX in no other
    x = torch.linspace(-12, 12, 5 * 256).view(5, 256)  # past the static scale's range
    logits(theirs)
    with torch.no_grad():
        want, in_float = theirs.get_submodule(UP).float()(x), twin.get_submodule(UP)(x)
        assert has_values_of(model, twin) and error(model.get_submodule(UP)(x), want) < 1e-5 < error(in_float, want)
    layer = fp8bridge.report(model).layers[0]
    assert (layer.recipe, layer.scales) == (recipe, "calibrated" if "static" in convention else "dynamic")

    model.save_pretrained(tmp_path / "saved")
    fp8bridge.save(model, tmp_path / "checkpoint")
    resumed = fp8bridge.prepare(copy.deepcopy(twin), mode="inference", recipe=recipe, skip=FLOAT_LAYER)
    fp8bridge.load(resumed, tmp_path / "checkpoint")
    torch.save(model, pickled := io.BytesIO())
    copies = [resumed, copy.deepcopy(model), torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)]
    for each in (*copies, pretrained(tmp_path / "saved", quantization_config=Fp8Config(recipe=recipe))):
        assert torch.equal(logits(each), logits(model))
        assert fp8bridge.report(each).layers == fp8bridge.report(model).layers


def test_another_recipe_rounds_again_and_warns(tmp_path):
    folder, twin = files(tmp_path, "hub-block")
    with pytest.warns(Fp8Warning, match="128 x 128, so recipe='rowwise' rounds .* a second time"):
        model = pretrained(folder, quantization_config=Fp8Config(recipe="rowwise"))
    assert has_values_of(model, fp8bridge.prepare(twin, mode="inference", recipe="rowwise", skip=FLOAT_LAYER))


def test_skip_include_and_a_new_head(tmp_path):
    folder, twin = files(tmp_path, "modelopt")
    config = Fp8Config(skip=lambda name, module: name == UP, include=FLOAT_LAYER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, quantization_config=config)
    skipped = fp8bridge.report(model).skipped
    assert FLOAT_LAYER not in skipped and "skip=" in skipped[UP] and "trainable" in skipped["score"]
    assert torch.equal(model.get_submodule(UP).weight, twin.get_submodule(UP).weight)
    assert model.score.weight.requires_grad and 0 < model.score.weight.std() < 1
    assert json.loads(model.config.to_json_string())["quantization_config"]["include"] == [FLOAT_LAYER]

    tied = pretrained(folder, quantization_config=Fp8Config(include="lm_head"))
    assert is_fp8(tied.lm_head.weight) and tied.lm_head.weight is tied.model.embed_tokens.weight


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_training_starts_from_the_files_values_and_saves_floats(tmp_path, family):
    folder, twin = files(tmp_path, "hub-block", family)
    model = pretrained(folder, quantization_config=Fp8Config(mode="train"))
    assert has_values_of(model, twin) and torch.equal(logits(model), logits(fp8bridge.prepare(twin)))
    rows = [{"input_ids": each, "labels": each} for each in tokens(4, 8)]
    arguments = transformers.TrainingArguments(
        tmp_path / "run", max_steps=1, learning_rate=1e-3, report_to=[], use_cpu=True
    )
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert not any(torch.equal(a, b) for a, b in zip(model.parameters(), twin.parameters(), strict=True) if a.dim() > 1)
    model.save_pretrained(tmp_path / "saved")
    assert "quantization_config" not in json.loads((tmp_path / "saved" / "config.json").read_text())
    assert has_values_of(pretrained(tmp_path / "saved"), model)
    with pytest.raises(ValueError, match="purely quantized"):
        transformers.Trainer(pretrained(folder, quantization_config=Fp8Config()), arguments)


@pytest.mark.parametrize("has_config", [False, True])
def test_a_device_map_with_the_disk(tmp_path, has_config):
    fp8bridge.patch()
    folder, twin = files(tmp_path, "modelopt", "qwen3_moe")
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    options = {
        "device_map": places | {"model.layers": "disk"},
        "quantization_config": Fp8Config() if has_config else None,
    }
    with pytest.raises(fp8bridge.Error, match="offload_folder"):
        pretrained(folder, **options)
    model = pretrained(folder, offload_folder=tmp_path / "offloaded", **options)
    assert error(logits(model), logits(twin)) < 1e-5 and model.model.layers[0].mlp.experts.down_proj.is_meta
    if has_config:
        assert len(list((tmp_path / "offloaded").glob("*.fp8"))) == 5 == len(fp8bridge.report(model).layers) + 1


def test_an_automatic_device_map_counts_one_byte(tmp_path):
    model = llama(hidden_size=256, intermediate_size=256, num_hidden_layers=8)
    model.save_pretrained(tmp_path)
    room = {"cpu": model.get_memory_footprint() // 2}
    loaded = pretrained(tmp_path, quantization_config=Fp8Config(), device_map="auto", max_memory=room)
    assert {each.device.type for each in loaded.parameters()} == {"cpu"}


def distributed(root, sizes, options):
    config = transformers.distributed.DistributedConfig(**sizes)
    model, want = (pretrained(root, **options, **more) for more in ({"distributed_config": config}, {}))
    assert any(hasattr(each, "device_mesh") for each in model.parameters())
    assert has_values_of(model, want) and error(logits(model), logits(want)) < 1e-4
    assert fp8bridge.report(model).converted == fp8bridge.report(want).converted
    if options and options["quantization_config"].mode == "inference":
        model.save_pretrained(root / "saved")
        assert has_values_of(pretrained(root / "saved", quantization_config=Fp8Config()), want)


@pytest.mark.parametrize(
    "case",
    [
        ("llama", {"tp_size": 2}),
        ("qwen3_moe", {"fsdp_size": 2}),
        ("qwen3_moe", {"tp_size": 2, "ep_size": 2}),
        ("qwen3_moe", {"fsdp_size": 2, "ep_size": 2}),
    ],
    ids=str,
)
@pytest.mark.pairwise(quick=1)
def test_a_distributed_config(tmp_path, two, case):
    folder, _ = files(tmp_path, "hub-block", case[0], 384)  # a shard cuts a block
    two.run(distributed, folder, case[1], {"quantization_config": Fp8Config()})
    two.run(distributed, tmp_path / "twin", case[1], {"quantization_config": Fp8Config()})
    two.run(fp8bridge.patch)
    two.run(distributed, folder, case[1], {})
    two.stop()  # each load has opened process groups


@pytest.mark.sweep
def test_a_pipeline_on_a_model_from_the_hub():
    options = {"model_kwargs": {"quantization_config": Fp8Config()}, "dtype": torch.float32}
    pipeline = transformers.pipeline("text-generation", SMOLLM, **options)
    assert len(fp8bridge.report(pipeline.model).converted) == 210
    loaded = fp8bridge.prepare(on_meta(SMOLLM).float(), mode="inference")
    fp8bridge.load(loaded, SMOLLM)
    assert torch.equal(logits(pipeline.model), logits(loaded))


@pytest.mark.sweep
def test_the_config_imports_neither_library_and_works_where_it_is_unpickled(tmp_path):
    folder, _ = files(tmp_path, "hub-static")
    script = f"""
import pickle, sys
config = pickle.loads({pickle.dumps(Fp8Config(skip=UP))!r})
assert not {{"transformers", "diffusers"}} & sys.modules.keys()
import fp8bridge, transformers
model = transformers.LlamaForCausalLM.from_pretrained({str(folder)!r}, quantization_config=config)
assert len(fp8bridge.report(model).converted) == 5
"""
    result = fresh_python.run(script)
    assert result.returncode == 0, result.stderr


def test_refusals_name_the_cause(tmp_path):
    folder, _ = files(tmp_path, "hub-block")
    path, scale = folder / "model.safetensors", f"{UP}.weight_scale_inv"
    clean = {key: each.clone() for key, each in load_file(path).items()}
    target = fp8bridge.prepare(build("llama", 192), mode="inference")
    before = logits(target)

    def refuses(message, **changes):
        save_file({key: each for key, each in (clean | changes).items() if each is not None}, path, {"format": "pt"})
        with pytest.raises(fp8bridge.Error, match=message):
            pretrained(folder, quantization_config=Fp8Config())
        with pytest.raises(fp8bridge.Error, match=message):
            fp8bridge.load(target, folder)
        assert torch.equal(logits(target), before)

    refuses(f"{UP}.weight in .* its scale is missing", **{scale: None})
    refuses(rf"{scale} in .* shape \[3, 2\], .* blocks of 128 x 128", **{scale: torch.ones(3, 2)})
    refuses(rf"{scale} in .* shape \[192, 1\]", **{scale: torch.ones(192, 1)})
    refuses(f"{scale} in .* NaN", **{scale: torch.full((2, 2), torch.nan)})
    refuses(
        f"{UP}.weight in .* NaN code", **{f"{UP}.weight": torch.full((192, 192), torch.nan).to(torch.float8_e4m3fn)}
    )
    refuses("is torch.int8, and yet has a scale", **{f"{UP}.weight": torch.ones(192, 192, dtype=torch.int8)})
    refuses("has .*pre_quant_scale", **{f"{UP}.pre_quant_scale": torch.ones(192)})
    groups = {"group_0": {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 4}}}
    for message, config in {
        "quantized by gptq": {"quant_method": "gptq", "bits": 4},
        "quantized to NVFP4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        "quantized to int4": {"quant_method": "compressed-tensors", "config_groups": groups},
        "nvfp4 experts": {"quant_method": "fp8", "expert_dtype": "nvfp4"},
    }.items():
        edit_config(folder, quantization_config=config)
        refuses(message)
    with pytest.raises(fp8bridge.Error, match=r"static input scale.*backend='native'"):
        pretrained(
            files(tmp_path / "static", "modelopt")[0], quantization_config=Fp8Config("torchao", recipe="tensorwise")
        )
    with pytest.raises(fp8bridge.Error, match="Unknown mode"):
        Fp8Config(mode="serve")


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("convention", ["hub-block", "hub-static", "compressed-block", "modelopt", "comfy"])
def test_a_plain_load_that_would_be_wrong_gives_the_files_values(tmp_path, convention, family):
    fp8bridge.patch()
    folder, twin = files(tmp_path, convention, family)
    model = pretrained(folder)
    assert has_values_of(model, twin) and torch.equal(logits(model), logits(twin))
    model.save_pretrained(tmp_path / "saved")
    assert "quantization_config" not in json.loads((tmp_path / "saved" / "config.json").read_text())
    assert torch.equal(logits(pretrained(tmp_path / "saved")), logits(twin))


@pytest.mark.parametrize("convention", ["hub-block", "compressed-row", "torchao"])
def test_a_plain_load_that_works_keeps_its_result(tmp_path, convention):
    folder, twin = files(tmp_path, convention, width=256)
    fp8bridge.patches.disable(fp8bridge.patches.REGISTRY)
    upstream = pretrained(folder)
    want = logits(upstream)
    if convention == "torchao":  # our kernel sums in another order than each processor's, so both meet the exact result
        exact = logits(twin.double())
        assert error(want, exact) < 1e-5
        want = exact
    fp8bridge.patch()
    model = pretrained(folder)
    assert error(logits(model), want) < 1e-6 and model.state_dict().keys() == upstream.state_dict().keys()


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("convention", ["compressed-static", "compressed-block"])
def test_prepare_adopts_compressed_tensors(tmp_path, convention, has_run):
    folder, twin = files(tmp_path, convention, width=256)
    model = pretrained(folder)
    want = logits(pretrained(folder) if not has_run else model)
    with pytest.raises(fp8bridge.Error, match="matches no module"):
        fp8bridge.prepare(model, skip="nothing")
    assert torch.equal(logits(model if has_run else copy.deepcopy(model)), want)
    assert fp8bridge.prepare(model) is model and has_values_of(model, twin)
    assert error(logits(model), logits(twin)) < 1e-5 and len(fp8bridge.report(model).converted) == 6
    model.save_pretrained(tmp_path / "saved")
    assert error(logits(pretrained(tmp_path / "saved")), logits(twin)) < 1e-5

    trained = fp8bridge.prepare(pretrained(folder), mode="train")
    assert has_values_of(trained, twin) and all(each.requires_grad for each in trained.parameters())


def adopted_on_a_mesh(root):
    fp8bridge.patches.disable(["transformers-fp8-files"])
    with mock.patch("compressed_tensors.compressors.model_compressors.model_compressor.is_distributed", bool):
        model = pretrained(root / "fp8")
    fp8bridge.prepare(model, mesh=mesh(dp_shard=dist.get_world_size()), skip=UP)
    twin = pretrained(root / "twin")
    assert has_values_of(model, twin) and error(logits(model), logits(twin)) < 1e-5


def test_prepare_adopts_and_shards(tmp_path, two):
    files(tmp_path, "compressed-block", width=384)
    two.run(adopted_on_a_mesh, tmp_path)


def test_prepare_adopts_the_layers_that_transformers_builds_for_a_gpu(tmp_path):
    folder, twin = files(tmp_path, "hub-block", "qwen3_moe", 256)
    with mock.patch.object(
        transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer, "validate_environment"
    ):
        model = pretrained(folder)
    assert type(model.model.layers[0].mlp.experts).__name__ == "FP8Experts"
    fp8bridge.prepare(model)
    assert has_values_of(model, twin) and error(logits(model), logits(twin)) < 1e-5
    assert "model.layers.0.mlp.experts" in fp8bridge.report(model).converted


@pytest.mark.parametrize("has_config", [False, True])
def test_an_adapter_folder(tmp_path, has_config):
    fp8bridge.patch()
    folder, twin = files(tmp_path, "hub-static")
    adapted = with_lora(twin)
    adapted.peft_config["default"].base_model_name_or_path = str(folder)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    model = pretrained(tmp_path / "adapter", quantization_config=Fp8Config() if has_config else None)
    assert error(logits(model), logits(adapted)) < 1e-5


@pytest.mark.parametrize("options", [STORED[0], STORED[3], STORED[6]], ids=label)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_load_state_dict_takes_what_save_pretrained_wrote_as_trainer_does(tmp_path, family, options):
    model = fp8bridge.prepare(build(family, 128), **options)
    model.save_pretrained(tmp_path)
    other = build(family, 128)
    for each in other.parameters():
        each.data.mul_(2)
    fp8bridge.prepare(other, **options)
    result = other.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    assert not result.unexpected_keys and torch.equal(logits(other), logits(model))


def test_a_saved_folder_loads_under_another_prefix(tmp_path):
    folder, twin = files(tmp_path, "compressed-row")
    model, want = pretrained(folder, quantization_config=Fp8Config()), twin.model(tokens(2, 5))[0]
    for index, each in enumerate((model, model.model)):
        each.save_pretrained(tmp_path / str(index))
    assert error(transformers.AutoModel.from_pretrained(tmp_path / "0")(tokens(2, 5))[0], want) < 1e-5
    assert error(logits(pretrained(tmp_path / "1")), logits(twin)) < 1e-5


def test_a_given_state_dict_is_saved_as_it_is(tmp_path):
    folder, twin = files(tmp_path, "hub-block", width=256)
    model = pretrained(folder, quantization_config=Fp8Config())
    given = {name: 2 * values(each) if "mlp" in name else each for name, each in model.state_dict().items()}
    twin.load_state_dict({name: 2 * each for name, each in twin.state_dict().items() if "mlp" in name}, strict=False)
    model.save_pretrained(tmp_path / "saved", state_dict=given | {"v_head.weight": torch.ones(2, 2)})
    assert has_values_of(pretrained(tmp_path / "saved"), twin)
    assert "v_head.weight" in load_file(tmp_path / "saved" / "model.safetensors")
    assert has_values_of(pretrained(folder, config=model.config), pretrained(tmp_path / "twin"))


@pytest.mark.expects_warning("has no tokenizer")
def test_a_model_that_torchaos_quantizer_has_loaded_is_exported(tmp_path):
    folder, twin = files(tmp_path, "torchao")
    fp8bridge.export(fp8bridge.prepare(pretrained(folder)), tmp_path / "export")
    assert error(logits(pretrained(tmp_path / "export")), logits(twin)) < 1e-5


@pytest.mark.expects_warning("will have the recipe", "has no tokenizer")
def test_llama_4_with_single_experts(tmp_path):
    floats = moe("llama4_text").eval()
    model = fp8bridge.prepare(copy.deepcopy(floats), mode="inference")
    fp8bridge.export(model, tmp_path / "fp8")
    assert any(".experts.3.up_proj.weight_scale" in key for key, _ in fp8bridge.export_tensors(model))
    loaded = pretrained(tmp_path / "fp8", quantization_config=Fp8Config())
    assert has_values_of(loaded, model) and torch.equal(logits(loaded), logits(model))
    pretrained(tmp_path / "fp8", quantization_config=Fp8Config(mode="train")).save_pretrained(tmp_path / "floats")
    assert torch.equal(logits(pretrained(tmp_path / "floats")), logits(twin_of(model, floats)))


def plain_loads_on_ranks(root):
    patches = fp8bridge.patches
    patches.disable(patches.REGISTRY)
    fp8bridge.Fp8Config()
    on = {name for name, each in patches.REGISTRY.items() if patches.ledger.is_on(each)}
    assert "transformers-fp8-files" in on and all(name.endswith(("-config", "-files", "-file")) for name in on)
    fp8bridge.patch()
    assert torch.equal(logits(pretrained(root / "fp8")), logits(pretrained(root / "twin")))


def test_a_config_only_cures_wrong_values_and_the_import_also_loads_on_ranks(tmp_path, two):
    files(tmp_path, "compressed-row", width=256)
    two.run(plain_loads_on_ranks, tmp_path)
