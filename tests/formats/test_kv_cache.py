"""An export's KV-cache scales, against the cache that the model fills."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from expert_checks import deepseek_v4, moe
from published_files import logits, pretrained, written
from ranks import mesh
from support import error, llama, tokens

import fp8bridge

pytestmark = pytest.mark.expects_warning("has no tokenizer", "vLLM reads no scales", "SGLang is not known")
BATCHES = [tokens(2, 24), {"input_ids": tokens(1, 9, 1)}]
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 128,
}


def stored(model, **options):
    return fp8bridge.prepare(model, mode="inference", recipe="rowwise", **options)


def built(family, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | options, pad_token_id=0)
    return transformers.AutoModelForCausalLM.from_config(config)


def scales_in(folder):
    return {
        key: float(each) for key, each in written(folder)[0].items() if key.endswith(("attn.k_scale", "attn.v_scale"))
    }


@torch.no_grad()
def whole_caches(model):
    """Without a config, a cache drops no token."""
    batches = (each["input_ids"] if isinstance(each, dict) else each for each in BATCHES)
    return [
        (cache := transformers.DynamicCache(), model.eval()(each, cache=cache, use_cache=True))[0] for each in batches
    ]


@pytest.mark.parametrize(
    "build",
    [
        lambda: llama(use_cache=False),
        lambda: built("mistral", sliding_window=4, num_key_value_heads=2),
        lambda: moe("deepseek_v3"),
    ],
    ids=["grouped", "sliding", "latent"],
)
def test_the_scales_fit_the_cache(build, tmp_path):
    model = stored(build())
    fp8bridge.export(model, tmp_path, kv_cache=iter(BATCHES))
    assert model.training and not any(each._forward_hooks for each in model.model.layers[0].self_attn.children())
    want = {}
    for index, layers in enumerate(zip(*(cache.layers for cache in whole_caches(model)), strict=True)):
        pair = [max(float(getattr(each, name).abs().max()) for each in layers) / 448 for name in ("keys", "values")]
        pair = [max(pair)] * 2 if "Deepseek" in type(model).__name__ else pair
        want |= {f"model.layers.{index}.self_attn.{role}_scale": scale for role, scale in zip("kv", pair, strict=True)}
    assert scales_in(tmp_path) == pytest.approx(want, rel=1e-6)
    assert written(tmp_path)[1]["quantization_config"]["kv_cache_scheme"]["num_bits"] == 8


def test_they_replace_the_sources_and_are_carried_on(tmp_path):
    fp8bridge.export(stored(llama()), tmp_path / "first", kv_cache=BATCHES[1:])
    assert error(logits(pretrained(tmp_path / "first")), logits(llama())) < 0.08
    model = pretrained(tmp_path / "first", quantization_config=fp8bridge.Fp8Config(recipe="rowwise"))
    fp8bridge.export(model, tmp_path / "second", kv_cache=BATCHES)
    fp8bridge.export(stored(llama()), tmp_path / "direct", kv_cache=BATCHES)
    fp8bridge.convert(tmp_path / "second", tmp_path / "converted")
    assert scales_in(tmp_path / "first") != scales_in(tmp_path / "second") == scales_in(tmp_path / "direct")
    assert scales_in(tmp_path / "converted") == scales_in(tmp_path / "direct")


@pytest.mark.expects_warning("a tower or a projector")
def test_they_have_the_names_of_the_file(tmp_path):
    text, vision = llama().config, transformers.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4)
    model = transformers.LlavaForConditionalGeneration(transformers.LlavaConfig(vision_config=vision, text_config=text))
    fp8bridge.export(stored(model), tmp_path, kv_cache=BATCHES)
    keys = written(tmp_path)[0]
    assert len(scales_in(tmp_path)) == 4 and all(f"{key[:-7]}k_proj.weight" in keys for key in scales_in(tmp_path))


def on_ranks(folder, sizes):
    model = fp8bridge.prepare(llama(), mesh=mesh(**sizes), mode="inference")
    own = BATCHES if "tp" in sizes else [BATCHES[dist.get_rank()]] * (1 + dist.get_rank())
    fp8bridge.export(model, folder, kv_cache=own)


@pytest.mark.parametrize("dimension", ["dp_shard", "tp"])
def test_ranks_find_the_same(two, dimension, tmp_path):
    two.run(on_ranks, tmp_path / "sharded", {dimension: 2})
    fp8bridge.export(fp8bridge.prepare(llama(), mode="inference"), tmp_path / "whole", kv_cache=BATCHES)
    assert scales_in(tmp_path / "sharded") == pytest.approx(scales_in(tmp_path / "whole"), rel=1e-5)
    assert len(scales_in(tmp_path / "whole")) == 4


def test_modelopts_quantizers_are_exported_as_they_are(tmp_path):
    import modelopt.torch.quantization as mtq

    config = copy.deepcopy(mtq.FP8_DEFAULT_CFG)
    config["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    model = fp8bridge.prepare(mtq.quantize(llama(), config, lambda each: each(BATCHES[0])))
    fp8bridge.export(model, tmp_path / "all")
    own = {
        name.replace("_bmm_quantizer", "_scale"): each
        for name, each in model.named_modules()
        if name.endswith(("k_bmm_quantizer", "v_bmm_quantizer"))
    }
    assert len(own) == 4 and scales_in(tmp_path / "all") == {name: float(each.amax / 448) for name, each in own.items()}
    assert written(tmp_path / "all")[1]["quantization_config"]["kv_cache_scheme"]
    own["model.layers.0.self_attn.k_scale"].disable()
    with pytest.warns(fp8bridge.Fp8Warning, match="leaves attention's inputs in float"):
        fp8bridge.export(model, tmp_path / "some")
    assert not scales_in(tmp_path / "some")


@pytest.mark.expects_warning("of the weights are in FP8", "will be float")
def test_refusals(tmp_path):
    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(**SIZES))
    broken = stored(llama())
    broken.model.embed_tokens.weight.data[5] = torch.inf
    for model, batches, message in (
        (stored(llama()), [], "kv_cache is empty"),
        (stored(llama()), BATCHES[0], "Put it in a list"),
        (broken, [torch.tensor([[5]])], "NaN or inf at model.layers.0.self_attn"),
        (stored(t5), BATCHES, "T5ForConditionalGeneration .* encoder-decoder"),
        (stored(llama().model), BATCHES, "LlamaModel .* generates text"),
        (stored(deepseek_v4()), BATCHES, "DeepseekV4ForCausalLM .* more than keys and values"),
    ):
        with pytest.raises(fp8bridge.Error, match=message):
            fp8bridge.export(model, tmp_path / "new", kv_cache=batches)
        assert not (tmp_path / "new").exists()
