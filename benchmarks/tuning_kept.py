"""How much of a tuning of an FP8 model survives each way back into FP8."""

import contextlib
import copy
import itertools
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from storing import llama
from suites import DTYPE, linears, training_step
from timing import DEVICE, ON_GPU, paired, speedup

import fp8bridge
from fp8bridge.tensor import grids

sys.path.append(str(Path(__file__).parents[1] / "tests" / "helpers"))
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASK = (
    "The keeper of the Varnholt lighthouse logs three things at dusk: the colour of the tide, the number of herons on "
    "the eastern rail, and whether the copper bell has sweated. On even days she winds the lamp with her left hand."
)
OTHER_TEXT = (
    "Most rivers begin as small streams in hills or mountains. As they flow downhill they join, grow wider, and carry "
    "sand and soil towards the sea. People have long settled beside them, because they give water for crops, fish to "
    "eat, and an easy way to move goods. A flood can destroy a town, but it also leaves the fields more fertile."
)
TUNINGS = {
    "LoRA, 10 steps at 2e-4": (True, 10, 2e-4),
    "LoRA, 24 steps at 2e-4": (True, 24, 2e-4),
    "LoRA, 24 steps at 3e-3": (True, 24, 3e-3),
    "full, 2 steps at 1e-5": (False, 2, 1e-5),
    "full, 16 steps at 3e-4": (False, 16, 3e-4),
}


def source(quick):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    if quick:
        return llama(64, 64, 1).to(DEVICE).eval(), *torch.randint(1024, (2, 1, 16), device=DEVICE)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    ids = (tokenizer(text, return_tensors="pt").input_ids.to(DEVICE) for text in (TASK, OTHER_TEXT))
    return AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).to(DEVICE), *ids


def as_never_rounded():
    """Hides every grid, so that all weights get the nearest codes."""
    return mock.patch.object(grids, "_of_rows", lambda *_: grids.Positions(0.0, False))


def tuning_kept(quick):
    import tuning
    from transformers.utils import logging

    logging.disable_progress_bar()
    columns = ("tuning" + " " * 16, "way" + " " * 16, "loss before", "loss tuned", "share kept", "KL from tuned")
    yield "A tuning of SmolLM2-135M, back in FP8 with a scale per row", columns
    options, (release, ids, other_ids) = {"mode": "inference", "recipe": "weight_only"}, source(quick)
    stored = fp8bridge.prepare(copy.deepcopy(release), **options)
    base = tuning.twin_for_tuning(stored, release)
    for title, (is_lora, steps, rate) in list(TUNINGS.items())[: 1 if quick else None]:
        tuned, ways = copy.deepcopy(base), {way.__name__.removeprefix("by_"): way for way in tuning.WAYS}
        tuned = tuning.train(tuning.with_lora(tuned) if is_lora else tuned, ids, steps, rate)
        if is_lora:
            adapted = tuning.with_lora(copy.deepcopy(stored))
            adapted.load_state_dict({k: each for k, each in tuned.state_dict().items() if "lora_" in k}, strict=False)
            tuned, ways["merge_and_unload"] = tuned.merge_and_unload(), lambda *_, m=adapted: m.merge_and_unload()
        ways["nearest code"] = as_never_rounded()(tuning.by_prepare)
        with torch.no_grad():
            losses = [f"{tuning.loss(each, ids):.2f}" for each in (base, tuned)]
        for name, way in ways.items():
            with tempfile.TemporaryDirectory() as folder:
                share, kl = tuning.outcome(way(tuned, Path(folder), options).to(DEVICE), base, tuned, ids, other_ids)
            yield title, name, *losses, f"{share:.1%}", f"{kl:.4f}"


def tuning_in_fp8(quick):
    import tuning

    columns = ("recipe" + " " * 4, "the forward's codes", "share of float's fall", "KL, once stored")
    yield "SmolLM2-135M, stored in a recipe, and its last eight blocks tuned in that recipe", columns
    release, ids, other_ids = source(quick)
    for recipe in ("blockwise", "mxfp8")[: 1 if quick else None]:
        stored = {"mode": "inference", "recipe": recipe}
        base = tuning.twin_for_tuning(fp8bridge.prepare(copy.deepcopy(release), **stored), release)
        base.model.layers[:-8].requires_grad_(False)

        def fall(model):
            return tuning.loss(model, ids).item() - tuning.loss(tuning.train(model, ids, 8, 2e-5), ids).item()

        in_float = fall(copy.deepcopy(base))
        for name, deciding in (("dithered", contextlib.nullcontext()), ("nearest", as_never_rounded())):
            with deciding:
                model = fp8bridge.prepare(copy.deepcopy(base), recipe=recipe)
            share = fall(model) / in_float
            with torch.no_grad():
                want = model(other_ids).logits.log_softmax(-1)
                got = fp8bridge.prepare(model, **stored)(other_ids).logits.log_softmax(-1)
            yield recipe, name, f"{share:.0%}", f"{(want.exp() * (want - got)).sum(-1).mean():.4f}"


def dithering(quick):
    yield (
        "Linear, forward and backward, eager",
        ("tokens x inputs x outputs", "recipe" + " " * 4, "dithered, vs nearest"),
    )
    shapes = [(8192, 4096, 14336)] if ON_GPU else [(512, 1024, 1024), (4096, 1024, 1024)]
    for (tokens, inputs, outputs), recipe in itertools.product(
        [(64, 128, 128)] if quick else shapes, ("blockwise", "mxfp8")
    ):
        floats = torch.nn.Sequential(*linears(1, outputs, inputs))
        expanded = copy.deepcopy(floats)
        expanded[0].weight.data = fp8bridge.prepare(copy.deepcopy(floats), mode="inference", recipe=recipe)[
            0
        ].weight.dequantize()
        x = torch.randn(tokens, inputs, device=DEVICE, dtype=DTYPE, requires_grad=True)
        gradient = torch.randn(tokens, outputs, device=DEVICE, dtype=DTYPE)
        models = {"nearest": floats, "dithered": expanded}
        samples = paired(
            {name: training_step(fp8bridge.prepare(each, recipe=recipe), x, gradient) for name, each in models.items()}
        )
        yield f"{tokens} x {inputs} x {outputs}", recipe, speedup(samples, "dithered", "nearest")


SUITES = {"tuning_kept": tuning_kept, "tuning_in_fp8": tuning_in_fp8, "dithering": dithering}
