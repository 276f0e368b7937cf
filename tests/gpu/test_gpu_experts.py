"""The kernels of experts and of FP8 gradients, and the self-tests that every GPU kernel must pass."""

import contextlib
import copy

import gradient_checks
import pytest
import rehearsal
import torch
from cuda_rules import strict_scaled_grouped_mm
from expert_checks import EXPERTS, moe
from kernel_checks import assert_same, uneven
from rehearsal import GPU, HALF
from support import ROUNDING, data, error
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fp8bridge
from fp8bridge import Fp8Warning, kernels
from fp8bridge.kernels import (
    casts,
    devices,
    group_casts,
    grouped,
    ops,
    plans,
    proofs,
    scaled_grouped_mm,
    self_tests,
)
from fp8bridge.kernels.scaling import E4M3, E5M2, MX, PER_ROW, PER_STRIP, PER_TENSOR, PER_TILE, POWER_OF_TWO, Cast
from fp8bridge.tensor.recipes import TRAINING

pytestmark = pytest.mark.gpu
DEVICE, FP8_SUMS = torch.device(GPU), 0 if rehearsal.IS_ON else 1e-3
CASTS = [Cast(PER_TENSOR, E5M2), Cast(PER_ROW, rule=POWER_OF_TWO), Cast(PER_STRIP), MX]


@pytest.mark.parametrize("cast", CASTS, ids=lambda cast: str(cast.block))
def test_the_casts_of_experts(cast):
    self_tests.quantize_groups(DEVICE, cast, HALF, True, True, True, False)
    self_tests.quantize_groups(DEVICE, cast, torch.float32, False, True, False, False)
    self_tests.quantize_groups(DEVICE, cast, HALF, True, False, False, True)
    self_tests.quantize_stack(DEVICE, Cast(PER_TILE) if cast.block == PER_STRIP else cast, HALF, True, True)


def test_the_other_self_tests_pass():
    self_tests.quantize(DEVICE, Cast(PER_ROW), E4M3, HALF, False, True)
    self_tests.quantize(DEVICE, Cast(PER_TENSOR), torch.float32, HALF, True, False)
    self_tests.quantize_product(DEVICE, Cast(PER_ROW), HALF)
    self_tests.encode(DEVICE, Cast((64, 128)), torch.float32, HALF)
    self_tests.dequantize(DEVICE, MX, HALF)
    self_tests.row_major(DEVICE)
    for block in (PER_TENSOR, PER_TILE):
        self_tests.measure(DEVICE, block, torch.float32, HALF)
    for weights in (None, HALF, torch.float32):
        self_tests.combine(DEVICE, HALF, weights, HALF)
    ours = ops.kernels_of("gpu").grouped
    self_tests.grouped_matmul(DEVICE, HALF, Cast((0, 1)), HALF, True, False, ours.matmul)
    self_tests.grouped_outer(DEVICE, MX, MX, HALF, ours.outer)


def step(experts, device, dtype=torch.float32):
    """Expert 1 gets no token, and index 4 is a route to another rank."""
    x, weights = data(40, 64, dtype=dtype), data(40, 2, seed=1, dtype=dtype).softmax(1)
    chosen = torch.tensor([[0, 2], [3, 4], [2, 3], [3, 0]]).repeat(10, 1).to(device)
    x, weights, experts = x.to(device).requires_grad_(), weights.to(device).requires_grad_(), copy.deepcopy(experts)
    experts._is_expert_parallel = True
    out = experts.to(device, dtype)(x, chosen, weights)
    leaves = [x, weights, *(each for each in experts.parameters() if each.requires_grad)]
    return [out, *torch.autograd.grad(out, leaves, data(40, 64, seed=2, dtype=dtype, device=device))]


def on_the_reference(experts, dtype=torch.float32):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "tier", lambda device: "reference")
        patch.setattr(devices, "capability", lambda device: 0)
        patch.setattr(plans, "remember", lambda key, plan: plan)
        plans.KNOWN.clear()
        return step(experts, "cpu", dtype)


def prepared(family="qwen3_moe", **options):
    pytest.importorskip("transformers", minversion="5.17")
    return fp8bridge.prepare(moe(family), **options).get_submodule(EXPERTS)


def assert_near(got, want):
    """On a card, other sums flip roundings in the second matmul's input."""
    errors = [error(*pair) for pair in zip(got, want, strict=True)]
    assert all(each < (1e-4 if rehearsal.IS_ON else 0.02) for each in errors), errors  # max() would miss a NaN


