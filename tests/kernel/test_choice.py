"""The list of kernels: the first that takes the operands runs, and the report names that one."""

import pytest
import torch
from pretend_gpu import as_h100
from support import data, error, mlp

import fp8bridge
from fp8bridge.kernels import choice, devices, reference
from fp8bridge.kernels.protocol import DEQUANTIZING, Kernel, Operands
from fp8bridge.kernels.scaling import PER_ROW, PER_TENSOR, Cast

BF16 = torch.bfloat16


def kernel_of(model):
    return fp8bridge.report(model).layers[0].kernel


def test_a_new_kernel_is_an_object_in_the_list(monkeypatch):
    class Doubling(Kernel):
        name = "doubling"

        def refusal(self, operands):
            return None if operands.b.block == PER_TENSOR else "it takes one scale"

        def multiply(self, a, b, bias, dtype, fast):
            return 2 * reference.matmul(a, b, bias, dtype)

    taken, other = (fp8bridge.prepare(mlp(32, 16), mode="inference", recipe=each) for each in ("tensorwise", "rowwise"))
    wanted = [2 * taken(data(3, 32)), other(data(3, 32))]
    monkeypatch.setattr(choice, "KERNELS", [Doubling(), *choice.KERNELS])
    choice.KNOWN.clear()
    assert all(error(model(data(3, 32)), want) < 1e-6 for model, want in zip((taken, other), wanted, strict=True))
    assert kernel_of(taken) == "doubling" != kernel_of(other)


def test_each_kernel_says_why_it_does_not_run():
    reasons = [each.refusal(Operands(torch.device("meta"), None, Cast((0, 1)))) for each in choice.KERNELS]
    assert reasons[-1] is None and all(isinstance(each, str) for each in reasons[:-1])
    assert "both operands" in reasons[0] and "scales change" in reasons[-2]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_report_names_torch_where_amx_multiplies_a_float_copy(monkeypatch, is_compiled):
    monkeypatch.setattr(pytest.importorskip("fp8bridge.kernels._cpu"), "has_amx", 1)
    model = fp8bridge.prepare(mlp(32, 16, dtype=BF16), mode="inference")
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if is_compiled else model
    for tokens in (64, 3, 64):
        with torch.no_grad():
            run(data(tokens, 32, dtype=BF16))
        assert (kernel_of(model) == DEQUANTIZING) == (tokens == 64)


@pytest.mark.skipif(not devices.HAS_TRITON, reason="needs Triton")
def test_cublas_takes_over_from_triton_for_many_tokens():
    with as_h100("meta"):
        weight = reference.quantize(torch.empty(4096, 4096, device="meta"), Cast(PER_ROW))
        inputs = (torch.empty(tokens, 4096, dtype=BF16, device="meta") for tokens in (16, 2048))
        assert [choice.direct_plan(x, weight, None, BF16, False).name for x in inputs] == ["triton", DEQUANTIZING]


def test_a_gpu_of_apples_without_float8_is_refused_by_name():
    if torch.backends.mps.is_available():
        pytest.skip("this one may have float8")
    with pytest.raises(fp8bridge.Error, match="no float8 on Apple's GPUs"):
        devices.check_has_float8(torch.device("mps"))
