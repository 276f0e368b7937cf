"""The values of offloaded weights. The module holds only a placeholder, and a hook keeps them in a store of its own.

Reading maps a file, so it takes up memory only for a moment. Writing leaves the hooks' files as they are: they may be
the model's published ones, and a copy of the model, or a later run, may read them too.
"""

import contextlib
import os
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from fp8bridge._torch.modules import own_buffers, own_parameters, unsaved_buffers
from fp8bridge.errors import Error
from fp8bridge.tensor.wrappers import is_fp8, repack, unpack
from fp8bridge.ties import Place

_FP8_FILE = "fp8bridge_file"  # in Accelerate's index, the key for a stored weight's file
OFFLOADED_GROUPS: "weakref.WeakSet[Any]" = weakref.WeakSet()  # diffusers' groups, since no layer points to its own


def accelerate_hooks(module: nn.Module) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return [each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False) is True]


class AccelerateStore:
    """In a dict, or in Accelerate's loader, which looks in a dict and then in an index of files."""

    def __init__(self, weights: Any, key: str) -> None:
        while hasattr(weights, "prefix"):
            weights, key = weights.dataset, weights.prefix + key
        self.key, self.folder = key, getattr(weights, "save_folder", None)
        self.tensors, self.index = getattr(weights, "state_dict", weights), getattr(weights, "index", {})
        self.is_on_disk = key in self.index

    def has_value(self) -> bool:
        return self.is_on_disk or self.key in self.tensors

    def read(self) -> Tensor:
        value: Tensor = self.tensors[self.key] if self.key in self.tensors else self._mapped(self.index[self.key])
        return value.detach()

    def write(self, value: Tensor) -> None:
        self.tensors[self.key] = value

    def _mapped(self, entry: dict[str, Any]) -> Any:
        if (stored := read_fp8(entry)) is not None:
            return stored
        if entry.get("safetensors_file"):
            with safe_open(entry["safetensors_file"], "pt") as file:
                return file.get_tensor(entry.get("weight_name", self.key))
        shape, dtype = torch.Size(entry["shape"]), getattr(torch, entry["dtype"])
        path = str(Path(self.folder or "", f"{self.key}.dat"))
        return torch.from_file(path, shared=False, size=shape.numel(), dtype=dtype, device="cpu").view(shape)


def groups(model: nn.Module) -> list[Any]:
    """Those of diffusers' group offloading."""
    registries = (getattr(vars(each).get("_diffusers_hook"), "hooks", {}) for each in model.modules())
    return list({hook.group: None for hooks in registries for hook in hooks.values() if hasattr(hook, "group")})


def with_groups_around(layer: nn.Module) -> nn.Module:
    """A layer, and all that is offloaded together with it. A group's hook may be on a block that holds the layer."""
    own = set(layer.parameters())
    around = [group for group in OFFLOADED_GROUPS if not own.isdisjoint(copied_by(group))]
    return nn.ModuleList([layer, *(each for group in around for each in (group.offload_leader, *group.modules))])


def copied_by(group: Any) -> Any:
    """The tensors that a group fills from its file, or for a stream from its pinned copies, whatever they hold."""
    return getattr(group, "tensor_to_key", None) or getattr(group, "cpu_param_dict", None) or ()


class GroupStore:
    def __init__(self, group: Any, tensor: Tensor) -> None:
        self.group, self.tensor = group, tensor
        self.folder = getattr(group, "offload_to_disk_path", None)
        self.is_on_disk = bool(self.folder)

    def read(self) -> Tensor:
        if not self.is_on_disk:
            copy: Tensor = self.group.cpu_param_dict[self.tensor]
            return copy.detach()
        with safe_open(self.group.safetensors_file_path, "pt") as file:
            return from_parts(file.get_tensor, self.group.tensor_to_key[self.tensor], self.tensor)


