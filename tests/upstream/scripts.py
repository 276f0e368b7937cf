"""What users' scripts do with torchao, spelled so that it runs on every version."""

from importlib.util import find_spec

import pytest
import torch
import torchao
import torchao.quantization as q
from ranks import mesh, values
from support import data, mlp
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.quantization import quant_api

KINDS = ["weight", "tensor", "row"]
# 0.13 has both generations, and `version` chooses.
GENERATIONS = [{}, {"version": 1}] if hasattr(q, "Float8Tensor") and find_spec("torchao.dtypes.floatx") else [{}]
needs_cpu_fsdp = pytest.mark.skipif(torch.__version__ < (2, 7), reason="FSDP2 needs a GPU before torch 2.7")
# torchao 0.6 keeps a functools.partial in a weight with dynamic activations, and no safe loader may build one.
LOADABLE_KINDS = ["weight"] if torchao.__version__.startswith("0.6.") else KINDS


SCENARIOS = {}


def cures(name, failure=None, ranks=None, needs=None):
    """Without its patch the scenario fails with an error of the patch's record, or else with its own `failure`."""

    def register(scenario):
        SCENARIOS[name] = (scenario, failure, ranks, needs)
        return scenario

    return register


def quantize(model, kind="weight", filter_fn=None, **options):
    """Weight-only, or with dynamic activations per "tensor", "row" or "block"."""
    if kind == "weight":
        config = (getattr(q, "Float8WeightOnlyConfig", None) or q.float8_weight_only)(**options)
    else:
        make = (
            getattr(q, "Float8DynamicActivationFloat8WeightConfig", None) or q.float8_dynamic_activation_float8_weight
        )
        if kind == "block":
            config = make(granularity=[q.PerBlock([1, 128]), q.PerBlock([128, 128])], **options)
        else:
            config = make(granularity=quant_api.PerRow() if kind == "row" else quant_api.PerTensor(), **options)
    q.quantize_(model, config, filter_fn)
    return model


def fp8_train(model, **options):
    return convert_to_float8_training(model, config=Float8LinearConfig(**{"emulate": True} | options))


def shard(model, over=None, **options):
    from torch.distributed.fsdp import fully_shard

    for module in (*(layer for layer in model if isinstance(layer, nn.Linear)), model):
        fully_shard(module, mesh=over or mesh(), **options)
    return model


def gradient_factor(over):
    """On gloo, the FSDP2 of torch 2.7 and 2.8 sums gradients where it should average, with or without FP8."""
    whole, sharded = mlp(4, 8), shard(mlp(4, 8), over)
    for model in (whole, sharded):
        model(data(2, 4)).square().sum().backward()
    return round(float(values(sharded[0].weight.grad).norm() / whole[0].weight.grad.norm()))
