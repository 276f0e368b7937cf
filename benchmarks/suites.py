"""What is measured. Each suite yields its title and column names, then one row per measurement."""

import copy
import dataclasses
import importlib.util
import itertools
import statistics
from unittest import mock

import torch
from rehearsal import COMPILER, HALF
from timing import DEVICE, HAS_BF16, HAS_CUDA, ON_GPU, as_graph, paired, peak_megabytes, read_bandwidth, speedup
from torch import nn

import fp8bridge
from fp8bridge import patches
from fp8bridge.kernels import devices

# The float model has the dtype that this machine multiplies fastest.
DTYPE, DENSE = (HALF, "bf16") if ON_GPU or HAS_BF16 else (torch.float32, "fp32")
HAS_TORCHAO = importlib.util.find_spec("torchao") is not None
LLAMA_8B_LAYERS = [(4096, 4096), (14336, 4096), (4096, 14336), (1024, 4096)]  # outputs, inputs
GPU_ROWS = (1, 4, 16, 32, 64, 65, 128, 256, 512, 1024, 1025, 4096)
PAST_THE_CACHE = 200e6 if ON_GPU else 100e6  # bytes of FP8 weights that take turns


def ours(model, **options):
    return fp8bridge.prepare(copy.deepcopy(model), **options)


def torchao_stored(model, recipe="weight_only"):
    import torchao.quantization as q

    config = q.Float8WeightOnlyConfig(set_inductor_config=False)
    if recipe != "weight_only":
        config = q.Float8DynamicActivationFloat8WeightConfig(granularity=q.PerRow(), set_inductor_config=False)
    q.quantize_(
        model := copy.deepcopy(model), config, lambda module, name: type(module) is nn.Linear and name != "lm_head"
    )
    return model


def torchao_trained(model, recipe):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), emulate=not HAS_CUDA)
    return convert_to_float8_training(copy.deepcopy(model), config=config, module_filter_fn=lambda _, n: n != "lm_head")


def patched(step, on):
    """torchao's patches are global, so they are set before each timing."""

    def run():
        step()

    names = patches.names_for("inference", "torchao inference", "helps torchao inference")
    run.set_up = lambda: (patches.enable if on else patches.disable)(names)
    return run


def linears(count, outputs, inputs):
    return nn.ModuleList(nn.Linear(inputs, outputs, bias=False, device=DEVICE, dtype=DTYPE) for _ in range(count))


def each(layers, x):
    @torch.no_grad()
    def step():
        for layer in layers:
            layer(x)

    return step


def training_step(module, x, gradient):
    def step():
        torch.autograd.grad(module(x), [x, *module.parameters()], gradient)

    return step


def weight_only(quick):
    yield (
        "Weight-only linear, replayed as a CUDA graph",
        ["outputs x inputs", "rows", "us", "vs bf16", "eager, vs bf16", "vs torchao", "of floor", "peak MB", "bf16 MB"],
    )
    bandwidth = read_bandwidth(2**20 if quick else 2**28)
    for outputs, inputs in [(64, 128)] if quick else LLAMA_8B_LAYERS:
        dense = linears(2 if quick else int(PAST_THE_CACHE / outputs / inputs) + 1, outputs, inputs)
        models = {"ours": ours(dense, mode="inference"), DENSE: dense}
        models |= {"torchao": torchao_stored(dense)} if HAS_TORCHAO else {}
        for rows in (1, 65) if quick else GPU_ROWS:
            x = torch.randn(rows, inputs, device=DEVICE, dtype=DTYPE)
            steps = {name: each(model, x) for name, model in models.items()}
            steps |= {"torchao": patched(steps["torchao"], on=False)} if HAS_TORCHAO else {}
            eager, samples = paired(steps), paired({name: as_graph(step) for name, step in steps.items()})
            seconds = statistics.median(samples["ours"]) / len(dense)
            yield (
                f"{outputs} x {inputs}",
                rows,
                f"{seconds * 1e6:.1f}",
                speedup(samples, "ours", DENSE),
                speedup(eager, "ours", DENSE),
                speedup(samples, "ours", "torchao"),
                f"{outputs * inputs / bandwidth / seconds:.0%}",
                *(peak_megabytes(each(models[name][:1], x), models[name][0]) for name in ("ours", DENSE)),
            )


