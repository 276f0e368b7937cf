"""What a trainer sends to a rollout engine: `export_tensors` of float models, PEFT models and pipeline stages."""

import copy
import json
import weakref

import pytest
import torch
import torch.distributed as dist
from expert_checks import moe
from peft import LoraConfig, get_peft_model
from published_files import pretrained, written
from ranks import mesh
from support import error, llama, tokens
from torch import nn

import fp8bridge
from fp8bridge import records
from fp8bridge.tensor.recipes import STORAGE

pytestmark = pytest.mark.expects_warning("has no tokenizer", "expands MXFP8", "experts will have the recipe")
IDS = tokens(2, 16)


def dense(**options):
    return llama(hidden_size=128, intermediate_size=256, num_key_value_heads=4, num_hidden_layers=1, **options).eval()


def experts():
    return moe(hidden_size=128, moe_intermediate_size=128, head_dim=32).eval()


def as_bytes(tensors):
    return {key: (each.dtype, each.flatten().view(torch.uint8).numpy().tobytes()) for key, each in tensors}


def sent(model, **options):
    """Returns the tensors' bytes, having held the metadata to them."""
    stream = fp8bridge.export_tensors(model, **options)
    announced, tensors = stream.metadata(), list(stream)
    assert announced == [(name, each.dtype, each.shape) for name, each in tensors]
    return as_bytes(tensors)


def with_adapter(model, **options):
    torch.manual_seed(1)
    config = LoraConfig(**{"r": 4, "target_modules": ["q_proj", "o_proj"], "init_lora_weights": False} | options)
    return get_peft_model(model, config).eval()


@pytest.mark.parametrize("build", [dense, experts])
@pytest.mark.parametrize("recipe", STORAGE)
@pytest.mark.expects_warning("SGLang cannot load MXFP8 experts")
def test_a_float_model_is_sent_as_prepare_would_store_it(build, recipe):
    model = build().bfloat16()
    before = as_bytes(model.state_dict().items())
    assert sent(model, recipe=recipe) == sent(fp8bridge.prepare(build().bfloat16(), mode="inference", recipe=recipe))
    assert as_bytes(model.state_dict().items()) == before and not fp8bridge.report(model).converted


def test_the_engines_folder_holds_what_is_sent_and_the_trainers_policy(tmp_path):
    fp8bridge.export(model := dense(), tmp_path, recipe="weight_only")
    assert as_bytes(written(tmp_path)[0].items()) == sent(model, recipe="weight_only")
    served = pretrained(tmp_path, quantization_config=fp8bridge.Fp8Config())
    assert error(served(IDS).logits, fp8bridge.prepare(model, recipe="weight_only")(IDS).logits) < 1e-5


def test_a_recipe_is_for_float_weights():
    trained = fp8bridge.prepare(dense(), recipe="tensorwise")
    assert sent(trained, recipe="blockwise") == sent(dense(), recipe="blockwise")
    stored = fp8bridge.prepare(dense(), mode="inference", recipe="rowwise")
    assert sent(stored, recipe="rowwise") == sent(stored)
    with pytest.raises(fp8bridge.Error, match="would round it twice"):
        fp8bridge.export_tensors(stored, recipe="blockwise")
    with pytest.raises(fp8bridge.Error, match="no recipe 'int8'"):
        fp8bridge.export_tensors(dense(), recipe="int8")


def test_weight_only_is_written_in_place_of_a_files_recipe_when_it_is_named(tmp_path):
    fp8bridge.export(dense(), tmp_path / "source", recipe="rowwise")
    model = pretrained(tmp_path / "source", quantization_config=fp8bridge.Fp8Config())
    for recipe, rounds_inputs in ((None, True), ("weight_only", False)):
        fp8bridge.export(model, tmp_path / "out", recipe=recipe)
        config = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
        assert bool(config["config_groups"]["group_0"].get("input_activations")) == rounds_inputs


def test_one_layers_tensors_are_held_at_a_time():
    made = []
    for name, tensor in fp8bridge.export_tensors(with_adapter(dense()), recipe="rowwise"):
        made += [weakref.ref(tensor)] if "proj" in name else []
        assert sum(each() is not None for each in made) <= 2, "a weight and its scales"
    assert len(made) == 14


