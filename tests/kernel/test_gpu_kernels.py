"""The Triton kernels and `_scaled_mm` on a real GPU, against the reference on the CPU."""

import kernel_checks as checks
import pytest
import torch
from support import ROUNDING, error

from fp8bridge import kernels
from fp8bridge.kernels import devices, reference
from fp8bridge.kernels.formats import E4M3, E5M2, FLOAT_DTYPES, PER_ROW, PER_TENSOR, PER_TILE, Cast

pytestmark = pytest.mark.gpu

FP8_SUMS = 1e-3  # FP8 tensor cores keep about 14 bits while they add


@pytest.fixture(autouse=True, params=["this GPU", "as sm80"])
def generation(request, monkeypatch):
    """A newer GPU also runs the code that sm80 gets."""
    assert devices.tier(torch.device("cuda")) == "gpu"
    if request.param == "as sm80":
        monkeypatch.setattr(devices, "_capability", lambda index: 80)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_all_256_codes(dtype):
    checks.every_code_decodes("cuda", dtype)
    checks.every_rounding_boundary_encodes("cuda", dtype)
    for x_dtype in FLOAT_DTYPES:
        checks.every_finite_code_multiplies("cuda", dtype, x_dtype)


@pytest.mark.parametrize("seed", range(24))
def test_casts_match_the_reference_bit_for_bit(seed):
    checks.casts_match("cuda", seed, sizes=checks.SIZES if seed < 16 else (1024, 2304, 4099))


@pytest.mark.parametrize("seed", range(30))
def test_matmuls_match_the_reference(seed):
    checks.matmuls_match("cuda", seed, sizes=checks.SIZES if seed < 20 else (48, 1024, 2304), fp8_sums=FP8_SUMS)


@pytest.mark.parametrize("tokens", [1, 2, 16, 17, 64])
@pytest.mark.parametrize(
    ("rows", "inner", "block"), [(1024, 4096, PER_TILE), (4096, 4096, PER_ROW), (14336, 576, PER_ROW)]
)
def test_weight_only_at_model_sizes(tokens, rows, inner, block):
    x = checks.uneven(tokens, inner, 0, torch.bfloat16).cuda()
    weight = kernels.quantize(checks.uneven(rows, inner, 3).cuda(), Cast(block))
    got = kernels.matmul(x, weight, None, torch.bfloat16)
    assert error(got, reference.matmul(x, weight, None, torch.float32)) < ROUNDING[torch.bfloat16]


@pytest.mark.parametrize("block", checks.BLOCKS, ids=str)
@pytest.mark.parametrize("rule", range(3))
def test_non_finite_values_are_not_laundered(block, rule):
    for value in (float("nan"), float("inf")):
        checks.non_finite_survives("cuda", block, rule, value)


def test_a_matrix_past_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB of free GPU memory")
    x = torch.zeros(2**17 + 16, 2**14, dtype=torch.bfloat16, device="cuda")
    x[-1, -1], x[-1, 0] = 448, -2
    plain, transposed = kernels.operands(x, Cast(PER_TENSOR), Cast(PER_TENSOR))
    assert plain.codes[-1].float()[[0, -1]].tolist() == transposed.codes[:, -1].float()[[0, -1]].tolist() == [-2, 448]
