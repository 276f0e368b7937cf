"""Exports follow the rules of each program that reads them."""

import pytest
import torch
import transformers
from expert_checks import moe, twin_of
from published_files import E4M3, written
from support import error, llama, tokens
from torch import nn

import fp8bridge
from fp8bridge import Fp8Warning

pytestmark = pytest.mark.expects_warning("has no tokenizer")
WIDE = {"hidden_size": 128, "intermediate_size": 128, "num_key_value_heads": 4, "head_dim": 32}


def stored(model, recipe, **options):
    return fp8bridge.prepare(model.bfloat16(), mode="inference", recipe=recipe, **options)


@pytest.mark.parametrize(
    ("build", "recipe", "method"),
    [
        (lambda: llama(**WIDE), "blockwise", "compressed-tensors"),
        (lambda: llama(**WIDE), "mxfp8", "compressed-tensors"),
        (lambda: moe(**WIDE, moe_intermediate_size=128), "blockwise", "fp8"),
        (lambda: moe(**WIDE, moe_intermediate_size=128), "rowwise", "compressed-tensors"),
    ],
)
def test_the_default_format_keeps_all_in_fp8(tmp_path, build, recipe, method):
    fp8bridge.export(stored(build(), recipe), tmp_path)
    tensors, config = written(tmp_path)
    assert config["quantization_config"]["quant_method"] == method
    assert all(each.dtype == E4M3 for key, each in tensors.items() if key.endswith("_proj.weight"))


def test_blocks_beside_float_inputs_are_written_as_fp8(tmp_path):
    fp8bridge.export(stored(llama(**WIDE), "blockwise"), tmp_path / "source")
    fp8bridge.load(model := stored(llama(**WIDE), "weight_only"), tmp_path / "source")
    fp8bridge.export(model, tmp_path / "out")
    assert written(tmp_path / "out")[1]["quantization_config"]["quant_method"] == "fp8"
    with pytest.warns(Fp8Warning, match="SGLang cannot load block scales beside float inputs"):
        fp8bridge.export(model, tmp_path / "named", "compressed-tensors")


def test_an_export_with_no_fp8_left_is_refused(tmp_path):
    with pytest.raises(fp8bridge.Error, match=r"this has none.*128 does not divide"):
        fp8bridge.export(stored(llama(), "blockwise"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_layer_that_an_engine_builds_in_float_is_float():
    sizes = {"num_experts": 4, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    model = stored(moe("qwen2_moe", **sizes), "rowwise", include="*.shared_expert_gate")
    with pytest.warns(Fp8Warning, match="shared_expert_gate will be float.*builds it only in float"):
        found = dict(fp8bridge.export_tensors(model))
    gate = model.model.layers[0].mlp.shared_expert_gate.weight
    assert torch.equal(found["model.layers.0.mlp.shared_expert_gate.weight"], gate.dequantize())


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.inner = nn.Parameter(torch.ones(4, 4)), nn.Linear(128, 128)


@pytest.mark.parametrize(("format", "floats"), [("fp8", {"out_proj", "b.proj"}), ("compressed-tensors", {"b.proj"})])
def test_no_engine_finds_an_fp8_layer_in_the_list_of_float_ones(tmp_path, format, floats):
    layers = {name: nn.Linear(128, 128) for name in ("proj", "out_proj", "other")}
    model = nn.ModuleDict(layers | {"mixer": Mixer(), "b": nn.ModuleDict({"proj": nn.Linear(128, 128)})})
    stored(model, "blockwise", skip=lambda name, _: name == "proj")
    with pytest.warns(Fp8Warning, match="cannot tell its name from that of a float layer"):
        fp8bridge.export(model, tmp_path, format)
    tensors, config = written(tmp_path)
    listed = set(config["quantization_config"]["ignored_layers" if format == "fp8" else "ignore"])
    assert {key[:-7] for key, each in tensors.items() if key.endswith(".weight") and each.dtype != E4M3} == {
        "proj",
        *floats,
    }
    assert listed - {"mixer"} == {"proj", *floats} and ("mixer" in listed) == (format != "fp8")


@pytest.mark.parametrize("way", ["export", "save_pretrained"])
def test_a_model_whose_parts_run_first_loads_ready_for_that(tmp_path, way):
    def t5():
        torch.manual_seed(0)
        sizes = {"vocab_size": 128, "d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 1, "num_heads": 4}
        return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0)).eval()

    model = fp8bridge.prepare(t5(), mode="inference")
    model.save_pretrained(tmp_path) if way == "save_pretrained" else fp8bridge.export(model, tmp_path)
    loaded, twin = type(model).from_pretrained(tmp_path), twin_of(model, t5())
    assert torch.equal(*(each.generate(tokens(2, 8), max_new_tokens=3) for each in (loaded, twin)))
    assert error(loaded.encoder(tokens(2, 8))[0], twin.encoder(tokens(2, 8))[0]) < 1e-5


def test_a_saved_language_models_decoder_runs_first(tmp_path):
    (model := fp8bridge.prepare(llama().eval(), mode="inference")).save_pretrained(tmp_path)
    assert error(type(model).from_pretrained(tmp_path).model(tokens(2, 8))[0], model.model(tokens(2, 8))[0]) < 1e-5