ADAPTERS = {
    "lora": (dense, {}),
    "dora": (dense, {"use_dora": True}),
    "bias": (lambda: dense(attention_bias=True), {"lora_bias": True}),
    "copy": (lambda: dense(tie_word_embeddings=False), {"modules_to_save": ["lm_head"]}),
    "embedding": (lambda: dense(tie_word_embeddings=False), {"target_modules": ["embed_tokens", "up_proj"]}),
    "experts": (experts, {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
}


@pytest.mark.parametrize("mode", ["float", "train", "inference"])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_is_added_as_it_is_sent(kind, mode):
    build, options = ADAPTERS[kind]
    base = build() if mode == "float" else fp8bridge.prepare(build(), mode=mode, recipe="rowwise")
    model = with_adapter(base, **options)
    for each in (each for name, each in model.named_parameters() if "modules_to_save" in name):
        each.data += 1
    logits, want = model(IDS).logits, sent(copy.deepcopy(model).merge_and_unload(), recipe="rowwise")
    assert sent(model, recipe="rowwise") == want != sent(build(), recipe="rowwise")
    assert model(IDS).logits.equal(logits)
    with model.disable_adapter():
        unadapted = build() if mode == "float" else fp8bridge.prepare(build(), mode=mode, recipe="rowwise")
        assert sent(model, recipe="rowwise") == sent(unadapted, recipe="rowwise")
    model.merge_adapter()
    assert sent(model, recipe="rowwise") == want


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings", "ignore:.*tied")
def test_an_adapter_on_a_tied_head_ends_the_tie(tmp_path):
    model = with_adapter(fp8bridge.prepare(dense(), mode="inference"), target_modules=["lm_head"])
    fp8bridge.export(model, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"] is False
    assert error(pretrained(tmp_path, quantization_config=fp8bridge.Fp8Config())(IDS).logits, model(IDS).logits) < 1e-5


def sent_from_ranks(sizes, mode, is_adapter_first):
    def build(over):
        model = with_adapter(dense()) if is_adapter_first else dense()
        fp8bridge.prepare(model, mesh=over, mode=mode, recipe="weight_only")
        return model if is_adapter_first else with_adapter(model)

    assert sent(build(mesh(**sizes))) == sent(build(None))


@pytest.mark.parametrize("sizes", [{"dp_shard": 2}, {"tp": 2}], ids=str)
@pytest.mark.parametrize("mode", ["train", "inference"])
@pytest.mark.parametrize("is_adapter_first", [True, False])
@pytest.mark.pairwise(quick=1)
def test_ranks_send_what_one_process_does(two, sizes, mode, is_adapter_first):
    two.run(sent_from_ranks, sizes, mode, is_adapter_first)


def stage_of(model, index):
    """Cuts a model as torchtitan does, so that a stage keeps the whole model's names."""
    model.model.layers[1 - index] = nn.Identity()
    if index:
        model.model.embed_tokens = None
    else:
        model.model.norm = model.lm_head = None
    return model


def a_pipeline_is_sent_and_exported(folder, mode):
    build = lambda seed: llama(seed, tie_word_embeddings=False)  # noqa: E731
    options = {"mode": mode, "recipe": "rowwise"}
    stage = fp8bridge.prepare(stage_of(build(0), dist.get_rank()), mesh=mesh(pp=2, dp_shard=1), **options)
    want, parts = sent(fp8bridge.prepare(build(0), **options)), [None, None]
    dist.all_gather_object(parts, sent(stage))
    assert parts[0] | parts[1] == want and parts[0].keys().isdisjoint(parts[1])
    floats = stage_of(build(0), dist.get_rank())
    records.update(floats, stage=dist.get_rank())
    with pytest.raises(fp8bridge.Error, match="call prepare first, or pass recipe="):
        fp8bridge.export_tensors(floats)
    with pytest.raises(fp8bridge.Error, match="load that folder into the whole model"):
        fp8bridge.export(stage, folder / "export")
    fp8bridge.save(stage, folder / "checkpoint", extra={"step": torch.tensor(3)})
    whole = fp8bridge.prepare(build(1), **options)
    with pytest.raises(fp8bridge.Error, match="without an optimizer"):
        fp8bridge.load(whole, folder / "checkpoint", optimizer=torch.optim.SGD(whole.parameters()))
    assert fp8bridge.load(whole, folder / "checkpoint")["step"] == 3 and sent(whole) == want
    dist.barrier()


@pytest.mark.parametrize("mode", ["train", "inference"])
def test_a_pipeline_is_sent_by_stages_and_loads_into_the_whole_model(two, tmp_path, mode):
    two.run(a_pipeline_is_sent_and_exported, tmp_path, mode)


def test_an_adapter_on_a_layer_without_one_weight_is_refused():
    from peft import LoraConfig, get_peft_model

    layers = nn.ModuleDict({"attention": nn.MultiheadAttention(32, 2), "out": nn.Linear(32, 32)})
    with pytest.raises(fp8bridge.Error, match="LoRA on a MultiheadAttention"):
        fp8bridge.export_tensors(get_peft_model(layers, LoraConfig(target_modules=["attention"])), recipe="rowwise")


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_torchs_default_dtype_changes_no_scale(tmp_path, recipe):
    model, other = (fp8bridge.prepare(dense().bfloat16(), mode="inference", recipe=recipe) for _ in range(2))
    want = sent(model)
    torch.set_default_dtype(torch.bfloat16)
    try:
        fp8bridge.save(model, tmp_path)
        fp8bridge.load(other, tmp_path)
        assert sent(other) == want
    finally:
        torch.set_default_dtype(torch.float32)
