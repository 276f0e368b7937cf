"""The upstream versions that the regression matrix tests. A new release is one more line."""

PACKAGES = (
    "torch",
    "torchao",
    "nvidia-modelopt",
    "transformer-engine",
    "accelerate",
    "transformers",
    "diffusers",
    "peft",
)
IMPORT_NAMES = {"nvidia-modelopt": "modelopt.torch.quantization", "transformer-engine": "transformer_engine.pytorch"}
STACKS = {
    "2024-11": ("2.5.1", "0.7.0", "0.21.0", None, "1.1.1", None, None, None),
    "ao-0.6": ("2.7.0", "0.6.1", None, None, None, None, None, None),
    "2025-05": ("2.7.0", "0.9.0", "0.31.0", None, "1.7.0", "4.51.3", "0.33.1", "0.15.2"),
    "2025-10": ("2.8.0", "0.13.0", "0.37.0", "2.8.0", "1.11.0", "4.57.1", "0.35.2", "0.17.1"),
    "pinned": ("2.13.0", "0.18.0", "0.49.0", "2.21.0", "1.16.0", "5.27.1", "0.43.0", "0.22.0"),
    "newest": ("2.16.0", "0.18.0", "0.49.0", "2.21.0", "1.16.0", "5.27.1", "0.44.0", "0.22.0"),
}
# Tested with the pinned stack.
LAUNCHERS = {"deepspeed": "0.20.4", "onnxscript": "0.7.2", "onnxruntime": "1.32.0"}
