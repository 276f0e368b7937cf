"""What users do with a model that a library's own calls have put in FP8."""

import copy
import sys
import tempfile
import warnings
from importlib.metadata import distributions
from pathlib import Path

import pytest
import torch
from packaging.version import Version
from ranks import mesh, values
from sharded_checks import SUMS_GRADIENTS
from support import FP8_OUTPUT, error

import fp8bridge
from fp8bridge.formats.read.model_files import ModelFiles
from fp8bridge.io import lookup
from fp8bridge.patches.tested_versions import PACKAGES, STACKS
from stacks import TE_FOLDER

PLAN = {"0": "colwise", "2": "rowwise"}


def needs_pinned(package):
    """Older versions offer less, and have tests of their own."""
    found = [each.version for each in distributions(name=package, path=[*sys.path, str(TE_FOLDER)])]
    is_old = not found or Version(found[0]) < Version(STACKS["pinned"][PACKAGES.index(package)])
    return pytest.mark.skipif(is_old, reason=f"needs the pinned {package} or a newer one")


def exported_weight(model, key):
    """Returns a weight's codes times its scales, as a loader gets them."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The export has no tokenizer|transformers expands MXFP8")
        fp8bridge.export(model, folder)
        return ModelFiles(lookup.weight_files(Path(folder))).decode().tensors[key].dequantized(torch.float32)


def assert_keeps_its_values(build, run, key, want, recipe, tolerance=1e-6):
    """Follows a model from its adoption to its storing. `want` is the weight at `key`, as its library rounds it."""
    model = fp8bridge.prepare(build(0))
    assert {layer.recipe for layer in fp8bridge.report(model).layers} == {recipe}
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        out = run(model)
        assert torch.equal(run(copy.deepcopy(model)), out)
        fp8bridge.save(model, folder)
        fp8bridge.load(back := fp8bridge.prepare(build(1)), folder)
        assert torch.equal(run(back), out)
    assert error(exported_weight(model, key), want) < tolerance
    keys = {name for name in model.state_dict() if "quantizer" not in name}
    trained_in = {} if fp8bridge.report(model).layers[0].backend == "modelopt" else {"recipe": recipe}
    fp8bridge.prepare(model, mode="inference", **trained_in)
    assert {name for name in model.state_dict() if "quantizer" not in name} == keys
    assert error(model.get_parameter(key).float().dequantize(), want) < tolerance
    assert error(exported_weight(model, key), want) < tolerance
    with torch.no_grad():
        assert error(run(model), out) < FP8_OUTPUT  # stored layers round their inputs under other scales
    return model


def step(model, x):
    out = model(x := x.clone().requires_grad_())
    out.float().square().mean().backward()
    gradients = {name: values(each.grad) for name, each in model.named_parameters() if each.grad is not None}
    return {"output": out.detach(), "input": x.grad} | gradients


def assert_two_ranks_equal_one(build, x, plan=PLAN, tolerance=1e-4):
    """With FSDP2 before and after `prepare`, and with tensor parallelism. Every rank has the same batch."""
    from torch.distributed.fsdp import fully_shard

    want = step(fp8bridge.prepare(build(0)), x)
    ways = {
        "FSDP2": lambda: fp8bridge.prepare(build(0), mesh=mesh()),
        "FSDP2 first": lambda: fp8bridge.prepare(fully_shard(build(0), mesh=mesh())),
        "TP": lambda: fp8bridge.prepare(build(0), mesh=mesh(tp=2), tp_plan=plan),
    }
    for way, sharded in ways.items():
        if way == "TP" and plan is None:
            continue
        got = step(sharded(), x)
        assert got.keys() == want.keys(), way
        for name, each in got.items():
            factor = 2 if SUMS_GRADIENTS and way != "TP" and name not in ("output", "input") else 1
            assert error(each / factor, want[name]) < tolerance, (way, name, error(each / factor, want[name]))
