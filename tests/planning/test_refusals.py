"""Bad arguments, and preparing twice."""

import fresh_python
import pytest
import torch
from support import EVERY, data, label, mlp
from torch import nn

import fp8bridge


def snapshot(model):
    return [(type(m), dict(vars(m)).keys(), [id(p) for p in m.parameters()]) for m in model.modules()]


def refused(model, message, *args, **options):
    before = snapshot(model)
    with pytest.raises(fp8bridge.Error, match=message):
        fp8bridge.prepare(model, *args, **options)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "ao"}, "Unknown backend 'ao'.*'auto', 'native', 'torchao'"),
        ({"backend": "te"}, r"fp8bridge\[te\]|Transformer Engine"),
        ({"mode": "eval"}, "Unknown mode 'eval'.*'train', 'inference'"),
        ({"recipe": "rows"}, "no recipe 'rows'.*'tensorwise', 'rowwise', 'blockwise'"),
        ({"recipe": {}}, "no recipe of type dict"),
        ({"backend": "torchao", "recipe": "weight_only"}, "backend='native' has 'weight_only'"),
        ({"backend": "torchao", "recipe": "weight_only"}, "config of torchao's.*backend='native'"),
        ({"backend": "torchao", "mode": "inference", "recipe": "x"}, "'weight_only'.*Float8WeightOnlyConfig"),
        ({"backend": "torchao", "fallback": False}, "sm89.*on cpu.*fallback=True"),
        ({"mesh": 2}, "DeviceMesh or None, not int"),
        ({"fsdp": {"reshard_after_forward": True}}, "without a mesh"),
        ({"fsdp": "yes"}, "fsdp must be a dict"),
        ({"tp_plan": {"0": "colwise"}}, "no effect without a mesh"),
        ({"sparsity": "2:4"}, "modelopt"),
        ({"calibration": []}, "modelopt"),
        ({"skip": "decoder.*"}, r"skip='decoder\.\*' matches no module.*'0', '2'"),
        ({"include": ["0", "9"]}, "include='9' matches no module"),
        ({"include": "1"}, "no layer that can be converted"),
        ({"skip": [3]}, "globs or a predicate"),
        ({"skip": "*"}, r"Nothing to convert.*matched skip= \(2\)"),
    ],
)
def test_bad_options(options, message):
    refused(mlp(16, 16, 16), message, **options)


def test_bad_models():
    refused(nn.Sequential(nn.Conv1d(2, 2, 1)), "Nothing to convert.*convolution")
    refused(nn.ReLU(), "no weight matrix")
    refused(nn.ModuleDict({"a": nn.ModuleDict({"up": nn.Linear(8, 8)})}), r"try '\*\.up'", skip="up")
    with pytest.raises(fp8bridge.Error, match=r"takes an nn\.Module, not str"):
        fp8bridge.prepare("gpt2")


@pytest.mark.parametrize("mode", ["train", "inference"])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_a_non_finite_weight_is_refused_by_name(mode, value):
    model = mlp(16, 16, 16)
    model[2].weight.data[3, 4] = value
    refused(model, "weight of 2 holds NaN or inf", mode=mode)


@pytest.mark.parametrize("options", EVERY, ids=label)
@pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
def test_a_second_prepare_changes_nothing(options):
    model = fp8bridge.prepare(mlp(16, 16, 16), **options, skip="2")
    before, want = snapshot(model), model(data(3, 16))
    for again in ({}, options, options | {"skip": "2"}):
        fp8bridge.prepare(model, **again)
        assert snapshot(model) == before and torch.equal(model(data(3, 16)), want)


def test_a_second_prepare_refuses_other_changes():
    model = fp8bridge.prepare(mlp(16, 16, 16), skip="2")
    for change in ({"backend": "torchao"}, {"recipe": "rowwise"}):
        refused(model, "already has backend='native', mode='train', recipe='tensorwise'", **change)
    refused(model, "0 is in FP8 already", skip=["0", "2"])
    refused(model, "earlier prepare skipped 2", skip=[])
    refused(fp8bridge.prepare(mlp(16, 16), mode="inference"), "already has", mode="train")


def test_new_layers_around_a_prepared_model_get_its_recipe():
    model = fp8bridge.prepare(nn.Sequential(fp8bridge.prepare(mlp(16, 16), recipe="rowwise"), nn.Linear(16, 16)))
    assert [(layer.name, layer.recipe) for layer in fp8bridge.report(model).layers] == [
        ("0.0", "rowwise"),
        ("1", "rowwise"),
    ]


def test_native_imports_no_quantizer_and_a_missing_one_names_its_extra():
    script = """
import sys, torch, fp8bridge
fp8bridge.prepare(torch.nn.Linear(8, 8), mode="inference")(torch.ones(8))
assert "torchao" not in sys.modules and "triton" not in sys.modules
sys.modules["torchao"] = None
fp8bridge.prepare(torch.nn.Linear(8, 8), "torchao")
"""
    result = fresh_python.run(script)
    assert "fp8bridge[torchao]" in result.stderr.splitlines()[-1]
