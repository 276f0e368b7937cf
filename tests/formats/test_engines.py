"""Exports follow the rules of each program that reads them."""

import json

import families
import pytest
import torch
import transformers
from expert_checks import deepseek_v4, moe, twin_of
from published_files import E4M3, edit, pretrained, written
from support import error, llama, tokens
from torch import nn

import fp8bridge
from fp8bridge import Fp8Warning

pytestmark = pytest.mark.expects_warning("has no tokenizer")
WIDE = {"hidden_size": 128, "intermediate_size": 128, "num_key_value_heads": 4, "head_dim": 32}


def stored(model, recipe, **options):
    return fp8bridge.prepare(model.bfloat16(), mode="inference", recipe=recipe, **options)


@pytest.mark.parametrize(
    ("build", "recipe", "method"),
    [
        (lambda: llama(**WIDE), "blockwise", "compressed-tensors"),
        (lambda: llama(**WIDE), "mxfp8", "compressed-tensors"),
        (lambda: moe(**WIDE, moe_intermediate_size=128), "blockwise", "fp8"),
        (lambda: moe(**WIDE, moe_intermediate_size=128), "rowwise", "compressed-tensors"),
    ],
)
def test_the_default_format_keeps_all_in_fp8(tmp_path, build, recipe, method):
    fp8bridge.export(stored(build(), recipe), tmp_path)
    tensors, config = written(tmp_path)
    assert config["quantization_config"]["quant_method"] == method
    assert all(each.dtype == E4M3 for key, each in tensors.items() if key.endswith("_proj.weight"))


def test_blocks_beside_float_inputs_are_written_as_fp8(tmp_path):
    fp8bridge.export(stored(llama(**WIDE), "blockwise"), tmp_path / "source")
    fp8bridge.load(model := stored(llama(**WIDE), "weight_only"), tmp_path / "source")
    fp8bridge.export(model, tmp_path / "out")
    assert written(tmp_path / "out")[1]["quantization_config"]["quant_method"] == "fp8"
    with pytest.warns(Fp8Warning, match="SGLang cannot load block scales beside float inputs"):
        fp8bridge.export(model, tmp_path / "named", "compressed-tensors")


