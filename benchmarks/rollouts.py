"""Post-training: how far a trainer's policy is from its engine's, and a full fine-tune in six bytes a parameter."""

import copy
import tempfile

import torch
from suites import HAS_TORCHAO
from timing import DEVICE
from tuning_kept import source

import fp8bridge
from fp8bridge.adapters import optimizer_states
from fp8bridge.tensor.recipes import TRAINING


def decoded(model, ids):
    """Returns the logits that an engine samples from: those of a token at a time, with a cache."""
    cache, logits = None, []
    for token in ids.split(1, dim=1):
        out = model(token, past_key_values=cache, use_cache=True)
        cache = out.past_key_values
        logits.append(out.logits)
    return torch.cat(logits, 1)


def engine_for(trainer, recipe):
    from transformers import AutoModelForCausalLM

    if recipe == "blockwise":  # no serving format holds blocks of SmolLM2's width
        return fp8bridge.prepare(copy.deepcopy(trainer), mode="inference", recipe=recipe)
    with tempfile.TemporaryDirectory() as folder:
        fp8bridge.export(trainer, folder, recipe=recipe)
        config = fp8bridge.Fp8Config(recipe=recipe)
        return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=torch.bfloat16).to(DEVICE)


@torch.no_grad()
def policies(quick):
    yield (
        "SmolLM2-135M in bf16: a full forward, against cached decoding",
        ("trainer    ", "engine     ", "KL per token"),
    )
    release, _, ids = source(quick)
    release.bfloat16()

    def kl(trainer, engine):
        want, got = (each.float().log_softmax(-1) for each in (trainer(ids).logits, decoded(engine, ids)))
        return f"{(want.exp() * (want - got)).sum(-1).mean():.4f}"

    yield "bf16", "bf16", kl(release, release)
    for recipe in ["weight_only"] if quick else sorted(TRAINING, reverse=True):
        trainer = fp8bridge.prepare(copy.deepcopy(release), recipe=recipe)
        yield recipe, recipe, kl(trainer, engine_for(trainer, recipe))
        yield "bf16", recipe, kl(release, engine_for(release, recipe))


def bytes_per_parameter(optimizer):
    """Counts the weights, their gradients and the optimizer's state."""
    weights = [each for group in optimizer.param_groups for each in group["params"]]
    states = [each for state in optimizer.state.values() for each in state.values()]
    parts = [part for each in states for part in optimizer_states.moment(each) or [each] if part is not None]
    held = sum(each.nbytes for each in (*weights, *(each.grad for each in weights), *parts))
    return held / sum(each.numel() for each in weights)


def six_bytes(quick):
    yield (
        "SmolLM2-135M, tuned whole for 12 steps at 2e-5",
        ("weights and optimizer" + " " * 16, "bytes", "fall in loss"),
    )
    release, ids, _ = source(quick)

    def tuned(model, build, **options):
        optimizer, losses = build(model.parameters(), lr=2e-5, weight_decay=0, **options), []
        for _ in range(2 if quick else 13):
            optimizer.zero_grad()
            losses.append(model(ids, labels=ids).loss)
            losses[-1].backward()
            with torch.compiler.set_stance("force_eager"):  # torchao compiles its step for each shape
                optimizer.step()
        return f"{bytes_per_parameter(optimizer):.2f}", f"{losses[0].item() - losses[-1].item():.2f}"

    yield "fp32, AdamW", *tuned(copy.deepcopy(release), torch.optim.AdamW)
    if HAS_TORCHAO:
        from torchao.optim import AdamW8bit

        model = fp8bridge.prepare(release.bfloat16(), recipe="rowwise")
        yield "bf16, rowwise, AdamW8bit", *tuned(model, AdamW8bit, bf16_stochastic_round=True)


SUITES = {"policies": policies, "six_bytes": six_bytes}
