"""`convert(adapter=...)`, against PEFT's own merge of the float model."""

import json
from unittest import mock

import pytest
import torch
from expert_checks import moe
from peft import IA3Config, LoraConfig, get_peft_model
from published_files import logits, pretrained, written
from ranks import values
from support import FP8_OUTPUT, error, llama, tokens
from tuning import STACKS, kept

import fp8bridge
from fp8bridge.converter import job, shards

pytestmark = pytest.mark.expects_warning("has no tokenizer")
LINEAR = {"target_modules": "all-linear"}
ADAPTERS = {
    "lora": (llama, LINEAR | {"use_rslora": True, "rank_pattern": {"q_proj": 2}}),
    "dora": (llama, LINEAR | {"use_dora": True}),
    "biases": (lambda: llama(attention_bias=True), {"target_modules": ["q_proj"], "lora_bias": True, "bias": "all"}),
    "tied head": (lambda: llama(tie_word_embeddings=True), {"target_modules": ["embed_tokens", "o_proj"]}),
    "saved head": (llama, {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "norm"]}),
    "experts": (moe, {"target_modules": ["q_proj"], "target_parameters": STACKS}),
}


def tuned(model, folder, size=0.05, **options):
    torch.manual_seed(1)
    model = get_peft_model(model, LoraConfig(r=4, **options)).eval()
    for each in (each for each in model.parameters() if each.requires_grad):
        each.data += torch.randn_like(each) * size
    model.save_pretrained(folder)
    return model


def flat(model):
    return torch.cat([values(each).detach().float().flatten() for each in model.parameters()])


def stored(folder):
    return pretrained(folder, quantization_config=fp8bridge.Fp8Config(), dtype=torch.float32)


@pytest.mark.parametrize("name", ADAPTERS)
def test_the_result_is_the_tuned_model(tmp_path, name):
    build, options = ADAPTERS[name]
    (base := build()).save_pretrained(tmp_path / "base")
    before, want = logits(base), logits(tuned(base, tmp_path / "adapter", **options))
    for format in ("float", None):
        fp8bridge.convert(tmp_path / "base", tmp_path / str(format), format=format, adapter=tmp_path / "adapter")
    assert error(logits(pretrained(tmp_path / "float")), want) < 1e-5
    assert error(logits(stored(tmp_path / "None")), want) < min(2 * FP8_OUTPUT, error(before, want))


@pytest.mark.parametrize("build", [llama, moe])
@pytest.mark.parametrize("is_fp8", [False, True])
def test_a_tuning_finer_than_bfloat16_is_kept(tmp_path, build, is_fp8):
    wide = {"hidden_size": 256, "intermediate_size": 256} | ({"moe_intermediate_size": 256} if build is moe else {})
    build(**wide).bfloat16().save_pretrained(tmp_path / "floats")
    fp8bridge.convert(tmp_path / "floats", tmp_path / "fp8")
    options = {"target_modules": [], "target_parameters": STACKS} if build is moe else LINEAR
    model = tuned(build(**wide), tmp_path / "adapter", 1e-3 if build is llama else 5e-3, **options)
    update = flat(model.merge_and_unload()) - flat(build(**wide))
    fp8bridge.convert(tmp_path / ("fp8" if is_fp8 else "floats"), tmp_path / "out", adapter=tmp_path / "adapter")
    before, after = flat(stored(tmp_path / "fp8")), flat(stored(tmp_path / "out"))
    assert update.norm() < 0.01 * before.norm() and 0.95 < kept(before, after, update) < 1.05


def test_an_fp32_adapter_is_not_rounded_to_the_bases_dtype(tmp_path):
    llama().bfloat16().save_pretrained(tmp_path / "base")
    want = tuned(llama().bfloat16().float(), tmp_path / "adapter", 1e-4, **LINEAR, use_dora=True).merge_and_unload()
    fp8bridge.convert(tmp_path / "base", tmp_path / "out", adapter=tmp_path / "adapter")
    got, key = written(tmp_path / "out")[0], "model.layers.0.mlp.up_proj.weight"
    assert error(got[f"{key}_scale"][:, 0] * 448, want.get_parameter(key).abs().amax(1)) < 1e-6


def test_static_scales_end_with_the_adapter(tmp_path):
    model = fp8bridge.prepare(llama(), mode="inference", recipe="tensorwise", calibration=[tokens(2, 8)])
    fp8bridge.export(model, tmp_path / "base", kv_cache=[tokens(2, 8)])
    tuned(llama(), tmp_path / "adapter", **LINEAR)
    with pytest.warns(fp8bridge.Fp8Warning, match="do not hold with the adapter"):
        fp8bridge.convert(tmp_path / "base", tmp_path / "out", adapter=tmp_path / "adapter")
    tensors, config = written(tmp_path / "out")
    assert not [key for key in tensors if key.endswith(("input_scale", "k_scale"))]
    assert config["quantization_config"]["kv_cache_scheme"] is None


def test_a_rerun_with_another_adapter_keeps_no_shard_of_the_first(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    tuned(llama(), tmp_path / "adapter", **LINEAR)
    run = job.ConvertJob.run

    def stopping(self, step):
        if step is self.steps[-1]:
            raise KeyboardInterrupt
        return run(self, step)

    options = {"format": "float", "adapter": tmp_path / "adapter"}
    with mock.patch.object(shards, "SHARD_BYTES", 2**14):
        with mock.patch.object(job.ConvertJob, "run", stopping), pytest.raises(KeyboardInterrupt):
            fp8bridge.convert(tmp_path / "base", tmp_path / "out", **options)
        want = logits(tuned(llama(), tmp_path / "adapter", 0.1, **LINEAR))
        fp8bridge.convert(tmp_path / "base", tmp_path / "out", **options)
    assert error(logits(pretrained(tmp_path / "out")), want) < 1e-5


def test_what_cannot_be_added_is_refused(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    tuned(llama(num_hidden_layers=3), tmp_path / "deeper", **LINEAR)
    tuned(llama(num_hidden_layers=1), tmp_path / "shallower", target_modules=["q_proj"])
    tuned(llama(hidden_size=32), tmp_path / "narrower", **LINEAR)
    tuned(llama(), tmp_path / "diverged", torch.nan, **LINEAR)
    tuned(llama(), tmp_path / "pissa", **LINEAR)
    config = tmp_path / "pissa" / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"init_lora_weights": "pissa"}))
    get_peft_model(llama(), IA3Config()).save_pretrained(tmp_path / "ia3")
    causes = {"deeper": "differ in", "shallower": "differ in", "narrower": "size mismatch", "diverged": "NaN or inf"}
    for name, cause in (causes | {"pissa": "changes its base", "ia3": "no LoRA", "absent": "no PEFT adapter"}).items():
        with pytest.raises(fp8bridge.Error, match=cause):
            fp8bridge.convert(tmp_path / "base", tmp_path / "out", adapter=tmp_path / name)
        assert not list((tmp_path / "out").glob("*.safetensors"))
