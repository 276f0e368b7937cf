"""A checkpoint outlives a torchao upgrade. tests/data holds those that torchao 0.9 wrote."""

import pytest
import torch
import torchao
from packaging.version import Version
from scripts import quantize
from support import DATA, mlp

import fp8bridge

RECIPES = {"weight": "weight_only", "tensor": "tensorwise"}


@pytest.mark.parametrize("kind", RECIPES)
@pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
def test_weights_saved_on_0_9_load_on_this_version(kind, tmp_path):
    fp8bridge.patch()
    source, old = quantize(mlp(32, 16), kind), DATA / f"torchao_0.9_{kind}"
    fp8bridge.save(source, tmp_path)
    want = mlp(32, 16)[0].weight
    for folder in (tmp_path, old):
        targets = [
            quantize(mlp(32, 16, seed=1), kind),
            fp8bridge.prepare(mlp(32, 16, seed=1), mode="inference", recipe=RECIPES[kind]),
        ]
        if Version(torchao.__version__) >= Version("0.18"):
            targets.append(fp8bridge.prepare(mlp(32, 16, seed=1), "torchao", mode="inference", recipe=RECIPES[kind]))
        for target in targets:
            fp8bridge.load(target, folder)
            torch.testing.assert_close(target[0].weight.dequantize(), source[0].weight.dequantize(), rtol=1e-6, atol=0)
            assert (target[0].weight.dequantize() - want).norm() < 0.04 * want.norm()
