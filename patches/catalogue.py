"""Every patch, in the order of applying, with the occasions on which it is switched on without `patch`.

"inference", "train", "ep": `prepare` in that mode, or with parameters outside FSDP's mesh, as under expert parallelism.
"BACKEND MODE": that backend cannot do without it. "helps BACKEND MODE": it can.
"any stored weight": one has been unpickled, and would be silently wrong without it.
"Fp8Config": one has been made.
"""

from fp8bridge.patches import (
    compressed_gradients,
    peft_dtypes,
    peft_lora,
    register,
    te_extra_state,
    te_first_layer,
    te_history,
    te_token_count,
)
from fp8bridge.patches.accelerate import (
    ao_conversion,
    disk_offload,
    efficient_loading,
    te_autocast,
    te_config_file,
    te_conversion,
    tp_replicas,
)
from fp8bridge.patches.diffusers import group_offload, modelopt_config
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
    uncalibrated_export,
)
from fp8bridge.patches.torch import (
    async_save,
    clip_meshes,
    ddp_broadcast,
    delayed_scales,
    fsdp1_stored,
    fsdp_move,
    fsdp_stored,
    full_state_dict,
    map_location,
    tp_stored,
)
from fp8bridge.patches.torchao import (
    all_gather,
    blockwise_layer,
    device_check,
    double_cast,
    fsdp_hooks,
    offloading,
    optimizer_dtype,
    sharded_weights,
    stale_scale,
    storage,
    tensor_ops,
    ties,
    token_count,
    training_ops,
    zero_amax,
)
from fp8bridge.patches.transformers import fp8_precision, tp_mesh

register(optimizer_dtype.PATCH, "train")
for _file in (tensor_ops, fsdp_hooks, zero_amax):
    register(_file.PATCH, "torchao inference")
for _file in (offloading, peft_lora, storage):
    register(_file.PATCH, "helps torchao inference")
for _file in (fsdp_stored, tp_stored, async_save):
    register(_file.PATCH, "inference", "any stored weight")
for _file in (ddp_broadcast, fsdp1_stored, fsdp_move, full_state_dict, map_location, efficient_loading):
    register(_file.PATCH, "inference")
register(device_check.PATCH)
register(sharded_weights.PATCH)
register(blockwise_layer.PATCH)
for _file in (all_gather, stale_scale, ties, double_cast, token_count, training_ops):
    register(_file.PATCH)
for _file in (
    *(jit_script, attention_backward, parallel_state, amax_sync, idle_amax, amax_copy, fp8_cast, mx_cast, amax_loading),
    *(float8_amax, compressed, fsdp1_attributes, tp_styles, sharded_amax, sharded_masks, sharded_search),
    *(sparse_after_fp8, sharded_files),
):
    register(_file.PATCH, "modelopt train", "modelopt inference")
register(uncalibrated_export.PATCH, "helps modelopt train")
for _file in (ao_conversion, te_conversion):  # or Accelerate would replace a prepared model's layers
    register(_file.PATCH, "inference", "train")
register(te_autocast.PATCH)
register(te_config_file.PATCH)
register(tp_replicas.PATCH, "inference", "train")
register(tp_mesh.PATCH)
register(fp8_precision.PATCH)
for _file in (delayed_scales, te_history):
    register(_file.PATCH, "helps te train")
register(te_extra_state.PATCH, "helps te train", "inference")
register(te_token_count.PATCH)
register(te_first_layer.PATCH)
register(disk_offload.PATCH, "inference")
register(compressed_gradients.PATCH)
register(peft_dtypes.PATCH, "inference")
register(group_offload.PATCH, "inference")
register(modelopt_config.PATCH)
register(clip_meshes.PATCH, "ep")
