"""The Triton kernels and `_scaled_mm`, against the reference on the CPU."""

import expert_checks
import kernel_checks as checks
import pytest
import rehearsal
import torch
from rehearsal import DTYPES, GPU, HALF
from support import ROUNDING, data, error, forward_backward, mlp

import fp8bridge
from fp8bridge import kernels
from fp8bridge.functional import training
from fp8bridge.kernels import compiled, devices, reference
from fp8bridge.kernels.scaling import E4M3, E5M2, MX, PER_GROUP, PER_ROW, PER_TENSOR, PER_TILE, Cast, Scaled

pytestmark = pytest.mark.gpu

FP8_SUMS = 0 if rehearsal.IS_ON else 1e-3  # FP8 tensor cores keep about 14 bits while they add
LARGE = pytest.mark.skipif(rehearsal.IS_ON, reason="too large for the interpreter")


@pytest.fixture(autouse=True, params=["this GPU", "as sm80"][: 1 if rehearsal.IS_ON else 2])
def generation(request, monkeypatch):
    """A newer GPU also runs the code that sm80 gets."""
    assert devices.tier(torch.device(GPU)) == "gpu"
    if request.param == "as sm80":
        monkeypatch.setattr(devices, "_capability", lambda index: 80)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_all_256_codes(dtype):
    checks.every_code_decodes(GPU, dtype)
    checks.every_rounding_boundary_encodes(GPU, dtype)
    for x_dtype in DTYPES:
        checks.every_finite_code_multiplies(GPU, dtype, x_dtype)


@pytest.mark.parametrize("seed", range(20))
def test_casts_and_matmuls(seed):
    for _ in range(1 if rehearsal.IS_ON else 2):  # the second launch goes round Triton
        checks.casts_match(GPU, seed, DTYPES)
        checks.matmuls_match(GPU, seed, DTYPES, fp8_sums=FP8_SUMS)


@pytest.mark.parametrize("seed", range(8))
def test_casts_that_convert_as_they_read_and_the_amax_of_shards(seed):
    checks.deferred_casts_match(GPU, seed, HALF)
    checks.shards_are_measured(GPU, seed, HALF)


@pytest.mark.parametrize("seed", range(6))
def test_mxfp8(seed):
    checks.mx_edges_match(GPU)
    checks.mx_matches(GPU, seed, DTYPES, fp8_sums=FP8_SUMS)


@pytest.mark.parametrize("seed", range(10))
def test_grouped_matmuls(seed):
    expert_checks.stored_groups_match(GPU, seed, DTYPES, FP8_SUMS)
    expert_checks.training_groups_match(GPU, seed, DTYPES, FP8_SUMS)


@pytest.mark.parametrize("batched_dot", [True, False])
@pytest.mark.parametrize(
    ("tokens", "inner", "block"), [(1, 4200, PER_ROW), (17, 4096, PER_TILE), (65, 1100, PER_TILE), (3, 1100, PER_GROUP)]
)
def test_a_narrow_layer_whose_inner_dimension_is_split(tokens, inner, block, batched_dot, monkeypatch):
    features = devices.gpu_of(torch.device(GPU))
    monkeypatch.setattr(devices, "gpu", lambda _: features._replace(batched_dot=batched_dot and features.batched_dot))
    weight_only_matches(tokens, 40, inner, block)


def weight_only_matches(tokens, rows, inner, block):
    x, bias = checks.uneven(tokens, inner, 0, HALF).to(GPU), data(rows, device=GPU, dtype=HALF)
    weight = checks.to(reference.quantize(checks.uneven(rows, inner, 3) / 64, Cast(block)), GPU)
    got = kernels.matmul(x, weight, bias, HALF)
    assert error(got, reference.matmul(x, weight, bias, torch.float32)) < ROUNDING[HALF]
    assert torch.equal(got, kernels.matmul(x, weight, bias, HALF))


@pytest.mark.parametrize(("a_block", "b_block"), checks.SCALE_PAIRS)
def test_the_block_matmul_on_fp8_cores(a_block, b_block, monkeypatch):
    """It takes every kind of scale, for the cards on which torch does not."""
    if rehearsal.IS_ON:
        monkeypatch.setattr(devices, "capability", lambda device: 90)
    a = reference.quantize(checks.uneven(130, 400, 0), Cast(a_block))
    b = reference.quantize(checks.uneven(200, 400, 5), Cast(b_block))
    got = compiled.TRITON.multiply(checks.to(a, GPU), checks.to(b, GPU), data(200, device=GPU), torch.float32, False)
    assert error(got, reference.matmul(a, b, data(200), torch.float32)) < ROUNDING[torch.float32] + FP8_SUMS


