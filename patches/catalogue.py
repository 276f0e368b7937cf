"""Every patch, in the order of applying, and the groups that `prepare` needs."""

from fp8bridge.patches import ddp_broadcast, fsdp1_stored, fsdp_gather, modelopt, peft_lora, transformers_mesh
from fp8bridge.patches.accelerate import efficient_loading, te_autocast, te_conversion, tp_replicas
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

FOR_TORCHAO_WEIGHTS = (tensor_ops.PATCH, fsdp_hooks.PATCH, zero_amax.PATCH)
FOR_DATA_PARALLEL = (ddp_broadcast.PATCH, fsdp1_stored.PATCH, efficient_loading.PATCH)
FOR_STORED_WEIGHTS = (*FOR_TORCHAO_WEIGHTS, offloading.PATCH, peft_lora.PATCH, *FOR_DATA_PARALLEL)
_FOR_SCRIPTS = (device_check.PATCH, sharded_weights.PATCH)
_FOR_TRAINING = tuple(file.PATCH for file in (all_gather, stale_scale, ties, double_cast, token_count, training_ops))
_FOR_ACCELERATE = tuple(file.PATCH for file in (te_conversion, te_autocast, tp_replicas, transformers_mesh))
_ALL = (*FOR_STORED_WEIGHTS, *_FOR_SCRIPTS, fsdp_gather.PATCH, *_FOR_TRAINING, *modelopt.PATCHES, *_FOR_ACCELERATE)
REGISTRY = {each.name: each for each in _ALL}
