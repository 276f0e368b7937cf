"""Every patch, in the order of applying, and the groups that `prepare` needs."""

from fp8bridge.patches import (
    compressed_gradients,
    modelopt,
    peft_dtypes,
    peft_lora,
    peft_merging,
    peft_tp,
    te_extra_state,
    te_token_count,
)
from fp8bridge.patches.accelerate import disk_offload, efficient_loading, te_autocast, te_conversion, tp_replicas
from fp8bridge.patches.diffusers import dequantize as diffusers_dequantize
from fp8bridge.patches.diffusers import footprint as diffusers_footprint
from fp8bridge.patches.diffusers import fusion, group_offload, modelopt_config, single_file
from fp8bridge.patches.diffusers import loading as diffusers_loading
from fp8bridge.patches.diffusers import saving as diffusers_saving
from fp8bridge.patches.torch import (
    async_save,
    clip_meshes,
    ddp_broadcast,
    delayed_scales,
    fsdp1_stored,
    fsdp_gather,
    fsdp_stored,
    full_state_dict,
    map_location,
    tp_stored,
)
from fp8bridge.patches.torchao import (
    all_gather,
    device_check,
    double_cast,
    fsdp_hooks,
    offloading,
    sharded_weights,
    stale_scale,
    tensor_ops,
    ties,
    token_count,
    training_ops,
    zero_amax,
)
from fp8bridge.patches.transformers import dequantize, footprint, frozen_training, loading, resizing, saving, tp_mesh

# Without these a stored weight is silently wrong, whoever made it.
WHILE_STORED_WEIGHTS_LIVE = (fsdp_stored.PATCH, tp_stored.PATCH, async_save.PATCH)
FOR_TORCHAO_WEIGHTS = (tensor_ops.PATCH, fsdp_hooks.PATCH, zero_amax.PATCH)
_FOR_LOADING = (full_state_dict.PATCH, map_location.PATCH, efficient_loading.PATCH)
_FOR_ANY_STORED = (*WHILE_STORED_WEIGHTS_LIVE, ddp_broadcast.PATCH, fsdp1_stored.PATCH, *_FOR_LOADING)
FOR_STORED_WEIGHTS = (*FOR_TORCHAO_WEIGHTS, offloading.PATCH, peft_lora.PATCH)
_FOR_SAVING = (saving.PATCH, diffusers_saving.PATCH, disk_offload.PATCH)
FOR_PRETRAINED = (loading.PATCH, diffusers_loading.PATCH, single_file.PATCH)
_FOR_HOLDING = (
    peft_dtypes.PATCH,
    footprint.PATCH,
    diffusers_footprint.PATCH,
    group_offload.PATCH,
    dequantize.PATCH,
    diffusers_dequantize.PATCH,
    frozen_training.PATCH,
)
_FOR_ANY_MODEL = (tp_replicas.PATCH, resizing.PATCH, fusion.PATCH, peft_tp.PATCH, peft_merging.PATCH)
FOR_MODE = {
    "inference": (*_FOR_ANY_STORED, *_FOR_SAVING, *_FOR_HOLDING, *_FOR_ANY_MODEL),
    "train": (fsdp_gather.PATCH, *_FOR_ANY_MODEL),
}
_FOR_SCRIPTS = (device_check.PATCH, sharded_weights.PATCH)
_FOR_TRAINING = tuple(file.PATCH for file in (all_gather, stale_scale, ties, double_cast, token_count, training_ops))
_FOR_ACCELERATE = tuple(file.PATCH for file in (te_conversion, te_autocast, tp_replicas, tp_mesh))
_FOR_TORCHAO = (*FOR_STORED_WEIGHTS, *_FOR_ANY_STORED, *_FOR_SCRIPTS, fsdp_gather.PATCH, *_FOR_TRAINING)
_FOR_TE = (delayed_scales.PATCH, te_extra_state.PATCH, te_token_count.PATCH)
_FOR_FILES = (*FOR_PRETRAINED, *_FOR_SAVING, compressed_gradients.PATCH)
_ALL = (
    *_FOR_TORCHAO,
    *modelopt.PATCHES,
    *_FOR_ACCELERATE,
    *_FOR_TE,
    *_FOR_FILES,
    *_FOR_HOLDING,
    fusion.PATCH,
    modelopt_config.PATCH,
    peft_tp.PATCH,
    peft_merging.PATCH,
    resizing.PATCH,
    clip_meshes.PATCH,
)
REGISTRY = {each.name: each for each in _ALL}
