"""Accelerate on CPU ranks. It offers FSDP and TP only to accelerators, so it is told that the ranks are GPUs."""

import contextlib
import os
import sys

import torch
from ranks import device
from torch.distributed.fsdp._flat_param import FlatParamHandle


def accelerator(**options):
    from accelerate import Accelerator

    reset(pose_as_gpus="fsdp_plugin" in options or "parallelism_config" in options)
    return Accelerator(cpu=device() == "cpu", **options)


def forget():
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def reset(pose_as_gpus):
    from accelerate import PartialState
    from accelerate.utils import DistributedType

    forget()
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    state = PartialState(cpu=device() == "cpu")
    if pose_as_gpus:
        state.distributed_type = DistributedType.MULTI_GPU
    if device() == "cpu":
        state.device = torch.device("cpu")  # FSDP1 and torch.load would tell "cpu:0" from that
        # To offload a state dict, FSDP1 moves a flat parameter to the CPU and frees the old one: here the same.
        FlatParamHandle.to_cpu = lambda handle: contextlib.nullcontext()


def fsdp2(**options):
    from accelerate import FullyShardedDataParallelPlugin

    policy = {"auto_wrap_policy": "transformer_based_wrap", "transformer_cls_names_to_wrap": ["LlamaDecoderLayer"]}
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, **{"cpu_ram_efficient_loading": False} | policy | options)
    os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)  # the plugin sets it, and transformers would read it
    return plugin


def deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # gloo will do, and needs no long C++ build
    deepspeed.init_distributed("gloo")
    return deepspeed
