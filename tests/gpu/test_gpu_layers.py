"""Layers on the GPU's kernels: against the reference, compiled, as CUDA graphs, and sharded on one card."""

import copy
import math

import pytest
import rehearsal
import torch
from cuda_graphs import captured
from expert_checks import OwnExperts
from kernel_checks import assert_same, uneven
from ranks import device, mesh, values
from rehearsal import COMPILER, GPU, HALF
from sharded_checks import assert_same_step, both
from support import EVERY, ROUNDING, Block, assert_compiles, data, error, forward_backward, label, mlp
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import fp8bridge
from fp8bridge.kernels import devices, plans, proofs, reference
from fp8bridge.kernels.scaling import PER_ROW, PER_TENSOR, Cast
from fp8bridge.parallel.dtensors import Peers
from fp8bridge.tensor import splits

pytestmark = pytest.mark.gpu
NATIVE = [options for options in EVERY if options["backend"] == "native"]
TRAINED = [options for options in NATIVE if options["mode"] == "train"]
every = pytest.mark.parametrize("options", NATIVE[::3] if rehearsal.IS_ON else EVERY, ids=label)


@pytest.mark.parametrize("options", NATIVE, ids=label)
def test_a_step_equals_the_reference(options, monkeypatch):
    model, x = fp8bridge.prepare(mlp(150, 70).to(GPU), **options), data(3, 7, 150, device=GPU)
    got = forward_backward(model, x)
    with torch.no_grad():
        assert torch.equal(model(x), got["output"])
    monkeypatch.setattr(devices, "tier", lambda device: "reference")
    monkeypatch.setattr(devices, "capability", lambda device: 0)
    plans.KNOWN.clear()
    tolerance = ROUNDING[torch.float32] + 1e-3 * (not rehearsal.IS_ON)  # FP8 tensor cores add with about 14 bits
    assert all(error(got[name], want) < tolerance for name, want in forward_backward(model, x).items())


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", "mxfp8"][rehearsal.IS_ON :])
def test_dithered_layers_and_experts_give_the_result_of_the_reference(recipe, monkeypatch):
    def outputs():
        return layer(x), experts(x[:, :32].contiguous(), torch.tensor([5, 0, 16], device=GPU))

    model = nn.ModuleDict({"layer": mlp(150, 70), "experts": OwnExperts()})
    stored = fp8bridge.prepare(copy.deepcopy(model), mode="inference", recipe=recipe, include="experts")
    for each, source in zip(model.parameters(), stored.parameters(), strict=True):
        each.data = values(source) + data(*each.shape) * 2e-4
    layer, experts = fp8bridge.prepare(model.to(GPU), recipe=recipe, include="experts").values()
    assert layer[0].fp8_dither and experts.fp8_dither
    x = data(21, 150, device=GPU)
    got = outputs()
    monkeypatch.setattr(devices, "tier", lambda device: "reference")
    monkeypatch.setattr(devices, "capability", lambda device: 0)
    plans.KNOWN.clear()
    # Between the two products of the experts, another order of summation may flip a rounding.
    limits = (ROUNDING[torch.float32], ROUNDING[torch.float32]) if rehearsal.IS_ON else (1e-3, 0.01)
    assert all(error(a, b) < limit for a, b, limit in zip(got, outputs(), limits, strict=True))


@every
def test_a_compiled_layer(options):
    """The compiler fuses casts, and skips roundings in them, which flips a few codes."""
    torch.compiler.reset()
    model = fp8bridge.prepare(Block(nn.Linear(128, 144)).to(GPU, HALF), **options)
    is_fused = options["recipe"] in ("tensorwise", "rowwise") or options["backend"] != "native"
    inputs = [data(count, 128, dtype=HALF, device=GPU) for count in (32, 21)]
    assert_compiles(model, COMPILER, inputs, 0.03 if is_fused and not rehearsal.IS_ON else ROUNDING[HALF])


