"""Real models stay as good in FP8: a pretrained one in inference, and a small one in training."""

import copy
import functools
import math

import pytest
import torch
from expert_checks import moe
from peft import LoraConfig, get_peft_model
from support import ROOT, SMOLLM, TRAINED, held_bytes, label, llama

import fp8bridge
from fp8bridge import patches

transformers = pytest.importorskip("transformers")
TEXT = (ROOT / "examples" / "sample.txt").read_text(encoding="utf-8")


@torch.no_grad()
@pytest.mark.sweep
def test_smollm_is_as_good_as_with_torchao_alone():
    from torchao.quantization import Float8WeightOnlyConfig, quantize_

    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM)(TEXT, return_tensors="pt").input_ids

    def perplexity(model):
        return math.exp(model(ids, labels=ids).loss)

    patches.disable(patches.REGISTRY)
    quantize_((upstream := copy.deepcopy(reference)).model, Float8WeightOnlyConfig(set_inductor_config=False))
    want = perplexity(upstream)
    assert 1.001 < want / perplexity(reference) < 1.05

    for backend in ("native", "torchao"):
        model = fp8bridge.prepare(copy.deepcopy(reference), backend, mode="inference")
        weights = [model.get_submodule(name).weight for name in fp8bridge.report(model).converted]
        assert len(weights) == 210 and model.lm_head.weight is model.model.embed_tokens.weight
        assert all(held_bytes(weight) == weight.numel() + 4 * len(weight) for weight in weights)
        assert perplexity(model) == pytest.approx(want, rel=0.005)


def final_loss(model):
    """200 steps on a noisy Markov chain. Each batch is new, so the loss cannot fall by memorising."""
    draw = torch.Generator().manual_seed(0)
    successors, losses = torch.randint(128, (128, 4), generator=draw), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(200):
        columns = [torch.randint(128, (8,), generator=draw)]
        for choice in torch.randint(4, (31, 8), generator=draw):
            columns.append(successors[columns[-1], choice])
        batch = torch.stack(columns, 1)
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    return sum(losses[-10:]) / 10


@functools.cache
def float_loss():
    return final_loss(llama())


def mixture():
    return moe(num_hidden_layers=2, initializer_range=0.02)


@functools.cache
def trained_loss(build, backend, recipe, **options):
    return final_loss(fp8bridge.prepare(build(), backend, mode="train", recipe=recipe, **options))


@pytest.mark.parametrize("options", TRAINED, ids=label)
@pytest.mark.sweep
@pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
def test_a_mini_llama_trains_as_in_float(options):
    got = trained_loss(llama, options["backend"], options["recipe"])
    print(f"{label(options)}: {got:.4f} against {float_loss():.4f}")
    assert got != float_loss() and got == pytest.approx(float_loss(), rel=0.03)


@pytest.mark.sweep
def test_a_mini_mixture_of_experts_trains_as_in_float():
    want = final_loss(mixture())
    for recipe in ("tensorwise", "rowwise", "blockwise", "mxfp8"):
        got = trained_loss(mixture, "native", recipe)
        print(f"{recipe}: {got:.4f} against {want:.4f}")
        assert got != want and got == pytest.approx(want, rel=0.03)


def tensorwise_loss(build, **options):
    return trained_loss(build, "native", "tensorwise", **options)


def adapted_loss(build, **options):
    """The stored weights are random, so the embeddings and the head train too."""
    model = fp8bridge.prepare(build(), mode="inference", recipe="rowwise", **options)
    floats = [each for each in model.parameters() if each.requires_grad]
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules=["q_proj", "v_proj", "o_proj"]))
    for each in floats:
        each.requires_grad_()
    return final_loss(model)


@pytest.mark.sweep
@pytest.mark.parametrize("build", [llama, mixture])
@pytest.mark.parametrize(
    ("way", "option"),
    [(tensorwise_loss, "fp8_activations"), (adapted_loss, "fp8_gradients")],
    ids=["fp8_activations", "fp8_gradients"],
)
def test_an_option_for_the_backward_ends_within_a_hundredth(build, way, option):
    got, want = way(build, **{option: True}), way(build)
    print(f"{option}: {got:.4f} against {want:.4f}")
    assert got != want and got == pytest.approx(want, rel=0.01)
