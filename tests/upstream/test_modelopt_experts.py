"""Stacked experts, which only a config of ModelOpt's own rounds to FP8."""

import warnings

import pytest
import torch
import torch.distributed as dist
from ranks import mesh
from sharded_checks import assert_llama_matches, refused
from support import tokens

import fp8bridge
from fp8bridge.errors import Fp8Warning
from fp8bridge.versions import installed

pytestmark = pytest.mark.skipif(
    not installed("nvidia-modelopt") or (installed("transformers") or "4.").startswith("4."),
    reason="needs ModelOpt, and the stacked experts of transformers 5",
)
EXPERTS, IDS = "model.layers.0.mlp.experts", tokens(4, 8)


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
        assert fp8bridge.report(model).skipped[EXPERTS] == "stacked experts, but rounded to FP8 by modelopt's config"
        assert fp8bridge.report(model).share == (attention + experts) / (attention + experts + others)


def test_skip_and_named_recipes_leave_them_in_float():
    with pytest.warns(Fp8Warning, match="Only 11% of the weights"):
        named = fp8bridge.prepare(mixtral(), "modelopt", calibration=[IDS])
    skipping = fp8bridge.prepare(mixtral(), **own_config(skip=EXPERTS))
    assert torch.equal(named(IDS).logits, skipping(IDS).logits)
    assert not torch.equal(named(IDS).logits, by_modelopt()(IDS).logits)
    assert [fp8bridge.report(each).skipped[EXPERTS] for each in (named, skipping)] == [
        "stacked experts",
        "matched skip=",
    ]
    refused("experts is in FP8 already", by_modelopt(), None, skip=EXPERTS)


def refused_by_a_warning(message, **options):
    model = mixtral()
    with warnings.catch_warnings(), pytest.raises((Fp8Warning, fp8bridge.Error), match=message) as raised:
        warnings.simplefilter("error", Fp8Warning)
        fp8bridge.prepare(model, **options)
    assert raised.type is (fp8bridge.Error if dist.is_initialized() and dist.get_rank() else Fp8Warning)
    assert not fp8bridge.report(model).converted and torch.equal(model(IDS).logits, mixtral()(IDS).logits)


def warned_on_rank_0():
    refused_by_a_warning("Only 11%", backend="modelopt", mesh=mesh())


def test_a_warning_that_is_an_error_leaves_the_model_as_it_was(two):
    refused_by_a_warning("Only 11%", backend="modelopt")
    two.run(warned_on_rank_0)
    edits_weights = own_config()["recipe"] | {"algorithm": "awq_lite"}
    refused_by_a_warning("Only 33%", **own_config(recipe=edits_weights, skip=EXPERTS))


def test_an_export_warns_that_they_become_float(tmp_path):
    with pytest.warns(Fp8Warning, match=f"{EXPERTS} will be float"):
        fp8bridge.export(fp8bridge.prepare(mixtral(), **own_config()), tmp_path)


def shards_and_saves(folder):
    model = fp8bridge.prepare(mixtral(), mesh=mesh(dp_shard=2), **own_config())
    assert_llama_matches(model, own_config(), {"dp_shard": 2}, mixtral)
    fp8bridge.save(model, folder)


def test_a_sharded_run_resumes_with_their_amaxes(two, tmp_path):
    two.run(shards_and_saves, tmp_path)
    model = fp8bridge.prepare(mixtral(seed=1), **own_config(calibration=None))
    fp8bridge.load(model, tmp_path)
    assert torch.equal(model(IDS).logits, by_modelopt()(IDS).logits)
