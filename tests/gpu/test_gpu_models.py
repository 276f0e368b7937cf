"""Whole models on the GPU's kernels give their eager result as CUDA graphs, and under `torch.compile`."""

import pytest
import rehearsal
import torch
from cuda_graphs import captured
from expert_checks import moe
from rehearsal import COMPILER, GPU, HALF
from support import FP8_GRADIENT, FP8_OUTPUT, error, llama, tokens

import fp8bridge

pytestmark = pytest.mark.gpu
pytest.importorskip("transformers")
CASES = [("inference", "weight_only"), ("train", "tensorwise"), ("train", "rowwise"), ("train", "blockwise")]
BUILDS = {"llama": lambda: llama(num_hidden_layers=1), "experts": moe}
EVERY = [(name, *case) for case in CASES for name in BUILDS]
every = pytest.mark.parametrize(("name", "mode", "recipe"), EVERY[1:3] if rehearsal.IS_ON else EVERY)


def step_of(model, ids, mode):
    """With a mask of its own, because transformers reads the positions on the host to build one."""
    mask = torch.full((ids.shape[1],) * 2, -torch.inf, dtype=HALF, device=GPU).triu(1)[None, None]

    def step():
        with torch.set_grad_enabled(mode == "train"):
            logits = model(ids, attention_mask=mask, use_cache=False).logits
        found = torch.autograd.grad(logits.float().square().sum(), list(model.parameters())) if mode == "train" else ()
        return logits.detach(), torch.cat([each.flatten() for each in (*found, logits.detach())])

    return step


@every
def test_as_a_cuda_graph(name, mode, recipe):
    model, ids = fp8bridge.prepare(BUILDS[name]().to(GPU, HALF), mode=mode, recipe=recipe), tokens(2, 8).to(GPU)
    step = step_of(model, ids, mode)
    replay = captured(step)
    ids.copy_(tokens(2, 8, seed=1))
    (got_logits, got), (want_logits, want) = replay(), step()
    assert torch.equal(got_logits, want_logits) and error(got, want) < 0.01  # torch's backward adds with atomics


@every
def test_compiled_whole(name, mode, recipe):
    """Fused casts skip a rounding, which flips codes, so the two runs differ as either does from float."""
    torch.compiler.reset()
    model, ids = fp8bridge.prepare(BUILDS[name]().to(GPU, HALF), mode=mode, recipe=recipe), tokens(2, 8).to(GPU)
    want_logits, want = step_of(model, ids, mode)()
    got_logits, got = step_of(torch.compile(model, backend=COMPILER, fullgraph=True), ids, mode)()
    assert error(got_logits, want_logits) < FP8_OUTPUT and error(got, want) < FP8_GRADIENT
