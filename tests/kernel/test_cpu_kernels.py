"""The C kernels, on each instruction set that this processor has, against the reference and torch's own casts."""

import kernel_checks as checks
import pytest
import torch
from support import ROUNDING, data, error
from torch.utils._python_dispatch import TorchDispatchMode

import fp8bridge
from fp8bridge import Error, kernels
from fp8bridge.kernels import choice, panels, plans, reference
from fp8bridge.kernels.scaling import E4M3, E5M2, FLOAT_DTYPES, PER_ROW, PER_TENSOR, PER_TILE, Cast, Scaled

_cpu = pytest.importorskip("fp8bridge.kernels._cpu", reason="the C kernels are not built")


@pytest.fixture(autouse=True, params=_cpu.instruction_sets())
def instruction_set(request):
    _cpu.select(request.param)
    assert kernels.choose(torch.device("cpu"), None, Cast(PER_ROW)).name == f"cpu ({request.param})"
    yield
    _cpu.select(_cpu.instruction_sets()[-1])


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_all_256_codes(dtype):
    checks.every_code_decodes("cpu", dtype)
    checks.every_rounding_boundary_encodes("cpu", dtype)
    for x_dtype in FLOAT_DTYPES:
        checks.every_finite_code_multiplies("cpu", dtype, x_dtype)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_casts_as_torch_does(source, dtype):
    largest = torch.finfo(dtype).max
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(source)
    x = x[x.isfinite()].clamp(-largest, largest)[None]
    got = kernels.quantize(x, Cast(PER_TENSOR, dtype))
    assert torch.equal(got.codes.view(torch.uint8), x.to(dtype).view(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_results_round_to_16_bits_as_torch_does(dtype):
    values = data(50_000, 1) * (data(50_000, 1, seed=1) * 8).exp()
    values[:3, 0] = torch.tensor([float("nan"), float("inf"), 65520.0])
    got = kernels.dequantize(Scaled(torch.ones(50_000, 1).to(E4M3), values, PER_ROW), dtype)
    torch.testing.assert_close(got, values.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_casts_match_the_reference_bit_for_bit():
    for seed in range(200):
        checks.casts_match("cpu", seed)


def test_matmuls_match_the_reference():
    for seed in range(200):
        checks.matmuls_match("cpu", seed)


def test_mx_matches_the_reference():
    checks.mx_edges_match("cpu")
    for seed in range(100):
        checks.mx_matches("cpu", seed, sizes=checks.SIZES if seed > 3 else (3, 531, 1100))


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_sizes_that_span_tasks_on_any_number_of_threads(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for seed in range(5):
            checks.casts_match("cpu", seed, sizes=(300, 1100, 2049))
            checks.matmuls_match("cpu", seed, sizes=(3, 531, 1100))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_non_finite_values_are_not_laundered(value):
    for block in checks.BLOCKS:
        for rule in range(3):
            checks.non_finite_survives("cpu", block, rule, value)


def test_the_reference_matches_float64_on_the_dequantized_values():
    for a_block, b_block in checks.SCALE_PAIRS:
        a = reference.quantize(checks.uneven(37, 300, 0), Cast(a_block))
        b = reference.quantize(checks.uneven(131, 300, 5), Cast(b_block))
        want = reference.dequantize(a, torch.float64) @ reference.dequantize(b, torch.float64).t()
        with torch.autocast("cpu"):
            assert error(reference.matmul(a, b, None, torch.float32), want) < 1e-6


def test_operands_that_would_be_read_out_of_bounds_are_refused():
    weight = kernels.quantize(data(8, 32), Cast(PER_ROW))
    with pytest.raises(Error, match="width 16"):
        kernels.matmul(data(2, 16), weight, None, torch.float32)
    with pytest.raises(Error, match="bias of shape"):
        kernels.matmul(data(2, 32), weight, data(7), torch.float32)
    with pytest.raises(Error, match="one device"):
        kernels.matmul(data(2, 32, device="meta"), weight, None, torch.float32)
    weight.codes.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        kernels.matmul(data(2, 32), weight, None, torch.float32)


@pytest.mark.parametrize("size", [1e-30, 1e-3, 1.0, 1e30])
@pytest.mark.parametrize("flushes", [False, True])
def test_one_token_of_any_size_meets_every_code(size, flushes):
    every = torch.arange(256, dtype=torch.uint8)
    codes = every[every.view(E4M3).float().isfinite()].diag().view(E4M3)
    weight, x = Scaled(codes, torch.full((1, 1), 0.5), PER_TENSOR), (data(1, 254).abs() + 1) * size
    want = reference.matmul(x, weight, None, torch.float32)
    torch.set_flush_denormal(flushes)
    try:
        got = kernels.matmul(x, weight, None, torch.float32)
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(got, want)
    for value in (torch.nan, torch.inf):
        x[0, 5] = value
        assert not kernels.matmul(x, weight, None, torch.float32).isfinite().any()


@pytest.mark.parametrize("rows", [1, 3, 6, 16, 17, 40, 530])
def test_bf16_and_fp8_tokens_lose_nothing_to_fp32_sums(rows):
    """With an fp32 result, so that the rounding to bf16 hides no wrong column or scale."""
    for inner, (a_block, b_block) in zip((1, 63, 130, 513, 1100), checks.SCALE_PAIRS, strict=False):
        x = checks.uneven(rows, inner, 0, torch.bfloat16)
        weight = reference.quantize(checks.uneven(101, inner, 3), Cast(b_block))
        for left in (x, reference.quantize(x, Cast(a_block, E5M2))):
            got = kernels.matmul(left, weight, data(101), torch.float32)
            assert error(got, reference.matmul(left, weight, data(101), torch.float32)) < 1e-6


class LargestFloats(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        if type(out) is torch.Tensor and out.dtype in FLOAT_DTYPES:
            self.elements = max(self.elements, out.numel())
        return out


@pytest.mark.parametrize("recipe", ["weight_only", "tensorwise", "blockwise"])
def test_the_backward_of_a_stored_layer_dequantizes_a_panel_at_a_time(recipe, monkeypatch):
    monkeypatch.setattr(panels, "CPU_ELEMENTS", 1)
    layer = fp8bridge.prepare(torch.nn.Sequential(torch.nn.Linear(700, 300)), mode="inference", recipe=recipe)[0]
    x, gradient = data(5, 700).requires_grad_(), data(5, 300)
    out = layer(x)
    with LargestFloats() as largest:
        out.backward(gradient)
    assert largest.elements == 128 * 300
    assert error(x.grad, gradient @ layer.weight.dequantize()) < 1e-6


@pytest.mark.parametrize("block", [PER_TENSOR, PER_ROW, PER_TILE, (48, 0)])
def test_a_processor_with_amx_gives_many_bf16_tokens_to_torch(block, monkeypatch):
    monkeypatch.setattr(panels, "CPU_ELEMENTS", 1)
    monkeypatch.setattr(_cpu, "has_amx", 1)
    monkeypatch.setattr(plans, "remember", lambda key, plan: plan)
    weight, bias = reference.quantize(checks.uneven(401, 75, 0), Cast(block)), data(401, dtype=torch.bfloat16)
    for tokens, by_torch in ((63, False), (64, True)):
        x = data(1, tokens, 75, dtype=torch.bfloat16)
        run = choice.direct_plan(x, weight, bias, torch.bfloat16, False).run
        with torch.profiler.profile() as profile:
            got = run(x, weight, bias)
        assert any(event.name == "aten::linear" for event in profile.events()) == by_torch
        assert got.shape == (1, tokens, 401)
        assert error(got[0], reference.matmul(x[0], weight, bias, torch.float32)) < ROUNDING[torch.bfloat16]
