"""FP8 with no edit to code: a config as a dict, and `fp8bridge run` on a command."""

import json
import os
import subprocess
import sys

import pytest
from published_files import logits, pretrained
from safetensors.torch import load_file
from support import ROOT, STARTUP, error

import fp8bridge
from fp8bridge.cli import running

pytestmark = pytest.mark.expects_warning("of the weights are in FP8")


@pytest.fixture(scope="module")
def in_fp8(tiny_model, tmp_path_factory):
    with pytest.warns(fp8bridge.Fp8Warning, match="of the weights are in FP8"):
        fp8bridge.convert(tiny_model, folder := tmp_path_factory.mktemp("converted") / "model")
    return folder


@pytest.mark.parametrize("source", ["tiny_model", "in_fp8"])
def test_a_dict_is_a_config(source, request):
    folder, config = request.getfixturevalue(source), fp8bridge.Fp8Config(recipe="rowwise")
    got = pretrained(folder, quantization_config={"quant_method": "fp8bridge", "recipe": "rowwise"})
    assert fp8bridge.report(got).converted and logits(got).equal(logits(pretrained(folder, quantization_config=config)))
    with pytest.raises(fp8bridge.Error, match="no key recipie"):
        pretrained(folder, quantization_config={"quant_method": "fp8bridge", "recipie": "rowwise"})


def test_only_the_options_before_the_command_are_ours():
    given = ["--mode", "train", "--recipe=rowwise", "trl", "--mode", "x"]
    assert running.split_options(given) == (given[:3], given[3:])


WATCHER = """
import sys, wrapt

def save(original, trainer, args, kwargs):
    for each in sys.modules["fp8bridge"].report(trainer.model).layers:
        print("ran:", each.mode, each.recipe, round(each.bytes / each.shape[0] / each.shape[1]), file=sys.stderr)
    return original(*args, **kwargs)

@wrapt.when_imported("transformers.trainer")
def watch(module):
    wrapt.wrap_function_wrapper(module, "Trainer.save_model", save)
"""


def trained_by_trl(model, folder, options, **settings):
    """Returns what `trl sft` has printed. JSON is YAML too."""
    (folder / "data").mkdir()
    lines = [each for each in (ROOT / "examples" / "sample.txt").read_text().splitlines() if len(each) > 40][:8]
    (folder / "data" / "train.jsonl").write_text("\n".join(json.dumps({"text": each}) for each in lines))
    settings |= {
        "model_name_or_path": str(model),
        "dataset_name": str(folder / "data"),
        "output_dir": str(folder / "out"),
    }
    settings |= {"max_steps": 4, "max_length": 32, "learning_rate": 0.003, "use_cpu": True, "bf16": False}
    (folder / "sft.yaml").write_text(json.dumps(settings | {"report_to": "none", "loss_type": "nll"}))
    (folder / "sitecustomize.py").write_text((STARTUP / "sitecustomize.py").read_text() + WATCHER)
    environment = os.environ | {"HF_HOME": str(folder / "hf"), "PYTHONPATH": str(folder)}
    command = [sys.executable, "-m", "fp8bridge", "run", *options, "trl", "sft", "--config", folder / "sft.yaml"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    return result.stderr


@pytest.mark.sweep
def test_trl_fine_tunes_in_fp8_from_a_yaml_file(tiny_model, tmp_path):
    said = trained_by_trl(tiny_model, tmp_path, ["--mode", "train", "--recipe", "rowwise"])
    assert said.count("fp8bridge: loading") == 1 and "ran: train rowwise 4" in said
    before, after = (pretrained(each).model.layers[0].mlp.up_proj.weight for each in (tiny_model, tmp_path / "out"))
    assert 0.01 < error(after, before) < 1


@pytest.mark.sweep
def test_trl_trains_lora_on_an_fp8_checkpoint(in_fp8, tmp_path):
    from peft import PeftModel

    said = trained_by_trl(in_fp8, tmp_path, ["--mode=inference"], use_peft=True, lora_target_modules=["q_proj"])
    assert said.count("fp8bridge: loading") == 1 and "ran: inference weight_only 1" in said
    assert all(each.any() for each in load_file(tmp_path / "out" / "adapter_model.safetensors").values())
    base = pretrained(in_fp8, quantization_config=fp8bridge.Fp8Config())
    before = logits(base)
    assert error(logits(PeftModel.from_pretrained(base, tmp_path / "out")), before) > 1e-3
