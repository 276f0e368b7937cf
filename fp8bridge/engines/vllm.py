"""How vLLM reads FP8 files, as of 0.32."""

from fp8bridge.engines.rules import Engine, Limit
from fp8bridge.kernels.formats import BLOCK_WIDTH, PER_ROW, PER_TILE

ENGINE = Engine(
    name="vLLM",
    ignore_key="ignored_layers",
    limits=(Limit(f"vLLM refuses block scales on a width that {BLOCK_WIDTH} does not divide", PER_TILE, PER_TILE),),
    fused=(
        ("q_proj", "k_proj", "v_proj"),
        ("query", "key", "value"),
        ("gate_proj", "up_proj"),
        ("w1", "w3"),
        ("q_a_proj", "kv_a_proj_with_mqa"),
        ("in_proj_qkv", "in_proj_z"),
        ("in_proj_b", "in_proj_a"),
    ),
    experts_pattern=r"\.\d+\..*",  # it goes by the first expert's projection
    experts_recipes={PER_ROW: "rowwise"},
)