def test_an_export_with_no_fp8_left_is_refused(tmp_path):
    with pytest.raises(fp8bridge.Error, match=r"this has none.*128 does not divide"):
        fp8bridge.export(stored(llama(), "blockwise"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_layer_that_an_engine_builds_in_float_is_float():
    sizes = {"num_experts": 4, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    model = stored(moe("qwen2_moe", **sizes), "rowwise", include="*.shared_expert_gate")
    with pytest.warns(Fp8Warning, match="shared_expert_gate will be float.*builds it only in float"):
        found = dict(fp8bridge.export_tensors(model))
    gate = model.model.layers[0].mlp.shared_expert_gate.weight
    assert torch.equal(found["model.layers.0.mlp.shared_expert_gate.weight"], gate.dequantize())


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.inner = nn.Parameter(torch.ones(4, 4)), nn.Linear(128, 128)


@pytest.mark.parametrize(("format", "floats"), [("fp8", {"out_proj", "b.proj"}), ("compressed-tensors", {"b.proj"})])
def test_no_engine_finds_an_fp8_layer_in_the_list_of_float_ones(tmp_path, format, floats):
    layers = {name: nn.Linear(128, 128) for name in ("proj", "out_proj", "other")}
    model = nn.ModuleDict(layers | {"mixer": Mixer(), "b": nn.ModuleDict({"proj": nn.Linear(128, 128)})})
    stored(model, "blockwise", skip=lambda name, _: name == "proj")
    with pytest.warns(Fp8Warning, match="cannot tell its name from that of a float layer"):
        fp8bridge.export(model, tmp_path, format)
    tensors, config = written(tmp_path)
    listed = set(config["quantization_config"]["ignored_layers" if format == "fp8" else "ignore"])
    assert {key[:-7] for key, each in tensors.items() if key.endswith(".weight") and each.dtype != E4M3} == {
        "proj",
        *floats,
    }
    assert listed - {"mixer"} == {"proj", *floats} and ("mixer" in listed) == (format != "fp8")


@pytest.mark.parametrize("way", ["export", "save_pretrained"])
def test_a_model_whose_parts_run_first_loads_ready_for_that(tmp_path, way):
    def t5():
        torch.manual_seed(0)
        sizes = {"vocab_size": 128, "d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 1, "num_heads": 4}
        return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0)).eval()

    model = fp8bridge.prepare(t5(), mode="inference")
    model.save_pretrained(tmp_path) if way == "save_pretrained" else fp8bridge.export(model, tmp_path)
    loaded, twin = type(model).from_pretrained(tmp_path), twin_of(model, t5())
    assert torch.equal(*(each.generate(tokens(2, 8), max_new_tokens=3) for each in (loaded, twin)))
    assert error(loaded.encoder(tokens(2, 8))[0], twin.encoder(tokens(2, 8))[0]) < 1e-5


def test_a_saved_language_models_decoder_runs_first(tmp_path):
    (model := fp8bridge.prepare(llama().eval(), mode="inference")).save_pretrained(tmp_path)
    assert error(type(model).from_pretrained(tmp_path).model(tokens(2, 8))[0], model.model(tokens(2, 8))[0]) < 1e-5


def llava():
    torch.manual_seed(0)
    layer = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = layer | {"model_type": "clip_vision_model", "image_size": 28, "patch_size": 14}
    config = transformers.LlavaConfig(vision_config=vision, text_config=layer | {"vocab_size": 128})
    return transformers.LlavaForConditionalGeneration(config).bfloat16()


def by_convert(cls, source, target, **options):
    fp8bridge.convert(source, target, **options)


def by_export(cls, source, target, recipe="rowwise", **options):
    fp8bridge.export(stored(cls.from_pretrained(source), recipe, **options), target)


@pytest.mark.expects_warning("of the weights are in FP8", "a tower or a projector")
@pytest.mark.parametrize("write", [by_convert, by_export])
def test_towers_stay_float_under_their_published_names_unless_they_are_included(tmp_path, write):
    llava().save_pretrained(source := tmp_path / "source")
    edit(
        source,
        lambda tensors: {k.replace("vision_tower.", "vision_tower.vision_model."): v for k, v in tensors.items()},
    )
    write(type(llava()), source, tmp_path / "default")
    tensors, config = written(tmp_path / "default")
    assert {key for key in tensors if not key.endswith("_scale")} == written(source)[0].keys()
    assert {key.partition(".")[0] for key, each in tensors.items() if each.dtype == E4M3} == {"language_model"}
    assert "vision_tower.vision_model.encoder.layers.0.self_attn.qkv_proj" in config["quantization_config"]["ignore"]
    with pytest.warns(Fp8Warning, match="projector.* is in FP8, as include= asks"):
        write(type(llava()), source, tmp_path / "named", include="*.multi_modal_projector")
    assert written(tmp_path / "named")[0]["multi_modal_projector.linear_1.weight"].dtype == E4M3


@pytest.mark.expects_warning("will be float", "of the weights are in FP8")
@pytest.mark.parametrize("write", [by_convert, by_export])
def test_tensors_and_config_entries_keep_the_names_of_the_source(tmp_path, write):
    deepseek_v4().bfloat16().save_pretrained(source := tmp_path / "source")

    def as_published(key):
        return key.removeprefix("model.").replace("hc_head.hc_", "hc_head_").replace(".attn.norm.", ".attn.kv_norm.")

    edit(source, lambda tensors: {as_published(key): each for key, each in tensors.items()})
    config = {key: each for key, each in written(source)[1].items() if not key.endswith("layer_types")}
    (source / "config.json").write_text(json.dumps(config := config | {"compress_ratios": [128]}))
    write(type(deepseek_v4()), source, tmp_path / "out", recipe="blockwise")
    tensors, got = written(tmp_path / "out")
    assert {key for key in tensors if "weight_scale" not in key} == written(source)[0].keys()
    assert tensors["layers.0.attn.wo_a.weight"].dtype == torch.bfloat16
    assert got == config | {"expert_dtype": "fp8", "quantization_config": got["quantization_config"]}


@pytest.mark.expects_warning("will have the recipe")
def test_transposed_experts_with_torchaos_row_scales_are_written_as_the_native_ones_are():
    models = [stored(moe("llama4_text"), "weight_only", backend=each) for each in ("torchao", "native")]
    theirs, ours = (fp8bridge.export_tensors(each).metadata() for each in models)
    assert theirs == ours and any(".experts." in name and dtype == E4M3 for name, dtype, _ in ours)


@pytest.mark.expects_warning("will be float")
def test_deepseek_v4s_grouped_projection_is_float_in_compressed_tensors():
    with pytest.warns(Fp8Warning, match="o_a_proj.*vLLM builds it only in float"):
        tensors = dict(fp8bridge.export_tensors(stored(deepseek_v4(), "rowwise"), "compressed-tensors"))
    assert [tensors[f"model.layers.0.attn.wo_{part}.weight"].dtype for part in "ab"] == [torch.bfloat16, E4M3]


def test_an_encoder_of_text_is_no_tower():
    model = stored(families.build("t5gemma2"), "rowwise")
    with pytest.warns(Fp8Warning, match="a tower or a projector"):
        in_fp8 = [key for key, each in fp8bridge.export_tensors(model) if each.dtype == E4M3]
    assert any(".encoder." in key for key in in_fp8) and not any("vision" in key for key in in_fp8)


def test_a_changed_entry_is_written_beside_the_sources_outdated_ones(tmp_path):
    llama().save_pretrained(source := tmp_path / "source")
    config = {key: each for key, each in written(source)[1].items() if key not in ("rope_parameters", "dtype")}
    (source / "config.json").write_text(json.dumps(config | {"rope_theta": 500.0, "torch_dtype": "float32"}))
    model = stored(pretrained(source), "rowwise")
    model.config.eos_token_id = 7
    fp8bridge.export(model, tmp_path / "out")
    got = written(tmp_path / "out")[1]
    assert (got["rope_theta"], got["eos_token_id"], got["torch_dtype"]) == (500, 7, "bfloat16")
    assert "rope_parameters" not in got
    model.config.rope_parameters["rope_theta"] = 900.0
    fp8bridge.export(model, tmp_path / "longer")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "longer").rope_parameters["rope_theta"] == 900
    assert written(tmp_path / "longer")[1].get("rope_theta", 900) == 900


def test_no_entry_calls_fp8_experts_mxfp4(tmp_path):
    fp8bridge.export(stored(moe(), "rowwise"), source := tmp_path / "source")
    config = written(source)[1]
    config["quantization_config"] |= {"store_dtype": "mxfp4", "note": "kept"}
    (source / "config.json").write_text(json.dumps(config))
    fp8bridge.convert(source, tmp_path / "out")
    got = written(tmp_path / "out")[1]["quantization_config"]
    assert "store_dtype" not in got and got["note"] == "kept"


def test_mxfp8_experts_warn_of_the_engine_that_cannot_load_them(tmp_path):
    model = stored(moe(**WIDE, moe_intermediate_size=128), "mxfp8")
    for format, engine in ((None, "SGLang"), ("fp8", "vLLM")):
        with pytest.warns(Fp8Warning, match=f"{engine} cannot load .*MXFP8"):
            fp8bridge.export(model, tmp_path / engine, format)


@pytest.mark.parametrize(
    ("family", "options", "places", "warning"),
    [
        ("mixtral", {}, ["", "attn."], None),
        ("deepseek_v3", {}, ["", "attn_mqa."], "vLLM reads no scales"),
        ("qwen3_next", {"layer_types": ["full_attention"], "num_experts": 4}, ["attn."], "transformers will find no"),
        ("olmoe", {"num_experts": 4}, [""], "SGLang is not known"),
    ],
)
def test_cache_scales_lie_where_the_familys_engines_read_them(tmp_path, recwarn, family, options, places, warning):
    fp8bridge.export(stored(moe(family, **options), "rowwise"), tmp_path / "first", kv_cache=[tokens(2, 8)])
    said = [str(each.message) for each in recwarn if "KV cache" in str(each.message)]
    assert len(said) == bool(warning) and all(warning in each for each in said)
    fp8bridge.convert(tmp_path / "first", tmp_path / "again")
    first, again = (
        {k: float(v) for k, v in written(tmp_path / n)[0].items() if "k_scale" in k} for n in ("first", "again")
    )
    assert (
        first
        == again
        == dict.fromkeys((f"model.layers.0.self_attn.{each}k_scale" for each in places), min(first.values()))
    )


@pytest.mark.expects_warning("will be float", "of the weights are in FP8")
@pytest.mark.parametrize("write", [by_convert, by_export])
def test_experts_keep_the_layout_of_their_source(tmp_path, write):
    text = WIDE | {"num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 128, "num_experts": 2}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
    config = transformers.Qwen3VLMoeConfig(text_config=text | {"moe_intermediate_size": 48}, vision_config=vision)
    (model := transformers.Qwen3VLMoeForConditionalGeneration(config)).save_pretrained(source := tmp_path / "source")
    edit(source, lambda tensors: {key: each.mT if ".experts." in key else each for key, each in tensors.items()})
    write(type(model), source, tmp_path / "out")
    got, want = (written(each)[0] for each in (tmp_path / "out", source))
    assert all(error(got[key], each) < 0.03 for key, each in want.items() if ".experts." in key)
