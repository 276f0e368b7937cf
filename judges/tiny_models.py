"""A small float folder for each family, with the config entries and the tensor names of its published ones."""

import json
import re
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))
import families

WIDTH = 256
# Beyond the sizes that the tests shrink, since these models need only be built.
SIZES = {
    r"^(depth|num_(\w+_)?layers|n_\w*layers?)$": 2,
    r"^(\w+_hidden_size|\w*output_dim|projection_dim|projector_\w*_dim|\w+_embed_dim|encoder_dim)$": WIDTH,
    r"^(vocab_size\w*|\w+_vocab_size)$": 512,
    r"^max_position_embeddings$": 64,
}
_EXPERTS = {
    "topk_method": "noaux_tc",
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
    "head_dim": 64,
    "use_qk_norm": False,
}
_GEMMA = {"layer_types": ["sliding_attention", "full_attention"], "per_layer_config": {}, "num_kv_shared_layers": 0}
_ROTARY = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
# By model_type, of a model or of a part: what shrinking does not find, and what only published configs have.
ENTRIES = {
    "afmoe": {"n_group": 1, "topk_group": 1, "score_func": "sigmoid", "route_norm": True},
    "clip_vision_model": {"image_size": 28, "patch_size": 14},
    "deepseek_v3": {"topk_method": "noaux_tc"},
    "deepseek_v4": {
        "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"],
        "mlp_layer_types": ["hash_moe", "moe"],
        "topk_method": "noaux_tc",
    },
    "falcon": {"ffn_hidden_size": 4 * WIDTH},
    "gemma3n_text": {"intermediate_size": WIDTH, "activation_sparsity_pattern": [0.0, 0.0], "num_kv_shared_layers": 0},
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text", "diffusion_gemma_text", "embedding_gemma2_text"), _GEMMA),
    **dict.fromkeys(("glm4_moe", "glm4v_moe_text"), _EXPERTS),
    "glm4_moe_lite": {"topk_method": "noaux_tc", "first_k_dense_replace": 1},
    "gpt_bigcode": {"n_head": 2, "num_key_value_heads": 1},
    "gemma4": {"vision_config": {"num_hidden_layers": 1, "hidden_size": WIDTH, "intermediate_size": WIDTH}},
    **dict.fromkeys(("hunyuan_v1_dense", "hunyuan_v1_moe"), _ROTARY | {"head_dim": 64}),
    "lfm2": {"block_dim": WIDTH, "block_ff_dim": WIDTH, "conv_dim": WIDTH},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1, "conv_dim": WIDTH},
    "llama4_text": {"moe_layers": [0, 1]},
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "nemotron": {"num_key_value_heads": 4},
    "qwen3_asr_encoder": {"conv_chunksize": 500},
    "qwen3_vl_moe_text": _EXPERTS | {"moe_intermediate_size": 384},
    "xlm-roberta": {"position_embedding_type": "absolute"},
    "zaya": {"num_experts_per_tok": 1},
}
_TOWERS = ("CLIPVisionModel", "SiglipVisionModel", "Siglip2VisionModel")


def save(architecture, folder):
    cls = getattr(transformers, architecture)
    options = families.smaller_options(cls.config_class(), WIDTH, SIZES)
    config = cls.config_class(**_with_entries(options, cls.config_class.model_type))
    with torch.device("meta"):
        assert sum(each.numel() for each in cls._from_config(config).parameters()) < 10**8, "it has not shrunk"
    model = cls._from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tensors, saved = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    renamed = {_as_published(key, model): each.clone() for key, each in tensors.items()}
    if config.model_type == "qwen3_vl_moe":  # its published experts have a row for each input
        renamed |= {key: each.mT.contiguous() for key, each in renamed.items() if ".experts." in key}
    save_file(renamed, folder / "model.safetensors", {"format": "pt"})
    if config.model_type == "deepseek_v4":
        saved = {key: each for key, each in saved.items() if not key.endswith("layer_types")}
        saved |= {"compress_ratios": [128, 4], "num_hash_layers": 1}
    (folder / "config.json").write_text(json.dumps(saved))
    return cls


def _with_entries(options, model_type):
    parts = {key: each for key, each in options.items() if isinstance(each, dict) and "model_type" in each}
    inner = {key: _with_entries(each, each["model_type"]) for key, each in parts.items()}
    return options | inner | ENTRIES.get(model_type, {})


def _as_published(key, model):
    if model.config.model_type == "deepseek_v4":
        key = key.removeprefix("model.").replace("hc_head.hc_", "hc_head_").replace(".attn.norm.", ".attn.kv_norm.")
        return key.replace("embed_tokens.", "embed.").replace("lm_head.", "head.")
    tower = getattr(model.base_model, "vision_tower", None)
    is_wrapped = type(tower).__name__ in _TOWERS
    return re.sub(r"(?<=vision_tower\.)(?!vision_model)", "vision_model.", key) if is_wrapped else key
