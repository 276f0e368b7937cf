"""Stacked experts, under the named recipes and under a config of ModelOpt's own."""

import warnings

import pytest
import torch
import torch.distributed as dist
from expert_checks import moe
from ranks import mesh
from sharded_checks import assert_llama_matches, refused
from support import DATA, data, error, tokens

import fp8bridge
from fp8bridge import Fp8Warning
from fp8bridge.versions import installed

pytestmark = [
    pytest.mark.skipif(
        not installed("nvidia-modelopt") or (installed("transformers") or "4.").startswith("4."),
        reason="needs ModelOpt, and the stacked experts of transformers 5",
    ),
    pytest.mark.expects_warning("of the weights are in FP8"),
]
EXPERTS, IDS = "model.layers.0.mlp.experts", tokens(4, 8)


@pytest.fixture(autouse=True)
def importable():
    fp8bridge.patches.enable_before_import("modelopt")


def mixtral(seed=0):
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    return MixtralForCausalLM(MixtralConfig(**sizes, vocab_size=128, num_hidden_layers=1, num_local_experts=4))


def own_config(**more):
    import modelopt.torch.quantization as mtq

    return {"backend": "modelopt", "recipe": mtq.FP8_DEFAULT_CFG, "calibration": [IDS]} | more


def by_modelopt():
    import modelopt.torch.quantization as mtq

    return mtq.quantize(mixtral(), mtq.FP8_DEFAULT_CFG, lambda model: model(IDS))


def test_the_report_says_that_they_are_rounded():
    with warnings.catch_warnings():
        warnings.simplefilter("error", Fp8Warning)
        models = [fp8bridge.prepare(mixtral(), **own_config()), fp8bridge.prepare(by_modelopt())]
    attention, experts, others = 4 * 32 * 32, 4 * 3 * 32 * 64, 2 * 128 * 32 + 4 * 32
    for model in models:
        assert torch.equal(model(IDS).logits, by_modelopt()(IDS).logits)
        assert fp8bridge.report(model).converted[-1] == EXPERTS
        assert fp8bridge.report(model).share == (attention + experts) / (attention + experts + others)


def test_skip_and_sparsity_leave_them_in_float():
    named = fp8bridge.prepare(mixtral(), "modelopt", calibration=[IDS], skip=EXPERTS)
    skipping = fp8bridge.prepare(mixtral(), **own_config(skip=EXPERTS))
    assert torch.equal(named(IDS).logits, skipping(IDS).logits)
    assert not torch.equal(named(IDS).logits, by_modelopt()(IDS).logits)
    assert fp8bridge.report(skipping).skipped[EXPERTS] == "matched skip="
    refused("experts is in FP8 already", by_modelopt(), None, skip=EXPERTS)
    assert "cannot prune" in fp8bridge.report(fp8bridge.prepare(mixtral(), "modelopt", sparsity="2:4")).skipped[EXPERTS]
    assert "backend='native'" in fp8bridge.report(fp8bridge.prepare(moe("gpt_oss"), "modelopt")).skipped[EXPERTS]


def test_the_named_recipe_gives_modelopts_own_result():
    model = fp8bridge.prepare(mixtral(), "modelopt", calibration=[IDS])
    assert torch.equal(model(IDS).logits, by_modelopt()(IDS).logits)
    (layer,) = [each for each in fp8bridge.report(model).layers if each.name == EXPERTS]
    assert layer.scales == "calibrated" and "simulated" in layer.kernel


@pytest.mark.parametrize(("recipe", "calibration"), [("tensorwise", [IDS]), ("tensorwise", None), ("rowwise", None)])
def test_stored_experts_give_the_simulated_result(recipe, calibration, tmp_path):
    def build(seed=0, **options):
        return fp8bridge.prepare(mixtral(seed), "modelopt", recipe=recipe, **options)

    def output(model):
        return model.get_submodule(EXPERTS)(data(6, 32), tokens(6, 2) % 4, data(6, 2))

    trained, stored = build(calibration=calibration), build(mode="inference", calibration=calibration)
    want, loaded = output(trained), build(1, mode="inference")
    assert error(want, output(mixtral())) > 0.01
    fp8bridge.save(stored, tmp_path)
    fp8bridge.load(loaded, tmp_path)
    for model in (stored, loaded, fp8bridge.prepare(trained, mode="inference")):
        (layer,) = [each for each in fp8bridge.report(model).layers if each.name == EXPERTS]
        assert layer.mode == "inference" and layer.bytes < 1.15 * 4 * 3 * 32 * 64
        assert error(output(model), want) < 1e-5


