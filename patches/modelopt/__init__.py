"""Patches for NVIDIA ModelOpt. They import it only when they are applied."""

from fp8bridge.patches.modelopt import (
    amax_copy,
    amax_loading,
    amax_sync,
    attention_backward,
    compressed,
    float8_amax,
    fp8_cast,
    fsdp1_attributes,
    idle_amax,
    jit_script,
    mx_cast,
    parallel_state,
    sharded_amax,
    sharded_files,
    sharded_masks,
    sharded_search,
    sparse_after_fp8,
    tp_styles,
)

_FILES = (
    jit_script,
    attention_backward,
    parallel_state,
    amax_sync,
    idle_amax,
    amax_copy,
    fp8_cast,
    mx_cast,
    amax_loading,
    float8_amax,
    compressed,
    fsdp1_attributes,
    tp_styles,
    sharded_amax,
    sharded_masks,
    sharded_search,
    sparse_after_fp8,
    sharded_files,
)
PATCHES = tuple(file.PATCH for file in _FILES)
