"""A published model goes in and comes out whole: every tensor, config key and file is used, carried or refused."""

import copy
import json
import pickle
import random
import shutil
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from expert_checks import moe
from published_files import (
    CONVENTIONS,
    E4M3,
    build,
    edit,
    edit_config,
    logits,
    on_meta,
    pretrained,
    quantized,
    write,
    written,
)
from ranks import mesh
from safetensors.torch import load_file
from support import data, error, llama, with_lora

import fp8bridge
from fp8bridge import Fp8Config, Fp8Warning

pytestmark = pytest.mark.expects_warning("has no tokenizer", "of the weights are in FP8")
ATTENTION = "model.layers.0.self_attn"


def by_config(folder, **options):
    return pretrained(folder, quantization_config=Fp8Config(**options))


def by_load(folder, **options):
    config = transformers.AutoConfig.from_pretrained(folder.parent / "twin")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    fp8bridge.load(fp8bridge.prepare(model, mode="inference", **options), folder)
    return model


def bits(tensor):
    return tensor.flatten().view(torch.uint8).tolist()


def add_unknowns(folder, generator):
    word = f"w{generator.randrange(10**6)}"
    tensors = {
        f"{word}.fc.weight": data(generator.randrange(1, 9), 128),
        f"{ATTENTION}.{word}": torch.tensor([generator.randrange(10**9)]),
        f"model.{word}.table": data(2, 3, 4, dtype=torch.bfloat16),
    }
    edit(folder, lambda found: found | tensors)
    edit_config(folder, **{word: {"depth": [1, None]}})
    if quantization := json.loads((folder / "config.json").read_text()).get("quantization_config"):
        edit_config(folder, quantization_config=quantization | {word: 3})
    files = {"LICENSE": word, "README.md": word, f"additional_chat_templates/{word}.jinja": "{}"}
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return word, tensors, files, bool(quantization)


@pytest.mark.expects_warning("activation_scale_ub", "will have the recipe", "expands MXFP8", "will be float")
@pytest.mark.parametrize("way", [by_config, by_load])
@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.pairwise(quick=4)
@pytest.mark.expects_warning("SGLang cannot load MXFP8 experts")
def test_all_that_a_folder_holds_comes_back(tmp_path, family, convention, way):
    folder = write(build(family, 128), convention, tmp_path)
    word, tensors, files, has_config = add_unknowns(folder, random.Random(f"{family}-{convention}"))
    model = way(folder)
    assert set(tensors) <= set(fp8bridge.report(model).carried["tensors"])
    assert set(files) == set(fp8bridge.report(model).carried["files"])
    source = load_file(folder / "model.safetensors")
    for name, save in (("export", lambda path: fp8bridge.export(model, path)), ("saved", model.save_pretrained)):
        save(out := tmp_path / name)
        found, config = written(out)
        assert all(found[key].dtype == each.dtype and bits(found[key]) == bits(each) for key, each in tensors.items())
        assert config[word] == {"depth": [1, None]} and config["quantization_config"].get(word) == (
            has_config * 3 or None
        )
        wanted = files if name == "export" else {"LICENSE": word}
        assert {each: (out / each).read_text() for each in files if (out / each).exists()} == wanted
        codes = {key.replace("_weight_qdata", "weight"): each for key, each in source.items() if each.dtype == E4M3}
        assert codes and all(bits(found[key]) == bits(each) for key, each in codes.items())
        static = {k.replace("scale_input", "input_scale"): v for k, v in source.items() if "input" in k}
        assert {key: bits(each) for key, each in found.items() if "input" in key} == {
            k: bits(v) for k, v in static.items()
        }
        assert error(logits(by_config(out)), logits(pretrained(tmp_path / "twin"))) < 1e-4


def plainly(folder):
    fp8bridge.patches.enable(["transformers-fp8-files"])
    is_mx = "mxfp8-quantized" in (folder / "config.json").read_text()  # which transformers expands only to bfloat16
    return pretrained(folder, dtype=torch.bfloat16 if is_mx else torch.float32)


