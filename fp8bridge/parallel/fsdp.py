"""Sharding a model with FSDP2: each repeated block, then the root."""

import collections
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from fp8bridge.errors import Error
from fp8bridge.parallel import dtensors, meshes

_OPTIONS = "_fp8bridge_fsdp_options"


def is_managed(module: nn.Module) -> bool:
    return bool(getattr(module, "_is_fsdp_managed_module", False))


def plan(model: nn.Module, mesh: DeviceMesh, options: dict[str, Any], stores_fp8: bool) -> dict[str, Any] | None:
    """The options to shard with, or None if the model is sharded already."""
    present: Any = dtensors.mesh_of(model)
    if present is not None:
        ranks, wanted = (set(each.mesh.flatten().tolist()) for each in (present, mesh))
        if not ranks <= wanted or present.size(present.ndim - 1) != meshes.shard_count(mesh):
            raise Error(
                f"The model is sharded over {present} already, and cannot move to {mesh}. Pass that mesh, or none."
            )
    # Without a backward, FSDP would leave the root's weights gathered for good.
    full = {"reshard_after_forward": True} | options if stores_fp8 else dict(options)
    if options.get("ignored_params") is not None:
        full["ignored_params"] = set(options["ignored_params"])  # a copy, in which weights can be replaced
    if not is_managed(model):
        _check(model, full, meshes.shard_count(mesh), stores_fp8)
        return full
    if options and comparable(full) != comparable(vars(model).get(_OPTIONS, {})):
        raise Error("The model is sharded already, so its fsdp= options cannot change. Leave fsdp unset.")
    return None


def comparable(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options in a form whose repr is the same on all ranks."""
    return {
        name: len(value) if isinstance(value, Collection) else "a function" if callable(value) else value
        for name, value in sorted(options.items())
    }


def _check(model: nn.Module, options: Mapping[str, Any], shards: int, stores_fp8: bool) -> None:
    """Refuses up front what `fully_shard` would refuse with the model half sharded."""
    valid = [
        name for name in inspect.signature(_fully_shard()).parameters if name not in ("module", "mesh", "dp_mesh_dims")
    ]
    if unknown := [name for name in options if name not in valid]:
        raise Error(f"fsdp= has no option {unknown[0]!r}. Choose from {', '.join(map(repr, valid))}.")
    for name, kind in (("mp_policy", "MixedPrecisionPolicy"), ("offload_policy", "OffloadPolicy")):
        if name in options and kind not in [base.__name__ for base in type(options[name]).__mro__]:
            raise Error(f"fsdp[{name!r}] must be a {kind}, not {type(options[name]).__name__}.")
    reshard = options.get("reshard_after_forward")
    divisors = [] if stores_fp8 else [ranks for ranks in range(1, shards + 1) if shards % ranks == 0]
    if not (reshard is None or isinstance(reshard, bool) or reshard in divisors):
        raise Error(f"fsdp['reshard_after_forward'] must be True or False, or in mode='train' a divisor of {shards}.")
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


def shard(model: nn.Module, mesh: DeviceMesh, options: Mapping[str, Any]) -> None:
    fully_shard, over = _fully_shard(), meshes.fsdp_mesh(mesh)
    uses = _parameter_uses(model)
    # A parameter that is tied across blocks must be in one group with all of its users, so it stays with the root.
    blocks = [block for block in _blocks(model) if all(uses[key] == n for key, n in _parameter_uses(block).items())]
    for module in (*blocks, model):
        if not is_managed(module):
            fully_shard(module, mesh=over, **options)
    vars(model)[_OPTIONS] = options


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that repeat within a container."""
    is_container = isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.Sequential))
    kinds = collections.Counter(type(child) for child in module.children())
    for name, child in module.named_children():
        if "expert" in name:
            continue  # ranks route to different experts, and would wait for each other's gathers
        # A list's leaves may never be called: its owner can read their parameters instead.
        is_called = isinstance(module, nn.Sequential) or any(True for _ in child.children())
        if is_container and kinds[type(child)] > 1 and is_called and _has_forward(child) and _parameter_uses(child):
            yield child
        else:
            yield from _blocks(child)


def _parameter_uses(module: nn.Module) -> collections.Counter[int]:
    return collections.Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _fully_shard() -> Callable[..., Any]:
    # The one path that torch 2.5 and later all have.
    from torch.distributed._composable.fsdp import fully_shard  # type: ignore[attr-defined]

    return fully_shard
