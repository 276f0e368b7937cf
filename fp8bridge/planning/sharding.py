"""What a mesh asks of a model, given what the model is sharded over already."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from fp8bridge import records
from fp8bridge._torch import dtensor, fsdp
from fp8bridge.adapters.protocol import Site
from fp8bridge.errors import Error
from fp8bridge.parallel import ep, meshes, tp, tp_plans
from fp8bridge.parallel.fsdp import sharding as fsdp_sharding
from fp8bridge.planning.targets import Target, tp_layout


@dataclass
class Sharding:
    roles: meshes.Roles | None = None
    tp_mesh: Any = None  # None: no tensor parallelism to apply or to complete
    styles: dict[str, Any] = field(default_factory=dict)
    ep_styles: dict[str, str] = field(default_factory=dict)
    fsdp_options: dict[str, Any] | None = None  # None: no FSDP to apply
    records: dict[tuple[nn.Module, str], Any] = field(default_factory=dict)  # of the FSDP that is there
    sites: dict[Target, Site] = field(default_factory=dict)  # several checks ask for each

    @property
    def ignored(self) -> set[nn.Parameter]:
        return (self.fsdp_options or {}).get("ignored_params") or set()

    def site(self, target: Target) -> Site:
        """Where a layer will run."""
        if target not in self.sites:
            self.sites[target] = self._site(target)
        return self.sites[target]

    def _site(self, target: Target) -> Site:
        site = target.site(self.records)
        if target.is_stack:
            site = site._replace(is_expert_parallel=bool(self.ep_styles) or ep.is_split(target.module))
        if self.roles is None:
            # A model without memory has yet to be placed, and is taken to be bound for the GPU.
            return (
                site._replace(device=torch.device("cuda"))
                if site.device.type == "meta" and torch.cuda.is_available()
                else site
            )
        site = site._replace(device=torch.device(self.roles.mesh.device_type))
        if target.name in self.styles and self.tp_mesh.size() > 1:
            site = site._replace(
                tp_dim=tp.split_dim(target.module, self.styles[target.name]), tp_size=self.tp_mesh.size()
            )
        if self.fsdp_options is not None and self.roles.shard_count > 1:
            site = site._replace(shard_dim=target.kind.matrix_dim(0) if target.kind else 0)
        return site

    def comparable(self) -> object:
        styles = {
            name: (type(style).__name__, str(getattr(style, "__dict__", style))) for name, style in self.styles.items()
        }
        layout = self.roles and (self.roles.mesh.mesh_dim_names, self.roles.mesh.shape)
        return (
            layout,
            styles,
            self.fsdp_options and fsdp_sharding.comparable(self.fsdp_options),
            self.fsdp_options is None,
        )

    def apply(self, model: nn.Module) -> None:
        if self.roles is not None:
            records.update(model, was_given_mesh=True)
            if (stage := meshes.stage(self.roles.mesh)) is not None:
                records.update(model, stage=stage)
        experts_mesh = ep.apply(model, self.roles, self.ep_styles) if self.roles and self.ep_styles else None
        if self.tp_mesh is not None:
            tp.apply(model, self.tp_mesh, self.styles, self.ignored)
        if self.roles is not None and self.fsdp_options is not None:
            if experts_mesh is not None:
                ep.shard(model, self.roles, experts_mesh, self.fsdp_options)
            fsdp_sharding.shard(model, self.roles, self.fsdp_options)


def plan(model: nn.Module, mesh: Any, tp_plan: object, fsdp_given: Any, stores_fp8: bool) -> Sharding:
    sharding = Sharding(records=fsdp.records(model))
    if mesh is None:
        return sharding
    if lazy := [name for name, parameter in model.named_parameters() if is_lazy(parameter)]:
        raise Error(f"{lazy[0]} is lazy and has no shape yet, so it cannot be sharded. Run the model once first.")
    roles = sharding.roles = meshes.roles(mesh)
    present, has_plan = tp.present_mesh(model), tp_plan != "auto"
    if has_plan and roles.tp is None:
        raise Error("tp_plan= needs a mesh dimension named 'tp'. Name one so, or leave tp_plan unset.")
    wants_fsdp = roles.is_data_parallel and fsdp_given is not False
    if present is not None:
        if mesh.mesh_dim_names is None and meshes.ranks(present) == meshes.ranks(mesh):
            wants_fsdp = False  # an unnamed mesh that the model is tensor parallel over
        _check_adoption(model, present, roles, tp_plan, wants_fsdp and not fsdp.is_managed(model))
        sharding.tp_mesh = None if sharding.records or present.ndim > 1 else present
    elif roles.tp is not None and (roles.tp.size() > 1 or has_plan):
        if sharding.records:
            raise Error("Tensor parallelism must come before FSDP. Pass prepare the model before fully_shard.")
        sharding.tp_mesh, sharding.styles = roles.tp, tp.plan(model, roles.tp.size(), tp_plan)
    options = dict(fsdp_given) if isinstance(fsdp_given, Mapping) else {}
    if wants_fsdp:
        sharding.fsdp_options = fsdp_sharding.plan(model, roles, options, stores_fp8)
    elif fsdp_given:
        raise Error("fsdp= has no effect on a mesh without 'dp_shard' or 'dp_replicate'. Add one, or leave fsdp unset.")
    sharding.ep_styles = ep.plan(model, roles, sharding.fsdp_options is not None)
    return sharding


def _check_adoption(model: nn.Module, present: Any, roles: meshes.Roles, tp_plan: object, adds_fsdp: bool) -> None:
    if roles.tp is not None and meshes.ranks(roles.tp) != meshes.ranks(present):
        raise Error(f"The model is tensor parallel over {present}, and cannot move to {roles.tp}. Pass that mesh.")
    if adds_fsdp:
        overlap = len(roles.data_parallel_ranks & meshes.ranks(present)) > 1
        if overlap or not dtensor.can_combine(present, roles.mesh):
            raise Error(
                f"The model is tensor parallel over {present}, which is not a dimension of the mesh that FSDP would "
                "use. Make one mesh with both dimensions, and shard the model over its mesh['tp']."
            )
    if isinstance(tp_plan, Mapping):
        held = fsdp.records(model)
        for name, style in tp_plans.given(model, tp_plan).items():
            module = model.get_submodule(name)
            wanted = tp.split_dim(module, style)
            layout = None if wanted is None else tp_layout(module, "weight", held)
            if wanted is not None and not any(part.is_shard(wanted) for part in getattr(layout, "placements", ())):
                raise Error(f"The model is tensor parallel already, and tp_plan would change {name}. Leave it unset.")
