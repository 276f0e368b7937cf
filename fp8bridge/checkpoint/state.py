"""A model's tensors and recipes, under the names that they have without any wrapper."""

import os
import re
from pathlib import Path
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from fp8bridge import adapters
from fp8bridge.adapters.protocol import Scheme
from fp8bridge.errors import Error
from fp8bridge.parallel import dtensors, fsdp_state, meshes

HIDDEN = "._fp8."  # joins a layer's name to that of a tensor which its backend keeps outside the state_dict


class State:
    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise Error(f"The first argument must be the model, not {type(model).__name__}.")
        self.mesh = None
        while isinstance(model, DistributedDataParallel) or "_orig_mod" in model._modules:
            if isinstance(model, DistributedDataParallel):
                self.mesh = DeviceMesh.from_group(model.process_group, model.device_type)
            model = next(model.children())
        if any("_fsdp_wrapped_module" in module._modules for module in model.modules()):
            raise Error("FSDP1 keeps flat parameters. Use its own state_dict, or shard with prepare(model, mesh=...).")
        fsdp_state.reshard(model)
        self.model, self.mesh = model, dtensors.mesh_of(model) or self.mesh
        self.stage: int | None = vars(model).get(meshes.STAGE, meshes.stage(self.mesh))
        self.modules = {plain(name): module for name, module in model.named_modules(remove_duplicate=False)}
        carried = {name: adapters.carried(module) for name, module in self.modules.items() if module._parameters}
        self.schemes: dict[str, Scheme] = {name: scheme for name, scheme in carried.items() if scheme}
        self.refresh()

    def refresh(self) -> None:
        self.raw: dict[str, Any] = self.model.state_dict(keep_vars=True)
        self.objects = {plain(key): value for key, value in self.raw.items() if key.endswith("_extra_state")}
        self.tensors = {plain(key): value for key, value in self.raw.items() if plain(key) not in self.objects}
        for name, scheme in self.schemes.items():
            hidden = adapters.load(scheme.backend).hidden_state(self.modules[name])
            self.tensors |= {f"{name}{HIDDEN}{key}": value for key, value in hidden.items()}
        first: dict[int, str] = {}
        self.ties = {
            name: other for name, each in self.tensors.items() if (other := first.setdefault(id(each), name)) != name
        }

    def folder(self, path: str | os.PathLike[str]) -> Path:
        """Pipeline stages hold different layers, so each has a checkpoint of its own."""
        return Path(path) if self.stage is None else Path(path, f"stage{self.stage}")

    def layers(self) -> dict[str, dict[str, str | None]]:
        found = {}
        for name, (backend, mode, recipe, _) in self.schemes.items():
            variant = adapters.load(backend).variant(self.modules[name])
            found[name] = {"backend": backend, "mode": mode, "recipe": recipe, "variant": variant}
        return found

    def owner(self, name: str) -> Any:
        return self.modules[name.rpartition(".")[0]]

    def parameter_names(self) -> dict[nn.Parameter, str]:
        return {parameter: plain(name) for name, parameter in self.model.named_parameters()}


def plain(name: str) -> str:
    return re.sub(r"(^|\.)(_orig_mod|_checkpoint_wrapped_module)(?![^.])", "", name).lstrip(".")


def listed(names: Any) -> str:
    names = sorted(names)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
