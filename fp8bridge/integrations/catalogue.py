"""Every integration, with the occasions of `patches/catalogue.py` on which it is switched on."""

from fp8bridge.integrations import (
    config,
    deepspeed_engine,
    dequantize,
    footprint,
    graphs,
    peft_copies,
    peft_merging,
    peft_tp,
    peft_unloading,
    safetensors_files,
    save_pretrained,
    trl_rollouts,
)
from fp8bridge.integrations.diffusers import fp8_files as diffusers_files
from fp8bridge.integrations.diffusers import fusion, single_file
from fp8bridge.integrations.torch import fsdp_gather, input_scales
from fp8bridge.integrations.transformers import compressed_ranks, fp8_files, frozen_training, resizing
from fp8bridge.patches import catalogue, register  # noqa: F401  its patches come first

register(input_scales.PATCH, "inference", "any stored weight")
register(fsdp_gather.PATCH, "train")
for _file in (fp8_files, diffusers_files, single_file):
    register(_file.PATCH, "Fp8Config")
register(compressed_ranks.PATCH)
register(config.TRANSFORMERS, "Fp8Config")
register(config.DIFFUSERS, "Fp8Config")
register(save_pretrained.TRANSFORMERS, "inference", "train")
register(save_pretrained.DIFFUSERS, "inference")
for _both in (footprint, dequantize):
    register(_both.TRANSFORMERS, "inference")
    register(_both.DIFFUSERS, "inference")
for _file in (frozen_training, peft_copies):
    register(_file.PATCH, "inference")
for _file in (fusion, peft_tp, peft_merging, peft_unloading, resizing):
    register(_file.PATCH, "inference", "train")
register(deepspeed_engine.PATCH, "inference", "train")
register(trl_rollouts.PATCH, "inference", "train")
for _patch in (safetensors_files.SAFETENSORS, safetensors_files.ACCELERATE, safetensors_files.PEFT):
    register(_patch, "inference", "train")
for _patch in (graphs.EXPORT, graphs.TRACE, graphs.TRACED_ONNX):
    register(_patch, "inference")
