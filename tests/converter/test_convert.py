"""`convert` of one model, against a load and an export of the same files."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from unittest import mock

import pytest
import torch
import transformers
from expert_checks import moe
from published_files import CONVENTIONS, FLOAT_LAYER, build, edit, edit_config, logits, pretrained, write, written
from ranks import CONTEXT
from support import error, llama

import fp8bridge
from fp8bridge import Fp8Config
from fp8bridge.converter import job, shards

pytestmark = pytest.mark.expects_warning("The export has no tokenizer")
UP = "model.layers.0.mlp.up_proj"


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def assert_same(first, second):
    (ours, config), (theirs, wanted) = written(first), written(second)
    assert ours.keys() == theirs.keys() and config == wanted
    for key, each in ours.items():
        assert each.dtype == theirs[key].dtype and torch.equal(each.float(), theirs[key].float()), key


def assert_as_an_export(source, root, format=None, named=None, **options):
    """`named` is the recipe that a load must name, where `convert` chooses it."""
    summary = fp8bridge.convert(source, root / "converted", format=format, **options)
    config = Fp8Config(**options | ({"recipe": named} if named else {}))
    fp8bridge.export(pretrained(source, quantization_config=config), root / "exported", format)
    assert_same(root / "converted", root / "exported")
    return summary


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.expects_warning(
    "will be float",
    "will have the recipe",
    "activation_scale_ub",
    "transformers expands MXFP8",
    "is not written",
    "cannot load",
)
@pytest.mark.pairwise(quick=2)
def test_every_convention_is_converted_as_it_is_exported_and_to_its_own_values(family, convention, tmp_path):
    source = write(build(family, 128), convention, tmp_path)
    summary = assert_as_an_export(source, tmp_path)
    assert summary.worst_layer is None and "file keeps it in float" in summary.skipped[FLOAT_LAYER]
    fp8bridge.convert(source, tmp_path / "floats", format="float")
    (tensors, config), twin = written(tmp_path / "floats"), written(tmp_path / "twin")[0]
    assert tensors.keys() == twin.keys() and all(torch.equal(each, twin[key]) for key, each in tensors.items())
    assert "quantization_config" not in config


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"named": "rowwise"}),
        ("mixtral", {"named": "rowwise", "skip": "*.o_proj"}),
        ("qwen3_moe", {"named": "blockwise", "format": "fp8"}),
        ("llama", {"recipe": "tensorwise"}),
        ("qwen3_moe", {"recipe": "mxfp8"}),
        ("llama", {"recipe": "weight_only"}),
    ],
    ids=str,
)
@pytest.mark.pairwise(quick=2)
@pytest.mark.expects_warning("SGLang cannot load MXFP8 experts")
def test_floats_are_converted_as_they_are_exported(family, options, tmp_path):
    source = saved(build(family, 128).bfloat16(), tmp_path / "source", max_shard_size="100KB")
    with mock.patch.object(shards, "SHARD_BYTES", 2**16):
        summary = assert_as_an_export(source, tmp_path, **options)
    assert len(list((tmp_path / "converted").glob("model-*-of-*.safetensors"))) > 1
    assert 0.02 < summary.worst_error < 0.04 and summary.target_bytes < 0.7 * summary.source_bytes
    assert error(logits(pretrained(tmp_path / "converted", dtype=torch.bfloat16)), logits(pretrained(source))) < 0.25
    assert not list((tmp_path / "converted").glob(".fp8bridge-[cd]*"))


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
@pytest.mark.expects_warning("will be float")
def test_experts_that_are_saved_as_stacks_and_what_no_engine_reads_is_not_rounded(family, tmp_path):
    source = saved(moe(family), tmp_path / "source")
    if family == "llama4_text":
        assert_as_an_export(source, tmp_path, named="rowwise")
        return
    summary = fp8bridge.convert(source, tmp_path / "target", skip="*.q_proj")
    tensors, before = written(tmp_path / "target")[0], written(source)[0]
    assert summary.converted == ["model.layers.0.self_attn.o_proj"]
    assert all(torch.equal(tensors[key], each) for key, each in before.items() if "o_proj.weight" not in key)


def test_experts_are_held_one_at_a_time(tmp_path):
    source, largest, run = saved(moe(num_experts=16), tmp_path / "source"), [], job.ConvertJob.run

    def noting(self, step):
        largest.append(sum(each.numel() for key, each in run(self, step).items() if "experts" in key))
        return run(self, step)

    with mock.patch.object(job.ConvertJob, "run", noting):
        fp8bridge.convert(source, tmp_path / "target")
    assert max(largest) == 2 * (48 * 64 + 48)


def test_the_summary_says_that_nothing_has_changed_only_if_no_row_has(tmp_path):
    model = build("llama", 128)
    for each in model.model.layers.parameters():
        each.data.zero_()
    with mock.patch.object(job, "_SAMPLE", 256):
        assert fp8bridge.convert(saved(model, tmp_path / "zeros"), tmp_path / "exact").worst_layer is None
        model.get_submodule(UP).weight.data[-1].normal_()
        summary = fp8bridge.convert(saved(model, tmp_path / "last row"), tmp_path / "rounded")
    assert summary.worst_layer == UP and 0.02 < summary.worst_error < 0.04


def test_a_tuned_fp8_model_keeps_its_update(tmp_path):
    model = fp8bridge.prepare(build("llama", 128), mode="inference")
    tuned = build("llama", 128)
    before = model.get_submodule(UP).weight.dequantize()
    tuned.get_submodule(UP).weight.data = before + (update := 0.003 * before.std() * torch.randn_like(before))
    fp8bridge.convert(saved(tuned, tmp_path / "source"), tmp_path / "target")
    tensors = written(tmp_path / "target")[0]
    kept = tensors[f"{UP}.weight"].float() * tensors[f"{UP}.weight_scale"] - before
    assert float((kept * update).sum() / update.square().sum()) == pytest.approx(1, abs=0.15)


@pytest.mark.expects_warning("is not written")
def test_one_scale_keeps_its_codes_in_blocks_and_a_scale_for_each_row_cannot(tmp_path):
    source = write(build("llama", 256), "hub-static", tmp_path / "static")
    assert fp8bridge.convert(source, tmp_path / "blocks", format="fp8").worst_layer is None
    assert torch.equal(
        logits(pretrained(tmp_path / "blocks", quantization_config=Fp8Config())),
        logits(pretrained(source, quantization_config=Fp8Config())),
    )
    assert written(tmp_path / "blocks")[0][f"{UP}.weight_scale_inv"].shape == (2, 2)
    with pytest.warns(fp8bridge.Fp8Warning, match="a second time"):
        summary = fp8bridge.convert(
            write(build("llama", 128), "compressed-row", tmp_path / "rows"), tmp_path / "again", format="fp8"
        )
    assert summary.worst_error > 0.01


def test_all_else_of_the_source_comes_along(tmp_path):
    source = saved(llama(), tmp_path / "source")
    head, draft, norm = torch.randn(128, 64), torch.randn(8, 64), torch.randn(64, dtype=torch.float64)
    edit(source, lambda tensors: tensors | {"lm_head.weight": head, "mtp.fc.weight": draft, "model.norm.weight": norm})
    edit_config(source, our_own_key=[1, 2], architectures=["OurForCausalLM"])
    (source / "LICENSE").write_text("Terms")
    (source / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 0.3}))
    fp8bridge.convert(source, target := tmp_path / "target")
    tensors, config = written(target)
    assert all(
        map(
            torch.equal,
            (tensors[key] for key in ("lm_head.weight", "mtp.fc.weight", "model.norm.weight")),
            (head, draft, norm),
        )
    )
    assert config["our_own_key"] == [1, 2] and not config["tie_word_embeddings"]
    assert config["architectures"] == ["OurForCausalLM"]
    assert (target / "LICENSE").read_text() == "Terms" and pretrained(target).generation_config.temperature == 0.3


@pytest.mark.expects_warning("of the weights are in FP8", "will be float")
@pytest.mark.parametrize("name", ["BertForMaskedLM", "T5ForConditionalGeneration"])
def test_encoders_and_ties_under_other_names(name, tmp_path):
    cls = getattr(transformers, name)
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": 128}
    model = cls(cls.config_class(**sizes, intermediate_size=64, d_ff=64, decoder_start_token_id=0)).eval()
    fp8bridge.convert(saved(model, tmp_path / "source"), tmp_path / "target")
    ids = torch.arange(3, 19)[None]
    assert (
        0
        < error(cls.from_pretrained(tmp_path / "target")(ids, labels=ids).logits, model(ids, labels=ids).logits)
        < 0.08
    )


def dies_in(step, source, target):
    run, count = job.ConvertJob.run, itertools.count()

    def running(self, each):
        if next(count) == step:
            os.kill(os.getpid(), signal.SIGKILL)
        return run(self, each)

    shards.SHARD_BYTES, job.ConvertJob.run = 2**15, running
    fp8bridge.convert(source, target)


def steps_of(source, target, **options):
    with (
        mock.patch.object(shards, "SHARD_BYTES", 2**15),
        mock.patch.object(job.ConvertJob, "run", autospec=True, side_effect=job.ConvertJob.run) as run,
    ):
        summary = fp8bridge.convert(source, target, **options)
    return run.call_count, summary


def test_a_killed_run_leaves_nothing_that_loads_and_a_rerun_goes_on(tmp_path):
    source = saved(llama(), tmp_path / "source")
    (process := CONTEXT.Process(target=dies_in, args=(17, source, target := tmp_path / "target"))).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and not list(target.glob("[!.]*"))
    for name in ("other recipe", "cut", "changed"):
        shutil.copytree(target, tmp_path / name)
    everything, whole = steps_of(source, tmp_path / "whole")
    count, summary = steps_of(source, target)
    assert count < everything / 2 and summary.worst_error == whole.worst_error
    assert_same(target, tmp_path / "whole")

    assert steps_of(source, tmp_path / "other recipe", recipe="tensorwise")[0] == everything
    os.truncate(min((tmp_path / "cut").rglob("*.safetensors")), 100)
    assert steps_of(source, tmp_path / "cut")[0] == everything
    assert_same(tmp_path / "cut", tmp_path / "whole")
    edit(source, lambda tensors: {key: 2 * each for key, each in tensors.items()})
    assert steps_of(source, tmp_path / "changed")[0] == everything


def test_only_a_conversion_of_the_same_source_is_replaced(tmp_path):
    source, target = saved(llama(), tmp_path / "source"), tmp_path / "target"
    fp8bridge.convert(source, target)
    (target / "notes.txt").write_text("mine")
    fp8bridge.convert(source, target, recipe="tensorwise")
    assert written(target)[0][f"{UP}.weight_scale"].shape == (1,) and (target / "notes.txt").exists()
    assert not list(target.glob(".fp8bridge-[cd]*"))
    twin, times = saved(llama(1), tmp_path / "other"), (source / "model.safetensors").stat()
    os.utime(twin / "model.safetensors", ns=(times.st_atime_ns, times.st_mtime_ns))
    for other, place in ((twin, target), (source, source), (target, target)):
        with pytest.raises(fp8bridge.Error, match="holds the source" if other == place else "holds another model"):
            fp8bridge.convert(other, place)


def test_configs_as_an_editor_on_windows_saves_them(tmp_path):
    source = saved(llama(), tmp_path / "source")
    fp8bridge.convert(source, tmp_path / "clean")
    for path in source.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    fp8bridge.convert(source, tmp_path / "edited")
    assert_same(tmp_path / "edited", tmp_path / "clean")
    for name in ("config.json", "generation_config.json"):
        assert (tmp_path / "edited" / name).read_bytes() == (tmp_path / "clean" / name).read_bytes()


def test_refusals_come_before_anything_is_written(tmp_path):
    source = saved(llama(), tmp_path / "source")

    def refuses(message, source=source, target=tmp_path / "new" / "target", **options):
        before = sorted(tmp_path.rglob("*"))
        with pytest.raises(fp8bridge.Error, match=message):
            fp8bridge.convert(source, target, **options)
        assert sorted(tmp_path.rglob("*")) == before

    refuses("does not exist", tmp_path / "nowhere")
    refuses("Unknown recipe", recipe="int4")
    refuses("Unknown format", format="gguf")
    refuses("holds only blockwise", format="fp8", recipe="rowwise")
    refuses("puts no layer in FP8", format="float", recipe="rowwise")
    refuses("is written as a file", format="comfyui")
    refuses("cannot load format='diffusers'", format="diffusers")
    refuses("matches no module", skip="q_proj")
    refuses("is for a name on the Hub", revision="main")
    refuses("is a file", target=source / "config.json")
    (tmp_path / "link").symlink_to(source)
    refuses("holds the source", target=tmp_path / "link")
    refuses("holds the source", source / "model.safetensors", source)
    refuses("holds the source", source / "model.safetensors", source / "model.safetensors")
    with mock.patch.object(shutil, "disk_usage", return_value=mock.Mock(free=50_000)):
        refuses(r"needs 0\.000\d+ GB of space")
    (source / "generation_config.json").write_text('{"do_sam')
    refuses("generation_config.json is truncated")
    (source / "generation_config.json").unlink()
    edit_config(source, intermediate_size=96)
    refuses("its config says")
    edit_config(source, intermediate_size=160, architectures=["UnheardOfModel"])
    refuses("cannot build the model")
    edit_config(source, architectures=None)
    refuses("names no class")
    edit_config(source, architectures=["LlamaForCausalLM"])
    (source / "adapter_config.json").write_text("{}")
    refuses("holds an adapter")
    (source / "adapter_config.json").unlink()
    edit(source, lambda tensors: {key: each for key, each in tensors.items() if UP not in key})
    refuses(f"lacks {UP}")
    edit_config(source, quantization_config={"quant_method": "gptq"})
    refuses("quantized by gptq")
    (source / "config.json").unlink()
    refuses("has no config.json")


def test_a_weight_with_nan_stops_it_and_nothing_loads(tmp_path):
    source = saved(llama(), tmp_path / "source")
    edit(source, lambda tensors: tensors | {f"{UP}.weight": torch.full((160, 64), torch.nan)})
    with pytest.raises(fp8bridge.Error, match=f"{UP}.weight in .* holds NaN"):
        fp8bridge.convert(source, tmp_path / "target")
    assert not list((tmp_path / "target").glob("[!.]*"))


@pytest.mark.sweep
def test_the_command(tiny_model, tmp_path):
    command = [sys.executable, "-m", "fp8bridge", "convert", str(tiny_model), str(tmp_path / "fp8")]
    done = subprocess.run([*command, "--skip", "*.o_proj", "*.down_proj"], capture_output=True, text=True)
    assert "with 10 layers in FP8" in done.stdout and "matched skip=" in done.stdout, done.stderr
    assert (tmp_path / "fp8" / "tokenizer.json").exists()
    refused = subprocess.run(
        [*command[:4], str(tmp_path / "none"), "out"], capture_output=True, text=True, cwd=tmp_path
    )
    assert refused.returncode == 1 and "does not exist" in refused.stderr and "Traceback" not in refused.stderr