@pytest.mark.parametrize("way", [by_config, by_load, plainly])
@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.pairwise(quick=6)
def test_a_tensor_that_is_removed_or_renamed_is_missed_by_name_or_changes_nothing(tmp_path, family, convention, way):
    folder = write(build(family, 128), convention, tmp_path)
    if way is plainly and convention in ("fbgemm", "quark", "torchao"):
        pytest.skip("transformers leaves this convention to another package")
    want, whole = logits(way(folder)), (folder / "model.safetensors").read_bytes()
    keys, generator = sorted(load_file(folder / "model.safetensors")), random.Random(f"{family}-{convention}")
    # One of each kind: the experts and the projections of a block differ only in a number or a letter.
    kinds = {
        (key.rpartition(".")[2], "experts" in key, "proj" in key, "layers" in key, "lm_" in key): key
        for key in generator.sample(keys, len(keys))
    }
    for key, new_key in ((key, generator.choice([None, f"{key}_old", f"old.{key}"])) for key in kinds.values()):
        (folder / "model.safetensors").write_bytes(whole)
        edit(
            folder,
            lambda found, key=key, new=new_key: {
                new if k == key else k: v for k, v in found.items() if new or k != key
            },
        )
        try:
            got = logits(way(folder))
        except fp8bridge.Error as refusal:
            assert key.rpartition(".")[0].partition(".experts.")[0] in str(refusal), key
        else:
            assert torch.equal(got, want), (key, new_key)


@pytest.fixture
def with_draft(tmp_path):
    """As DeepSeek publishes: a layer past the last for speculative decoding, and scales that are powers of two."""
    folder = write(build("qwen3_moe", 128), "hub-block", tmp_path)

    def add(found):
        found = {key: each.log2().ceil().exp2() if "scale_inv" in key else each for key, each in found.items()}
        return found | {key.replace("layers.0", "layers.1"): each.clone() for key, each in found.items()}

    edit(folder, add)
    quantization = written(folder)[1]["quantization_config"] | {"scale_fmt": "ue8m0"}
    edit_config(folder, num_nextn_predict_layers=1, quantization_config=quantization)
    return folder


def has_come_back(source, out):
    (want, _), (found, config) = written(source), written(out)
    assert {key: bits(each) for key, each in found.items()} == {key: bits(each) for key, each in want.items()}
    quantization = config["quantization_config"]
    assert (quantization["quant_method"], quantization["scale_fmt"], config["num_nextn_predict_layers"]) == (
        "fp8",
        "ue8m0",
        1,
    )
    assert {"model.layers.1.mlp.gate", "model.layers.1.self_attn.o_proj"} <= set(quantization["ignored_layers"])


def through_a_checkpoint(model, folder):
    fp8bridge.save(model, folder.parent / "checkpoint")
    fresh = fp8bridge.prepare(on_meta(folder.parent / "twin"), mode="inference", skip="*.o_proj")
    fp8bridge.load(fresh, folder.parent / "checkpoint")
    return fresh


@pytest.mark.parametrize(
    "then",
    [
        lambda model, _: copy.deepcopy(model),
        lambda model, _: pickle.loads(pickle.dumps(model)),
        lambda model, _: torch.nn.ModuleDict({"model": model}),
        through_a_checkpoint,
    ],
    ids=["copy", "pickle", "wrapper", "checkpoint"],
)
@pytest.mark.parametrize("way", [by_config, by_load])
def test_the_draft_layer_travels_with_the_model(with_draft, tmp_path, way, then):
    fp8bridge.export(then(way(with_draft), with_draft), tmp_path / "out")
    has_come_back(with_draft, tmp_path / "out")


def exported_from_ranks(folder):
    model = fp8bridge.prepare(on_meta(folder.parent / "twin"), mesh=mesh(dp_shard=2), mode="inference")
    fp8bridge.load(model, folder)
    fp8bridge.export(model, folder.parent / "out")
    model.save_pretrained(folder.parent / "saved")
    streamed = {key: bits(each) for key, each in fp8bridge.export_tensors(model)}
    announced = fp8bridge.export_tensors(model).metadata()
    assert announced == [(key, each.dtype, each.shape) for key, each in fp8bridge.export_tensors(model)]
    assert streamed == {key: bits(each) for key, each in written(folder)[0].items()}
    dist.barrier()


def test_ranks_put_it_back_too(with_draft, tmp_path, two):
    two.run(exported_from_ranks, with_draft)
    for name in ("out", "saved"):
        has_come_back(with_draft, tmp_path / name)


def test_exporting_over_the_source_keeps_it(with_draft, tmp_path):
    fp8bridge.export(by_config(with_draft), tmp_path / "out")
    model = by_config(tmp_path / "out")
    for _ in range(2):
        fp8bridge.export(model, tmp_path / "out")
        has_come_back(with_draft, tmp_path / "out")


