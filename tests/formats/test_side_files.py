"""The tokenizer, the code and the other files that go into an export, and those that must not."""

import ast
import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from published_files import edit_config, logits, plant_files, pretrained
from support import error, llama
from tokenizers import Tokenizer, models

import fp8bridge
from fp8bridge import Fp8Config, Fp8Warning
from fp8bridge.io import side_files


def tokenizer(size=128, letter="w"):
    words = {f"{letter}{index}": index for index in range(size)}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel(words, f"{letter}0")))


def publish(folder, letter="w", seed=0):
    for each in (llama(seed), tokenizer(letter=letter)):
        each.save_pretrained(folder)
    return folder


def stored(folder):
    return fp8bridge.prepare(pretrained(folder), mode="inference")


def vocabulary(folder):
    return transformers.AutoTokenizer.from_pretrained(folder).get_vocab()


def test_after_a_resize_only_the_users_tokenizer_is_shipped(tmp_path):
    model, out = pretrained(publish(tmp_path / "source")), tmp_path / "out"
    model.resize_token_embeddings(130, mean_resizing=False)
    fp8bridge.prepare(model, mode="inference")
    with pytest.warns(Fp8Warning, match="no tokenizer.*resized from 128 to 130"):
        fp8bridge.export(model, out)
    assert not list(out.glob("tokenizer*"))
    for wrong, cause in ((tokenizer(131), "131 tokens, and the model's embeddings 130"), ("name", "not str")):
        with pytest.raises(fp8bridge.Error, match=cause):
            fp8bridge.export(model, out, tokenizer=wrong)
    fp8bridge.export(model, out, tokenizer=tokenizer(130))
    assert len(vocabulary(out)) == 130


def test_the_files_of_another_models_export_go(tmp_path):
    (publish(tmp_path / "a", "a") / "README.md").write_text("of a")
    fp8bridge.export(stored(tmp_path / "a"), out := tmp_path / "out")
    (out / "mine.txt").write_text("the user's")
    fp8bridge.export(stored(publish(tmp_path / "b", "b", 1)), out)
    assert "b1" in vocabulary(out) and not (out / "README.md").exists()
    with pytest.warns(Fp8Warning, match="has no tokenizer"):
        fp8bridge.export(fp8bridge.prepare(llama(2), mode="inference"), out)
    assert not list(out.glob("tokenizer*")) and (out / "mine.txt").read_text() == "the user's"


@pytest.mark.parametrize("save", [fp8bridge.export, lambda model, path: model.save_pretrained(path)])
def test_writing_over_the_source_keeps_its_tokenizer_as_the_user_left_it(tmp_path, save):
    fp8bridge.export(stored(publish(tmp_path / "a", "a")), out := tmp_path / "out")
    model, own = pretrained(out, quantization_config=Fp8Config()), transformers.AutoTokenizer.from_pretrained(out)
    own.chat_template = "the user's"
    own.save_pretrained(out)
    fp8bridge.export(model, tmp_path / "elsewhere")
    save(model, out)
    for folder in (out, tmp_path / "elsewhere"):
        assert "a1" in vocabulary(folder) and (folder / "chat_template.jinja").read_text() == "the user's"


def test_the_users_tokenizer_in_the_folder_is_never_lost(tmp_path):
    model, out = stored(publish(tmp_path / "source")), tmp_path / "out"
    tokenizer(200, "u").save_pretrained(out)
    with (
        pytest.raises(fp8bridge.Error, match="does not fit: it has 200 tokens"),
        pytest.warns(Fp8Warning, match="of its own"),
    ):
        fp8bridge.export(model, out)
    assert not list(out.glob("*.safetensors"))
    with pytest.warns(Fp8Warning, match="The one that was there is now"):
        fp8bridge.export(model, out, tokenizer=tokenizer())
    (kept,) = out.glob("tokenizer.json.before-export-*")
    assert "w1" in vocabulary(out) and "u199" in json.loads(kept.read_text())["model"]["vocab"]


@pytest.mark.expects_warning("has no tokenizer")
def test_a_tokenizer_that_has_changed_since_the_load_is_not_shipped(tmp_path):
    model = stored(publish(tmp_path / "source"))
    publish(tmp_path / "source", "x", 1)
    with pytest.warns(Fp8Warning, match="tokenizer.json.* has changed since"):
        fp8bridge.export(model, tmp_path / "out")
    assert not list((tmp_path / "out").glob("tokenizer*"))


def test_secrets_data_logs_and_other_weights_stay_behind(tmp_path):
    source = publish(tmp_path / "source")
    left = ["secrets.env", "train.jsonl", "data/patients.txt", "args.json", "ema.safetensors", "optimizer.pt"]
    names = [*left, ".env", "docs/.token", "wandb/run.txt", "merged/model.safetensors", "NOTICE", "notes.txt"]
    for name in (*names, *(f"images/{index}.png" for index in range(101))):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    assert set(fp8bridge.report(stored(source)).left_behind) == {
        *left,
        "wandb",
        "merged",
        "images",
        "notes.txt",
        "data",
    } - {"data/patients.txt"}
    for _ in range(2):  # the first export lies inside the source, and must not travel
        with pytest.warns(Fp8Warning, match="(merged|ema.safetensors) in .* is not written"):
            fp8bridge.export(stored(source), source / "out")
    stored(source).save_pretrained(tmp_path / "saved")
    for folder in (source / "out", tmp_path / "saved"):
        assert [name for name in (*names, "images", "out") if (folder / name).exists()] == ["NOTICE"]


