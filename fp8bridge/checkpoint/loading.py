"""`load`: everything is checked on every rank, and only then does the model change."""

import functools
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fp8bridge import adapters
from fp8bridge._torch.modules import own_buffers
from fp8bridge.checkpoint import manifest, materializing, optimizers, pieces, trees
from fp8bridge.errors import Error, warn
from fp8bridge.formats import files, float_folders
from fp8bridge.formats.state import State, listed, plain
from fp8bridge.kernels.formats import Scaled
from fp8bridge.layers import storing
from fp8bridge.parallel import collectives, dtensors
from fp8bridge.tensor.wrappers import is_fp8, repack, unpack


def load(model: nn.Module, path: str | os.PathLike[str], *, optimizer: Any = None) -> Any:
    """Reads a checkpoint of `save`, or a Hugging Face folder of float weights, and returns the saved `extra`.

    The model may be on any mesh, and on the meta device. Every rank of its mesh must call this.

    Raises:
        Error: on every rank, with the model and the optimizer unchanged.
    """
    state = State(model)
    folder = state.folder(path) if state.folder(path).exists() else Path(path)
    folder = folder.parent if folder.name == manifest.NAME else folder
    place = list(collectives.gather_objects(state.mesh, None))
    with torch.inference_mode(False), torch.no_grad():
        saved, extra = collectives.together(state.mesh, lambda: _plan(state, folder, optimizer, place))
        buffers = collectives.together(state.mesh, lambda: materializing.computed_buffers(state))
        materializing.materialize(state, buffers)
        collectives.together(state.mesh, lambda: _read(state, folder, saved, optimizer))
    return extra


