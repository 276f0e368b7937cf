"""Run by test_triton_without_gpu.py, in a process that has Triton's interpreter switched on.

The interpreter rounds to FP8 and to bf16 wrongly, so this takes the integer encoding of sm80, and fp32 or fp16.
"""

import expert_checks
import kernel_checks as checks
import pytest
import torch
from support import ROUNDING, data, error, forward_backward, mlp

import fp8bridge
from fp8bridge.kernels import choice, devices, reference
from fp8bridge.kernels.formats import E4M3, E5M2, Cast
from fp8bridge.kernels.gpu import block_matmul

DTYPES = (torch.float32, torch.float16)


@pytest.fixture(autouse=True)
def as_sm80(monkeypatch):
    monkeypatch.setattr(devices, "capability", lambda device: 80)
    monkeypatch.setattr(devices, "tier", lambda device: "gpu")


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_all_256_codes(dtype):
    checks.every_code_decodes("cpu", dtype)
    checks.every_rounding_boundary_encodes("cpu", dtype)
    checks.every_finite_code_multiplies("cpu", dtype, torch.float16)


@pytest.mark.parametrize("seed", range(30))
def test_casts_and_matmuls(seed):
    checks.casts_match("cpu", seed, DTYPES)
    checks.matmuls_match("cpu", seed, DTYPES)


@pytest.mark.parametrize("seed", range(12))
def test_grouped_matmuls(seed):
    expert_checks.stored_groups_match("cpu", seed, DTYPES)
    expert_checks.training_groups_match("cpu", seed, DTYPES)


@pytest.mark.parametrize("block", checks.BLOCKS)
@pytest.mark.parametrize("rule", range(3))
def test_non_finite_values(block, rule):
    for value in (float("nan"), float("inf")):
        checks.non_finite_survives("cpu", block, rule, value)


@pytest.mark.parametrize("capability", [89, 90])
@pytest.mark.parametrize(("a_block", "b_block"), checks.SCALE_PAIRS)
def test_the_block_matmul_on_fp8_cores(capability, a_block, b_block):
    a = reference.quantize(checks.uneven(130, 400, 0), Cast(a_block))
    b = reference.quantize(checks.uneven(200, 400, 5), Cast(b_block))
    got = block_matmul.matmul(a, b, data(200), torch.float32, capability)
    assert error(got, reference.matmul(a, b, data(200), torch.float32)) < ROUNDING[torch.float32]


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise"])
def test_a_training_step(recipe, monkeypatch):
    model, x = fp8bridge.prepare(mlp(150, 70), recipe=recipe), data(21, 150)
    got = forward_backward(model, x)
    monkeypatch.setattr(devices, "tier", lambda device: "reference")
    choice.remembered_choice.cache_clear()
    assert all(error(got[name], want) < ROUNDING[torch.float32] for name, want in forward_backward(model, x).items())
