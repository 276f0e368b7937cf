"""Accelerate on CPU ranks. It offers FSDP and TP only to accelerators, so it is told that the ranks are GPUs."""

import os

from ranks import device


def accelerator(**options):
    from accelerate import Accelerator

    reset(pose_as_gpus="fsdp_plugin" in options or "parallelism_config" in options)
    return Accelerator(cpu=device() == "cpu", **options)


def reset(pose_as_gpus):
    from accelerate import PartialState
    from accelerate.state import AcceleratorState, GradientState
    from accelerate.utils import DistributedType

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    state = PartialState(cpu=device() == "cpu")
    if pose_as_gpus:
        state.distributed_type = DistributedType.MULTI_GPU


def fsdp2(**options):
    from accelerate import FullyShardedDataParallelPlugin

    policy = {"auto_wrap_policy": "transformer_based_wrap", "transformer_cls_names_to_wrap": ["LlamaDecoderLayer"]}
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, **{"cpu_ram_efficient_loading": False} | policy | options)
    os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)  # the plugin sets it, and transformers would read it
    return plugin
