"""`torch.compile(fullgraph=True)` and CUDA graphs give the eager result."""

import pytest
import torch
from support import EVERY, ROUNDING, data, error, forward_backward, label, llama, mlp, sampled, tokens
from torch import nn

import fp8bridge
from fp8bridge.kernels.formats import E4M3, PER_ROW, PER_STRIP, Cast
from fp8bridge.kernels.reference import quantize


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compare(model, backend, inputs, tolerance):
    wanted = [forward_backward(model, x) for x in inputs]
    model.compile(backend=backend, fullgraph=True)
    for x, want in zip(inputs, wanted, strict=True):
        got = forward_backward(model, x)
        assert got.keys() == want.keys()
        assert all(error(got[name], want[name]) <= tolerance for name in want)
        with torch.no_grad():
            assert error(model(x), want["output"]) <= tolerance


class Block(nn.Module):
    """dynamo leaves torch's own containers alone when they are the root."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


@pytest.mark.parametrize("options", sampled(EVERY), ids=label)
def test_traced_graphs_match_for_changing_token_counts(options):
    model = fp8bridge.prepare(Block(mlp(40, 136, 24)), **options)
    compare(model, "aot_eager", [data(2, 5, 40), data(2, 9, 40), data(2, 16, 40)], ROUNDING[torch.float32])


@pytest.mark.parametrize("options", [EVERY[2], EVERY[5], EVERY[11]], ids=label)
@pytest.mark.sweep
def test_inductor_on_the_cpu(options):
    model = fp8bridge.prepare(Block(nn.Linear(200, 136)), **options)
    compare(model, "inductor", [data(21, 200)], ROUNDING[torch.float32])


@pytest.mark.parametrize("mode", ["train", "inference"])
def test_a_llama(mode):
    model, ids = fp8bridge.prepare(llama(num_hidden_layers=1), mode=mode), tokens(2, 9)
    got = torch.compile(model, backend="aot_eager", fullgraph=True)(ids, use_cache=False).logits
    assert error(got, model(ids).logits) < ROUNDING[torch.float32]


def test_a_subclass_with_its_own_forward():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * nn.functional.linear(x, self.weight, self.bias)

    compare(fp8bridge.prepare(Block(Doubled(32, 48))), "aot_eager", [data(5, 32)], ROUNDING[torch.float32])


def test_the_ops_agree_with_their_fake_implementations(device):
    x, tier = data(21, 200, device=device), "gpu" if device == "cuda" else "cpu"
    weight = quantize(data(24, 200, device=device), Cast(PER_ROW))
    for op, args in (
        (torch.ops.fp8bridge.quantize, (x, PER_STRIP, E4M3, 0, 1e-12, True, True, 16, tier)),
        (torch.ops.fp8bridge.dequantize, (*weight.t(), torch.bfloat16, tier)),
        (torch.ops.fp8bridge.matmul, (x, None, (0, 0), *weight, None, torch.float32, tier)),
    ):
        assert set(torch.library.opcheck(op.default, args, test_utils="test_faketensor").values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.parametrize("options", EVERY, ids=label)
def test_inductor_on_a_gpu(options):
    """Inductor fuses torchao's casts, and skips roundings in them, which flips a few codes."""
    model = fp8bridge.prepare(Block(nn.Linear(256, 384)).to("cuda", torch.bfloat16), **options)
    inputs = [data(count, 256, dtype=torch.bfloat16, device="cuda") for count in (32, 21)]
    compare(model, "inductor", inputs, ROUNDING[torch.bfloat16] if options["backend"] == "native" else 0.03)


@pytest.mark.gpu
@pytest.mark.parametrize("options", EVERY, ids=label)
@pytest.mark.parametrize("widths", [(256, 384), (200, 33)], ids=str)
def test_a_cuda_graph_captures_forward_and_backward(options, widths):
    """Capture fails on any host synchronisation."""
    model = fp8bridge.prepare(mlp(*widths, dtype=torch.bfloat16).cuda(), **options)
    x = data(21, widths[0], dtype=torch.bfloat16, device="cuda").requires_grad_()
    leaves = [x, *(p for p in model.parameters() if p.requires_grad)]

    def step():
        out = model(x)
        return out.detach(), *torch.autograd.grad(out.square().sum(), leaves)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    x.data.copy_(data(21, widths[0], seed=5) * 30)
    graph.replay()
    assert all(torch.equal(got, want) for got, want in zip(captured, step(), strict=True))