@pytest.mark.parametrize(
    "change", [shutil.rmtree, lambda folder: edit(folder, lambda found: {k: v.flip(0) for k, v in found.items()})]
)
@pytest.mark.expects_warning("its source")
def test_a_source_that_is_gone_or_changed_is_named(with_draft, tmp_path, change):
    model = copy.deepcopy(by_config(with_draft))
    change(with_draft)
    with pytest.warns(Fp8Warning, match=r"model.layers.1.* is not written: its source .*fp8 is gone, or has changed"):
        fp8bridge.export(model, tmp_path / "out")
    assert "model.layers.1.self_attn.q_proj.weight" not in written(tmp_path / "out")[0]


def test_what_tuning_has_outdated_is_named(with_draft, tmp_path):
    tuned = with_lora(by_config(with_draft)).merge_and_unload()
    with pytest.warns(Fp8Warning) as seen:
        fp8bridge.export(tuned, tmp_path / "out")
    said = " ".join(str(each.message) for each in seen)
    assert "made for the earlier ones, and are written as they were: model.layers.1." in said
    found, config = written(tmp_path / "out")
    are_powers = all(each.log2().frac().eq(0).all() for key, each in found.items() if "scale_inv" in key)
    assert ("scale_fmt" in config["quantization_config"]) == are_powers == ("scale_fmt is not written" not in said)


@pytest.mark.parametrize("way", ["prepare", "tuned", "config", "scratch"])
def test_a_float_models_draft_comes_back_if_the_weights_came_from_there(tmp_path, way):
    llama().save_pretrained(source := tmp_path / "source")
    edit(source, lambda found: found | {"mtp.fc.weight": data(64, 128)})
    model = by_config(source, mode="train") if way == "config" else pretrained(source)
    if way == "scratch":
        torch.manual_seed(1)
        model = type(model)(model.config)
    if way == "tuned":
        for each in model.parameters():
            each.data += data(*each.shape) * 0.003
    fp8bridge.prepare(model)
    with pytest.warns(Fp8Warning) as seen:
        fp8bridge.export(model, tmp_path / "out")
        model.save_pretrained(tmp_path / "saved")
    assert sum("written as they were: mtp.fc.weight" in str(each.message) for each in seen) == 2 * (way == "tuned")
    assert [("mtp.fc.weight" in written(tmp_path / name)[0]) for name in ("out", "saved")] == [way != "scratch"] * 2
    assert ("mtp.fc" in written(tmp_path / "out")[1]["quantization_config"]["ignore"]) == (way != "scratch")


def test_another_architectures_tensors_are_left_by_name(tmp_path):
    folder = write(build("llama", 128), "compressed-row", tmp_path)
    edit(folder, lambda found: found | {"lm_head.weight": data(128, 128)})
    edit_config(folder, tie_word_embeddings=False)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, quantization_config=Fp8Config())
    assert fp8bridge.report(model).left_behind == {"lm_head.weight": "the model is built for another task"}
    assert "left behind" in str(fp8bridge.report(model)) and "lm_head.weight" not in dict(
        fp8bridge.export_tensors(model)
    )


def test_a_float_file_may_lack_a_tensor_only_if_nothing_else_could_be_it(tmp_path):
    llama().save_pretrained(tmp_path)
    edit(tmp_path, lambda found: {key: each for key, each in found.items() if key != "model.norm.weight"})
    with pytest.warns(Fp8Warning, match="lacks model.norm.weight. Those weights are new"):
        assert by_config(tmp_path).model.norm.weight.eq(1).all()
    edit(tmp_path, lambda found: found | {"model.final_norm.weight": data(64)})
    with pytest.raises(fp8bridge.Error, match=r"lacks model\.norm\.weight, and has model\.final_norm\.weight"):
        by_config(tmp_path)


@pytest.mark.parametrize("name", ["k_proj.k_scale", "k_proj.output_scale", "k_scale"])
def test_cache_scales_get_the_names_that_all_engines_read(tmp_path, name):
    folder = write(build("llama", 128), "quark", tmp_path)
    scales = {name: torch.tensor(0.25), name.replace("k_", "v_"): torch.tensor(0.5)}
    edit(folder, lambda found: found | {f"{ATTENTION}.{key}": each for key, each in scales.items()})
    edit_config(
        folder,
        quantization_config=written(folder)[1]["quantization_config"] | {"export": {"kv_cache_group": ["*k_proj"]}},
    )
    fp8bridge.export(by_config(folder), tmp_path / "out")
    served, info = pretrained(tmp_path / "out", output_loading_info=True)
    attention = served.get_submodule(ATTENTION)
    assert (float(attention.k_scale), float(attention.v_scale)) == (0.25, 0.5) and not info["unexpected_keys"]