@pytest.mark.parametrize(
    ("family", "options"),
    [*(("qwen3_moe", {"recipe": each}) for each in TRAINING), ("gpt_oss", {}), ("qwen3_moe", {"mode": "inference"})],
    ids=str,
)
def test_a_step_of_experts_equals_the_reference(family, options):
    experts = prepared(family, **options)
    assert_near(step(experts, GPU), on_the_reference(experts))


def test_a_recomputation_saves_the_same_though_only_the_forward_ran_under_a_dispatch_mode():
    class Counted(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = prepared(recipe="blockwise")
            self.experts._is_expert_parallel = True

        def forward(self, *args):
            with FlopCounterMode(display=False):
                return checkpoint(self.experts, *args, use_reentrant=False)

    model = Counted()
    assert_near(step(model, GPU), on_the_reference(model.experts))


@pytest.mark.parametrize("recipe", gradient_checks.RECIPES)
def test_fp8_gradients(recipe):
    gradient_checks.linear_matches(GPU, recipe, HALF, FP8_SUMS)
    gradient_checks.experts_match(GPU, recipe, HALF, False, FP8_SUMS)


def test_torchs_grouped_matmul(monkeypatch):
    """Without a card, on a stand-in that has its rules."""
    rows, is_stand_in = Cast(PER_ROW), rehearsal.IS_ON
    if not (is_stand_in or scaled_grouped_mm.takes(DEVICE, rows, rows, torch.bfloat16)):
        pytest.skip("it needs sm90")
    with strict_scaled_grouped_mm() if is_stand_in else contextlib.nullcontext() as calls:
        self_tests.grouped_matmul(DEVICE, rows, rows, torch.bfloat16, False, True, scaled_grouped_mm.matmul)
        self_tests.grouped_outer(DEVICE, rows, rows, torch.bfloat16, scaled_grouped_mm.outer)
        monkeypatch.setattr(devices, "has_grouped_row_scaling", lambda device: True)
        ends, x = torch.tensor([3, 3, 140], dtype=torch.int32, device=GPU), uneven(150, 64, 0).to(GPU)
        _, columns, padded = group_casts.operands(x, None, rows, ends)
        got = grouped.outer(columns, columns, padded, torch.bfloat16, by_rows=True)
    assert not is_stand_in or calls == [3, 2, 2], "the two self-tests, and then the call that chose it"
    want = ops.kernels_of("gpu").grouped.outer(columns, columns, padded, torch.float32)
    assert 0 < error(got, want) < ROUNDING[torch.bfloat16] and not got[1].any()


@pytest.mark.usefixtures("with_self_tests")
def test_where_no_triton_kernel_compiles_the_results_are_still_right(monkeypatch):
    def fails(*args):
        raise RuntimeError("ptxas exited with 1")

    experts = prepared(recipe="blockwise")
    want = on_the_reference(experts)
    monkeypatch.setattr("fp8bridge.kernels.gpu.launch.Launch.__call__", fails)
    with pytest.warns(Fp8Warning, match="ptxas") as said:
        assert_near(step(experts, GPU), want)
    assert len(said) == len({each.kernel for each in proofs.failures()}) >= 5
    assert "an expert at a time" in fp8bridge.report(experts).layers[0].kernel


@pytest.mark.usefixtures("with_self_tests")
@pytest.mark.parametrize("block", [PER_TENSOR, PER_ROW], ids=str)
@pytest.mark.parametrize("dim", [0, 1])
def test_a_rank_whose_cast_has_failed_exchanges_what_the_others_do(block, dim, monkeypatch):
    def cast():
        sent = []

        def maximum(bits):
            sent.append(bits.shape)
            bits.clamp_(min=torch.tensor(7.0).view(torch.int32).item())

        return kernels.operands(x.to(GPU), Cast(block), Cast(block), casts.Shared(dim, 300, maximum)), sent

    x = uneven(140, 270, 0) / 100
    want, sent_by_kernel = cast()
    monkeypatch.setattr("fp8bridge.kernels.self_tests.quantize", lambda *form: 1 / 0)
    proofs.VERDICTS.clear()
    kernels.plans.KNOWN.clear()
    with pytest.warns(Fp8Warning, match="'cast' failed"):
        got, sent = cast()
    assert sent == sent_by_kernel != []
    for ours, theirs in zip(got, want, strict=True):
        assert_same(ours, theirs._replace(codes=theirs.codes.cpu(), scale=theirs.scale.cpu()))