@every
@pytest.mark.parametrize("widths", [(256, 384), (200, 33)][rehearsal.IS_ON :], ids=str)
def test_a_cuda_graph_captures_forward_and_backward(options, widths):
    model = fp8bridge.prepare(mlp(*widths, dtype=HALF).to(GPU), **options)
    x = data(21, widths[0], dtype=HALF, device=GPU).requires_grad_()
    leaves = [x, *(p for p in model.parameters() if p.requires_grad)]

    def step():
        out = model(x)
        return out.detach(), *torch.autograd.grad(out.square().mean(), leaves)

    replay = captured(step)
    x.data.copy_(data(21, widths[0], seed=5) * 30)
    assert all(torch.equal(got, want) for got, want in zip(replay(), step(), strict=True))


def sharded_steps(options):
    """The halves differ in size, so that a scale of one rank's own would show. 161 rows split unevenly."""
    size = mesh().size()
    for (inputs, outputs), style in (((40, 161), None), ((32, 256), "colwise"), ((256, 32), "rowwise")):
        model, x = mlp(inputs, outputs), data(9, inputs)
        model[0].weight.data[-10:, -10:] *= 8
        x[:, :10] *= 5
        over, plan = (mesh(tp=size), {"0": whole_style(style)}) if style else (None, "auto")
        assert_same_step(*both(model, options, over, plan), x)


def whole_style(name):
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    return (
        ColwiseParallel(output_layouts=Replicate()) if name == "colwise" else RowwiseParallel(input_layouts=Replicate())
    )


@pytest.mark.parametrize("options", NATIVE[: 5 if rehearsal.IS_ON else None], ids=label)
def test_sharded_layers_get_the_codes_of_one_process(one_card, options):
    one_card.run(sharded_steps, options)


def casts_its_columns(block, width):
    over = mesh()
    step, whole = math.ceil(width / over.size()), uneven(9, width, 0)
    start = step * over.get_local_rank()
    mine, split = slice(start, start + step), splits.Split(1, start, step, width, Peers(over, 0))
    got = splits.quantize(whole[:, mine].to(device()), Cast(block), split)
    want = reference.quantize(whole, Cast(block))
    assert_same(got, want._replace(codes=want.codes[:, mine]))


@pytest.mark.parametrize("block", [PER_TENSOR, PER_ROW], ids=str)
@pytest.mark.parametrize("width", [256, 255, 48])
def test_a_ranks_columns_get_the_scales_of_the_whole_and_no_padding(one_card, block, width):
    """A layer's output would not show a scale that is off by a power of two. Of 255, only the last part is ragged."""
    one_card.run(casts_its_columns, block, width)


def mixed_precision(options):
    sharded, whole = both(mlp(32, 160), options, mp_policy=MixedPrecisionPolicy(param_dtype=HALF))
    x = data(9, 32, dtype=HALF, device=device())
    got, want = forward_backward(sharded, x), forward_backward(whole.to(HALF), x)
    assert torch.equal(got["output"], want["output"])
    assert all(error(values(got[name]), want[name]) < ROUNDING[HALF] for name in want)


@pytest.mark.parametrize("options", TRAINED, ids=label)
def test_fsdp_casts_its_fp32_shards_as_the_policy_rounds_them(one_card, options):
    one_card.run(mixed_precision, options)


def saves_and_loads(folder):
    def wrapped(seed):
        return nn.parallel.DistributedDataParallel(fp8bridge.prepare(mlp(32, 48, seed=seed).to(device())))

    fp8bridge.save(model := wrapped(0), folder)
    fp8bridge.load(other := wrapped(1), folder)
    assert torch.equal(other.module[0].weight, model.module[0].weight)


def test_a_checkpoint_over_a_group_without_a_cpu_backend(one_card, tmp_path):
    one_card.run(saves_and_loads, tmp_path / "checkpoint")


@pytest.mark.usefixtures("with_self_tests")
@pytest.mark.parametrize("dynamic", [None, True])
def test_kernels_pass_their_self_tests_when_a_compiled_step_is_their_first_use(dynamic):
    torch.compiler.reset()
    model, x = fp8bridge.prepare(Block(nn.Linear(128, 144)).to(GPU), recipe="blockwise"), data(21, 128, device=GPU)
    got = forward_backward(torch.compile(model, backend=COMPILER, fullgraph=True, dynamic=dynamic), x)
    assert {"cast", "triton"} <= {key[0] for key in proofs.VERDICTS} and not proofs.failures()
    assert error(got["input"], forward_backward(model, x)["input"]) < ROUNDING[HALF]
