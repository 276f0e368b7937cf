"""`load` on published files: the forms that they come in, and the memory that reading them takes."""

import ctypes
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from expert_checks import moe
from published_files import FLOAT_LAYER, build, edit_config, logits, on_meta, pretrained, quark, write
from ranks import CONTEXT, mesh, values
from safetensors.torch import load_file, save_file
from support import error, llama, tokens

import fp8bridge
from fp8bridge import Fp8Warning


def loaded(model, path, **options):
    fp8bridge.load(fp8bridge.prepare(model.eval(), mode="inference", **options), path)
    return model


def test_variants_pickles_indexes_and_files(tmp_path):
    want = logits(fp8bridge.prepare(llama(), mode="inference"))
    llama().save_pretrained(tmp_path / "variant", variant="fp16", max_shard_size="50KB")
    llama().save_pretrained(tmp_path / "single")
    (tmp_path / "pickle").mkdir()
    torch.save(llama().state_dict(), tmp_path / "pickle" / "pytorch_model.bin")
    (tmp_path / "single" / "._model.safetensors").write_bytes(b"from macOS")
    config = tmp_path / "single" / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    for path in (
        "variant",
        "variant/model.safetensors.index.fp16.json",
        "pickle",
        "single",
        "single/model.safetensors",
    ):
        assert torch.equal(logits(loaded(llama(1), tmp_path / path)), want), path

    llama().save_pretrained(tmp_path / "variant", variant="bf16")
    with pytest.raises(fp8bridge.Error, match="Pass the file that you want"):
        loaded(llama(), tmp_path / "variant")
    torch.save(llama(), tmp_path / "pickle" / "pytorch_model.bin")
    with pytest.raises(fp8bridge.Error, match="could run code"):
        loaded(llama(), tmp_path / "pickle")


def test_a_mistyped_path_is_not_looked_up_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", pytest.fail)
    (tmp_path / "run").mkdir()
    for path in ("run/lates", "./other/latest"):
        with pytest.raises(fp8bridge.Error, match="does not exist"):
            loaded(llama(), path)


@pytest.mark.parametrize("cls", ["BertModel", "BertForMaskedLM"])
@pytest.mark.expects_warning("of the weights are in FP8")
def test_unused_heads_and_another_prefix(tmp_path, cls):
    config = transformers.BertConfig(
        hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=4, vocab_size=128
    )
    transformers.BertForPreTraining(config).save_pretrained(tmp_path)
    with pytest.warns(Fp8Warning, match="no use for .*(cls|pooler)"):
        model = loaded(getattr(transformers, cls)(config), tmp_path)
    want = fp8bridge.prepare(getattr(transformers, cls).from_pretrained(tmp_path), mode="inference")
    assert torch.equal(model(tokens(2, 5))[0], want(tokens(2, 5))[0])


@pytest.mark.parametrize("other", [{"num_hidden_layers": 3}, {"attention_bias": True}])
def test_more_layers_or_a_bias_are_no_head(tmp_path, other):
    llama(**other).save_pretrained(tmp_path)
    with pytest.raises(fp8bridge.Error, match="another model's: it also has"):
        loaded(llama(), tmp_path)


def refuses_to_untie(folder):
    with pytest.raises(fp8bridge.Error, match="tie_word_embeddings=False"):
        loaded(llama(), folder, mesh=mesh())


@pytest.mark.parametrize("include", [None, "lm_head"])
def test_a_config_that_says_tied_over_two_matrices(tmp_path, two, include):
    trained = llama(tie_word_embeddings=False)
    trained.save_pretrained(tmp_path)
    with pytest.warns(Fp8Warning, match="no longer tied"):
        model = loaded(llama(1), tmp_path, include=include)
    want = fp8bridge.prepare(trained, mode="inference", include=include and [include, "*embed_tokens"])
    model.tie_weights()
    assert torch.equal(logits(model), logits(want))
    two.run(refuses_to_untie, tmp_path)


def reloaded(root, sizes):
    """The model has run, and has held other blocks, before each load."""
    model = fp8bridge.prepare(build("qwen3_moe", 384), mesh=mesh(**sizes), mode="inference")
    for name in ("hub-block", "hub-static"):
        logits(model)
        fp8bridge.load(model, root / name / "fp8")
        twin = pretrained(root / name / "twin")
        assert error(logits(model), logits(twin)) < 1e-4 and FLOAT_LAYER in fp8bridge.report(model).skipped
        assert all(torch.equal(values(each), twin.state_dict()[key]) for key, each in model.state_dict().items())


@pytest.mark.parametrize(
    "sizes",
    [{"tp": 2}, {"ep": 2}, {"dp_shard": 2}, pytest.param({"dp_shard": 2, "tp": 2}, marks=pytest.mark.sweep)],
    ids=str,
)
def test_fp8_files_on_every_mesh(tmp_path, request, sizes):
    for name in ("hub-block", "hub-static"):
        write(build("qwen3_moe", 384), name, tmp_path / name)
    request.getfixturevalue("two" if len(sizes) == 1 else "four").run(reloaded, tmp_path, sizes)


