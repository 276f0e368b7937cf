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
        "": r"shared_expert_gate|patch_merger\.merging_layer",
        "gemma4": r"patch_embedder\.input_proj",
        "gemma4_unified": r"embedding_projection|patch_dense",
        "kimi_k25": r"mm_projector\..*",
        "kimi_linear": r"self_attn\.b_proj",
        "olmo": r"self_attn\.[qkvo]_proj",
        "siglip2_vision_model": r"patch_embedding",
        "step3p7": r"multi_modal_projector",
        "voxtral": r"audio_tower\..*\.fc\d",
    },
    experts_recipes={PER_ROW: "rowwise"},
    rounds_inputs_for=(PER_TILE, PER_GROUP),
)