@pytest.mark.skipif(not rehearsal.IS_ON, reason="another card cannot multiply in gfx942's type")
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_finite_code_multiplies_as_fnuz(dtype, monkeypatch):
    pytest.importorskip("triton", minversion="3.9", reason="the interpreter of Triton 3.6 has no fnuz types")
    from triton.runtime import interpreter

    def by_torch(raw, source, target, rounding):
        """The interpreter's own conversion loses what is subnormal in fp16."""
        fnuz = {"fp8e4b8": torch.float8_e4m3fnuz, "fp8e5b16": torch.float8_e5m2fnuz}[source.name]
        return torch.from_numpy(raw.copy()).view(fnuz).half().numpy()

    monkeypatch.setattr(interpreter, "_convert_float", by_torch)
    monkeypatch.setattr(devices, "instinct", lambda device: "gfx942")
    codes = torch.arange(256, dtype=torch.uint8).view(4, 64)
    is_finite = codes.view(dtype).float().isfinite()
    every = Scaled(codes.where(is_finite, 0).view(dtype), torch.ones(1, 1), PER_TENSOR)
    identity, want = Scaled(torch.eye(64).to(E4M3), torch.ones(1, 1), PER_TENSOR), every.codes.float()
    assert torch.equal(compiled.TRITON.multiply(every, identity, None, torch.float32, False), want)
    assert torch.equal(compiled.TRITON.multiply(identity, every, None, torch.float32, False), want.t())
    # The other codes come with a scale that is not finite, which decides the result.
    spoiled = Scaled(codes.view(dtype), torch.full((1, 1), torch.nan), PER_TENSOR)
    assert compiled.TRITON.multiply(spoiled, identity, None, torch.float32, False).isnan().all()
    expert_checks.training_groups_match(GPU, 2, DTYPES, FP8_SUMS)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_an_mx_scale_changes_exactly_where_the_references_does(dtype):
    edges = (torch.arange(255, dtype=torch.int32)[:, None] << 23) + 0x600000 + torch.arange(-1, 4, dtype=torch.int32)
    x, cast = edges.view(torch.float32).view(-1, 1).expand(-1, 32).contiguous(), MX._replace(dtype=dtype)
    checks.assert_same(kernels.quantize(x.to(GPU), cast), reference.quantize(x, cast))


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise", "mxfp8"])
def test_a_weight_that_is_cast_again_gives_the_gradients_of_one_that_is_kept(recipe, monkeypatch):
    model, x = fp8bridge.prepare(mlp(144, 48).to(GPU), recipe=recipe), data(20, 144, device=GPU)
    cast_again = forward_backward(model, x)
    monkeypatch.setattr(training, "_TOKENS_PER_OUTPUT", 0)
    model.zero_grad()
    assert all(torch.equal(each, cast_again[name]) for name, each in forward_backward(model, x).items())


@pytest.mark.parametrize("block", checks.BLOCKS, ids=str)
@pytest.mark.parametrize("rule", range(3))
def test_non_finite_values_are_not_laundered(block, rule):
    for value in (float("nan"), float("inf")):
        checks.non_finite_survives(GPU, block, rule, value)


@pytest.mark.parametrize("shape", [(1100, 24), (24, 2200)])
def test_row_scales_where_a_program_takes_several_tiles(shape):
    x = checks.uneven(*shape, 0)
    for got, source in zip(kernels.operands(x.to(GPU), Cast(PER_ROW), Cast(PER_ROW)), (x, x.t()), strict=True):
        checks.assert_same(got, reference.quantize(source, Cast(PER_ROW), 16))


@LARGE
@pytest.mark.parametrize("seed", range(20, 28))
def test_large_casts_and_matmuls(seed):
    checks.casts_match(GPU, seed, sizes=(1024, 2304, 4099))
    checks.matmuls_match(GPU, seed, sizes=(48, 1024, 2304), fp8_sums=FP8_SUMS)


@LARGE
@pytest.mark.parametrize("tokens", [1, 16, 17, 64, 65, 300, 1025])
@pytest.mark.parametrize("layer", [(1024, 4096, PER_TILE), (4096, 4096, PER_ROW), (14336, 576, PER_ROW)], ids=str)
def test_weight_only_at_model_sizes(tokens, layer):
    weight_only_matches(tokens, *layer)


@LARGE
def test_a_matrix_past_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB of free GPU memory")
    x = torch.zeros(2**17 + 16, 2**14, dtype=torch.bfloat16, device="cuda")
    x[-1, -1], x[-1, 0] = 448, -2
    plain, transposed = kernels.operands(x, Cast(PER_TENSOR), Cast(PER_TENSOR))
    assert plain.codes[-1].float()[[0, -1]].tolist() == transposed.codes[:, -1].float()[[0, -1]].tolist() == [-2, 448]
