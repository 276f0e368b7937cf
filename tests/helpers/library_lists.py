"""All the FP8 that each library offers, by its own name: how it is adopted, or why it is not. docs/support.md shows it.

A test lists the same from each installed package, so that a new release shows its news.
"""

_FOUR_BITS = "Its weights have four bits. They are left as they are, and reported."
_FOR_FOUR_BITS = "ModelOpt applies it only to integers or four-bit floats."

# For each that is adopted: the recipe that the report shows.
ADOPTED = {
    "torchao": {
        "Float8LinearConfig": "rowwise",
        "Float8TrainingOpConfig": "rowwise",
        "MXFP8TrainingOpConfig": "mxfp8",
        "Float8BlockwiseLinearConfig": "blockwise",
        "QATConfig": "rowwise",
        "Float8FakeQuantizeConfig": "tensorwise",
        "MXFakeQuantizeConfig": "mxfp8",
        "Float8WeightOnlyConfig": "weight_only",
        "Float8DynamicActivationFloat8WeightConfig": "rowwise",
        "Float8StaticActivationFloat8WeightConfig": "tensorwise",
        "MXDynamicActivationMXWeightConfig": "mxfp8",
    },
    "modelopt": {
        "FP8_DEFAULT_CFG": "tensorwise",
        "FP8_PER_CHANNEL_PER_TOKEN_CFG": "rowwise",
        "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG": "custom",
        "MXFP8_DEFAULT_CFG": "mxfp8",
        "MAMBA_MOE_FP8_AGGRESSIVE_CFG": "tensorwise",
        "MAMBA_MOE_FP8_CONSERVATIVE_CFG": "tensorwise",
        "FP8_KV_CFG": "tensorwise",
        "FP8_AFFINE_KV_CFG": "tensorwise",
        **dict.fromkeys(("max", "mse", "local_hessian", "gptq", "awq_clip"), "tensorwise"),
        "auto_quantize": "tensorwise",
    },
    "te": {
        **dict.fromkeys(("Linear", "LayerNormLinear", "LayerNormMLP", "GroupedLinear"), "tensorwise"),
        **dict.fromkeys(("MultiheadAttention", "TransformerLayer", "ops.BasicLinear", "ops.Linear"), "tensorwise"),
        "quantized_model_init": "tensorwise",
        "Float8CurrentScaling": "tensorwise",
        "Float8BlockScaling": "blockwise",
        "MXFP8BlockScaling": "mxfp8",
        "DelayedScaling": "delayed",
        "CustomRecipe": "CustomRecipe",
    },
}
EXCUSED = {
    "torchao": {
        "Float8DynamicActivationInt4WeightConfig": _FOUR_BITS,
        "Float8DynamicActivationFloat8WeightOpaqueTensorConfig": (
            "It packs weights for CPU kernels that torchao's wheel does not have. They are left, and reported."
        ),
        "Float8GemmConfig": "It is a part of `Float8LinearConfig`.",
        "Float8TypeConfig": "It only names the device's FP8 dtypes.",
        "Float8MMConfig": "It is a part of the configs for inference.",
    },
    "modelopt": {
        **dict.fromkeys(
            ("W4A8_MXFP4_FP8_CFG", "W4A8_NVFP4_FP8_CFG", "NVFP4_FP8_MHA_CONFIG", "NVFP4_W4A4_WEIGHT_MSE_FP8_SWEEP_CFG"),
            _FOUR_BITS,
        ),
        **dict.fromkeys(("nvfp4_act_headroom", "imatrix", "lsq"), _FOR_FOUR_BITS),
        **dict.fromkeys(
            ("smoothquant", "awq_lite", "awq_full", "svdquant"),
            "It has a scale for each input channel, which no file holds. The model trains, and an export is refused.",
        ),
    },
    "te": {
        "NVFP4BlockScaling": "It has four bits, and is neither stored nor exported. Training with it is untested.",
        "ops.GroupedLinear": "It runs only inside its fuser, which hides its weights. It is refused by name.",
    },
}
