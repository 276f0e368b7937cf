"""Every Python snippet in the manual runs, and every link resolves. Small local models stand in for the Hub's."""

import contextlib
import copy
import functools
import io
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from expert_checks import moe
from published_files import pretrained, written
from ranks import mesh, values
from support import ROOT, flux, llama, unet

import fp8bridge

pytestmark = pytest.mark.expects_warning("of the weights are in FP8")

PAGES = {str(path.relative_to(ROOT)): path.read_text(encoding="utf-8") for path in ROOT.glob("docs/**/*.md")}
PAGES["README.md"] = (ROOT / "README.md").read_text(encoding="utf-8")
PAGES |= {
    name: (ROOT / name).read_text(encoding="utf-8")
    for name in ("CHANGELOG.md", "CONTRIBUTING.md", "benchmarks/README.md")
}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def snippets(page):
    return [code for language, code in FENCED.findall(PAGES[page]) if language == "python"]


def output_of(code, folder, names):
    """Runs it in a folder, with `names["name"]` in the place of any model's name on the Hub."""
    before = Path.cwd()
    code = re.sub(r'"[\w-]+/[A-Z][\w.-]+"', lambda _: repr(str(names["name"])), code)
    os.chdir(folder)
    try:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(code, names)
    finally:
        os.chdir(before)
    return output.getvalue()


def guide(name, model, folder):
    return output_of("\n".join(snippets(f"docs/guides/{name}.md")), folder, {"name": model})


def losses(output):
    return [float(each) for each in re.findall(r"loss ([\d.]+)", output)]


def with_tokenizer(tiny_model, folder):
    transformers.AutoTokenizer.from_pretrained(tiny_model).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def fp8_model(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp8")
    fp8bridge.export(fp8bridge.prepare(pretrained(tiny_model), mode="inference", recipe="rowwise"), folder)
    return folder


@pytest.fixture(scope="module")
def moe_model(tiny_model, tmp_path_factory):
    folder = with_tokenizer(tiny_model, tmp_path_factory.mktemp("moe"))
    moe(vocab_size=pretrained(tiny_model).config.vocab_size).save_pretrained(folder)
    return folder


@pytest.mark.sweep
def test_a_script_fails_without_the_import_and_runs_with_it():
    (code,) = snippets("docs/guides/fix-a-script.md")
    with_it, without = (
        subprocess.run([sys.executable, "-c", each], capture_output=True, text=True)
        for each in (code, code.partition("\n")[2])
    )
    assert re.search(r"gradient norm 0\.0\d*[1-9]\d*, largest weight 0\.12", with_it.stdout), with_it.stderr
    assert "attempting to run unimplemented operator/function" in without.stderr


def trains(model, folder):
    staying_open = mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT)
    with staying_open, torch.compiler.set_stance("force_eager"):  # torchao would compile its optimizer
        output = guide("train-on-many-gpus", model, folder)
    assert fp8bridge.report(pretrained(folder / "served", quantization_config=fp8bridge.Fp8Config())).converted
    assert dist.get_rank() or (losses(output)[-1] < losses(output)[0] and "gathered as fp8" in output), output


@pytest.mark.sweep
def test_training_on_many_ranks_and_resuming_on_one(two, tiny_model, tmp_path):
    two.run(trains, tiny_model, tmp_path)
    model = fp8bridge.prepare(pretrained(tiny_model), recipe="rowwise")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    assert fp8bridge.load(model, tmp_path / "checkpoint", optimizer=optimizer)["step"] == 2


def test_lora_on_an_fp8_checkpoint(tiny_model, tmp_path):
    model = fp8bridge.prepare(pretrained(tiny_model), mode="inference", recipe="tensorwise")
    fp8bridge.export(model, tmp_path / "fp8")
    first, *_, trained, merged = losses(guide("lora-on-an-fp8-checkpoint", tmp_path / "fp8", tmp_path))
    assert trained < first - 0.05 and first - merged > 0.8 * (first - trained)


@pytest.mark.sweep
def test_a_diffusion_model(tiny_model, tmp_path):
    import diffusers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model, model_max_length=77)
    clip = transformers.CLIPTextConfig(
        vocab_size=len(tokenizer), hidden_size=32, intermediate_size=32, num_hidden_layers=1
    )
    t5 = transformers.T5Config(vocab_size=len(tokenizer), d_model=32, d_ff=32, num_layers=1)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = diffusers.AutoencoderKL(**blocks, block_out_channels=[4] * 4, norm_num_groups=1, shift_factor=0.0)
    encoders = (transformers.CLIPTextModel(clip), tokenizer, transformers.T5EncoderModel(t5), tokenizer)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    diffusers.FluxPipeline(scheduler, vae, *encoders, flux()).save_pretrained(tmp_path / "flux")
    assert "layers in FP8" in guide("diffusion-in-less-memory", tmp_path / "flux", tmp_path)
    loaded = diffusers.FluxTransformer2DModel.from_pretrained(tmp_path / "denoiser-fp8")
    assert fp8bridge.report(loaded).share > 0.9 and (tmp_path / "bridge.png").stat().st_size


def test_a_mixture_of_experts(moe_model, tmp_path):
    output = guide("mixture-of-experts", moe_model, tmp_path)
    assert "grouped" in output and re.search(r"A mixture of experts is.+", output)


def test_an_export(tiny_model, tmp_path):
    before, after = losses(guide("export-and-serve", tiny_model, tmp_path))
    assert after == pytest.approx(before, abs=0.02) and (tmp_path / "served" / "tokenizer.json").exists()


