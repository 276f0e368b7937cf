"""`torch.compile(fullgraph=True)` gives the eager result."""

import pytest
import torch
from support import (
    EVERY,
    ROUNDING,
    Block,
    assert_compiles,
    data,
    error,
    label,
    llama,
    mlp,
    tokens,
)
from torch import nn

import fp8bridge
from fp8bridge.kernels import devices
from fp8bridge.kernels.reference import quantize
from fp8bridge.kernels.scaling import E4M3, PER_ROW, PER_STRIP, Cast


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("options", EVERY, ids=label)
@pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
@pytest.mark.pairwise(quick=2)
def test_traced_graphs_match_for_changing_token_counts(options):
    model = fp8bridge.prepare(Block(mlp(40, 136, 24)), **options)
    assert_compiles(model, "aot_eager", [data(2, 5, 40), data(2, 9, 40), data(2, 16, 40)], ROUNDING[torch.float32])


@pytest.mark.parametrize("options", [EVERY[2], EVERY[5], EVERY[11]], ids=label)
@pytest.mark.sweep
def test_inductor_on_the_cpu(options):
    model = fp8bridge.prepare(Block(nn.Linear(200, 136)), **options)
    assert_compiles(model, "inductor", [data(21, 200)], ROUNDING[torch.float32])


@pytest.mark.parametrize("mode", ["train", "inference"])
@pytest.mark.pairwise(quick=1)
def test_a_llama(mode):
    model, ids = fp8bridge.prepare(llama(num_hidden_layers=1), mode=mode), tokens(2, 9)
    got = torch.compile(model, backend="aot_eager", fullgraph=True)(ids, use_cache=False).logits
    assert error(got, model(ids).logits) < ROUNDING[torch.float32]


def test_a_subclass_with_its_own_forward():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * nn.functional.linear(x, self.weight, self.bias)

    assert_compiles(fp8bridge.prepare(Block(Doubled(32, 48))), "aot_eager", [data(5, 32)], ROUNDING[torch.float32])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])  # which have such ops
def test_the_ops_agree_with_their_fake_implementations(device):
    x, tier = data(21, 200, device=device), "gpu" if device == "cuda" else "cpu"
    weight = quantize(data(24, 200, device=device), Cast(PER_ROW))
    for op, args in (
        (torch.ops.fp8bridge.quantize, (x, PER_STRIP, E4M3, 0, 1e-12, True, True, 16, tier)),
        (torch.ops.fp8bridge.dequantize, (*weight.t(), torch.bfloat16, tier)),
        (torch.ops.fp8bridge.matmul, (x, None, (0, 0), *weight, None, torch.float32, tier)),
    ):
        assert set(torch.library.opcheck(op.default, args, test_utils="test_faketensor").values()) == {"SUCCESS"}


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise"])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)])
def test_casts_with_a_pass_for_the_amax_are_left_for_the_compiler_to_fuse(recipe, backend, monkeypatch):
    """As on an H100. Block scales take one pass in our kernel already."""
    monkeypatch.setattr(devices, "compiler_rounds_once", lambda device: True)
    model = fp8bridge.prepare(Block(nn.Linear(40, 24)), recipe=recipe)
    graph = torch._dynamo.explain(model)(data(5, 40).requires_grad_()).graphs[0].print_readable(False)
    assert ("fp8bridge.quantize" in graph) == (recipe == "blockwise")
    assert_compiles(model, backend, [data(5, 40)], ROUNDING[torch.float32])
