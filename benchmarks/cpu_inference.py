"""Stored weights on a CPU, against both of torch's float matmuls: which is the faster depends on the processor."""

import copy
import importlib.util
import itertools
import statistics

import torch
from suites import (
    HAS_TORCHAO,
    LLAMA_8B_LAYERS,
    PAST_THE_CACHE,
    each,
    linears,
    ours,
    patched,
    torchao_stored,
    training_step,
)
from timing import HAS_BF16, paired, read_bandwidth, speedup
from torch import nn

FLOATS = {"bf16": torch.bfloat16, "fp32": torch.float32}
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SMOLLM2 = dict(zip(SIZES, (49152, 576, 1536, 30, 9), strict=True), num_key_value_heads=3)
LLAMA_1B = dict(zip(SIZES, (128256, 2048, 8192, 16, 32), strict=True), num_key_value_heads=8)
TINY = dict(zip(SIZES, (128, 64, 128, 1, 2), strict=True))


def _int8(layer):
    """torch's own weight-only kernel."""
    scale = layer.weight.detach().abs().amax(1) / 127
    codes = (layer.weight.detach() / scale[:, None]).round().clamp(-127, 127).to(torch.int8)
    return lambda x: torch._weight_int8pack_mm(x, codes, scale)


def weight_only(quick):
    yield (
        "Weight-only linear, with bf16 inputs",
        ["outputs x inputs", "rows", "us    ", "vs bf16", "vs fp32", "vs int8", "vs torchao", "of floor"],
    )
    bandwidth = read_bandwidth(2**20 if quick else 2**28)
    for outputs, inputs in [(64, 128)] if quick else LLAMA_8B_LAYERS:
        dense = linears(2 if quick else int(PAST_THE_CACHE / outputs / inputs) + 1, outputs, inputs).bfloat16()
        models = {"ours": ours(dense, mode="inference"), "bf16": dense, "fp32": copy.deepcopy(dense).float()}
        models["int8"] = [_int8(layer) for layer in dense]
        models |= {"torchao": torchao_stored(dense[:1])} if HAS_TORCHAO else {}
        for rows in (1, 65) if quick else (1, 4, 8, 16, 32, 128, 512):
            x = torch.randn(rows, inputs, dtype=torch.bfloat16)
            # Many rows take long enough for the cache not to matter, and kernels that are made for few take minutes.
            count, left_out = len(dense) if rows <= 32 else 1, {"torchao"} if rows > 1 else set()
            left_out |= set() if rows <= 16 else {"int8"} if HAS_BF16 else {"int8", "bf16"}
            steps = {
                name: each(list(itertools.islice(itertools.cycle(model), count)), x.to(FLOATS.get(name, x.dtype)))
                for name, model in models.items()
                if name not in left_out
            }
            steps |= {"torchao": patched(steps["torchao"], on=False)} if "torchao" in steps else {}
            samples = paired(steps)
            seconds = statistics.median(samples["ours"]) / count
            yield (
                f"{outputs} x {inputs}",
                rows,
                f"{seconds * 1e6:.0f}",
                *(speedup(samples, "ours", other) for other in ("bf16", "fp32", "int8", "torchao")),
                f"{outputs * inputs / bandwidth / seconds:.0%}",
            )


def small_layer(quick):
    yield "A layer of 32 x 32", ["work         ", "recipe     ", "dtype", "us   ", "nn.Linear us", "times its time"]
    for recipe, name in itertools.product(("weight_only", "tensorwise", "blockwise"), FLOATS):
        dense, trains = nn.Linear(32, 32, bias=False, dtype=FLOATS[name]), recipe != "weight_only"
        # Taken out of a model, whose hooks run once for all its layers.
        layers = {"ours": ours(nn.Sequential(dense), mode="train" if trains else "inference", recipe=recipe)[0]}
        x, calls = torch.randn(1, 16 if trains else 1, 32, dtype=FLOATS[name]), 1 if trains else 32
        steps = {
            who: training_step(layer, x.clone().requires_grad_(), x) if trains else each([layer] * calls, x)
            for who, layer in (layers | {"dense": dense}).items()
        }
        samples = paired(steps, 1 if quick else 21)
        times = (f"{statistics.median(samples[who]) / calls * 1e6:.1f}" for who in steps)
        yield "training step" if trains else "decoding", recipe, name, *times, speedup(samples, "dense", "ours")


