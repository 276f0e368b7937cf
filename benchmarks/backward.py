"""What training holds for the backward, and what `fp8_activations` and `fp8_gradients` cost a tuning."""

import copy

import torch
from timing import DEVICE
from torch.autograd.graph import saved_tensors_hooks
from tuning_kept import source

import fp8bridge

STORED = {"mode": "inference", "recipe": "rowwise"}


def _held(model, ids):
    """The bytes of all that autograd saves, but for the parameters."""
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with saved_tensors_hooks(note, lambda tensor: tensor):
        model(ids, use_cache=False)
    parts = (getattr(each, name, each) for each in model.parameters() for name in ("codes", "scale"))
    weights = {each.untyped_storage().data_ptr() for each in parts}
    return sum(size for address, size in sizes.items() if address not in weights)


def backward_memory(quick):
    from transformers import LlamaConfig, LlamaModel

    yield "Held for the backward by two Llama blocks of 256 x 896", ["options" + " " * 36, "MB", "of bf16's"]
    sizes = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 4, "num_hidden_layers": 2}
    dense = LlamaModel(LlamaConfig(vocab_size=128, **sizes)).to(DEVICE, torch.float16 if quick else torch.bfloat16)
    ids = torch.randint(128, (1, 8) if quick else (16, 256), device=DEVICE)
    floats = _held(dense, ids)
    yield "bf16", f"{floats / 1e6:.1f}", "1.00x"
    for mode in ("train", "inference")[: 1 if quick else 2]:
        for packs in (False, True):
            size = _held(fp8bridge.prepare(copy.deepcopy(dense), mode=mode, fp8_activations=packs), ids)
            yield f"mode={mode!r}, fp8_activations={packs}", f"{size / 1e6:.1f}", f"{size / floats:.2f}x"


def backward_quality(quick):
    import tuning

    yield "24 steps of LoRA on SmolLM2-135M, stored rowwise", ["option" + " " * 12, "loss before", "loss after", "fall"]
    if quick:
        return
    (release, ids, _), falls = source(quick), []
    for option in (None, "fp8_gradients", "fp8_activations"):
        model = tuning.with_lora(
            fp8bridge.prepare(copy.deepcopy(release), **STORED, **{option: True} if option else {})
        )
        before = float(tuning.loss(model, ids).detach())
        after = float(tuning.loss(tuning.train(model, ids, 24, 2e-4), ids).detach())
        falls.append(before - after)
        yield option or "neither", f"{before:.3f}", f"{after:.3f}", f"{falls[-1] / falls[0]:.1%}"


SUITES = {"backward_memory": backward_memory, "backward_quality": backward_quality}