def update_groups(every: list[Any], replaced: dict[Tensor, Tensor]) -> None:
    """Gives the groups the values that their tensors have now. Some may have been replaced by other objects."""
    on_disk = [group for group in every if getattr(group, "offload_to_disk_path", None)]
    keys = {group: {replaced.get(each, each): key for each, key in group.tensor_to_key.items()} for group in on_disk}
    paths = {group: _written(group.offload_to_disk_path, keys[group]) for group in on_disk}  # all, or none
    for group in every:
        group.parameters = [replaced.get(each, each) for each in group.parameters or ()]
        group.buffers = [replaced.get(each, each) for each in group.buffers or ()]
        if group in paths:
            group.safetensors_file_path, group.tensor_to_key = paths[group], keys[group]
            group.key_to_tensor = {key: tensor for tensor, key in keys[group].items()}
            if resting := getattr(group, "cpu_buffer_dict", None):  # diffusers 0.44 keeps buffers in memory too
                buffers = [replaced.get(each, each) for each in resting]
                group.cpu_buffer_dict = {each: each.data.to(group.offload_device) for each in buffers}
        elif copied_by(group):
            group.cpu_param_dict = group._init_cpu_param_dict()


def _written(folder: str, keys: dict[Tensor, str]) -> str:
    parts = {name: part for tensor, key in keys.items() for name, part in as_parts(tensor.detach(), key).items()}
    try:
        path = _TemporaryPath.made_in(folder)
        safetensors.torch.save_file({name: part.contiguous() for name, part in parts.items()}, path)
    except (OSError, SafetensorError) as error:
        raise Error(f"Cannot write to the offload folder: {error}. Make room, and load again.") from error
    return path


def as_parts(tensor: Tensor, key: str) -> dict[str, Tensor]:
    """As a group's file holds it: an FP8 weight as two plain tensors."""
    if not is_fp8(tensor):
        return {key: tensor}
    codes, scale, _ = unpack(tensor)
    return {key: codes.view(torch.uint8).contiguous().detach(), f"{key}_scale": scale.contiguous().detach()}


def from_parts(part: Any, key: str, like: Tensor) -> Tensor:
    """`part` gives a plain tensor for its name."""
    value: Tensor = part(key)
    if not is_fp8(like):
        return value
    old = unpack(like)
    return repack(old._replace(codes=value.view(old.codes.dtype), scale=part(f"{key}_scale")), like, shape=like.shape)


class _TemporaryPath(str):
    """The file is removed once its group no longer has this path."""

    @staticmethod
    def made_in(folder: str) -> "_TemporaryPath":
        descriptor, name = tempfile.mkstemp(".safetensors", "group_", folder)
        os.close(descriptor)
        weakref.finalize(path := _TemporaryPath(name), Path(name).unlink, missing_ok=True)
        return path


def write_fp8(weight: Tensor, name: str, folder: Path) -> dict[str, Any]:
    """Returns the weight's entry in Accelerate's index."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(weight.detach().cpu(), path := folder.absolute() / f"{name}.fp8")
    return {_FP8_FILE: str(path), "dtype": str(weight.dtype).removeprefix("torch."), "shape": list(weight.shape)}


def read_fp8(entry: dict[str, Any]) -> Any:
    """None for an entry of Accelerate's index that is not ours."""
    return torch.load(entry[_FP8_FILE], weights_only=True, mmap=True) if _FP8_FILE in entry else None


def stores(model: nn.Module) -> dict[Place, AccelerateStore | GroupStore]:
    found: dict[Place, AccelerateStore | GroupStore] = {}
    owners = {tensor: group for group in groups(model) for tensor in copied_by(group)}
    for place, tensor in _tensors(model).items() if owners else ():
        if tensor in owners:
            found[place] = GroupStore(owners[tensor], tensor)
    for module in model.modules():
        for hook in accelerate_hooks(module):
            for path, owner in module.named_modules() if hook.place_submodules else [("", module)]:
                for name, tensor in (own_parameters(owner) | own_buffers(owner)).items():
                    if tensor is not None and tensor.is_meta and name not in unsaved_buffers(owner):
                        store = AccelerateStore(hook.weights_map, f"{path}.{name}".lstrip("."))
                        found |= {(owner, name): store} if store.has_value() else {}
    return found


def values(model: nn.Module) -> dict[Place, Tensor]:
    """Tied weights get one object, although Accelerate unties their placeholders at the first forward."""
    read: dict[Place, Tensor] = {}
    same: dict[object, tuple[Tensor, Tensor]] = {}  # with the store's own tensor, so that its address stays taken
    for place, store in stores(model).items():
        try:
            placeholder, value = _at(place), store.read()
        except (OSError, RuntimeError, SafetensorError) as error:
            raise Error(f"Cannot read an offloaded weight ({error}). Load the model again.") from error
        address = (unpack(value).codes if is_fp8(value) else value).data_ptr() or id(placeholder)
        memory = (address, value.shape, value.stride())
        pair = same.get(id(placeholder)) or same.get(memory) or (value.to(placeholder.dtype), value)
        same[id(placeholder)] = same[memory] = pair
        read[place] = pair[0]
    for first, second in _declared_ties(model) if read else ():
        offloaded, other = (first, second) if first in read else (second, first)
        twin = read.get(other, _at(other))
        if offloaded in read and not twin.is_meta and (read[offloaded] is twin or read[offloaded].equal(twin.cpu())):
            read[offloaded] = twin
    return read