def mxfp8(quick):
    yield "MXFP8 against blockwise", ["work         ", "tokens", "outputs x inputs", "ms     ", "times its time"]
    cases = [("inference", 1, 4096), ("inference", 8, 4096), ("inference", 512, 4096), ("train", 512, 1024)]
    for mode, tokens, width in [("train", 8, 64)] if quick else cases:
        dense = linears(6 if tokens <= 8 else 1, width, width).bfloat16()
        x, steps = torch.randn(tokens, width, dtype=torch.bfloat16), {}
        for recipe in ("mxfp8", "blockwise"):
            layers = ours(dense, mode=mode, recipe=recipe)
            steps[recipe] = (
                training_step(layers[0], x.clone().requires_grad_(), x) if mode == "train" else each(layers, x)
            )
        samples = paired(steps, 15)
        milliseconds = f"{statistics.median(samples['mxfp8']) / len(dense) * 1e3:.2f}"
        work = "training step" if mode == "train" else "inference"
        yield work, tokens, f"{width} x {width}", milliseconds, speedup(samples, "blockwise", "mxfp8")


def _decoding(model, prompt, count, compiles):
    """Greedy, into a static cache that already holds the prompt."""
    from transformers import StaticCache

    @torch.no_grad()
    def next_token(tokens):
        return model(tokens, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)

    def step():
        token = first
        for layer in cache.layers:
            layer.cumulative_length.fill_(prompt.shape[1])
        for _ in range(count):
            token = forward(token)

    cache = StaticCache(model.config, max_cache_len=prompt.shape[1] + count)
    first, forward = next_token(prompt), torch.compile(next_token, dynamic=False) if compiles else next_token
    return step


def language_models(quick):
    yield (
        "Language models in bf16, with the head in FP8 too",
        ["shape       ", "work                ", "tokens/s", "vs bf16", "vs fp32"],
    )
    if importlib.util.find_spec("transformers") is None:
        return
    from transformers import LlamaConfig, LlamaForCausalLM

    for shape, sizes in ({"tiny": TINY} if quick else {"SmolLM2-135M": SMOLLM2, "Llama-3.2-1B": LLAMA_1B}).items():
        with torch.device("meta"):
            dense = LlamaForCausalLM(LlamaConfig(**sizes)).bfloat16().eval()
        for tensor in itertools.chain(dense.to_empty(device="cpu").parameters(), dense.buffers()):
            tensor.data.uniform_(-0.03, 0.03)
        models = {"ours": ours(dense, mode="inference", include="lm_head"), "bf16": dense}
        models["fp32"] = copy.deepcopy(dense).float()
        prompt, new = torch.randint(128, (1, 16 if quick else 512)), 2 if quick else 8
        reads = {
            name: each([lambda x, m=model: m(x, logits_to_keep=1)], prompt)
            for name, model in models.items()
            if HAS_BF16 or name != "bf16"
        }
        eager = {name: _decoding(model, prompt[:, :32], new, False) for name, model in models.items()}
        works = [(f"prompt of {prompt.shape[1]} tokens", prompt.shape[1], reads), ("decoding", new, eager)]
        if sizes is SMOLLM2:  # a small model is bound by Python
            compiled = _decoding(models["ours"], prompt[:, :32], new, True)
            works.append(("decoding, compiled", new, eager | {"ours": compiled}))
        for work, tokens, steps in works:
            samples = paired(steps, 5)
            speed = f"{tokens / statistics.median(samples['ours']):.1f}"
            yield shape, work, speed, *(speedup(samples, "ours", other) for other in FLOATS)


SUITES = {suite.__name__: suite for suite in (weight_only, small_layer, mxfp8, language_models)}
