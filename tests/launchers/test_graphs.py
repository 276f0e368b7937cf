"""`torch.export`, `jit.trace` and ONNX give graphs that hold FP8 weights, and run without fp8bridge."""

import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from expert_checks import moe, twin_of
from support import STORED, data, error, label, llama, mlp, tokens
from torch import nn
from torchao.quantization import Float8WeightOnlyConfig, quantize_

import fp8bridge

pytestmark = pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
needs_onnx = pytest.mark.skipif(not find_spec("onnxruntime"), reason="needs onnxruntime")
X, OTHER = data(5, 160), data(7, 160, seed=1)
ANY_BATCH = ({0: torch.export.Dim.DYNAMIC},)


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


def stored(**options):
    return fp8bridge.prepare(mlp(160, 192, 64).eval(), **{"mode": "inference"} | options)


def fp8_elements(state):
    assert {type(each) for each in state.values()} <= {torch.Tensor, nn.Parameter}
    return sum(each.numel() for each in state.values() if each.dtype == torch.float8_e4m3fn)


def namespaces(program):
    return {getattr(node.target, "namespace", "aten") for node in program.graph.nodes}


@pytest.mark.parametrize("options", STORED, ids=label)
@pytest.mark.pairwise(quick=2)
def test_a_graph_has_the_models_values_and_leaves_it_as_it_was(options):
    model = stored(**options)
    want, layers, parameters = model(OTHER), fp8bridge.report(model).layers, list(model.parameters())
    program, traced = torch.export.export(model, (X,), dynamic_shapes=ANY_BATCH), torch.jit.trace(model, X)
    assert namespaces(program) == {"aten"} and "fp8bridge::" not in str(traced.inlined_graph)
    for graph, state in ((program.module(), program.state_dict), (traced, traced.state_dict())):
        assert error(graph(OTHER), want) < 1e-3 and fp8_elements(state) == 160 * 192 + 192 * 64
    assert torch.equal(model(OTHER), want) and fp8bridge.report(model).layers == layers
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))


@pytest.mark.sweep
def test_saved_graphs_run_without_fp8bridge(tmp_path):
    model, ids = Logits(fp8bridge.prepare(llama().eval(), mode="inference", include="lm_head")), tokens(2, 9)
    torch.export.save(torch.export.export(model, (ids,)), tmp_path / "program.pt2")
    torch.jit.trace(stored(recipe="rowwise"), X).save(tmp_path / "traced.pt")
    torch.save([(ids, model(ids)), (X, stored(recipe="rowwise")(X))], tmp_path / "wanted.pt")
    script = """
import sys, torch
sys.modules["fp8bridge"] = None
graphs = torch.export.load("program.pt2").module(), torch.jit.load("traced.pt")
for graph, (x, want) in zip(graphs, torch.load("wanted.pt")):
    assert (graph(x) - want).norm() < 1e-3 * want.norm()
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.sweep
def test_strict_export():
    model = stored(recipe="rowwise")
    program = torch.export.export(model, (X,), strict=True)
    assert error(program.module()(X), model(X)) < 1e-3 and fp8_elements(program.state_dict)


@pytest.mark.sweep
def test_experts():
    floats, ids = moe().eval(), tokens(2, 9)
    floats.config._experts_implementation = "batched_mm"
    with pytest.raises(fp8bridge.Error, match="recipe='weight_only'"):
        torch.export.export(Logits(fp8bridge.prepare(moe(), mode="inference", recipe="rowwise")), (ids,))
    program = torch.export.export(model := Logits(fp8bridge.prepare(floats, mode="inference")), (ids,))
    assert error(program.module()(ids), model(ids)) < 1e-5 and namespaces(program) <= {"aten", "higher_order"}


def test_torchaos_own_weights_still_give_a_graph_of_torchs_ops():
    fp8bridge.patch()
    quantize_(model := mlp(160, 192, 64).eval(), Float8WeightOnlyConfig(set_inductor_config=False))
    program = torch.export.export(model, (X,)).run_decompositions()
    assert namespaces(program) <= {"aten", "prims"} and error(program.module()(X), model(X)) < 1e-5
    assert error(torch.jit.trace(model, X)(OTHER), model(OTHER)) < 1e-5


def through_onnx(model, example, x, path, dynamo):
    """Returns onnxruntime's output, and the number of FP8 elements in the file."""
    import onnx
    import onnxruntime

    sizes = {"dynamic_shapes": ANY_BATCH} if dynamo else {"dynamic_axes": {"x": [0]}}
    torch.onnx.export(model, (example,), path, input_names=["x"], dynamo=dynamo, verbose=False, **sizes)
    weights = [each for each in onnx.load(path).graph.initializer if each.data_type == onnx.TensorProto.FLOAT8E4M3FN]
    (out,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    return torch.from_numpy(out), sum(torch.Size(each.dims).numel() for each in weights)


@pytest.mark.launchers
@needs_onnx
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("options", STORED[:5] + STORED[8:9], ids=label)
def test_onnx(options, dynamo, tmp_path):
    got, in_fp8 = through_onnx(model := stored(**options), X, OTHER, tmp_path / "model.onnx", dynamo)
    assert error(got, model(OTHER)) < 1e-3 and in_fp8 == 160 * 192 + 192 * 64


@pytest.mark.launchers
@needs_onnx
def test_onnx_of_a_language_model_equals_its_twin(tmp_path):
    model = fp8bridge.prepare(llama().eval(), mode="inference")
    got, in_fp8 = through_onnx(Logits(model), tokens(2, 9), tokens(3, 9, 1), tmp_path / "model.onnx", True)
    assert error(got, twin_of(model, llama())(tokens(3, 9, 1)).logits) < 1e-3
    assert in_fp8 == sum(each.shape[0] * each.shape[1] for each in fp8bridge.report(model).layers)


class Residual(nn.Linear):
    def forward(self, x):
        return x + nn.functional.linear(x, self.weight * 1)


def test_a_layer_with_its_own_forward_is_exported_only_where_no_input_is_rounded():
    layer = fp8bridge.prepare(nn.Sequential(Residual(160, 160)), mode="inference")
    layer[0].register_buffer("weight_scale", own := torch.ones(1))
    assert error(torch.jit.trace(layer, X)(OTHER), layer(OTHER)) < 1e-5 and layer[0].weight_scale is own
    with pytest.raises(fp8bridge.Error, match="a forward of its own"):
        torch.jit.trace(fp8bridge.prepare(nn.Sequential(Residual(160, 160)), mode="inference", recipe="rowwise"), X)
