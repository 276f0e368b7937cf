"""DeepSpeed takes every parameter for a float tensor that it can flatten, partition and tell from others by address.

So whenever its engine goes through a model's parameters, the stored weights pose as buffers. It keeps those whole on
each rank, at every stage, and has them in its checkpoints.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fp8bridge import ties
from fp8bridge._torch.dispatch import LINEAR
from fp8bridge._torch.modules import own_buffers, own_parameters
from fp8bridge.adapters import gather_weight
from fp8bridge.errors import warn
from fp8bridge.layers import interception
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor.collectives import raw_parts
from fp8bridge.tensor.wrappers import is_fp8, reads_fp8

_WALKS = (
    "save_checkpoint",
    "load_checkpoint",
    "_zero3_consolidated_16bit_state_dict",
    "offload_states",
    "reload_states",
)


def _stored(model: nn.Module) -> list[Any]:
    return [each for each in model.parameters() if is_fp8(each)]


@contextlib.contextmanager
def _as_buffers(model: nn.Module, is_left_out: bool = False) -> Iterator[None]:
    holders = ties.holders(model)
    places = {(module, name): each for each in _stored(model) for _, module, name in holders[id(each)]}
    for (module, name), weight in places.items():
        own_parameters(module)[name], own_buffers(module)[name] = None, None if is_left_out else weight
    try:
        yield
    finally:
        for (module, name), weight in places.items():
            own_parameters(module)[name], moved = weight, own_buffers(module).pop(name)
            if moved is not None and moved is not weight:
                weight.data = moved


def _take_in(engine: Any, weights: list[Any]) -> None:
    """What the engine has done to the other parameters."""
    from deepspeed.moe.layer import MoE

    dtype = torch.bfloat16 if engine.bfloat16_enabled() else torch.float16 if engine.fp16_enabled() else None
    replicas = {  # of the experts in DeepSpeed's own layers, which differ between the other ranks
        id(weight): engine.expert_data_parallel_group[layer.expert_group_name]
        for layer in engine.module.modules()
        if isinstance(layer, MoE)
        for weight in layer.deepspeed_moe.experts.parameters()
    }
    for weight in weights:
        weight.data = weight.data.to(weight.device if engine.dont_change_device else engine.device, dtype)
        group = replicas.get(id(weight), engine.seq_data_parallel_group)
        for part in raw_parts(weight) if dist.get_world_size(group) > 1 else ():
            part.copy_(_from_first_rank(part.contiguous(), group))
        weight.ds_active_sub_modules = set()  # TRL clears it on every parameter before it generates


def _from_first_rank(tensor: torch.Tensor, group: Any) -> torch.Tensor:
    dist.broadcast(tensor, dist.get_global_rank(group, 0), group)
    return tensor


def _edits() -> list[Edit]:
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.zero import partitioned_param_coordinator as coordinator
    from deepspeed.runtime.zero.linear import LinearFunctionForZeroStage3 as ZeroLinear

    upstream_start, upstream_linear = DeepSpeedEngine.__init__, ZeroLinear.apply
    upstream_parameters = coordinator.get_all_parameters

    @functools.cache
    def warn_once() -> None:
        warn(
            "ZeRO-3 cannot partition weights that are stored in FP8, so each rank keeps them whole. "
            "FSDP2 can: call fp8bridge.prepare(model, mesh=...) in place of DeepSpeed."
        )

    @functools.wraps(upstream_start)
    def start(engine: Any, *args: Any, **kwargs: Any) -> None:
        model = inspect.signature(upstream_start).bind(engine, *args, **kwargs).arguments["model"]
        gather_weight.unwrap_all(model)
        with _as_buffers(model):
            upstream_start(engine, *args, **kwargs)
        _take_in(engine, weights := _stored(model))
        if weights and engine.zero_optimization_partition_weights():
            warn_once()

    def walking(upstream: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(upstream)
        def method(engine: Any, *args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(upstream).bind(engine, *args, **kwargs).arguments
            with _as_buffers(engine.module, given.get("exclude_frozen_parameters", False)):
                return upstream(engine, *args, **kwargs)

        return method

    def partitioned(*args: Any, **kwargs: Any) -> Iterator[Any]:
        return (pair for pair in upstream_parameters(*args, **kwargs) if not is_fp8(pair[1]))

    def linear(x: Any, weight: Any, bias: Any = None) -> Any:
        """ZeRO-3 puts its own in the place of `F.linear`, with a backward that would pass ours by."""
        is_ours = reads_fp8(weight) or interception.is_catching()
        return (LINEAR if is_ours else upstream_linear)(x, weight, bias)

    return [
        Edit(DeepSpeedEngine, "__init__", start),
        *(Edit(DeepSpeedEngine, name, walking(getattr(DeepSpeedEngine, name))) for name in _WALKS),
        Edit(coordinator, "get_all_parameters", partitioned),
        Edit(ZeroLinear, "apply", staticmethod(linear)),
    ]


PATCH = Patch(
    name="deepspeed-engine",
    module="deepspeed",
    errors=["_apply(): Couldn't swap …"],
    edits=_edits,
)
