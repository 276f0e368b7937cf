"""Everyday steps in any order. Each ends with the outputs of a float twin, or in an error that says what to do."""

import collections
import copy
import random
import re
import tempfile
import warnings

import pytest
import torch
from accelerate import cpu_offload
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from support import data, error, flux, llama, tokens
from torch import nn

import fp8bridge
from fp8bridge.tensor.wrappers import is_fp8


def prepare(model):
    return fp8bridge.prepare(model, mode="inference")


def quantize(model):
    from torchao.quantization import Float8WeightOnlyConfig, quantize_

    def takes(module, name):
        return isinstance(module, nn.Linear) and "lora_" not in name and name != "lm_head"

    quantize_(model, Float8WeightOnlyConfig(set_inductor_config=False), takes)
    return model


def lora(model):
    torch.manual_seed(1)
    return inject_adapter_in_model(LoraConfig(r=4, target_modules=r".*\.(q_proj|to_q)", init_lora_weights=False), model)


def fuse(model):
    """An adapter if there is one, and else the projections."""
    layers = [each for each in model.modules() if isinstance(each, LoraLayer)]
    for each in layers:
        each.merge()
    if not layers and hasattr(model, "fuse_qkv_projections"):
        model.fuse_qkv_projections()
    return model


def offload(model):
    return cpu_offload(model, torch.device("cpu"))


def cast(model):
    return model.to(torch.float16).to(torch.float32)


def compile(model):
    (model.model.layers if hasattr(model, "model") else model.transformer_blocks)[0].compile(backend="eager")
    return model


def save_and_load(model):
    with tempfile.TemporaryDirectory() as folder:
        fp8bridge.save(model, folder)
        for each in (each for each in model.parameters() if each.dim() == 1):
            each.data.add_(1)
        fp8bridge.load(model, folder)
    return model


STEPS = (lora, fuse, offload, cast, copy.deepcopy, compile, save_and_load)


@torch.no_grad()
def output(model):
    if hasattr(model, "lm_head"):
        return model(tokens(2, 5)).logits
    return model(data(2, 6, 16), data(2, 5, 32), data(2, 32), torch.tensor([0.1, 0.7]), data(6, 3), data(5, 3)).sample


def seen_in_forward(model):
    """Each linear layer's weight as its matmul gets it, which for an offloaded one is the only place to see it."""
    seen = {}

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is nn.functional.linear:
                seen.update(
                    {
                        name: args[1]
                        for name, each in model.named_parameters()
                        if each is args[1] and "embed_tokens" not in name
                    }
                )
            return func(*args, **kwargs or {})

    with Watcher(), torch.compiler.set_stance("force_eager"):
        output(model)
    return seen


def outcome(build, order):
    twin, model = build().eval(), build().eval()
    for step in order:
        try:
            twin = twin if step in (prepare, quantize, compile, save_and_load) else step(twin)
        except Exception:
            return "not possible in float"
        try:
            model = step(model)
        except fp8bridge.Error as refusal:
            assert re.search(r"first|before", str(refusal)), "it does not name the order to use"
            return "refused"
    try:
        floats = output(twin)
    except Exception:
        return "not possible in float"
    weights = seen_in_forward(model)
    stored = {name.removesuffix(".weight") for name, each in weights.items() if is_fp8(each)}
    converted = {name for name in fp8bridge.report(model).converted if f"{name}.weight" in weights}
    assert stored == converted and all(
        name in stored
        for name in (n.removesuffix(".weight") for n in weights)
        if "lora_" not in name and name != "lm_head"
    )
    assert error(output(model), floats) < 0.1
    exact = build().eval()
    for step in (each for each in order if each in (lora, fuse, cast)):
        step(exact)
    own = dict(exact.named_parameters(remove_duplicate=False))
    for name, each in weights.items():
        own[name].data = each.dequantize() if is_fp8(each) else own[name].data
    for name, each in own.items():  # where the parts of a fused projection were called in its place
        parts = {"to_qkv": ("to_q", "to_k", "to_v"), "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj")}
        if name.endswith("qkv.weight") and name not in weights:
            leaf = name.split(".")[-2]
            each.data = torch.cat([own[name.replace(leaf, part)] for part in parts[leaf]])
    assert error(output(model), output(exact)) < 1e-3
    return "works"


@pytest.mark.parametrize(
    "count", [pytest.param(15, marks=pytest.mark.sweep), pytest.param(100, marks=pytest.mark.exhaustive)]
)
@pytest.mark.parametrize("build", [llama, flux])
def test_any_order(build, count):
    fp8bridge.patch()
    warnings.simplefilter("ignore")
    outcomes = collections.defaultdict(set)
    for seed in range(count):
        draw = random.Random(seed)
        order = draw.sample(STEPS, draw.randint(1, 3))
        order.insert(draw.randint(0, len(order)), draw.choice([prepare, quantize]))
        torch.compiler.reset()
        try:
            result = outcome(build, order)
        except Exception as failure:
            result = f"{type(failure).__name__}: {str(failure)[:90]}"
        outcomes[result].add(" ".join(each.__name__ for each in order))
    print(
        {result: len(orders) if result == "works" else sorted(orders, key=len) for result, orders in outcomes.items()}
    )
    assert outcomes.keys() <= {"works", "refused", "not possible in float"}
    assert len(outcomes["works"]) > len(outcomes["refused"]) + len(outcomes["not possible in float"])
    assert len(outcomes["works"]) > 9 * len(outcomes["refused"])