def _plan(state: State, folder: Path, optimizer: Any, ranks: list[int]) -> tuple[Any, Any]:
    if not folder.exists():
        raise Error(
            f"{folder} does not exist. Pass a folder on this machine; a model from a hub must be downloaded first."
        )
    if not (folder / manifest.NAME).exists():
        if any(folder.glob("rank0-*.safetensors")) and not any(folder.glob("*model.safetensors*")):
            raise Error(f"{folder / manifest.NAME} is missing: the save did not finish, or the file was not copied.")
        sources = float_folders.plan(state, folder)
        if optimizer is not None:
            optimizers.check(optimizer, state, None)
        return (None, sources), None
    try:
        content = manifest.read(folder)
        _check_pieces(folder, content)
        _check_model(state, folder, content)
        if optimizer is not None:
            optimizers.check(optimizer, state, content["optimizer"])
        extras, index = content["extra"], 0 if state.mesh is None else ranks.index(dist.get_rank())
        if len(extras) not in (1, len(ranks)):
            message = (
                f"Each of {len(extras)} ranks saved an extra of its own. On {len(ranks)}, all get the first rank's."
            )
            warn(message)
        extra = trees.decode(
            extras[index if len(extras) == len(ranks) else 0], functools.partial(_tensor, folder, content)
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise Error(f"{folder / manifest.NAME} is damaged ({error!r}). Copy it again.") from error
    return (content, None), extra


def _check_pieces(folder: Path, content: dict[str, Any]) -> None:
    contents = {name: files.contents(folder / name) for name in content["files"]}
    for name, entry in content["tensors"].items():
        is_there = all(
            contents[piece["file"]].get(name, (None, None))[1] == piece["shape"] for piece in entry["pieces"]
        )
        covered = sum(torch.Size(piece["shape"]).numel() for piece in entry["pieces"])
        if not is_there or covered != torch.Size(entry["shape"]).numel():
            raise Error(f"The files in {folder} do not hold all of {name}. They may be from different saves.")


def _check_model(state: State, folder: Path, content: dict[str, Any]) -> None:
    theirs = {*content["model"], *content["ties"], *content["objects"]}
    differing = {name for name in theirs ^ {*state.tensors, *state.objects} if not state.is_calibrated(name)}
    for name in sorted(content["layers"].keys() | state.schemes.keys()):
        saved, own = content["layers"].get(name), state.schemes.get(name)
        recipes = [saved and (saved["mode"], saved["recipe"]), own and (own.mode, own.recipe)]
        if recipes[0] != recipes[1] and f"{name}.weight".lstrip(".") not in differing:
            was, now = ("float" if each is None else "mode={!r}, recipe={!r}".format(*each) for each in recipes)
            raise Error(
                f"{folder} has another recipe: {name} was saved with {was}, and has {now}. Prepare it the same way."
            )
    for name, layer in state.layers().items():
        if layer["variant"] not in (None, saved := content["layers"].get(name, layer)["variant"]):
            raise Error(
                f"{folder} has another recipe: {name} has {layer['variant']}, and was saved with {saved or 'none'}."
            )
    if masks := [name for name in differing if name.endswith(f".{adapters.MASK}")]:
        raise Error(f"{folder} and the model differ in sparsity ({listed(masks)}). Pass prepare the same sparsity=.")
    if differing:
        cause = f"lacks {listed(differing - theirs)}" if differing - theirs else f"also has {listed(differing)}"
        raise Error(f"{folder} is another model's checkpoint: it {cause}. Build the model that was saved.")
    for name in theirs & state.tensors.keys():
        shape = content["tensors"][content["ties"].get(name, name)]["shape"]
        if shape != list(state.tensors[name].shape) and not state.is_calibrated(name):
            raise Error(
                f"{folder} is another model's checkpoint: {name} is {shape}, not {list(state.tensors[name].shape)}."
            )
        if name in state.ties and content["ties"].get(name, name) != content["ties"].get(
            state.ties[name], state.ties[name]
        ):
            raise Error(f"{folder} is another model's checkpoint: there, {name} is not tied to {state.ties[name]}.")
        if name in content["ties"] and state.tensors[name] is not state.tensors[content["ties"][name]]:
            raise Error(f"{name} was saved tied to {content['ties'][name]}. Call model.tie_weights() before prepare.")


def _read(state: State, folder: Path, saved: tuple[Any, Any], optimizer: Any) -> None:
    (content, sources), objects = saved, {}
    if content is None:
        float_folders.read(state, sources)
    else:
        read = functools.partial(_tensor, folder, content)
        _read_model(state, folder, content)
        objects = {name: trees.decode(value, read) for name, value in content["objects"].items()}
        if optimizer is not None:
            optimizers.restore(optimizer, state, content["optimizer"], read)
    # The values are in place. This is for the hooks of FSDP, ModelOpt and the model itself.
    state.model.load_state_dict({key: objects.get(plain(key), value) for key, value in state.raw.items()})


def _read_model(state: State, folder: Path, content: dict[str, Any]) -> None:
    device = next(state.model.parameters()).device if state.mesh is None else state.mesh.device_type
    for name in list(filter(state.is_calibrated, {*state.tensors, *content["model"]})):
        own_buffers(state.owner(name)).pop(key := name.rpartition(".")[2], None)
        if name in content["model"]:
            state.owner(name).register_buffer(key, _tensor(folder, content, name).to(device))
    state.refresh()
    weights = storing.Weights(state.model)
    for name, target in state.tensors.items():
        key = content["ties"].get(name, name)
        entry, local = content["tensors"][key], dtensors.local_part(target).detach()
        if name in state.ties:
            continue
        if not is_fp8(local):
            pieces.fill(local, dtensors.box(target), folder, key, entry)
            continue
        codes, scale, block = unpack(local)
        saved_scale, saved_block = pieces.scales(folder, key, entry, target, block)
        has_same_form = (saved_block, pieces.dtype_of(entry)) == (block, codes.dtype) and scale.dtype == torch.float32
        codes = codes if has_same_form else torch.empty_like(codes, dtype=pieces.dtype_of(entry))
        pieces.fill(codes.view(local.shape), dtensors.box(target), folder, key, entry)
        if has_same_form:
            scale.copy_(saved_scale)
        else:  # its shards were scaled one by one, as when an adapter is merged into them
            local = repack(Scaled(codes, saved_scale.to(scale.device), saved_block), local, shape=local.shape)
            parameter = weights.replace(state.owner(name), name.rpartition(".")[2], dtensors.with_local(target, local))
            state.raw |= {each: parameter for each, value in state.raw.items() if value is target}


def _tensor(folder: Path, content: dict[str, Any], name: str, like: Tensor | None = None) -> Tensor:
    entry = content["tensors"][name]
    tensor = dtensors.empty_beside(like, entry["shape"], pieces.dtype_of(entry))
    pieces.fill(dtensors.local_part(tensor), dtensors.box(tensor), folder, name, entry)
    return tensor
