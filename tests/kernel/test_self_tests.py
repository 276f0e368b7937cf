"""A kernel's self-test runs the binary that the real call runs, and misses no row or column."""

import contextlib
from unittest import mock

import pytest
import torch
import traffic
from torch import nn

import fp8bridge
from fp8bridge.kernels import devices, miniatures, plans, proofs, reference, self_tests
from fp8bridge.kernels.scaling import PER_ROW, Cast

pytest.importorskip("triton", reason="Triton is built for Linux only")
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, create_function_from_signature

BF16 = torch.bfloat16
RECIPES = ("tensorwise", "rowwise", "blockwise", "mxfp8")
WAYS = [("train", each) for each in RECIPES] + [("inference", each) for each in ("weight_only", *RECIPES)]


@contextlib.contextmanager
def noting_binaries(capability):
    """Yields what tells Triton's binaries apart, for the real launches and for those of self-tests. None runs."""
    backend, real, tested = triton.compiler.make_backend(GPUTarget("cuda", capability, 32)), set(), set()
    noted = [real]

    def run(kernel, *args, grid, warmup, **named):
        _, specialization, options = create_function_from_signature(kernel.signature, kernel.params, backend)(
            *args, **named
        )
        noted[-1].add((kernel.__name__, str(specialization), str(options)))

    def attempt(kernel, self_test, device, *form):
        noted.append(tested)
        self_test(device, *form)
        noted.pop()

    with (
        mock.patch.object(JITFunction, "run", run),
        mock.patch.multiple(devices, capability=lambda device: capability),
        mock.patch.multiple(proofs, attempt=attempt, is_required=lambda device: True, VERDICTS={}),
        mock.patch.multiple(self_tests, _same=mock.Mock(), _close=mock.Mock()),
        mock.patch.object(torch.Tensor, "cpu", lambda x: torch.zeros(x.shape, dtype=x.dtype, device="cpu")),
        mock.patch.dict(plans.KNOWN, clear=True),
    ):
        yield real, tested


def step(model, *inputs):
    out = model(*inputs)
    if out.requires_grad:
        out.backward(torch.empty_like(out))


def tokens(count, width):
    return torch.empty(count, width, dtype=BF16, device="meta", requires_grad=True)


@pytest.mark.sweep
@pytest.mark.parametrize(("mode", "recipe"), WAYS)
def test_every_binary_of_a_linear_layer_is_tested(mode, recipe):
    with noting_binaries(80 if recipe in ("tensorwise", "rowwise") and mode == "train" else 90) as (real, tested):
        for inputs, outputs, counts in ((4096, 14336, (1, 8192)), (576, 1024, (16, 300)), (1000, 77, (40, 1001))):
            layer = nn.Linear(inputs, outputs, bias=outputs == 77, device="meta", dtype=BF16)
            fp8bridge.prepare(layer, mode=mode, recipe=recipe)
            for count in counts:
                step(layer, tokens(count, inputs))
    assert len(real) > 3 and real <= tested, sorted(real - tested)


@pytest.mark.sweep
@pytest.mark.parametrize(("mode", "recipe"), WAYS)
def test_every_binary_of_experts_is_tested(mode, recipe):
    with noting_binaries(90) as (real, tested):
        for count in (1, 4096):
            with torch.device("meta"):
                experts, inputs = traffic.experts(12, 2048, 704, 2, count)
            step(fp8bridge.prepare(experts, mode=mode, recipe=recipe), *inputs)
    assert len(real) > 3 and real <= tested, sorted(real - tested)


@pytest.mark.parametrize("dim", [None, 0, 1])
@pytest.mark.parametrize("outputs", [1024, 14336])
def test_the_faintest_row_or_column_counts(outputs, dim):
    def multiply(a, b, bias, dtype, fast):
        out = reference.matmul(a, b, bias, dtype)
        return out if dim is None else out.index_fill(dim, out.float().norm(dim=1 - dim).argmin(), 0)

    kernel, sizes = mock.Mock(plan=lambda *_: None, multiply=multiply), self_tests.sizes_like(8, outputs, 4096, True)
    with contextlib.nullcontext() if dim is None else pytest.raises(self_tests.MismatchError):
        self_tests.matmul(kernel, torch.device("cpu"), BF16, Cast(PER_ROW), None, BF16, False, sizes)


def test_a_miniature_has_sizes_and_strides_of_the_same_kinds():
    def kinds(numbers):
        return [min(each, 1) if each <= 1 else 16 if each % 16 == 0 else 3 for each in numbers]

    whole = torch.empty(4, 4096, 1000, device="meta")
    matrices = (whole[0], whole[0].t(), whole[0, :1], whole[0, :, :64], whole[0, ::2, ::3], whole[0, :1].expand(32, -1))
    for x in (*matrices, whole, whole.mT):
        shape, strides = miniatures.of(x)
        assert kinds((*shape[-2:], *strides)) == kinds((*x.shape[-2:], *x.stride()))
        values = torch.arange(float(torch.Size(shape).numel())).view(shape)
        placed = miniatures.moved(miniatures.laid_out(values, strides), torch.device("cpu"))
        assert placed.stride() == strides and (0 in strides or torch.equal(placed, values))