def training(quick):
    yield (
        "Linear, forward and backward, eager",
        [
            "tokens x inputs x outputs",
            "recipe",
            "ms",
            f"vs {DENSE}",
            "vs torchao",
            "vs torchao compiled",
            "peak MB",
            f"{DENSE} MB",
        ],
    )
    shapes = [(8192, 8192, 8192), (8192, 4096, 14336), (8192, 4096, 4096)] if ON_GPU else [(512, 1024, 1024)]
    for (tokens, inputs, outputs), recipe in itertools.product(
        [(64, 128, 128)] if quick else shapes, ("tensorwise", "rowwise", "blockwise", "mxfp8")
    ):
        dense = nn.Sequential(*linears(1, outputs, inputs))
        models = {"ours": ours(dense, recipe=recipe), DENSE: dense}
        if HAS_TORCHAO and recipe in ("tensorwise", "rowwise"):
            models["torchao"] = torchao_trained(dense, recipe)
            if HAS_CUDA:
                torch.compiler.reset()
                models["compiled"] = torch.compile(torchao_trained(dense, recipe), dynamic=False)
        x = torch.randn(tokens, inputs, device=DEVICE, dtype=DTYPE, requires_grad=True)
        gradient = torch.randn(tokens, outputs, device=DEVICE, dtype=DTYPE)
        steps = {name: training_step(model, x, gradient) for name, model in models.items()}
        samples = paired(steps)
        yield (
            f"{tokens} x {inputs} x {outputs}",
            recipe,
            f"{statistics.median(samples['ours']) * 1e3:.2f}",
            *(speedup(samples, "ours", other) for other in (DENSE, "torchao", "compiled")),
            *(peak_megabytes(steps[name], models[name]) for name in ("ours", DENSE)),
        )


def torchao_backend(quick):
    yield 'prepare(backend="torchao") against torchao set up by hand', ["mode", "recipe", "rows", "width", "speed"]
    if not HAS_TORCHAO:
        return
    many, width = (64, 128) if quick else (8192, 4096) if ON_GPU else (512, 1024)
    dense = nn.Sequential(*linears(1, width, width))
    cases = [("train", "tensorwise", many), ("train", "rowwise", many), ("inference", "weight_only", 1)]
    for mode, recipe, rows in cases + [("inference", "rowwise", count) for count in (1, many) if HAS_CUDA]:
        x = torch.randn(rows, width, device=DEVICE, dtype=DTYPE, requires_grad=True)
        by_hand = torchao_trained(dense, recipe) if mode == "train" else torchao_stored(dense, recipe)
        models = {"ours": ours(dense, backend="torchao", mode=mode, recipe=recipe), "hand": by_hand}
        gradient = torch.randn_like(x)
        steps = {
            n: training_step(m, x, gradient) if mode == "train" else each(list(m) * 8, x) for n, m in models.items()
        }
        samples = paired({name: patched(step, on=name == "ours") for name, step in steps.items()})
        yield mode, recipe, rows, width, speedup(samples, "ours", "hand")


class FeedForward(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.gate, self.up, self.down = *linears(2, hidden, width), *linears(1, width, hidden)

    def forward(self, x):
        normed = self.norm(x)
        return x + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))


