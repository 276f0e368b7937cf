"""What training holds for the backward, and what `fp8_activations` and `fp8_gradients` cost a tuning."""

import copy
import functools

import torch
import traffic
from timing import DEVICE
from torch.autograd.graph import saved_tensors_hooks
from tuning_kept import source

import fp8bridge
from fp8bridge.kernels import devices

STORED = {"mode": "inference", "recipe": "rowwise"}


def _held(model, step):
    """The bytes of all that autograd saves, but for the parameters."""
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with saved_tensors_hooks(note, lambda tensor: tensor):
        step(model)
    parts = (getattr(each, name, each) for each in model.parameters() for name in ("codes", "scale"))
    weights = {each.untyped_storage() for each in parts}
    return sum(size for storage, size in sizes.items() if storage not in weights)


def _forward(ids, model):
    return model(ids, use_cache=False)


def held_by_a_block(tokens, recipe):
    """Returns the bytes that a block of Llama-8B holds on an H100, counted on the meta device. None is for bf16."""
    from transformers import AttentionInterface, LlamaConfig, LlamaModel

    def flash(module, queries, keys, values, mask, **options):
        """Saves what a fused attention does, which the meta device would not choose by itself."""
        keys, values = (each.repeat_interleave(4, 1) for each in (keys, values))
        return torch.ops.aten._scaled_dot_product_flash_attention(queries, keys, values)[0].transpose(1, 2), None

    AttentionInterface.register("counted", flash)
    sizes = {"num_hidden_layers": 1, "num_key_value_heads": 8, "intermediate_size": 14336}
    with torch.device("meta"):
        model = LlamaModel(LlamaConfig(**sizes, attn_implementation="counted")).bfloat16()
        ids = torch.zeros(1, tokens, dtype=torch.int64)
    model = fp8bridge.prepare(model, recipe=recipe) if recipe else model
    with traffic.as_h100(lambda *unused: None):
        return _held(model, functools.partial(_forward, ids))


def block_memory(quick):
    recipes = ("tensorwise", "rowwise", "blockwise", "mxfp8")
    yield "Held for the backward by a block of Llama-8B, against bf16", ["tokens", "bf16 MB", *recipes]
    for tokens in () if quick or not devices.HAS_TRITON else (512, 2048, 8192, 16384, 65536):
        floats = held_by_a_block(tokens, None)
        yield tokens, f"{floats / 1e6:.0f}", *(f"{held_by_a_block(tokens, each) / floats:.2f}x" for each in recipes)


def backward_memory(quick):
    from transformers import LlamaConfig, LlamaModel

    yield "Held for the backward by two Llama blocks of 256 x 896", ["options" + " " * 36, "MB", "of bf16's"]
    sizes = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 4, "num_hidden_layers": 2}
    dense = LlamaModel(LlamaConfig(vocab_size=128, **sizes)).to(DEVICE, torch.float16 if quick else torch.bfloat16)
    ids = torch.randint(128, (1, 8) if quick else (16, 256), device=DEVICE)
    step = functools.partial(_forward, ids)
    floats = _held(dense, step)
    yield "bf16", f"{floats / 1e6:.1f}", "1.00x"
    for mode in ("train", "inference")[: 1 if quick else 2]:
        for packs in (False, True):
            size = _held(fp8bridge.prepare(copy.deepcopy(dense), mode=mode, fp8_activations=packs), step)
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


SUITES = {"block_memory": block_memory, "backward_memory": backward_memory, "backward_quality": backward_quality}
