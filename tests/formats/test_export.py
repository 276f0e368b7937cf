"""Exports, loaded by transformers in a process without fp8bridge."""

import json
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from expert_checks import moe, twin_of
from peft import IA3Config, get_peft_model
from published_files import logits, pretrained
from ranks import mesh
from safetensors.torch import load_file
from support import FP8_OUTPUT, ROOT, SMOLLM, STORED, TRAINED, error, label, llama, tokens

import fp8bridge
from fp8bridge import Fp8Warning
from fp8bridge.io import files
from fp8bridge.tensor.wrappers import is_fp8

pytestmark = pytest.mark.expects_warning("The same recipe runs on fp8bridge's", "cut its blocks", "has no tokenizer")

LOADER = """
import sys, torch
sys.modules["fp8bridge"] = None
from transformers import AutoModelForCausalLM
for folder in sys.argv[1:]:
    model, info = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not info["missing_keys"], info
    ids = torch.load(f"{folder}/prepared.pt")["ids"]
    with torch.no_grad():
        out = model(ids, labels=ids)
    torch.save({"loss": out.loss, "logits": out.logits[..., :128].clone()}, f"{folder}/served.pt")
"""


def in_blocks():
    return llama(hidden_size=128, intermediate_size=256, num_key_value_heads=4, num_hidden_layers=1)


def smollm():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)


def exports(build, options, name, format, ids, folder):
    model = fp8bridge.prepare(build(), mesh=mesh(**{name: 2}), **options)
    with mock.patch.object(files, "FILE_BYTES", 10**5 if build is in_blocks else files.FILE_BYTES):
        fp8bridge.export(model, folder, format)
    with torch.no_grad():
        out = model(ids, labels=ids)
    if dist.get_rank() == 0:
        torch.save({"ids": ids, "loss": out.loss, "logits": out.logits[..., :128].clone()}, folder / "prepared.pt")


SPARSE = {"backend": "modelopt", "sparsity": "2:4", "calibration": [tokens(4, 32)]}
CASES = {
    label(options): (options, "dp_shard", "compressed-tensors") for options in (*TRAINED[:3], *STORED[:4], STORED[5])
}
CASES |= {"fp8-stored": (STORED[7], "tp", "fp8"), "fp8-trained": (TRAINED[2], "dp_shard", "fp8")}
CASES |= {"fp8-mx-stored": (STORED[8], "tp", "fp8"), "fp8-mx-trained": (TRAINED[6], "dp_shard", "fp8")}
CASES |= {"sparse": (SPARSE, "dp_shard", "compressed-tensors")}


