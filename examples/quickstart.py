"""Stores a language model's weights in FP8, and compares it with the model in bf16 and in fp32.

python examples/quickstart.py [MODEL] [--backend torchao] [--recipe rowwise] [--text FILE]
"""

import argparse
import copy
import math
import statistics
import time
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8bridge

PROMPT = "The three most useful things to know about floating-point numbers are"
DTYPES = (torch.float32, torch.bfloat16)


def perplexity(model, ids):
    return math.exp(model(ids, labels=ids).loss.item())


def read(model, prompt):
    """How many tokens of a prompt the model takes in per second."""
    start = time.perf_counter()
    decode(model, prompt, 1)
    return prompt.shape[1] / (time.perf_counter() - start)


def decode(model, prompt, count):
    """Greedy decoding: the new tokens, and how many came per second."""
    start = time.perf_counter()
    options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    new = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0, prompt.shape[1] :].tolist()
    return new, count / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--backend", default="native")
    parser.add_argument("--recipe", default="weight_only")
    parser.add_argument(
        "--text", type=Path, default=Path(__file__).with_name("sample.txt"), help="UTF-8, for perplexity"
    )
    parser.add_argument("--tokens", type=int, default=32, help="how many to decode per round")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    console = Console(markup=False, highlight=False)

    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        fp32, bf16 = (AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device) for dtype in DTYPES)
        model = fp8bridge.prepare(copy.deepcopy(bf16), args.backend, mode="inference", recipe=args.recipe)
    except (OSError, ValueError, fp8bridge.Error) as error:
        parser.error(f"cannot prepare {args.model}: {error}")
    report = fp8bridge.report(model)
    print(report, end="\n\n")

    limit = min(1000, getattr(model.config, "max_position_embeddings", 1000))
    ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=limit).input_ids.to(device)
    if ids.shape[1] < 2:
        parser.error(f"{args.text} is too short for a perplexity")
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids.to(device)
    models, long_prompt = (fp32, bf16, model), ids[:, :128]
    with torch.inference_mode():
        perplexities = [perplexity(each, ids) for each in track(models, "Perplexity", console=console)]
        # The three take turns, so that a busy machine slows them alike. The first round only warms up.
        rounds = [
            [(read(each, long_prompt), *decode(each, prompt, args.tokens)) for each in models]
            for _ in track(range(4), "Speed     ", console=console)
        ]
    runs = list(zip(*rounds[1:], strict=True))
    elements = sum(weight.numel() for weight in {bf16.get_submodule(name).weight for name in report.converted})
    sizes = [*(elements * dtype.itemsize for dtype in DTYPES), sum(layer.bytes for layer in report.layers)]

    table = Table(f"on {device}", "fp32", "bf16", "FP8", "/ fp32", "/ bf16")
    for name, values, form in (
        (f"perplexity, {ids.shape[1]} tokens", perplexities, ".3f"),
        ("converted weights, MB", [size / 1e6 for size in sizes], ".4g"),
        ("prompt, tokens/s", [statistics.median(run[0] for run in own) for own in runs], ".0f"),
        ("decoding, tokens/s", [statistics.median(run[2] for run in own) for own in runs], ".1f"),
    ):
        ratios = (f"{values[2] / other:.3f}" for other in values[:2])
        table.add_row(name, *(format(value, form) for value in values), *ratios)
    console.print(table)
    console.print(f"FP8 says: {PROMPT}{tokenizer.decode(rounds[-1][2][1])}")


if __name__ == "__main__":
    main()