@pytest.mark.expects_warning("changes between float and FP8")
def test_a_checkpoint_with_float_experts_switches_their_quantizers_off():
    whole = torch.load(DATA / "release_1" / "mixtral_train" / "model.pt", weights_only=False)
    got, want = (fp8bridge.prepare(type(whole)(whole.config), "modelopt", skip=skip) for skip in (None, EXPERTS))
    for model in (got, want):
        fp8bridge.load(model, DATA / "release_1" / "mixtral_train")
    assert (
        torch.equal(got(IDS).logits, want(IDS).logits)
        and fp8bridge.report(got).skipped[EXPERTS] == "the model's file keeps it in float"
    )


@pytest.mark.expects_warning("has no tokenizer")
def test_a_file_that_keeps_a_layer_in_float_asks_for_skip(tmp_path):
    fp8bridge.export(fp8bridge.prepare(mixtral(), mode="inference", recipe="rowwise", skip="*.o_proj"), tmp_path)
    model = fp8bridge.prepare(mixtral(1), "modelopt", mode="inference")
    before = model(IDS).logits
    with pytest.raises(fp8bridge.Error, match=r"keeps .*o_proj in float.*skip="):
        fp8bridge.load(model, tmp_path)
    assert torch.equal(model(IDS).logits, before)


def named_recipes_shard():
    options = {"backend": "modelopt", "calibration": [IDS], "recipe": "tensorwise"}
    for mode in ("train", "inference"):
        model = fp8bridge.prepare(mixtral(), mesh=mesh(dp_shard=2), mode=mode, **options)
        assert_llama_matches(model, options | {"mode": mode}, {"dp_shard": 2}, mixtral)
    model = fp8bridge.prepare(mixtral(), mesh=mesh(ep=2), mode="inference", **options)
    assert_llama_matches(model, options | {"mode": "inference"}, {"ep": 2}, mixtral)
    assert "over 'ep'" in fp8bridge.report(fp8bridge.prepare(mixtral(), mesh=mesh(ep=2), **options)).skipped[EXPERTS]
    refused("'ep' cannot split", fp8bridge.prepare(mixtral(), **options), mesh(ep=2))


def test_the_named_recipes_shard(two):
    two.run(named_recipes_shard)


def refused_by_a_warning(message, **options):
    model, is_first = mixtral(), not (dist.is_initialized() and dist.get_rank())
    with warnings.catch_warnings(), pytest.raises((Fp8Warning, fp8bridge.Error), match=message) as raised:
        warnings.simplefilter("error" if is_first else "ignore", Fp8Warning)
        fp8bridge.prepare(model, **options)
    assert raised.type is (Fp8Warning if is_first else fp8bridge.Error)
    assert not fp8bridge.report(model).converted and torch.equal(model(IDS).logits, mixtral()(IDS).logits)


def warned_on_rank_0():
    refused_by_a_warning("Only 11%", backend="modelopt", sparsity="2:4", mesh=mesh())


def test_a_warning_that_is_an_error_leaves_the_model_as_it_was(two):
    refused_by_a_warning("Only 11%", backend="modelopt", sparsity="2:4")
    two.run(warned_on_rank_0)
    edits_weights = own_config()["recipe"] | {"algorithm": "awq_lite"}
    refused_by_a_warning("Only 33%", **own_config(recipe=edits_weights, skip=EXPERTS))


@pytest.mark.expects_warning("has no tokenizer")
def test_an_export_has_them_in_fp8(tmp_path):
    fp8bridge.export(model := fp8bridge.prepare(mixtral(), **own_config()), tmp_path)
    served = type(mixtral()).from_pretrained(tmp_path, quantization_config=fp8bridge.Fp8Config(recipe="tensorwise"))
    assert EXPERTS in fp8bridge.report(served).converted and error(served(IDS).logits, model(IDS).logits) < 0.01


def shards_and_saves(folder):
    model = fp8bridge.prepare(mixtral(), mesh=mesh(dp_shard=2), **own_config())
    assert_llama_matches(model, own_config(), {"dp_shard": 2}, mixtral)
    fp8bridge.save(model, folder)


def test_a_sharded_run_resumes_with_their_amaxes(two, tmp_path):
    two.run(shards_and_saves, tmp_path)
    model = fp8bridge.prepare(mixtral(seed=1), **own_config(calibration=None))
    fp8bridge.load(model, tmp_path)
    assert torch.equal(model(IDS).logits, by_modelopt()(IDS).logits)
