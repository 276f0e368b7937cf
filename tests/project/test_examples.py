"""Every example, run as a script on ranks that have done the slow imports already."""

import contextlib
import io
import re
import runpy
import sys
from unittest import mock

import accelerated
import pytest
import te_stand_in
import torch
import torch.distributed as dist
from support import ROOT

import fp8bridge

pytestmark = pytest.mark.expects_warning("of the weights are in FP8")

EXAMPLES = ROOT / "examples"
QUICKLY = ("--steps", 8, "--lr", 0.01, "--length", 32)


def runs(name, *arguments, shows="", falls_by):
    with (
        mock.patch.object(sys, "argv", [name, *map(str, arguments)]),
        mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]),
        mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),  # it is open
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    if dist.get_rank() == 0:
        losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output.getvalue())]
        assert losses[-1] < losses[0] - falls_by and shows in output.getvalue(), output.getvalue()


def fine_tunes(model, folder, steps):
    folders = [part for name in ("checkpoint", "export", "output") for part in (f"--{name}", folder / name)]
    shows = "Resumed after step 4" if steps > 4 else "Shard(dim=0) over 2"
    runs("finetune_fsdp.py", model, *QUICKLY, "--steps", steps, *folders, shows=shows, falls_by=0.1)


@pytest.mark.sweep
def test_fine_tuning_resumes_on_more_ranks_and_exports(two, four, tiny_model, tmp_path):
    from transformers import AutoModelForCausalLM

    two.run(fine_tunes, tiny_model, tmp_path, 4)
    four.run(fine_tunes, tiny_model, tmp_path, 8)
    before, after = (AutoModelForCausalLM.from_pretrained(folder) for folder in (tiny_model, tmp_path / "output"))
    assert not any(torch.equal(*pair) for pair in zip(before.parameters(), after.parameters(), strict=True))
    assert "float-quantized" in (tmp_path / "export" / "config.json").read_text()


def on_two_dimensions(model):
    runs("train_2d.py", model, *QUICKLY, "--tp", 2, shows="over 2, Shard(dim=1) over 2; gathered as fp8", falls_by=1)


@pytest.mark.sweep
def test_training_on_two_dimensions(four, tiny_model):
    four.run(on_two_dimensions, tiny_model)


def with_experts(model):
    runs("moe.py", model, *QUICKLY, shows="grouped", falls_by=1)


@pytest.mark.sweep
def test_a_mixture_of_experts(two, tiny_model):
    two.run(with_experts, tiny_model)


def with_lora(model, folder):
    runs("lora_fsdp.py", model, *QUICKLY, "--output", folder, falls_by=0.05)


def test_lora_saves_an_adapter(two, tiny_model, tmp_path):
    from safetensors.torch import load_file

    two.run(with_lora, tiny_model, tmp_path)
    trained = [
        each.any() for name, each in load_file(tmp_path / "adapter_model.safetensors").items() if "lora_B" in name
    ]
    assert len(trained) == 14 and all(trained)


def from_an_fp8_folder(folder):
    runs("finetune_fp8_checkpoint.py", folder / "fp8", *QUICKLY, "--output", folder, shows="Exported", falls_by=0.05)


@pytest.mark.sweep
def test_an_fp8_checkpoint_is_fine_tuned_and_exported(two, tiny_model, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    fp8bridge.export(fp8bridge.prepare(model, mode="inference", recipe="tensorwise"), tmp_path / "fp8")
    two.run(from_an_fp8_folder, tmp_path)
    text = (EXAMPLES / "sample.txt").read_text(encoding="utf-8")
    ids = AutoTokenizer.from_pretrained(tmp_path / "export")(text, return_tensors="pt").input_ids[:, :256]
    before, after = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name)(ids, labels=ids).loss for name in ("fp8", "export")
    )
    assert after < before - 0.05


def diffusion():
    accelerated.reset(pose_as_gpus=False)
    runs("qat_diffusion.py", "--steps", 6, shows="calibrated scales", falls_by=0.05)
    accelerated.reset(pose_as_gpus=False)
    runs("sparse_fsdp.py", "--steps", 8, shows="50% sparse", falls_by=0.1)


@pytest.mark.sweep
def test_the_diffusion_examples(two):
    two.run(diffusion)


def with_transformer_engine(model):
    accelerated.reset(pose_as_gpus=True)
    runs("te_accelerate_tp.py", model, "--steps", 6, "--lr", 0.01, falls_by=0.5)
    assert te_stand_in.CALLS["generic_gemm"] == 6 * 3 * 15


@pytest.mark.sweep
def test_transformer_engine_under_accelerate(te_four, tiny_model):
    te_four.run(with_transformer_engine, tiny_model)


@pytest.mark.parametrize("options", [[], ["--offload"]], ids=["whole", "offloaded"])
def test_a_diffusion_pipeline(tmp_path, options, capsys):
    import diffusers
    import numpy
    from PIL import Image

    torch.manual_seed(0)
    blocks = {
        "down_block_types": ("AttnDownBlock2D",),
        "up_block_types": ("AttnUpBlock2D",),
        "block_out_channels": (32,),
    }
    pipeline = diffusers.DDIMPipeline(diffusers.UNet2DModel(8, layers_per_block=1, **blocks), diffusers.DDIMScheduler())
    pipeline.save_pretrained(tmp_path)
    with mock.patch.object(
        sys, "argv", ["", str(tmp_path), "--steps", "2", "--output", str(tmp_path / "out.png"), *options]
    ):
        runpy.run_path(str(EXAMPLES / "diffusion_inference.py"), run_name="__main__")
    fp8bridge.prepare(pipeline.unet.eval(), mode="inference")
    want = pipeline(num_inference_steps=2, generator=torch.Generator().manual_seed(0)).images[0]
    assert numpy.array_equal(Image.open(tmp_path / "out.png"), want) and "layers in FP8" in capsys.readouterr().out
