"""A model's tensors and recipes, under the names that they have without any wrapper."""

import re
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fp8bridge import adapters, records, ties
from fp8bridge._torch import fsdp
from fp8bridge._torch.modules import COMPILED, WRAPPED, has_fsdp1, own_buffers, own_children, own_parameters
from fp8bridge.adapters.protocol import Description, Scheme
from fp8bridge.errors import Error
from fp8bridge.layers import offloading
from fp8bridge.parallel import dtensors, meshes, zero
from fp8bridge.tensor.wrappers import is_fp8
from fp8bridge.ties import Place

HIDDEN = "._fp8."  # joins a layer's name to that of a tensor which its backend keeps outside the state_dict
_WRAPPERS = re.compile(rf"(^|\.)({'|'.join(WRAPPED)})(?![^.])")


def _stage(model: nn.Module, mesh: Any) -> int | None:
    """Goes by the mesh that `prepare` got. DTensor's cache may give a weight an equal mesh, cut from another one."""
    if (known := records.of(model).stage) is not None:
        return known
    found = map(records.of, model.modules())  # PEFT may have wrapped the model since
    return None if any(each.was_given_mesh and each.stage is None for each in found) else meshes.stage(mesh)


class State:
    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise Error(f"The first argument must be the model, not {type(model).__name__}.")
        self.mesh = None
        while isinstance(model, DistributedDataParallel) or COMPILED in own_children(model):
            if isinstance(model, DistributedDataParallel):
                self.mesh = meshes.mesh_on(model.process_group, model.device)
            model = next(model.children())
        if has_fsdp1(model):
            raise Error("FSDP1 keeps flat parameters. Use its own state_dict, or shard with prepare(model, mesh=...).")
        zero.check_gathered(model)
        fsdp.reshard(model)
        self.model, self.mesh = model, dtensors.mesh_of(model) or self.mesh
        self.stage = _stage(model, self.mesh)
        self.modules = {plain(name): module for name, module in model.named_modules(remove_duplicate=False)}
        # For an export, by a weight's name: the recipe that it is asked for in, and PEFT's layers that add to it.
        self.recipes: dict[str, str] = {}
        self.adapters: dict[str, list[Any]] = {}
        self.refresh()

    def refresh(self) -> None:
        existing = {name: adapters.existing_scheme(each) for name, each in self.modules.items() if own_parameters(each)}
        self.schemes: dict[str, Scheme] = {name: scheme for name, scheme in existing.items() if scheme}
        self.raw: dict[str, Any] = self.model.state_dict(keep_vars=True)
        self.objects = {plain(key): value for key, value in self.raw.items() if key.endswith("_extra_state")}
        self.tensors = {plain(key): value for key, value in self.raw.items() if plain(key) not in self.objects}
        for name, scheme in self.schemes.items():
            hidden = adapters.load(scheme.backend).hidden_state(self.modules[name])
            self.tensors |= {f"{name}{HIDDEN}{key}": value for key, value in hidden.items()}
        self._find_ties()

    def read_offloaded(self) -> None:
        """Describes the values that offloading hooks keep, in place of their placeholders."""
        if values := offloading.values(self.model):
            for name, each in self.tensors.items():
                path, _, key = name.rpartition(".")
                module = self.modules.get(path, self.model)
                is_placeholder = each.is_meta or each is (own_parameters(module) | own_buffers(module)).get(key)
                self.tensors[name] = values.get((module, key), each) if is_placeholder else each
            self._find_ties()

    def _find_ties(self) -> None:
        self.ties = {name: first for first, *rest in ties.by_identity(self.tensors.items()).values() for name in rest}

    def untie(self, names: Iterable[str]) -> None:
        """Describes these tensors as tied to no other, as they are once an adapter is added to them."""
        self.tensors |= {name: self.tensors[name].detach() for name in names}
        self._find_ties()

    def unwrap(self, children: dict[str, str]) -> None:
        """Describes a child in place of each of these modules, and forgets all else in them."""

        def renamed(named: dict[str, Any]) -> dict[str, Any]:
            return {new: each for name, each in named.items() if (new := _unwrapped(name, children)) is not None}

        self.untie(self.adapters)
        self.modules, self.schemes = renamed(self.modules), renamed(self.schemes)
        self.tensors, self.adapters = renamed(self.tensors), renamed(self.adapters)
        self._find_ties()

    def use(self, whole: dict[str, Any]) -> None:
        """Describes a gathered state dict in place of the model's own tensors, and needs no other rank."""
        self.mesh, self.tensors = (
            None,
            {name: whole.get(self.ties.get(name, name), each) for name, each in whole.items()},
        )

    def leave_out_stored(self) -> dict[str, Any]:
        """Returns them."""
        stored = {name: each for name, each in self.tensors.items() if is_fp8(dtensors.local_part(each))}
        self.tensors = {name: each for name, each in self.tensors.items() if name not in stored}
        self.ties = {name: first for name, first in self.ties.items() if name in self.tensors}
        return stored

    def is_bookkeeping(self, name: str) -> bool:
        """Whether a tensor is a backend's own, and means nothing to other programs."""
        return HIDDEN in name or name.rpartition(".")[2] in self._description(name).bookkeeping

    def is_calibrated(self, name: str) -> bool:
        """Whether calibration makes a tensor of that name. The model need not have it yet."""
        return name.rpartition(".")[2] in self._description(name).calibrated

    def _description(self, name: str) -> Description:
        module = self.modules.get(name.rpartition(".")[0])
        return Description() if module is None else adapters.describe(module)

    def layers(self) -> dict[str, dict[str, str | None]]:
        found = {}
        for name, (backend, mode, recipe, *_) in self.schemes.items():
            variant = adapters.describe(self.modules[name]).variant
            found[name] = {"backend": backend, "mode": mode, "recipe": recipe, "variant": variant}
        return found

    def owner(self, name: str) -> Any:
        return self.modules[name.rpartition(".")[0]]

    def place(self, name: str) -> Place:
        return self.owner(name), name.rpartition(".")[2]

    def parameter_names(self) -> dict[nn.Parameter, str]:
        return {parameter: plain(name) for name, parameter in self.model.named_parameters()}


def _unwrapped(name: str, children: dict[str, str]) -> str | None:
    """Returns a name without the steps from wrappers to their children, or None if it takes another way."""
    kept, path, rest = [], "", name
    while rest:
        step = children.get(path) or rest.partition(".")[0]
        if not f"{rest}.".startswith(f"{step}."):
            return None
        kept += [] if path in children else [step]
        path, rest = f"{path}.{step}".lstrip("."), rest[len(step) + 1 :]
    return None if path in children else ".".join(kept)


def plain(name: str) -> str:
    return _WRAPPERS.sub("", name).lstrip(".")


def without_adapter(name: str) -> str:
    """As a tensor was called before PEFT wrapped its layer."""
    return re.sub(r"\.(base_layer|original_module)(?=\.)", "", plain(name))


def has_adapter(model: nn.Module) -> bool:
    is_peft = any("peft_config" in vars(each) or "_peft_config" in vars(each) for each in model.modules())
    return is_peft or any("lora" in name.lower() for name, _ in model.named_parameters())
