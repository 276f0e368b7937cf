"""A kernel is compared with the reference before it is trusted. Here the CPU is held to a GPU's rules."""

import copy
import warnings

import pytest
import torch
from support import Block, data, error, forward_backward, mlp
from torch.utils._python_dispatch import TorchDispatchMode

import fp8bridge
from fp8bridge import Error, Fp8Warning
from fp8bridge.cli import self_check
from fp8bridge.kernels import choice, proofs, reference
from fp8bridge.kernels.protocol import Kernel

STORED = {"mode": "inference", "recipe": "blockwise"}
pytestmark = pytest.mark.usefixtures("with_self_tests")


class Planted(Kernel):
    name = "planted"

    def __init__(self, fault):
        self.fault = fault

    def refusal(self, operands):
        return None

    def multiply(self, a, b, bias, dtype, fast):
        return self.fault(reference.matmul(a, b, bias, dtype), b)


def wrong_at_the_edge(out, b):
    return torch.cat([out[:, :128], out[:, 128:] * 2], 1)


def wrong_unless_512_divides(out, b):
    return out * (1.1 if b.codes.shape[1] % 512 else 1)


def does_not_compile(out, b):
    raise RuntimeError("at 3:4: def kernel():\nout of shared memory")


@pytest.fixture
def plant(monkeypatch):
    def put_first(fault):
        monkeypatch.setattr(choice, "KERNELS", [Planted(fault), *choice.KERNELS])
        choice.KNOWN.clear()

    return put_first


@pytest.mark.parametrize("options", [STORED, {"mode": "inference"}, {"recipe": "rowwise"}], ids=str)
@pytest.mark.parametrize(
    ("fault", "cause"),
    [(wrong_at_the_edge, "is off by"), (wrong_unless_512_divides, "is off by"), (does_not_compile, "shared memory")],
)
def test_a_bad_kernel_is_caught_replaced_and_reported(plant, options, fault, cause):
    model, x = fp8bridge.prepare(mlp(200, 160, 144), **options), data(5, 200)
    want, before = forward_backward(model, x), fp8bridge.report(model)
    plant(fault)
    with pytest.warns(Fp8Warning, match=f"'planted' failed its check.*{cause}") as said:
        got = [forward_backward(model, each) for each in (x, data(70, 200), x)][-1]
    assert len(said) == 1 and all(torch.equal(got[name], want[name]) for name in want)
    report = fp8bridge.report(model)
    assert report.layers == before.layers and before.failed_kernels == ()
    assert cause in report.to_dict()["failed_kernels"][0] and "'planted' failed" in str(report)
    assert any("planted" in each for each in self_check.differences(torch.device("cpu")))


def test_a_good_kernel_is_tried_once_in_each_form_and_leaves_the_callers_state_alone(plant):
    seen = []

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert "randn" not in str(func)
            return func(*args, **kwargs or {})

    def noting(out, b):
        seen.append((len(b.codes), torch.is_autocast_enabled("cpu")))
        return out

    model, x = fp8bridge.prepare(mlp(64, 48), **STORED), data(9, 64)
    plant(noting)
    state = torch.get_rng_state()
    with torch.autocast("cpu"), Listing():
        for tokens in (9, 7, 9):
            model(x[:tokens])
    assert seen == [(144, False)] * 2 + [(48, True)] * 3 and torch.equal(state, torch.get_rng_state())
    assert fp8bridge.report(model).layers[0].kernel == "planted"


@pytest.mark.parametrize("compiled", [False, True])
def test_without_fallback_it_is_an_error_for_that_model_alone(plant, compiled):
    plant(wrong_at_the_edge)
    lenient, x = fp8bridge.prepare(mlp(64, 48), **STORED), data(3, 64)
    strict = copy.deepcopy(fp8bridge.prepare(mlp(64, 48), fallback=False, **STORED))
    with pytest.warns(Fp8Warning, match="planted"):
        want = lenient(x)
    torch.compiler.reset()
    with pytest.raises(Exception, match=r"'planted' failed its check.*fallback=True"):
        (torch.compile(strict, backend="eager") if compiled else strict)(x)
    assert torch.equal(lenient(x[:2]), want[:2])


def test_without_fallback_it_is_an_error_in_the_backward_too(plant):
    out = fp8bridge.prepare(mlp(64, 48), fallback=False)(data(3, 64))
    plant(wrong_at_the_edge)
    with pytest.raises(Error, match="'planted' failed its check"):
        out.sum().backward()


@pytest.mark.parametrize("is_opaque", [False, True])
def test_the_self_test_stays_out_of_a_compiled_graph(plant, is_opaque, monkeypatch):
    monkeypatch.setattr(Planted, "is_opaque", is_opaque)
    model, x = fp8bridge.prepare(Block(mlp(64, 160)), recipe="rowwise"), data(3, 64)
    want = forward_backward(model, x)
    plant(wrong_at_the_edge)
    torch.compiler.reset()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        got = forward_backward(torch.compile(model, backend="aot_eager", fullgraph=True), x)
    assert sum("planted" in str(each.message) for each in said) == 1
    assert error(got["output"], want["output"]) < 1e-6 > error(got["input"], want["input"])


def test_no_self_test_runs_during_a_capture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(Error, match="Run the step once before you capture it"):
        proofs.passes_self_test("kernel", pytest.fail, torch.device("cuda", 0))
    assert not proofs.VERDICTS


def test_a_full_card_is_not_held_against_the_kernel():
    def self_test(device):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        proofs.passes_self_test("kernel", self_test, torch.device("cpu"))
    assert not proofs.VERDICTS
