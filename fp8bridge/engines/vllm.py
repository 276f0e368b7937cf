"""How vLLM reads FP8 files."""

from fp8bridge.engines.rules import Engine, Limit
from fp8bridge.kernels.scaling import BLOCK_WIDTH, PER_ROW, PER_TILE

_PROJECTOR = r"multi_modal_projector\.linear(_\d)?"

ENGINE = Engine(
    name="vLLM",
    version="0.36",
    ignore_key="ignored_layers",
    matching={"mxfp8": lambda entry, name: entry in name},
    limits=(
        Limit(
            f"vLLM refuses experts with block scales on a width that {BLOCK_WIDTH} does not divide",
            PER_TILE,
            PER_TILE,
            only_experts=True,
        ),
    ),
    fused=(  # in each, only the last part may end in a short block
        ("q_proj", "k_proj", "v_proj"),
        ("query", "key", "value"),
        ("gate_proj", "up_proj"),
        ("w1", "w3"),
        ("q_a_proj", "kv_a_proj_with_mqa"),
        ("in_proj_qkv", "in_proj_z"),
        ("in_proj_b", "in_proj_a"),
    ),
    float_only={
        "": r"shared_expert_gate|indexer\.(scorer\.)?weights_proj|patch_merger\.merging_layer",
        **dict.fromkeys(("paligemma", "audioflamingo3", "cohere2_vision", "lfm2_vl", "llava_next_video"), _PROJECTOR),
        "voxtral": _PROJECTOR,
        **dict.fromkeys(("bert", "roberta", "xlm-roberta"), r"(pooler|transform)\.dense|classifier\.(dense|out_proj)"),
        "blip-2": r"qformer\..*|language_projection",
        "clip": r"(text|visual)_projection",
        "gemma3n": r"embedding_projection",
        "granite_speech": r"input_linear|attn\.to_(q|kv|out)|projector\.linear",
        "hyperclovax_vision_v2": r"projector",
        "minicpmv4_6": r"merger\.(mlp\.\d+\.)?linear_\d|vit_merger\.linear_\d",
        "modernbert": r"head\.dense",
        "muse_glimmer": r"vision_(tower|adapter)\..*|vision_projection",
        "paddleocr_vl": r"projector\.linear_\d",
        "qwen4_exp_text": r"input_mix_weight_(down|up)|block_inject_weight",
        "siglip": r"text_model\.head",
        "zaya": r"mlp\.gate\..*",
    },
    experts_pattern=r"\.\d+\..*",  # it goes by the first expert's projection
    experts_recipes={PER_ROW: "rowwise"},
)
# For quant_method "mxfp8" it wants `weight_scale`, where the other engines want `weight_scale_inv`. These take both.
MXFP8_FAMILIES = ("minimax_m3", "minimax_m3_vl", "mistral3")
# Its renaming of their scales loses those of quant_method "fp8" that are by block.
FAMILIES_WITHOUT_BLOCKS = ("mistral3",)
