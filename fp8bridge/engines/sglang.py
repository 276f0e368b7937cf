"""How SGLang reads FP8 files."""

from fp8bridge.engines.rules import Engine
from fp8bridge.kernels.scaling import PER_GROUP, PER_ROW, PER_TILE


def _anywhere(entry: str, name: str) -> bool:
    return f".{entry.removeprefix('model.')}." in f".{name}."


ENGINE = Engine(
    name="SGLang",
    version="1.0.1",
    ignore_key="ignored_layers",
    matching={
        "fp8": _anywhere,
        "mxfp8": _anywhere,
        "compressed-tensors": lambda entry, name: name.endswith(f".{entry}"),
    },
    float_only={
        "": r"shared_expert_gate",
        "kimi_linear": r"self_attn\.b_proj",
        "olmo": r"self_attn\.[qkvo]_proj",
        "siglip2_vision_model": r"patch_embedding",
    },
    experts_recipes={PER_ROW: "rowwise"},
    rounds_inputs_for=(PER_TILE, PER_GROUP),
    lacks_experts_in=(PER_GROUP,),
)

# By family: where the scales of a KV cache must lie within the attention module. "" is transformers' and vLLM's place.
CACHE_SCALE_PLACES = {
    **dict.fromkeys(("apertus", "arcee", "cohere", "cohere2", "exaone4", "llama", "llama4_text", "mistral"), ("",)),
    **dict.fromkeys(("gemma2", "gemma3_text", "gemma3n_text", "gemma4_text", "minimax_m2", "phimoe"), ("",)),
    **dict.fromkeys(("qwen3", "qwen3_moe"), ("",)),
    **dict.fromkeys(("qwen2", "qwen2_moe", "mixtral"), ("", "attn.")),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), ("", "attn_mqa.")),
    "qwen3_next": ("attn.",),  # it raises at a scale in any other place
}
