"""A small model of each family in transformers, where its config can be shrunk by the names of its sizes."""

import functools
import re

import torch
from support import data, tokens

_SIZES = {
    r"^(hidden_size|d_model|hidden_dim|embed_dim|n_embd|dim|emb_dim|embedding_size|word_embed_proj_dim)$": 1,
    r"(intermediate_size\w*|ffn_hidden_size|ffn_dim|d_ff|expert_dim|n_inner|mlp_dim|_lora_rank)$": 1,
}
_COUNTS = {
    r"(num_(local_|routed_)?experts|n_routed_experts)$": 4,
    r"(num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts)$": 2,
    r"(num_hidden_layers|^n_layers?|^num_layers|coder_layers)$": 2,
    r"(attention_heads|^n_heads?|^num_heads|^num_key_value_heads)$": 4,
    r"^(n_group|topk_group|first_k_dense_replace)$": 1,
    r"^vocab_size": 128,
    r"^image_size$": 32,
    r"(pad|bos|eos|decoder_start)_token_id$": 1,
}
# Sizes that only make a test slow.
_SLOW = {r"^mamba_chunk_size$": 16, r"^(src|tgt|shape)_vocab_size$": 168, r"^(dff|dim_ff|d_inner)$": 128}
TASKS = ("CausalLM", "MaskedLM", "Seq2SeqLM", "ImageClassification")


@functools.cache
def auto_classes():
    """Returns, for the name of each family, the auto class of the first task that it has."""
    import transformers

    classes = [getattr(transformers, f"AutoModelFor{task}") for task in reversed(TASKS)]
    pairs = ((config, auto) for auto in classes for config in auto._model_mapping)
    # Other packages register families of their own as they are imported.
    return {config.model_type: auto for config, auto in pairs if config.__module__.startswith("transformers.")}


def smaller_options(config, width, more=()):
    """Returns the options for a small config like this one. `more` has further sizes, by a pattern of their names."""
    from transformers import PreTrainedConfig

    options, layers = {}, getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        sizes = dict.fromkeys(_SIZES, width) | _COUNTS | {r"^(head_dim|d_kv)$": width // 4} | dict(more)
        size = next((size for pattern, size in sizes.items() if re.search(pattern, name)), None)
        if isinstance(value, PreTrainedConfig):
            options[name] = value.to_dict() | smaller_options(value, width, more)
        elif size and type(value) is int and not (name == "head_dim" and hasattr(config, "qk_rope_head_dim")):
            options[name] = size
        elif isinstance(value, list) and len(value) == layers and "layer" in name:
            options[name] = [value[0], value[-1]]
    return options


def build(name, width=128):
    import transformers

    default, auto = transformers.AutoConfig.for_model(name), auto_classes()[name]
    config = type(default)(**smaller_options(default, width, _SLOW))
    with torch.device("meta"):
        assert sum(each.numel() for each in auto.from_config(config).parameters()) < 2 * 10**7, "it has not shrunk"
    torch.manual_seed(0)
    return auto.from_config(config, dtype=torch.float32).eval()


@torch.no_grad()
def logits(model, call=None):
    call = call or model
    torch.manual_seed(0)  # some draw numbers in eval too
    if model.main_input_name == "pixel_values":
        return call(data(1, 3, 32, 32)).logits
    decoder = {"decoder_input_ids": tokens(1, 4)} if model.config.is_encoder_decoder else {}
    return call(tokens(1, 8), **decoder).logits
