"""Every call to `torch._scaled_mm`, ours and torchao's, obeys CUDA's rules. No GPU is needed."""

import kernel_checks as checks
import pytest
import torch
from cuda_rules import strict_block_scaled_mm, strict_scaled_mm
from support import EVERY, FP8_GRADIENT, ROUNDING, Block, data, error, forward_backward, label, mlp

import fp8bridge
from fp8bridge import kernels
from fp8bridge.cli import self_check
from fp8bridge.kernels import devices, reference, scaled_mm
from fp8bridge.kernels.scaling import E4M3, FLOAT_DTYPES, PER_ROW, PER_STRIP, PER_TENSOR, PER_TILE, Cast


@pytest.fixture
def calls(monkeypatch):
    """Lets the CPU pass for an H100."""
    monkeypatch.setattr(devices, "capability", lambda device: 90)
    monkeypatch.setattr(torch.version, "cuda", "12.9")
    with strict_scaled_mm() as seen:
        yield seen


def test_the_check_has_teeth(calls):
    a, one = torch.ones(21, 32).to(E4M3), torch.ones(())
    with pytest.raises(RuntimeError, match="divisible by 16"):
        torch._scaled_mm(a, a.t(), one, one, out_dtype=torch.float32)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("blocks", [(PER_TENSOR, PER_TENSOR), (PER_ROW, PER_ROW), (PER_TENSOR, (7, 0))], ids=str)
def test_the_wrapper_pads_and_matches_the_reference(calls, dtype, blocks):
    for rows, columns, inner in ((1, 1, 1), (21, 33, 19), (1, 32, 48), (16, 16, 1)):
        a = reference.quantize(checks.uneven(rows, inner, 0), Cast(blocks[0]))
        b = reference.quantize(checks.uneven(inner, columns, 4), Cast(blocks[1][::-1])).t()
        bias = data(columns, dtype=dtype)
        got = scaled_mm.matmul(a, b, bias, dtype, False)
        assert got.is_contiguous() and error(got, reference.matmul(a, b, bias, torch.float32)) < ROUNDING[dtype]
    assert len(calls) == 4


@pytest.mark.parametrize("options", [o for o in EVERY if o["recipe"] in ("tensorwise", "rowwise")], ids=label)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize(("count", "widths"), [(21, (33, 50)), (1, (32, 48)), (21, (32, 48)), (32, (32, 48))])
@pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
def test_layers_with_odd_widths_and_token_counts(calls, options, dtype, count, widths):
    model, x = mlp(*widths, dtype=dtype), data(count, widths[0], dtype=dtype)
    want = forward_backward(model, x)
    got = forward_backward(fp8bridge.prepare(model, **options), x)
    assert len(calls) == (3 if options["mode"] == "train" else 1)
    assert all(error(got[name], want[name]) < FP8_GRADIENT for name in got)
    if options["backend"] == "torchao" and options["mode"] == "train":
        assert fp8bridge.report(model).layers[0].kernel == "torchao"


@pytest.mark.parametrize("options", [o for o in EVERY if o["recipe"] in ("tensorwise", "rowwise")], ids=label)
@pytest.mark.pairwise(quick=2)
def test_the_gpu_path_traces_whole(options, monkeypatch):
    """On torch's CPU `_scaled_mm`, because the compiler cannot trace the strict one."""
    monkeypatch.setattr(devices, "capability", lambda device: 90)
    torch.compiler.reset()
    torch._dynamo.trace_rules.clear_lru_cache()  # it may have listed the strict one as torch's own
    model = fp8bridge.prepare(mlp(32, 48, dtype=torch.bfloat16), **options)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for count in (32, 21):
        x = data(count, 32, dtype=torch.bfloat16)
        got, want = forward_backward(compiled, x), forward_backward(model, x)
        assert torch.equal(got["output"], want["output"]) and torch.equal(got["input"], want["input"])


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_before_cuda_12_9_row_scales_go_to_torch_only_for_a_bf16_result(calls, dtype, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    a, b = (reference.quantize(checks.uneven(32, 48, seed), Cast(PER_ROW)) for seed in (0, 4))
    assert error(kernels.matmul(a, b, None, dtype), reference.matmul(a, b, None, torch.float32)) < ROUNDING[dtype]
    assert len(calls) == (dtype == torch.bfloat16)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("block", [PER_TILE, PER_STRIP], ids=str)
@pytest.mark.parametrize(
    ("rows", "inner", "is_taken"), [(1024, 512, 1), (1028, 1280, 1), (1024, 144, 1), (1023, 128, 0), (1026, 128, 0)]
)
def test_block_scales_go_to_cublas_for_many_tokens(calls, dtype, block, rows, inner, is_taken):
    a, b = (
        reference.quantize(checks.uneven(rows, inner, 0), Cast(PER_STRIP)),
        reference.quantize(checks.uneven(272, inner, 4) / 64, Cast(block)),
    )
    with strict_block_scaled_mm() as seen:
        got = kernels.matmul(a, b, bias := data(272, dtype=dtype), dtype)
    assert error(got, reference.matmul(a, b, bias, torch.float32)) < ROUNDING[dtype] and len(seen) == is_taken


@pytest.mark.usefixtures("with_self_tests")
def test_torchs_kernels_pass_their_self_tests_and_a_compiled_step_chooses_as_it_runs(calls):
    model, x = fp8bridge.prepare(Block(mlp(1024, 1024)), recipe="blockwise"), data(1024, 1024)
    torch.compiler.reset()
    with strict_block_scaled_mm() as seen:
        want = forward_backward(model, x)
        seen.clear()
        got = forward_backward(torch.compile(model, backend="aot_eager", fullgraph=True), x)
        assert len(seen) == 3 and torch.equal(got["input"], want["input"])
        assert self_check.differences(torch.device("cpu")) == [] != calls


def test_an_exported_graph_holds_no_op_of_ours(calls):
    graph = torch.export.export(fp8bridge.prepare(Block(mlp(128, 128)), recipe="blockwise"), (data(4, 128),)).graph
    assert not [node for node in graph.nodes if "fp8bridge" in str(node.target)]
