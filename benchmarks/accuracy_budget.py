"""What `skip_for` leaves in float for 60% of SmolLM2's KL, what that gives on other texts, and how long it takes."""

import copy
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from timing import DEVICE, machine, paired
from transformers import AutoModelForCausalLM, AutoTokenizer
from tuning_kept import OTHER_TEXT, SMOLLM, TASK

import fp8bridge

SAMPLE = (Path(__file__).parents[1] / "examples" / "sample.txt").read_text(encoding="utf-8")


def stored(reference, recipe, skip=None):
    return fp8bridge.prepare(copy.deepcopy(reference), mode="inference", recipe=recipe, skip=skip)


def measure(reference, recipe, batches, others):
    model = stored(reference, recipe)
    steps = {
        "forward": torch.no_grad()(lambda: [reference(each) for each in batches]),
        "compare": lambda: fp8bridge.compare(model, reference, batches=batches),
    }
    samples, result = paired(steps, rounds=3), steps["compare"]()
    forwards = statistics.median(b / a for a, b in zip(samples["forward"], samples["compare"], strict=True))
    start = time.perf_counter()
    skip = result.skip_for(max_kl=0.6 * result.kl)
    choosing = (time.perf_counter() - start) / statistics.median(samples["forward"])
    mended = stored(reference, recipe, skip)
    share = 1 - fp8bridge.report(mended).share / fp8bridge.report(model).share
    ratios = [
        fp8bridge.compare(mended, reference, batches=each).kl / fp8bridge.compare(model, reference, batches=each).kl
        for each in (batches, *others)
    ]
    figures = [f"{result.kl:.3f}", f"{share:.1%}", *(f"{each:.0%}" for each in ratios)]
    print("|", " | ".join([f"`{recipe}`", *figures, f"{forwards:.1f}", f"{choosing:.1f}"]), "|")


def main():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    reference = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).to(DEVICE)

    def batches_of(text):
        return list(tokenizer(text, return_tensors="pt").input_ids[:, :768].to(DEVICE).split(256, 1))

    others = [batches_of(f"{OTHER_TEXT} {TASK}"), batches_of(topics["assignment"])]
    print(machine())
    print("| Recipe | KL | Left in float | KL after | On other prose | On Python's manual | `compare` | `skip_for` |")
    for recipe in ("weight_only", "rowwise", "tensorwise"):
        measure(reference, recipe, batches_of(SAMPLE), others)


if __name__ == "__main__":
    main()
