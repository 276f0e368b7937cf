"""How transformers reads FP8 files."""

from fp8bridge.engines.rules import Engine, Limit
from fp8bridge.kernels.scaling import BLOCK_WIDTH, MX_WIDTH, PER_GROUP, PER_TILE


def _by_parent_or_ending(entry: str, name: str) -> bool:
    return name.startswith(f"{entry}.") or name.endswith(entry)


ENGINE = Engine(
    name="transformers",
    version="5.27",
    ignore_key="modules_to_not_convert",
    matching={"fp8": _by_parent_or_ending, "mxfp8": _by_parent_or_ending},
    limits=(
        Limit(
            f"loaders misread block scales on a width that {BLOCK_WIDTH} does not divide",
            PER_TILE,
            PER_TILE,
            only_without_gpu=True,
        ),
        Limit(f"loaders misread MX scales on a width that {MX_WIDTH} does not divide", PER_GROUP, (1, MX_WIDTH)),
        Limit(
            "transformers reads experts with block scales only from format='fp8'",
            PER_TILE,
            format="compressed-tensors",
            only_experts=True,
        ),
    ),
    plain_linear_formats=("fp8",),
)
HEADS = ("lm_head", "score", "classifier")  # those that it may build beside a base model's file
ROW_CONVERSIONS = ("Chunk", "Split", "Concatenate")  # along the rows, these keep a scale for each row
LOADER_TRACES = ("hf_quantizer", "quantization_method", "is_quantized")  # what from_pretrained notes on a model
UNSTACKED_EXPERTS = ("Llama4TextExperts",)  # for compressed-tensors, it builds single experts in their place
