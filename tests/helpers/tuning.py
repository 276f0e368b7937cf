"""Tuning a model that came from FP8, and each way that takes the result back to FP8."""

import copy

import torch
from peft import LoraConfig, get_peft_model
from ranks import values
from safetensors.torch import save_file

import fp8bridge
from fp8bridge.tensor.wrappers import is_fp8

STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def loss(model, ids):
    return model(ids, labels=ids).loss


def train(model, ids, steps, rate):
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], rate, weight_decay=0)
    for _ in range(steps):
        loss(model, ids).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def with_lora(model, seed=1):
    torch.manual_seed(seed)
    if any("experts" in name for name, _ in model.named_parameters()):
        return get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "o_proj"], target_parameters=STACKS))
    return get_peft_model(model, LoraConfig(r=8, target_modules="all-linear"))


def twin_for_tuning(stored, floats):
    """Only the weights that are FP8 train, because the others would keep their tuning whatever the rounding."""
    twin = copy.deepcopy(floats)
    for each, source in zip(twin.parameters(), stored.parameters(), strict=True):
        each.requires_grad_(is_fp8(source)).data.copy_(values(source))
    return twin


def _read(folder, like):
    return type(like).from_pretrained(folder, quantization_config=fp8bridge.Fp8Config())


def _in_training(tuned, options):
    recipe = options["recipe"].replace("weight_only", "rowwise")
    return fp8bridge.prepare(copy.deepcopy(tuned), recipe=recipe)


def by_prepare(tuned, folder, options):
    return fp8bridge.prepare(copy.deepcopy(tuned), **options)


def by_second_prepare(tuned, folder, options):
    return fp8bridge.prepare(fp8bridge.prepare(copy.deepcopy(tuned)), **options)


def by_config(tuned, folder, options):
    tuned.save_pretrained(folder)
    return type(tuned).from_pretrained(folder, quantization_config=fp8bridge.Fp8Config(**options))


def by_load(tuned, folder, options):
    tuned.save_pretrained(folder)
    fp8bridge.load(model := fp8bridge.prepare(type(tuned)(tuned.config).eval(), **options), folder)
    return model


def by_checkpoint(tuned, folder, options):
    fp8bridge.save(tuned, folder)
    fp8bridge.load(model := fp8bridge.prepare(type(tuned)(tuned.config).eval(), **options), folder)
    return model


def by_state_dict(tuned, folder, options):
    model = fp8bridge.prepare(type(tuned)(tuned.config).eval(), **options)
    model.load_state_dict(tuned.state_dict())
    return model


def _format(options):
    return "fp8" if options["recipe"] in ("blockwise", "mxfp8") else "compressed-tensors"


def by_export(tuned, folder, options):
    fp8bridge.export(_in_training(tuned, options), folder, _format(options))
    return _read(folder, tuned)


def by_export_tensors(tuned, folder, options):
    fp8bridge.export(_in_training(type(tuned)(tuned.config), options), folder, _format(options))  # for its config
    save_file(
        dict(fp8bridge.export_tensors(_in_training(tuned, options), _format(options))), folder / "model.safetensors"
    )
    return _read(folder, tuned)


def by_save_pretrained(tuned, folder, options):
    by_prepare(tuned, folder, options).save_pretrained(folder)
    return _read(folder, tuned)


WAYS = (
    *(by_prepare, by_second_prepare, by_config, by_load, by_checkpoint, by_state_dict),
    *(by_export, by_export_tensors, by_save_pretrained),
)


@torch.no_grad()
def outcome(result, base, tuned, ids, other_ids):
    """The share of the fall in loss that the weights of `result` keep, and their KL from the tuned float model."""
    twin = twin_for_tuning(result, tuned)
    before, after = loss(base, ids), loss(tuned, ids)
    want, got = (each(other_ids).logits.float().log_softmax(-1) for each in (tuned, twin))
    return float((before - loss(twin, ids)) / (before - after)), float((want.exp() * (want - got)).sum(-1).mean())


def kept(before, after, update):
    """Returns the share of an update that lies between two weights."""
    return float(((after - before) * update).sum() / update.square().sum())


@torch.no_grad()
def forward_weight(layer):
    """Returns the values that a layer without a bias multiplies by. Every recipe rounds an identity matrix exactly."""
    return layer(torch.eye(layer.in_features, dtype=layer.weight.dtype)).t().float()