WRITERS = {
    "export": lambda source, out: fp8bridge.export(stored(source), out),
    "convert": lambda source, out: fp8bridge.convert(source, out, recipe="weight_only"),
    "save_pretrained": lambda source, out: stored(source).save_pretrained(out),
}


@pytest.mark.parametrize("is_download", [False, True])
@pytest.mark.parametrize("writer", WRITERS)
def test_no_file_with_a_random_name_travels(tmp_path, writer, is_download):
    source = publish(tmp_path / "source")
    if is_download:
        (source / ".cache/huggingface/download").mkdir(parents=True)
    planted = [name for seed in range(10) for name in plant_files(source, seed)]
    WRITERS[writer](source, out := tmp_path / "out")
    left = fp8bridge.report(stored(source)).left_behind
    assert not [name for name in planted if (out / name).exists() or name.partition("/")[0] not in left]
    assert error(logits(pretrained(out)), logits(stored(source))) < 1e-5


OWN_CODE = {
    "modeling_own.py": "import os\nfrom .configuration_own import Config\nfrom . import rotary\n",
    "configuration_own.py": "def late():\n    from .layers.norm import Norm\n",
    "rotary.py": "from .modeling_own import Own",
    "layers/__init__.py": "",
    "layers/norm.py": "from ..shared import eps",
    "shared.py": "",
    "tokenization_own.py": "VOCAB_FILES_NAMES = {'vocab_file': 'words.v2'}\nKEYS = {'path': 'keys.json'}",
    "words.v2": "",
}


def test_only_the_code_that_a_config_names_travels_with_what_it_imports(tmp_path):
    source = publish(tmp_path / "source")
    for name, text in (OWN_CODE | dict.fromkeys(["finetune.py", "layers/draft.py", "keys.json"], "")).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(text)
    edit_config(source, auto_map={"AutoModel": "modeling_own.Own", "AutoConfig": "../../outside.Config"})
    (source / "tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": ["tokenization_own.Own", null]}}')
    summary = fp8bridge.convert(source, out := tmp_path / "out")
    assert all((out / name).read_text() == text for name, text in OWN_CODE.items())
    assert summary.left_behind.keys() == {"finetune.py", "layers/draft.py", "keys.json"}
    assert "finetune.py" in str(summary) and not any((out / name).exists() for name in summary.left_behind)
    (source / "shared.py").write_text("def cut(")
    with pytest.raises(fp8bridge.Error, match=r"shared\.py is part of the model, and is no valid Python"):
        fp8bridge.convert(source, tmp_path / "other")


def test_the_hub_is_asked_only_for_the_files_that_travel(tmp_path):
    for name, text in (OWN_CODE | {"config.json": '{"auto_map": {"AutoModel": "rotary.Own"}}'}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    chosen = side_files.travelling(
        [*OWN_CODE, "config.json", "LICENSE", "eval.json", "assets/a.png"], tmp_path.joinpath
    )
    assert set(chosen) == {*OWN_CODE, "LICENSE"} - {"tokenization_own.py", "words.v2"}


def test_the_files_of_each_of_transformers_tokenizers_travel():
    sources = Path(transformers.__file__).parent.glob("models/*/tokenization_*.py")
    tables = (re.search(r"^VOCAB_FILES_NAMES = (\{.*?\})", each.read_text(), re.S | re.M) for each in sources)
    names = {name for table in tables if table for name in ast.literal_eval(table[1]).values()}
    assert len(names) > 15 and not [name for name in names if not side_files.is_tokenizer(name)]


@pytest.mark.parametrize("way", ["config", "patched", "plain"])
def test_the_files_are_of_the_commit_that_the_weights_came_from(tmp_path, monkeypatch, way):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (references := tmp_path / "models--org--model" / "refs").mkdir(parents=True)
    for seed, (revision, letter) in enumerate({"main": "a", "v1": "b", "v2": "c"}.items()):
        publish(references.parent / "snapshots" / (letter * 40), letter, seed)
        (references / revision).write_text(letter * 40)
    (fp8bridge.patches.disable if way == "plain" else fp8bridge.patches.enable)(["transformers-fp8-files"])
    options = {"quantization_config": Fp8Config()} if way == "config" else {}
    model = pretrained("org/model", revision="v1", cache_dir=tmp_path, **options)
    fp8bridge.export(fp8bridge.prepare(model, mode="inference"), tmp_path / "out")
    assert "b1" in vocabulary(tmp_path / "out")


def test_a_models_own_code_comes_along_even_if_its_folder_is_gone(tmp_path):
    source = publish(tmp_path / "source")
    (source / "modeling_own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class Own(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "modeling_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.Own"}
    edit_config(source, model_type="own", auto_map=classes)
    model = pretrained(source, trust_remote_code=True, quantization_config=Fp8Config())
    source.rename(tmp_path / "moved")
    with pytest.warns(Fp8Warning, match="tokenizer.json.* is gone"):
        fp8bridge.export(model, tmp_path / "out", tokenizer=tokenizer())
    served = pretrained(tmp_path / "out", trust_remote_code=True)
    assert type(served).__name__ == "Own" and error(logits(served), logits(model)) < 1e-5


def test_a_wrapper_is_unwrapped_or_refused(tmp_path):
    model = stored(publish(tmp_path / "source"))
    fp8bridge.export(torch.nn.DataParallel(model), tmp_path / "out")
    assert error(logits(pretrained(tmp_path / "out")), logits(model)) < 1e-5 and vocabulary(tmp_path / "out")
    with pytest.raises(fp8bridge.Error, match=r"holds value\.bias, value\.weight beside its LlamaForCausalLM"):
        fp8bridge.export(torch.nn.ModuleDict({"policy": model, "value": torch.nn.Linear(64, 1)}), tmp_path / "other")
