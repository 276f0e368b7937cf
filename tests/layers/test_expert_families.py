"""The experts of every family in transformers, shrunk, against a dequantized twin on their own eager forward."""

import copy
import importlib
import inspect
import re
import warnings
from pathlib import Path

import pytest
import torch
from expert_checks import twin_of
from generated_docs import DOCS
from support import data, error
from torch import nn

import fp8bridge
from fp8bridge.layers import kinds
from fp8bridge.tensor.wrappers import is_fp8

SIZES = {
    r"(hidden_size|d_model|hidden_dim|embed_dim)$": 64,
    r"(intermediate_size|ffn_hidden_size|ffn_dim|d_ff|expert_dim)$": 48,
    r"(num_(local_|routed_)?experts|n_routed_experts)$": 4,
    r"(num_experts_per_tok(en)?|moe_topk|moe_k|top_k)$": 2,
}
NOT_AS_STACKS = {
    "bailing_hybrid": "not built",
    "dbrx": "float",
    "jetmoe": "float",
    "nllb_moe": "linear layers",
    "switch_transformers": "linear layers",
}


def classes():
    """By the name of their family, and their own."""
    import transformers

    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        pattern = r"@use_experts_implementation.*\n(?:(?!class ).*\n)*?class (\w+)|^class (\w+Experts)\("
        for names in re.findall(pattern, path.read_text(encoding="utf-8"), re.MULTILINE):
            yield path.parent.name, path.stem, "".join(names)


def shrunk(config):
    for name, value in list(vars(config).items()):
        size = next((size for pattern, size in SIZES.items() if re.search(pattern, name)), None)
        if size and (value is None or type(value) is int):
            setattr(config, name, size)
    config._experts_implementation = "eager"
    return config


def build(module, name):
    """With the first config of the family that the class takes."""
    from transformers import PreTrainedConfig

    found = [each for each in vars(module).values() if isinstance(each, type) and issubclass(each, PreTrainedConfig)]
    for cls in found:
        try:
            tops = [cls()]
        except Exception:
            continue
        for config in (*tops, *(each for each in vars(tops[0]).values() if isinstance(each, PreTrainedConfig))):
            shrunk(config)
            for arguments in ((config,), (config, 48), (4, 64, 48)):
                try:
                    with torch.device("meta"):
                        experts = getattr(module, name)(*arguments)
                except Exception:
                    continue
                if sum(each.numel() for each in experts.parameters()) < 10**7:
                    return experts.to_empty(device="cpu")
    return None


def outcome(floats):
    for seed, each in enumerate((*floats.parameters(), *floats.buffers())):
        each.data = data(*each.shape, seed=seed) / 8
    stacks = [name for name, each in floats.named_parameters() if each.dim() == 3]
    model = fp8bridge.prepare(nn.Sequential(copy.deepcopy(floats), nn.Linear(4, 4)), mode="inference")[0]
    if not stacks or not all(is_fp8(model.get_parameter(name)) for name in stacks):
        return "linear layers" if all(is_fp8(each) for each in model.parameters() if each.dim() > 1) else "float"
    is_transposed, first = kinds.of(model, stacks[0]).is_transposed, model.get_parameter(stacks[0])
    x = data(2 * len(first), first.shape[1 if is_transposed else 2])
    routes = torch.arange(len(x))[:, None].add(torch.tensor([0, 1])) % len(first), data(len(x), 2).abs()
    others = {1: (), 2: (data(len(x), len(first)),), 3: routes}  # a shared expert may take a gate for each token
    arguments = (x, *others[len(inspect.signature(model.forward).parameters)])
    assert error(model(*arguments), twin_of(model, floats)(*arguments)) < 1e-4
    return "stacks"


@pytest.mark.sweep
def test_each_family_works_or_is_listed():
    warnings.simplefilter("ignore")
    others, stacks = {}, 0
    for family, file, name in classes():
        experts = build(importlib.import_module(f"transformers.models.{family}.{file}"), name)
        found = "not built" if experts is None else outcome(experts.eval())
        stacks += found == "stacks"
        if found != "stacks":
            others[family] = found
    assert others == NOT_AS_STACKS and stacks == 75
    page = (DOCS / "experts.md").read_text(encoding="utf-8")
    assert all(f"`{family}`" in page for family, found in others.items() if found == "float")