@pytest.fixture(scope="module")
def exported(two, tmp_path_factory):
    from transformers import AutoTokenizer

    root, text = tmp_path_factory.mktemp("exports"), (ROOT / "examples" / "sample.txt").read_text()
    ids = AutoTokenizer.from_pretrained(SMOLLM)(text, return_tensors="pt").input_ids[:, :256]
    two.run(exports, smollm, STORED[0], "dp_shard", "compressed-tensors", ids, root / "smollm")
    for name, case in CASES.items():
        two.run(exports, in_blocks, *case, tokens(4, 32), root / name)
    result = subprocess.run([sys.executable, "-c", LOADER, *root.iterdir()], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return root


@pytest.mark.parametrize("name", ["smollm", *CASES])
@pytest.mark.sweep
@pytest.mark.expects_warning("vLLM cannot load")
def test_transformers_gives_the_prepared_models_perplexity(exported, name):
    prepared, served = (torch.load(exported / name / f"{each}.pt") for each in ("prepared", "served"))
    print(f"perplexity {prepared['loss'].exp():.4f} prepared, {served['loss'].exp():.4f} served")
    assert (served["loss"] - prepared["loss"]).exp() == pytest.approx(1, abs=0.005)
    # Without a GPU, transformers leaves the activations of "fp8" unrounded. No format has power-of-two scales for them.
    rounds_alike = not name.startswith("fp8") and name != "native-train-rowwise"
    assert error(served["logits"], prepared["logits"]) < (1e-3 if rounds_alike else 0.05)


@pytest.mark.sweep
def test_the_files_say_what_was_tied_skipped_and_pruned(exported):
    config = json.loads((exported / "sparse" / "config.json").read_text())
    assert config["architectures"] == ["LlamaForCausalLM"] and config["tie_word_embeddings"]
    assert config["quantization_config"]["ignore"] == ["lm_head"]
    index = json.loads((exported / "sparse" / "model.safetensors.index.json").read_text())["weight_map"]
    tensors = {
        key: value for file in set(index.values()) for key, value in load_file(exported / "sparse" / file).items()
    }
    assert tensors.keys() == index.keys() and len(set(index.values())) > 1 and "lm_head.weight" not in tensors
    weight, scale = (tensors[f"model.layers.0.mlp.up_proj.{each}"] for each in ("weight", "input_scale"))
    assert weight.dtype == torch.float8_e4m3fn and scale.shape == (1,)
    assert ((weight.float().view(-1, 4) == 0).sum(1) >= 2).all()
    config = json.loads((exported / "fp8-stored" / "config.json").read_text())["quantization_config"]
    assert config["modules_to_not_convert"] == config["ignored_layers"] == ["lm_head"]


@pytest.mark.parametrize("build", [llama, moe])
@pytest.mark.expects_warning("will be float")
def test_mxfp8_as_compressed_tensors_loads_in_bf16_and_says_so(build, tmp_path):
    model = fp8bridge.prepare(build().bfloat16(), mode="inference", recipe="mxfp8")
    fp8bridge.export(model, tmp_path / "bf16")
    assert json.loads((tmp_path / "bf16/config.json").read_text())["quantization_config"]["format"] == "mxfp8-quantized"
    served = pretrained(tmp_path / "bf16")
    assert error(logits(served), logits(model)) < FP8_OUTPUT
    assert all(torch.equal(served.get_parameter(n), w.dequantize()) for n, w in model.named_parameters() if is_fp8(w))
    with pytest.warns(Fp8Warning, match="dtype=torch.bfloat16"):
        fp8bridge.export(model.float(), tmp_path / "fp32")


def test_refusals_write_nothing(tmp_path):
    def refuses(message, model, **options):
        before = sorted(tmp_path.glob("[!.]*"))
        with pytest.raises(fp8bridge.Error, match=message):
            fp8bridge.export(model, tmp_path, **options)
        assert sorted(tmp_path.glob("[!.]*")) == before

    refuses("only 'blockwise' or only 'mxfp8'.*format='compressed-tensors'", fp8bridge.prepare(llama()), format="fp8")
    refuses("Unknown format 'gguf'", fp8bridge.prepare(llama()), format="gguf")
    refuses("call prepare first", llama())
    refuses("unmerged LoRA or other", get_peft_model(fp8bridge.prepare(llama(), mode="inference"), IA3Config()))
    diverged = fp8bridge.prepare(llama())
    diverged.model.layers[1].mlp.up_proj.weight.data[0, 0] = float("nan")
    refuses("up_proj holds NaN", diverged)
    llama().save_pretrained(tmp_path)
    refuses("holds another model", fp8bridge.prepare(llama()))


@pytest.mark.parametrize("name", ["model.safetensors", "model-1000.safetensors", "model-00001-of-00001.safetensors"])
@pytest.mark.parametrize("after_an_export", [False, True])
def test_weights_that_no_export_wrote_are_kept(tmp_path, name, after_an_export):
    model = fp8bridge.prepare(llama())
    if after_an_export:
        with mock.patch.object(files, "FILE_BYTES", 10**4):
            fp8bridge.export(model, tmp_path)
    (tmp_path / name).write_bytes(b"the user's")
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(fp8bridge.Error, match=f"no record of writing {name}"):
        fp8bridge.export(model, tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before

    (tmp_path / name).rename(tmp_path / "ema.safetensors")
    fp8bridge.export(model, tmp_path)
    left = sorted(path.name for path in tmp_path.glob("*.safetensors"))
    assert len(left) == 2 and left[0] == "ema.safetensors" and left[1].startswith("model-00001-")


@pytest.mark.expects_warning("will be float")
def test_a_module_that_is_named_like_a_quantizer_is_exported(tmp_path):
    model = torch.nn.ModuleDict({"a": torch.nn.Linear(128, 128), "quantizer": torch.nn.Embedding(4, 8)})
    fp8bridge.export(fp8bridge.prepare(model, mode="inference", include="quantizer"), tmp_path)
    (file,) = tmp_path.glob("*.safetensors")
    assert torch.equal(load_file(file)["quantizer.weight"], model["quantizer"].weight.dequantize())


def files_of(folder):
    return {key: each for path in folder.glob("*.safetensors") for key, each in load_file(path).items()}


def as_bytes(tensors):
    return {key: (each.dtype, each.shape, each.flatten().view(torch.uint8).tolist()) for key, each in tensors}


def streamed(folder, options):
    model = fp8bridge.prepare(moe("mixtral"), mesh=mesh(ep=2), **options)
    assert as_bytes(fp8bridge.export_tensors(model)) == as_bytes(files_of(folder).items())


@pytest.mark.parametrize("options", [STORED[2], TRAINED[0]], ids=label)
def test_export_tensors_gives_every_rank_what_one_process_writes(tmp_path, two, options):
    fp8bridge.export(fp8bridge.prepare(moe("mixtral"), **options), tmp_path)
    assert files_of(tmp_path)["model.layers.0.block_sparse_moe.experts.3.w3.weight"].dtype == torch.float8_e4m3fn
    two.run(streamed, tmp_path, options)
    with pytest.raises(fp8bridge.Error, match="call prepare first"):
        fp8bridge.export_tensors(llama())


def test_weight_only_experts_get_the_recipe_that_vllm_has_a_kernel_for(tmp_path):
    with pytest.warns(Fp8Warning, match="experts will have the recipe 'rowwise'"):
        fp8bridge.export(fp8bridge.prepare(moe(), mode="inference"), tmp_path)
    groups = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["config_groups"].values()
    rounded = {"experts" in each["targets"][0]: (each["input_activations"] or {}).get("strategy") for each in groups}
    assert rounded == {True: "token", False: None}


@pytest.mark.expects_warning("of the weights are in FP8")
def test_float_experts_are_ignored_under_the_name_that_vllm_looks_up(tmp_path):
    from compressed_tensors.utils.match import match_name

    fp8bridge.export(fp8bridge.prepare(moe("mixtral"), mode="inference", skip="*.experts"), tmp_path)
    ignored = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["ignore"]
    assert "model.layers.0.block_sparse_moe.experts.0.up_proj" in ignored  # only a plain name is translated
    names = ("block_sparse_moe.experts.0.gate_proj", "block_sparse_moe.gate", "self_attn.q_proj")
    assert [any(match_name(f"model.layers.0.{name}", each) for each in ignored) for name in names] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("build", "options", "format", "floats", "cause"),
    [
        (llama, {"skip": "*.0.*k_proj"}, "compressed-tensors", "0.self_attn.(q|v)_proj", "engines fuse it"),
        (lambda: llama(hidden_size=128, num_key_value_heads=4), {"recipe": "blockwise"}, "fp8", "mlp", "128 does not"),
        (lambda: moe("gpt_oss"), {}, "compressed-tensors", "experts", "no FP8 convention"),
    ],
)
def test_what_a_reader_cannot_take_is_float_with_the_same_values(tmp_path, build, options, format, floats, cause):
    model = fp8bridge.prepare(build().eval(), mode="inference", **options)
    with pytest.warns(Fp8Warning, match=f"{floats}.* will be float.*{cause}"):
        fp8bridge.export(model, tmp_path, format)
    tensors = files_of(tmp_path)
    for name, each in ((name, each) for name, each in model.named_parameters() if is_fp8(each)):
        assert torch.equal(tensors[name], each.dequantize()) if re.search(floats, name) else tensors[name].itemsize == 1
    assert error(logits(pretrained(tmp_path)), logits(twin_of(model, build().eval()))) < 1e-5


def test_a_head_that_only_the_config_ties_is_exported(tmp_path):
    model = fp8bridge.prepare(llama(tie_word_embeddings=False), mode="inference")
    model.config.tie_word_embeddings = True
    fp8bridge.export(model, tmp_path)
    assert torch.equal(files_of(tmp_path)["lm_head.weight"], model.lm_head.weight)
    assert not json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"]


@pytest.mark.parametrize("by_load", [False, True])
@pytest.mark.expects_warning("of the weights are in FP8")
def test_the_tokenizer_comes_along_and_replaces_none(tmp_path, by_load):
    from transformers import AutoTokenizer

    tokenizer, source = AutoTokenizer.from_pretrained(SMOLLM), tmp_path / "source"
    for each in (llama(vocab_size=len(tokenizer)), tokenizer):
        each.save_pretrained(source)
    model = fp8bridge.prepare(llama(vocab_size=len(tokenizer)) if by_load else pretrained(source), mode="inference")
    if by_load:
        fp8bridge.load(model, source)
    fp8bridge.export(model, tmp_path / "out")
    chat = [{"role": "user", "content": "Hello"}]
    assert AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(chat) == tokenizer.apply_chat_template(
        chat
    )

    (tmp_path / "out" / "chat_template.jinja").write_text("the user's")
    with pytest.warns(Fp8Warning, match="chat_template.jinja of its own"):
        fp8bridge.export(model, tmp_path / "out")
    assert (tmp_path / "out" / "chat_template.jinja").read_text() == "the user's"
