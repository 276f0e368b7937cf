"""How vLLM reads FP8 files."""

from fp8bridge.engines.rules import Engine, Limit
from fp8bridge.kernels.scaling import BLOCK_WIDTH, PER_ROW, PER_TILE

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
    fused={  # in each, only the last part may end in a short block
        "qkv_proj": ("q_proj", "k_proj", "v_proj"),
        "qkv": ("query", "key", "value"),
        "gate_up_proj": ("gate_proj", "up_proj"),
        "w13": ("w1", "w3"),
        "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
        "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
        "in_proj_ba": ("in_proj_b", "in_proj_a"),
    },
    other_names={"qkv": "qkv_proj"},
    float_only={
        "": r"shared_expert_gate|indexer\.(scorer\.)?weights_proj",
        **dict.fromkeys(("bert", "roberta", "xlm-roberta"), r"(pooler|transform)\.dense|classifier\.(dense|out_proj)"),
        "deepseek_v4": "o_a_proj",  # its class is no `Linear`, which is what compressed-tensors' targets name
        "modernbert": r"head\.dense",
        "qwen4_exp_text": r"input_mix_weight_(down|up)|block_inject_weight",
        **dict.fromkeys(("siglip", "siglip2"), r"text_model\.head"),
        "zaya": r"mlp\.gate\..*",
    },
    experts_aliases=("0.gate_proj", "0.up_proj", "0.down_proj"),
    experts_recipes={PER_ROW: "rowwise"},
)
# For quant_method "mxfp8" it wants `weight_scale`, where the other engines want `weight_scale_inv`. These take both.
MXFP8_FAMILIES = ("minimax_m3", "minimax_m3_vl", "mistral3")
# The formats from which their classes cannot load block scales.
FORMATS_WITHOUT_BLOCKS = {
    "mistral3": ("fp8",),  # it renames the scales, and loses them
    "aria": ("fp8",),  # it does not find the float experts in that format's list
    "minicpm3": ("fp8", "compressed-tensors"),  # it does not find the float `q_a_proj` in the list
    "llama4_text": ("compressed-tensors",),  # it sorts the rows of a scale for the rotary embedding
    "falcon": ("compressed-tensors",),  # its keys and values are narrower than a block
    "bloom": ("fp8", "compressed-tensors"),  # it sorts the rows of a scale by attention head
}
# Without an `expert_dtype` in the config, it builds their experts in MXFP4.
FAMILIES_WITH_EXPERT_DTYPE = ("deepseek_v4",)