@pytest.mark.parametrize("mode", [None, "train"])
def test_a_float_model_gets_an_fp8_files_values(tmp_path, mode):
    folder = write(build("mixtral", 192), "compressed-block", tmp_path)
    model, twin = on_meta(tmp_path / "twin"), pretrained(tmp_path / "twin")
    fp8bridge.load(fp8bridge.prepare(model) if mode else model, folder)
    assert all(map(torch.equal, model.parameters(), twin.parameters()))


def test_scales_that_are_exponents(tmp_path):
    folder = write(build("llama", 192), "hub-block", tmp_path)
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    results, key = [], "model.layers.0.mlp.up_proj.weight"
    for form in (torch.exp2, lambda n: (n + 127).byte(), lambda n: n.exp2().to(torch.float8_e8m0fnu)):
        scales = {key: form(each.log2().ceil()) for key, each in tensors.items() if key.endswith("_scale_inv")}
        renamed = {key.replace("weight_scale_inv", "scale"): each for key, each in (tensors | scales).items()}
        save_file(renamed, folder / "model.safetensors")
        results.append(logits(model := loaded(build("llama", 192), folder)))
        corner = tensors[key][:128, :128].float() * tensors[f"{key}_scale_inv"][0, 0].log2().ceil().exp2()
        assert torch.equal(values(model.get_parameter(key))[:128, :128], corner)
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def anonymous_bytes():
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024


def peak_of_loading(way, small, large):
    def load(folder):
        if way == "from_pretrained":
            return pretrained(folder, quantization_config=fp8bridge.Fp8Config())
        fp8bridge.load(model := fp8bridge.prepare(on_meta(folder), mode="inference"), folder)
        return model

    def watch():
        while not done.wait(0.0005):
            seen.append(anonymous_bytes())

    # What glibc keeps of freed blocks varies from run to run, so it is told to give them back.
    mmap_threshold = -3
    assert ctypes.CDLL(None).mallopt(mmap_threshold, 2**20)
    load(small)
    done, seen = threading.Event(), [anonymous_bytes()]
    threading.Thread(target=watch, daemon=True).start()  # or a load that fails would hang the test
    _model = load(large)  # held for the last sample
    done.set()
    return max(*seen, anonymous_bytes()) - seen[0]


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("is_fp8", [False, True])
def test_loading_holds_the_fp8_model_and_two_float_parameters(tmp_path, is_fp8):
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 1024, "num_experts": 8, "num_hidden_layers": 4}
    for name, model in (("small", moe()), ("large", moe(**sizes).bfloat16())):
        (fp8bridge.prepare(model, mode="inference") if is_fp8 else model).save_pretrained(tmp_path / name)
    fp8bridge.prepare(model, mode="inference")
    stored = sum(each.bytes for each in fp8bridge.report(model).layers) + sum(
        p.nbytes for p in model.parameters() if p.requires_grad
    )
    largest = 2 * max(each.numel() for each in model.parameters())
    for way in ("from_pretrained", "load"):
        with ProcessPoolExecutor(1, CONTEXT) as fresh:
            peak = fresh.submit(peak_of_loading, way, tmp_path / "small", tmp_path / "large").result()
        print(f"{way}: the FP8 model and {(peak - stored) / largest:.2f} float parameters")
        assert 0.9 * stored < peak <= stored + 2 * largest


@pytest.mark.expects_warning("has no tokenizer")
def test_load_stores_a_head_that_the_file_has_in_fp8_unless_it_is_skipped(tmp_path):
    source = fp8bridge.prepare(llama(tie_word_embeddings=False), mode="inference", include="lm_head").eval()
    fp8bridge.export(source, tmp_path)
    for skip in (None, "lm_head"):
        model = fp8bridge.prepare(llama(1, tie_word_embeddings=False), mode="inference", skip=skip).eval()
        fp8bridge.load(model, tmp_path)
        assert ("lm_head" in fp8bridge.report(model).converted) == (skip is None)
        assert error(logits(model), logits(source)) < 1e-6


@pytest.mark.parametrize(
    ("changes", "cause"),
    [(quark(dtype="fp4"), "quantized to fp4"), (quark() | {"algo_config": [{"name": "rotation"}]}, "rotated weights")],
)
def test_what_quark_writes_beside_plain_fp8_is_refused(tmp_path, changes, cause):
    write(build("llama", 128), "quark", tmp_path)
    edit_config(tmp_path / "fp8", quantization_config=changes)
    with pytest.raises(fp8bridge.Error, match=cause):
        fp8bridge.load(build("llama", 128), tmp_path / "fp8")
