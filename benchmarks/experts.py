"""One layer of stacked experts, against each of transformers' own implementations in bf16."""

import copy
import statistics

import torch
from rehearsal import HALF
from timing import DEVICE, ON_GPU, as_graph, paired, peak_megabytes, speedup

import fp8bridge

IMPLEMENTATIONS = ("eager", "batched_mm", "grouped_mm")


def _layer(count, hidden, width, active):
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    sizes = {"num_experts": count, "hidden_size": hidden, "moe_intermediate_size": width, "num_experts_per_tok": active}
    with torch.device("meta"):
        layer = Qwen3MoeExperts(Qwen3MoeConfig(**sizes)).to(HALF)
    for parameter in layer.to_empty(device=DEVICE).parameters():
        parameter.data.normal_(std=0.02)
    return layer


def _step(layer, implementation, x, active, trains):
    """Each call takes other experts, so that they do not stay in the cache."""
    routes = [torch.rand(len(x), layer.num_experts, device=DEVICE).topk(active) for _ in range(16)]

    def step():
        routes.append(routes.pop(0))
        if implementation:
            layer.config._experts_implementation = implementation
        with torch.set_grad_enabled(trains):
            out = layer(x, routes[0].indices, routes[0].values.to(HALF))
        return torch.autograd.grad(out, [x, *layer.parameters()], x) if trains else out

    return step


def _repeated(step, count):
    return lambda: [step() for _ in range(count)]


def experts(quick):
    count, hidden, width, active = (4, 64, 32, 2) if quick else (64, 2048, 768, 8)
    columns = ("recipe           ", "tokens", "ms     ", "vs bf16", "its fastest", "peak MB", "bf16 MB")
    yield f"A layer of {count} experts of {hidden} x {width}, with {active} active", columns
    dense = _layer(count, hidden, width, active)
    cases = [("inference", "weight_only", (1, 8, 64)), ("inference", "blockwise", (1, 4096) if ON_GPU else (1,))]
    cases += [("train", recipe, (4096,)) for recipe in ("tensorwise", "blockwise") if ON_GPU]
    for mode, recipe, sizes in cases:
        ours = fp8bridge.prepare(copy.deepcopy(dense), mode=mode, recipe=recipe)
        for tokens in [8] if quick else sizes:
            x = torch.randn(tokens, hidden, device=DEVICE, dtype=HALF, requires_grad=mode == "train")
            names = [name for name in IMPLEMENTATIONS if name != "batched_mm" or tokens <= 8]  # it copies per route
            steps = {name: _step(dense, name, x, active, mode == "train") for name in names}
            timed = steps = steps | {"ours": _step(ours, None, x, active, mode == "train")}
            calls = 1
            if ON_GPU and tokens <= 8:  # decoding, as a server runs it. `eager` waits for the GPU, so it has no graph.
                names, calls = [name for name in names if name != "eager"], 1 if quick else 8
                timed = {name: as_graph(_repeated(steps[name], calls)) for name in (*names, "ours")}
            samples = paired(timed)
            fastest = min(names, key=lambda name: statistics.median(samples[name]))
            yield (
                recipe + ", train" * (mode == "train"),
                tokens,
                f"{statistics.median(samples['ours']) / calls * 1e3:.2f}",
                speedup(samples, "ours", fastest),
                fastest,
                peak_megabytes(steps["ours"], ours),
                peak_megabytes(steps[fastest], dense),
            )


SUITES = {"experts": experts}