@contextlib.contextmanager
def onloaded(model: nn.Module) -> Iterator[bool]:
    """Meanwhile the modules hold their weights, which may be written to or replaced. The stores get the result.

    It yields whether there were any to fetch.
    """
    found, every = stores(model), groups(model)
    resting = {place: _at(place) for place in found}
    try:
        if found:
            _lend(model, found)
        lent = _tensors(model) if found or every else {}
        yield bool(found)
        replaced = {lent[place]: _at(place) for place in lent if lent[place] is not _at(place)}
        update_groups(every, replaced)
        for place, store in found.items():
            if isinstance(store, GroupStore):
                resting[place] = _at(place)
                continue
            store.write(_at(place).detach().cpu())
            if lent[place] in replaced:
                resting[place] = _like(_at(place), _at(place).to("meta"))
    finally:
        for place, each in resting.items():
            _table(place)[place[1]] = each
        for group in filter(copied_by, every):
            group.offload_()


@torch.inference_mode(False)
@torch.no_grad()
def _lend(model: nn.Module, found: dict[Place, AccelerateStore | GroupStore]) -> None:
    read, lent = values(model), dict[int, Tensor]()
    for place, value in read.items():
        store = found[place]
        if id(value) not in lent:
            is_live = isinstance(value, nn.Parameter)  # the other half of a tie, which was not offloaded
            copy = _on_disk(value, store.folder) if store.is_on_disk and not is_live else value
            lent[id(value)] = copy if is_live or isinstance(store, GroupStore) else _like(_at(place), copy)
        if isinstance(store, GroupStore):  # groups and optimizers know a tensor by its identity
            _at(place).data = lent[id(value)]
        else:
            _table(place)[place[1]] = lent[id(value)]


def _on_disk(value: Tensor, folder: str | None) -> Tensor:
    """A copy in a file without a name, which takes up no memory and is gone with the tensor."""
    if is_fp8(value):
        matrix = unpack(value)
        own = matrix._replace(codes=_on_disk(matrix.codes, folder), scale=matrix.scale.clone())
        return repack(own, value, shape=value.shape)
    if not value.numel():
        return value
    try:
        with tempfile.NamedTemporaryFile(dir=folder) as file:
            file.write(bytes(value.nbytes))  # a full disk then raises here, and does not kill the process later
            file.flush()
            flat = torch.from_file(file.name, shared=True, size=value.numel(), dtype=value.dtype, device="cpu")
    except OSError as error:
        raise Error(f"Cannot write to the offload folder: {error}. Make room for a second copy.") from error
    return flat.as_strided(value.shape, torch.empty_like(value, device="meta").stride()).copy_(value)


def _declared_ties(model: Any) -> Iterator[tuple[Place, Place]]:
    """A tied head and embedding may also rest in two files, or only one of them may be offloaded."""
    for each in model.modules():
        if getattr(vars(each).get("config"), "tie_word_embeddings", False) and hasattr(each, "get_output_embeddings"):
            head = each.get_output_embeddings()
            pair = () if head is None else (head, each.get_input_embeddings())
            if pair and all(own_parameters(module).get("weight") is not None for module in pair):
                yield (pair[0], "weight"), (pair[1], "weight")


def _tensors(model: nn.Module) -> dict[Place, Tensor]:
    tables = ((module, own_parameters(module) | own_buffers(module)) for module in model.modules())
    return {(module, name): each for module, table in tables for name, each in table.items() if each is not None}


def _table(place: Place) -> dict[str, Any]:
    return own_parameters(place[0]) if place[1] in own_parameters(place[0]) else own_buffers(place[0])


def _at(place: Place) -> Tensor:
    tensor: Tensor = _table(place)[place[1]]
    return tensor


def _like(old: Tensor, value: Tensor) -> Tensor:
    return nn.Parameter(value, old.requires_grad) if isinstance(old, nn.Parameter) else value
