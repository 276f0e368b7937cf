"""Exports, loaded by transformers in a process without fp8bridge."""

import json
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import mesh
from safetensors.torch import load_file
from support import ROOT, SMOLLM, STORED, TRAINED, error, label, llama, tokens, with_lora

import fp8bridge
from fp8bridge.formats import files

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


def test_refusals_write_nothing(tmp_path):
    def refuses(message, model, **options):
        before = sorted(tmp_path.glob("[!.]*"))
        with pytest.raises(fp8bridge.Error, match=message):
            fp8bridge.export(model, tmp_path, **options)
        assert sorted(tmp_path.glob("[!.]*")) == before

    refuses("only 'blockwise'.*format='compressed-tensors'", fp8bridge.prepare(llama()), format="fp8")
    refuses("Unknown format 'gguf'", fp8bridge.prepare(llama()), format="gguf")
    refuses("call prepare first", llama())
    refuses("unmerged LoRA", fp8bridge.prepare(with_lora(llama()), mode="inference"))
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
    with pytest.raises(fp8bridge.Error, match=f"holds {name}, which no export wrote"):
        fp8bridge.export(model, tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before

    (tmp_path / name).rename(tmp_path / "ema.safetensors")
    fp8bridge.export(model, tmp_path)
    left = sorted(path.name for path in tmp_path.glob("*.safetensors"))
    assert len(left) == 2 and left[0] == "ema.safetensors" and left[1].startswith("model-00001-")


def test_a_module_that_is_named_like_a_quantizer_is_exported(tmp_path):
    model = torch.nn.ModuleDict({"a": torch.nn.Linear(128, 128), "quantizer": torch.nn.Embedding(4, 8)})
    fp8bridge.export(fp8bridge.prepare(model, mode="inference", include="quantizer"), tmp_path)
    (file,) = tmp_path.glob("*.safetensors")
    assert torch.equal(load_file(file)["quantizer.weight"], model["quantizer"].weight.dequantize())