def test_sending_weights_to_an_engine(tiny_model, tmp_path):
    output = guide("reinforcement-learning", tiny_model, tmp_path)
    assert "up_proj.weight torch.float8_e4m3fn" in output and (tmp_path / "policy" / "config.json").exists()


def test_finding_the_layers_that_fp8_hurts(tiny_model, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.BertConfig(vocab_size=pretrained(tiny_model).config.vocab_size, **sizes)
    transformers.BertModel(config).save_pretrained(with_tokenizer(tiny_model, tmp_path / "encoder"))
    code = "\n".join(snippets("docs/guides/find-layers-that-fp8-hurts.md"))
    output = output_of(re.sub('"sentence-transformers/.*"', '"encoder"', code), tmp_path, {"name": tiny_model})
    before, after = map(float, re.search(r"KL (\S+) before, and KL (\S+) with", output).groups())
    assert after < 0.65 * before and "of 14 layers are slower" in output and "For a fifth less: skip=['" in output
    assert (tmp_path / "layers.png").stat().st_size


def test_converting_and_calibrating(tiny_model, tmp_path):
    output = guide("convert-a-checkpoint", tiny_model, tmp_path)
    assert "with 13 layers in FP8" in output and "calibrated scales" in output
    assert {"k_scale", "input_scale"} < {key.rpartition(".")[2] for key in written(tmp_path / "smol-static")[0]}


def test_the_readme(fp8_model, tmp_path):
    for code in snippets("README.md"):
        output = output_of(code, tmp_path, {"name": fp8_model})
        assert "print" not in code or "14 layers in FP8" in output


def names_for(code, folder, name):
    """What a fragment on a reference page takes for granted."""
    import datasets
    import diffusers
    import peft
    import trl

    model = pretrained(name, quantization_config=fp8bridge.Fp8Config()) if 'save_pretrained("saved' in code else None
    model = model or (moe() if '"ep"' in code else llama())
    names = {"torch": torch, "copy": copy, "fp8bridge": fp8bridge, "name": str(name), "model": model, "step": 3}
    names |= {"AutoModelForCausalLM": transformers.AutoModelForCausalLM, "AutoConfig": transformers.AutoConfig}
    names |= {"get_peft_model": peft.get_peft_model, "LoraConfig": peft.LoraConfig, "engine": mock.Mock()}
    names |= {"build_model": llama, "llm": llama(), "unet": unet(), "train_some_more": lambda: None}
    if "run/latest" in code:
        names["optimizer"] = torch.optim.AdamW(fp8bridge.prepare(model).parameters())
        fp8bridge.save(model, folder / "run" / "latest")
    if "mesh=mesh" in code:
        names |= {"mesh": mesh(), "init_device_mesh": lambda *args, **kwargs: mesh(dp_shard=1, ep=2)}
    if "from_single_file" in code:
        fp8bridge.prepare(flux(), mode="inference").save_pretrained(folder)
        (folder / "diffusion_pytorch_model.safetensors").rename(folder / "flux-fp8.safetensors")
        flux().save_config(folder)
        load = functools.partial(diffusers.FluxTransformer2DModel.from_single_file, config=str(folder))
        names["FluxTransformer2DModel"] = mock.Mock(from_single_file=load)
    if "DPO" in code:
        rows = datasets.Dataset.from_list([{"prompt": "Eight", "chosen": " arches", "rejected": " rivers"}])
        config = functools.partial(trl.DPOConfig, use_cpu=True, bf16=False, report_to=[])
        names |= {"DPOTrainer": trl.DPOTrainer, "DPOConfig": config, "output_dir": str(folder), "rows": rows}
        names["model"] = fp8bridge.prepare(pretrained(name))
    return names


def fragment_runs(code, folder, name):
    output_of(code, folder, names := names_for(code, folder, name))
    in_fp8 = [each for each in names.values() if isinstance(each, torch.nn.Module) and fp8bridge.report(each).converted]
    assert in_fp8 and all(values(weight).isfinite().all() for each in in_fp8 for weight in each.parameters())


FRAGMENTS = {
    f"{Path(page).stem}-{index}": code
    for page in sorted(PAGES)
    if re.fullmatch(r"docs/\w+\.md", page)
    for index, code in enumerate(snippets(page))
    if code != "import fp8bridge.auto\n"  # the first guide runs that
}


@pytest.mark.parametrize("which", FRAGMENTS)
@pytest.mark.sweep
@pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
def test_a_fragment_on_a_reference_page(which, request, fp8_model, moe_model, tiny_model, tmp_path):
    code = FRAGMENTS[which]
    name = moe_model if which.startswith("experts") else tiny_model if "DPO" in code else fp8_model
    if "mesh=mesh" in code:
        request.getfixturevalue("two").run(fragment_runs, code, tmp_path, name)
    else:
        fragment_runs(code, tmp_path, name)


def test_every_guide_is_run():
    source = "".join(
        Path(each).read_text(encoding="utf-8") for each in (__file__, ROOT / "tests/launchers/test_guide.py")
    )
    assert all(Path(page).stem in source and snippets(page) for page in PAGES if page.startswith("docs/guides/"))


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCED.sub("", PAGES[page]))
    for file, anchor in targets:
        path = ((ROOT / page).parent / file).resolve() if file else ROOT / page
        assert path.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", FENCED.sub("", path.read_text(encoding="utf-8")), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}, anchor
    assert page == "README.md" or f"({page})" in PAGES["README.md"], "the README links to every page"