@pytest.mark.parametrize(
    ("convention", "inputs"),
    [("compressed-row", ("token", True)), ("hub-static", ("tensor", False)), ("torchao", None)],
)
def test_a_default_export_has_the_files_scheme_and_a_named_recipe_its_own(tmp_path, convention, inputs):
    folder = write(build("llama", 128), convention, tmp_path)
    for recipe, want in ((None, inputs), ("weight_only", None)):
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always", Fp8Warning)
            fp8bridge.export(by_config(folder, recipe=recipe), out := tmp_path / str(recipe))
        (group,) = written(out)[1]["quantization_config"]["config_groups"].values()
        assert (found := group["input_activations"]) is want or (found["strategy"], found["dynamic"]) == want
        is_dropped = any("input_scale and" in str(each.message) for each in seen)
        assert is_dropped == (recipe is not None and convention == "hub-static")


def test_a_missing_static_scale_is_refused_where_the_recipe_needs_it(tmp_path):
    folder = write(build("llama", 128), "hub-static", tmp_path)
    edit(folder, lambda found: {key: each for key, each in found.items() if key != f"{ATTENTION}.q_proj.input_scale"})
    with pytest.raises(fp8bridge.Error, match=r"static input scale of .*q_proj\.weight is missing"):
        by_config(folder, recipe="tensorwise")


@pytest.mark.parametrize("target", [f"{ATTENTION}.q_proj", r"re:.*0\.self_attn\.q_proj"])
@pytest.mark.parametrize("strategy", ["tensor", "token"])
def test_a_group_with_dynamic_inputs_excuses_only_its_own_layers(tmp_path, target, strategy):
    folder = write(build("llama", 128), "compressed-static", tmp_path)
    config = written(folder)[1]["quantization_config"]
    (group,) = config["config_groups"].values()
    inputs = group["input_activations"] | {"dynamic": True, "strategy": strategy, "observer": None}
    config["config_groups"]["dynamic"] = group | {"targets": [target], "input_activations": inputs}
    edit_config(folder, quantization_config=config)

    def drop(ending):
        edit(folder, lambda found: {key: each for key, each in found.items() if not key.endswith(ending)})

    drop(f"{ATTENTION}.q_proj.input_scale")
    attention = by_config(folder, recipe="tensorwise").get_submodule(ATTENTION)
    assert attention.q_proj.weight.recipe.input_scale is None
    assert attention.k_proj.weight.recipe.input_scale == float(written(folder)[0][f"{ATTENTION}.k_proj.input_scale"])
    for ending in (f"{ATTENTION}.k_proj.input_scale", "input_scale"):
        drop(ending)
        with pytest.raises(fp8bridge.Error, match=r"static input scale of .*(?<!q)_proj\.weight is missing"):
            by_config(folder, recipe="tensorwise")


def gemma4():
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "vocab_size": 128,
    }
    sizes |= {"num_key_value_heads": 1, "head_dim": 32, "global_head_dim": 32, "hidden_size_per_layer_input": 0}
    torch.manual_seed(0)
    config = transformers.Gemma4TextConfig(
        **sizes, enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=48
    )
    return transformers.Gemma4ForCausalLM(config).eval()