def compiled(quick):
    yield (
        "A Llama feed-forward block under torch.compile",
        ["work", "rows", "ms", f"vs {DENSE} compiled", "vs our recipe in plain torch", "vs torchao compiled"],
    )
    if quick and not ON_GPU:
        return
    many, width, hidden = (32, 64, 128) if quick else (8192, 4096, 14336) if ON_GPU else (512, 576, 1536)
    dense = FeedForward(width, hidden).to(DEVICE, DTYPE)
    for recipe, rows in (("tensorwise", many), ("rowwise", many), ("weight_only", 1))[:: 2 if quick else 1]:
        torch.compiler.reset()
        mode = "inference" if recipe == "weight_only" else "train"
        names = ["ours"] if ON_GPU else ["ours", "plain"]  # on a GPU, these casts are plain torch already
        models = {name: ours(dense, mode=mode, recipe=recipe) for name in names} | {DENSE: dense}
        if HAS_TORCHAO and mode == "train":
            models["torchao"] = torchao_trained(dense, recipe)
        x = torch.randn(rows, width, device=DEVICE, dtype=DTYPE, requires_grad=mode == "train")
        gradient, steps = torch.randn_like(x), {}
        for name, model in models.items():
            model = torch.compile(model, fullgraph=True, dynamic=False, backend=COMPILER)
            step = training_step(model, x, gradient) if mode == "train" else each([model], x)
            if name == "plain":
                step = mock.patch.multiple(devices, _HAS_TRITON=False, _HAS_C_KERNELS=False)(step)
            steps[name] = as_graph(step) if ON_GPU and mode == "inference" else step
        samples = paired(steps)
        milliseconds = f"{statistics.median(samples['ours']) * 1e3:.2f}"
        yield recipe, rows, milliseconds, *(speedup(samples, "ours", other) for other in (DENSE, "plain", "torchao"))


def whole_models(quick):
    name = "Llama-8B's widths and 8 of its layers" if ON_GPU else "SmolLM2-135M's shape"
    yield f"A model of {name}", ["work", "ms", f"vs {DENSE}", "vs torchao", "peak MB", f"{DENSE} MB"]
    if importlib.util.find_spec("transformers") is None:
        return
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = (
        (128, 64, 128, 1, 2, 1)
        if quick
        else (128256, 4096, 14336, 8, 32, 8)
        if ON_GPU
        else (49152, 576, 1536, 30, 9, 3)
    )
    keys = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    with DEVICE:
        dense = LlamaForCausalLM(
            LlamaConfig(**dict(zip(keys.split(), sizes, strict=True)), tie_word_embeddings=not ON_GPU)
        )
    dense = dense.to(DTYPE).eval()
    batch = torch.randint(sizes[0], (4, 2048) if ON_GPU and not quick else (2, 16 if quick else 128), device=DEVICE)
    prompt, new = batch[:1, :8], 2 if quick else 16

    def decode(model):
        options = {"max_new_tokens": new, "min_new_tokens": new, "do_sample": False, "pad_token_id": 0}
        return lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)

    def one_token(model):
        mask = torch.zeros(1, 1, 1, 1, device=DEVICE, dtype=DTYPE)  # to build one, transformers would wait for the GPU
        return torch.no_grad()(lambda: model(prompt[:, :1], attention_mask=mask, use_cache=False))

    def train(model):
        return lambda: torch.autograd.grad(model(batch, labels=batch, use_cache=False).loss, list(model.parameters()))

    works = {f"generate {new} tokens": decode} | ({"one token, as a CUDA graph": one_token} if ON_GPU else {})
    for title, work in (works | {f"training step, {batch.numel()} tokens": train}).items():
        models = {"ours": ours(dense, mode="train" if work is train else "inference"), DENSE: dense}
        if HAS_TORCHAO:
            models["torchao"] = torchao_trained(dense, "tensorwise") if work is train else torchao_stored(dense)
        steps = {name: work(model) for name, model in models.items()}
        steps |= {"torchao": patched(steps["torchao"], on=False)} if HAS_TORCHAO else {}
        samples = paired({name: as_graph(step) if work is one_token else step for name, step in steps.items()})
        yield (
            title,
            f"{statistics.median(samples['ours']) * 1e3:.1f}",
            *(speedup(samples, "ours", other) for other in (DENSE, "torchao")),
            *(peak_megabytes(steps[name], models[name]) for name in ("ours", DENSE)),
        )


SUITES = {suite.__name__: suite for suite in (weight_only, training, torchao_backend, compiled, whole_models)}
