"""Sharding a model with FSDP2: each repeated block, then the root."""

import collections
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fp8bridge import records, ties
from fp8bridge._torch import fsdp
from fp8bridge._torch.modules import own_parameters
from fp8bridge.errors import Error
from fp8bridge.parallel import dtensors, ep, meshes
from fp8bridge.parallel.fsdp import late_parameters
from fp8bridge.parallel.meshes import Roles
from fp8bridge.tensor.wrappers import is_fp8


def plan(model: nn.Module, roles: Roles, options: dict[str, Any], stores_fp8: bool) -> dict[str, Any] | None:
    """The options to shard with, or None if the model is sharded already."""
    for record in ep.dense_records(model):
        present = record.mesh_info.mesh
        if not meshes.ranks(present) <= roles.data_parallel_ranks or fsdp.shard_count(record) != roles.shard_count:
            raise Error(
                f"The model is sharded over {present} already, and cannot move to {roles.mesh}. Pass its own mesh."
            )
    # Without a backward, FSDP would leave the root's weights gathered for good.
    full = {"reshard_after_forward": True} | options if stores_fp8 and roles.shards else dict(options)
    if options.get("ignored_params") is not None:
        full["ignored_params"] = set(options["ignored_params"])  # a copy, in which weights can be replaced
    if not fsdp.is_managed(model):
        _check(model, full, roles, stores_fp8)
        return full
    if options and comparable(full) != comparable(records.of(model).fsdp_options or {}):
        raise Error("The model is sharded already, so its fsdp= options cannot change. Leave fsdp unset.")
    return None


def comparable(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options in a form whose repr is the same on all ranks."""
    return {
        name: len(value) if isinstance(value, Collection) else "a function" if callable(value) else value
        for name, value in sorted(options.items())
    }


def _check(model: nn.Module, options: Mapping[str, Any], roles: Roles, stores_fp8: bool) -> None:
    """Refuses up front what `fully_shard` would refuse with the model half sharded."""
    shards, accepted = roles.shard_count, inspect.signature(_wrapper(roles)).parameters
    valid = [name for name in accepted if name not in ("module", "mesh", "dp_mesh_dims")]
    if unknown := [name for name in options if name not in valid]:
        raise Error(f"fsdp= has no option {unknown[0]!r}. Choose from {', '.join(map(repr, valid))}.")
    for name, kind in (("mp_policy", "MixedPrecisionPolicy"), ("offload_policy", "OffloadPolicy")):
        if name in options and kind not in [base.__name__ for base in type(options[name]).__mro__]:
            raise Error(f"fsdp[{name!r}] must be a {kind}, not {type(options[name]).__name__}.")
    reshard = options.get("reshard_after_forward")
    divisors = [] if stores_fp8 else [ranks for ranks in range(1, shards + 1) if shards % ranks == 0]
    if not (reshard is None or isinstance(reshard, bool) or reshard in divisors):
        raise Error(f"fsdp['reshard_after_forward'] must be True or False, or in mode='train' a divisor of {shards}.")
    if not isinstance(reshard, (bool, type(None))) and roles.tp is not None and roles.tp.size() > 1:
        raise Error("Under tensor parallelism, fsdp['reshard_after_forward'] must be True or False.")
    if stores_fp8 and options.get("shard_placement_fn"):
        raise Error("Weights stored in FP8 are sharded by rows only. Leave fsdp['shard_placement_fn'] unset.")
    if not _has_forward(model):
        raise Error(f"FSDP needs a model with a forward, and a {type(model).__name__} has none. Wrap it in a module.")
    ignored = options.get("ignored_params") or set()
    for name, parameter in model.named_parameters():
        if parameter in ignored:
            continue
        placement = options["shard_placement_fn"](parameter) if options.get("shard_placement_fn") else None
        if (dim := getattr(placement, "dim", 0)) % max(parameter.dim(), 1) and parameter.shape[dim] % shards:
            raise Error(f"FSDP cannot split dimension {dim} of {name} evenly over {shards} ranks. Shard it by rows.")
        if parameter.dim() == 0 or not parameter.is_contiguous():
            raise Error(
                f"FSDP cannot shard {name}, which is a scalar or not contiguous. "
                "Give it a dimension, make it contiguous, or list it in fsdp['ignored_params']."
            )


def shard(model: nn.Module, roles: Roles, options: Mapping[str, Any]) -> None:
    fully_shard, over = _wrapper(roles), roles.data_parallel()
    records.update(model, fsdp_options=options)
    if not roles.shards:
        # Stored weights have no gradient to average, and `replicate` would keep a second copy of them.
        stored = {each for each in model.parameters() if is_fp8(dtensors.local_part(each))}
        for weight in stored:
            if not (weight.is_meta or dtensors.is_sharded(weight)):
                weight.data = weight.to(over.device_type)
        options = {**options, "ignored_params": stored | set(options.get("ignored_params") or ())}
    holders = ties.holders(model)
    # A parameter that is tied across blocks must be in one group with all of its users, so it stays with the root.
    blocks = [
        block
        for block in _blocks(model)
        if all(len(holders[key]) == len(own) for key, own in ties.holders(block).items())
    ]
    odd: set[nn.Parameter] = set()
    for module in (*blocks, model):
        if not fsdp.is_managed(module):
            ignored = set(options.get("ignored_params") or ())
            if "ignored_params" in inspect.signature(fully_shard).parameters:
                odd |= _of_other_dtypes(module, ignored | odd)
            fully_shard(module, mesh=over, **{**options, "ignored_params": ignored | odd} if odd else options)
    if odd:
        places = {place for place in late_parameters.places(model) if own_parameters(place[0])[place[1]] in odd}
        late_parameters.keep_whole(model, places, over)


def _of_other_dtypes(unit: nn.Module, ignored: set[nn.Parameter]) -> set[nn.Parameter]:
    """FSDP trains one dtype in a unit. Returns the parameters that differ from most, such as fp32 routers in bf16."""
    own = (each for module in unit.modules() if not fsdp.is_managed(module) for each in module.parameters(False))
    trained = [each for each in own if each.requires_grad and each not in ignored]
    sizes = collections.Counter[torch.dtype]()
    for each in trained:
        sizes[each.dtype] += each.numel()
    return {each for each in trained if each.dtype != sizes.most_common(1)[0][0]}


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that repeat within a container."""
    is_container = isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.Sequential))
    kinds = collections.Counter(type(child) for child in module.children())
    for name, child in module.named_children():
        if "expert" in name:
            continue  # ranks route to different experts, and would wait for each other's gathers
        # A list's leaves may never be called: its owner can read their parameters instead.
        is_called = isinstance(module, nn.Sequential) or any(True for _ in child.children())
        if is_container and kinds[type(child)] > 1 and is_called and _has_forward(child) and ties.holders(child):
            yield child
        else:
            yield from _blocks(child)


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _wrapper(roles: Roles) -> Callable[..., Any]:
    wrapper = fsdp.fully_shard() if roles.shards else fsdp.replicate()
    if wrapper is None:
        raise Error("This torch replicates a model only beside a sharding dimension. Add 'dp_shard', of size 1.")
    return wrapper
