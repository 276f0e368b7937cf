"""Expert parallelism, by transformers' own plan and its own dispatch of tokens."""

import importlib
import math
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.weak import WeakIdKeyDictionary

from fp8bridge._torch import dtensor, fsdp
from fp8bridge.errors import Error
from fp8bridge.parallel import meshes, tp_plans
from fp8bridge.parallel.meshes import Roles

_DISPATCH = "ep_dispatch_experts"
_meshes = WeakIdKeyDictionary()  # the experts' for each mesh, because every new one opens process groups


def is_split(module: nn.Module) -> bool:
    return bool(vars(module).get("_is_expert_parallel"))


def is_in(model: nn.Module) -> bool:
    return any(map(is_split, model.modules()))


def dense_records(model: nn.Module) -> list[Any]:
    """FSDP's records of all but expert-parallel weights, which have a mesh of their own."""
    return [record for (module, _), record in fsdp.records(model).items() if not is_split(module)]


def plan(model: nn.Module, roles: Roles, adds_fsdp: bool) -> dict[str, str]:
    """transformers' style for each module and parameter. It is empty if there is nothing to split."""
    if split := [module for module in model.modules() if is_split(module)]:
        _check_adoption(model, split[0], roles, adds_fsdp)
        return {}
    if roles.ep_size == 1:
        return {}
    styles: dict[str, str] = {}
    for prefix, inner, declared in tp_plans.plan_holders(model, "_ep_plan"):
        names = (name for name, _ in (*inner.named_parameters(), *inner.named_modules()))
        styles |= {prefix + name: style for name in names if (style := declared.get(tp_plans.generic(name)))}
    if _DISPATCH not in styles.values():
        raise Error(
            f"{type(model).__name__} declares no plan for expert parallelism that fits its layers. "
            "Name the mesh dimension 'dp_shard' in place of 'ep'."
        )
    if not adds_fsdp:
        raise Error("Under 'ep', prepare applies FSDP itself. Pass the model before fully_shard, and leave fsdp unset.")
    for name, parameter in model.named_parameters():
        if name in styles and len(parameter) % roles.ep_size:
            raise Error(
                f"{name} has {len(parameter)} experts, which do not divide by ep={roles.ep_size}. "
                "Choose an ep that divides them."
            )
    return styles


def _check_adoption(model: nn.Module, experts: nn.Module, roles: Roles, adds_fsdp: bool) -> None:
    weight: Any = next(experts.parameters())
    present = weight.device_mesh[weight.device_mesh.mesh_dim_names[-1]]
    if adds_fsdp or (roles.ep_size > 1 and meshes.ranks(roles.mesh["ep"]) != meshes.ranks(present)):
        raise Error(f"The model is expert parallel over {present} already, and cannot move. Leave mesh unset.")


def apply(model: nn.Module, roles: Roles, styles: dict[str, str]) -> DeviceMesh:
    """Returns the mesh over which FSDP must shard the experts."""
    if roles.mesh not in _meshes:
        _meshes[roles.mesh] = _experts_mesh(roles)
    over: DeviceMesh = _meshes[roles.mesh]
    upstream = importlib.import_module("transformers.distributed.expert_parallel")
    upstream.apply_expert_parallelism(model, over["ep"], over["alone"] if roles.tp is None else roles.tp, styles)
    return over["dp_replicate", "efsdp"] if roles.replicating else over["efsdp"]


def shard(model: nn.Module, roles: Roles, over: DeviceMesh, options: Mapping[str, Any]) -> None:
    """Even over one rank, because that is where the gradient is divided.

    An expert has summed over all distinct batches, where FSDP averages over its own mesh. A hook makes up the
    difference, because FSDP applies a divide factor twice in some cases, and gloo cannot apply one at all.
    """
    factor = over.size() / len(roles.data_parallel_ranks)
    for module in filter(is_split, model.modules()):
        fsdp.fully_shard()(module, mesh=over, **options).set_all_reduce_hook(lambda summed: summed.mul_(factor))


def _experts_mesh(roles: Roles) -> DeviceMesh:
    """The same ranks, as the experts see them. Every rank of the root mesh must make the same groups."""
    own, root = roles.mesh.mesh_dim_names or (), dtensor.root_mesh(roles.mesh)
    source = root if set(own) <= set(root.mesh_dim_names or ()) else roles.mesh
    names = source.mesh_dim_names or ()
    parts = {
        "rest": [name for name in names if name not in own or name == "pp"],
        "dp_replicate": list(roles.replicating),
        "efsdp": [name for name in own if name not in ("pp", "ep", *roles.replicating)],
        "ep": ["ep"],
        "alone": [],
    }
    grid = source.mesh.permute([names.index(name) for part in parts.values() for name in part])
    sizes = [math.prod(source.size(names.index(name)) for name in part) for part in parts.values()]
    return DeviceMesh(source.device_type, grid.reshape(sizes), mesh_dim_names=tuple(parts))