@pytest.mark.parametrize("way", [by_config, by_load, plainly])
def test_single_experts_that_transformers_has_no_rule_for_are_stacked(tmp_path, way):
    twin, singles, folder = gemma4(), {}, tmp_path / "fp8"
    for name, stack in ((name, each.data) for name, each in twin.named_parameters() if ".experts." in name):
        parts = ("gate", "up") if "gate_up" in name else ("down",)
        for index, expert in enumerate(stack):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                key = f"{name.rpartition('.')[0]}.{index}.{part}_proj.weight"
                singles[key], singles[f"{key}_scale"] = quantized(matrix, "row")
                matrix.copy_(singles[key].float() * singles[f"{key}_scale"])
    for each in (folder, tmp_path / "twin"):
        twin.save_pretrained(each)
    edit(folder, lambda found: {key: each for key, each in found.items() if ".experts." not in key} | singles)
    scheme = {"targets": ["re:.*experts.*"], "weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}
    config = {"quant_method": "compressed-tensors", "format": "float-quantized", "quantization_status": "compressed"}
    edit_config(folder, quantization_config=config | {"config_groups": {"group_0": scheme}})
    model = way(folder)
    assert error(logits(model), logits(twin)) < 1e-5
    if way is not plainly:
        with pytest.warns(Fp8Warning, match="written one by one|will have the recipe") as said:
            found = dict(fp8bridge.export_tensors(model))
        assert any("written one by one" in str(each.message) for each in said)
        assert all(bits(found[key]) == bits(each) for key, each in singles.items())
        with pytest.warns(Fp8Warning, match="experts will be float"):
            model.save_pretrained(tmp_path / "saved")
        assert error(logits(pretrained(tmp_path / "saved")), logits(twin)) < 1e-5


def test_a_short_block_that_the_source_had_stays_fp8_in_an_export(tmp_path):
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 128,
        "q_lora_rank": 128,
        "kv_lora_rank": 128,
        "first_k_dense_replace": 1,
    }
    sizes |= {"qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "v_head_dim": 64, "head_dim": 64}
    model = moe("deepseek_v3", **sizes)
    model.config.architectures = [type(model).__name__]
    folder, key = write(model, "hub-block", tmp_path), f"{ATTENTION}.kv_a_proj_with_mqa.weight"
    codes, scale = quantized(written(folder)[0][key], "block")
    edit(folder, lambda found: found | {key: codes, f"{key}_scale_inv": scale})
    with pytest.warns(Fp8Warning, match="kv_a_proj_with_mqa.weight keeps the short blocks"):
        found = dict(fp8bridge.export_tensors(loaded := by_config(folder)))
    assert len(codes) == 192 and bits(found[key]) == bits(codes) and found[f"{ATTENTION}.q_a_proj.weight"].dtype == E4M3
    with pytest.warns(Fp8Warning, match="will be float"):
        loaded.save_pretrained(tmp_path / "saved")
    assert error(logits(pretrained(tmp_path / "saved")), logits(loaded)) < 1e-5


def test_the_source_is_never_written_over_what_was_tuned(tmp_path):
    from peft import LoraConfig, get_peft_model

    llama(tie_word_embeddings=False).save_pretrained(source := tmp_path / "source")
    edit(source, lambda found: {key.removeprefix("model."): each for key, each in found.items()})
    model = get_peft_model(pretrained(source), LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens"]))
    fp8bridge.prepare(model)
    model.base_model.model.model.embed_tokens.modules_to_save.default.weight.data += 1
    tuned = model.merge_and_unload()
    fp8bridge.export(tuned, tmp_path / "out")
    tuned.save_pretrained(tmp_path / "saved")
    for name in ("out", "saved"):
        assert torch.equal(pretrained(tmp_path / name).model.embed_tokens.weight, tuned.model.embed_tokens.weight)


def whisper(cls, **sizes):
    sizes = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 3, "vocab_size": 128, "pad_token_id": 0} | sizes
    sizes |= {
        f"{part}_{key}": size
        for part in ("encoder", "decoder")
        for key, size in (("attention_heads", 2), ("ffn_dim", 64))
    }
    return cls(
        transformers.WhisperConfig(**sizes, max_source_positions=8, max_target_positions=8, begin_suppress_tokens=None)
    )


def test_a_new_head_and_fewer_layers_are_the_users_choice(tmp_path):
    whisper(cls := transformers.WhisperForConditionalGeneration).save_pretrained(tmp_path)
    shorter = cls.from_pretrained(tmp_path, decoder_layers=2, quantization_config=Fp8Config())
    assert set(fp8bridge.report(shorter).left_behind.values()) == {"the model is built with fewer layers"}
    assert not any("layers.2" in key for key, _ in fp8bridge.export_tensors(shorter))
    classifier = transformers.WhisperForAudioClassification.from_pretrained(tmp_path, quantization_config=Fp8Config())
    assert classifier.classifier.weight.requires_grad


def test_a_subclass_is_the_same_architecture(with_draft):
    class Mine(transformers.Qwen3MoeForCausalLM):
        pass

    model = Mine.from_pretrained(with_draft, quantization_config=Fp8Config())
    assert "model.layers.1.mlp.gate.weight" in fp8bridge.report(model).carried["tensors"]
