"""The values of offloaded weights. The module holds only a placeholder, and a hook keeps them in a store of its own."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from fp8bridge._torch.modules import own_buffers, own_parameters, unsaved_buffers
from fp8bridge.errors import Error
from fp8bridge.layers import offload_stores
from fp8bridge.layers.offload_stores import AccelerateStore, GroupStore
from fp8bridge.tensor.wrappers import is_fp8, repack, unpack
from fp8bridge.ties import Place


def stores(model: nn.Module) -> dict[Place, AccelerateStore | GroupStore]:
    found: dict[Place, AccelerateStore | GroupStore] = {}
    owners = {tensor: group for group in offload_stores.groups(model) for tensor in offload_stores.copied_by(group)}
    for place, tensor in _tensors(model).items() if owners else ():
        if tensor in owners:
            found[place] = GroupStore(owners[tensor], tensor)
    for module in model.modules():
        for hook in offload_stores.accelerate_hooks(module):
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
    found, groups = stores(model), offload_stores.groups(model)
    resting = {place: _at(place) for place in found}
    try:
        if found:
            _lend(model, found)
        lent = _tensors(model) if found or groups else {}
        yield bool(found)
        replaced = {lent[place]: _at(place) for place in lent if lent[place] is not _at(place)}
        offload_stores.update_groups(groups, replaced)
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
        for group in filter(offload_stores.copied_by, groups):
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
