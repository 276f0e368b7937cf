"""The list of an export's float layers. Each engine matches its entries in another way, and all must read it alike."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from torch import Tensor, nn

from fp8bridge.engines import ENGINES
from fp8bridge.formats.conventions.protocol import ExportedLayer
from fp8bridge.formats.weight_conversions import SavedGroup
from fp8bridge.formats.write import transformers_preview
from fp8bridge.layers import kinds
from fp8bridge.planning.state import State

_SINGLE_EXPERT = re.compile(r"(?<=experts)\.\d+(\.[^.]+)?$")


def layer_of(state: State, group: SavedGroup) -> ExportedLayer | None:
    """Returns the layer that a group of tensors belongs to, or None if no engine would quantize it."""
    modules = [name.rpartition(".")[0] for name in group.names if state.tensors[name].dim() > 1]
    if not all(modules) or all(isinstance(state.modules.get(name), nn.Embedding) for name in modules):
        return None
    path, _, parameter = group.names[0].rpartition(".")
    kind = kinds.of(module := state.modules.get(path, nn.Module()), parameter)
    is_stack = kind is not None and kind.is_stack and kind.is_default
    in_file = [key.rpartition(".")[0] for key in group.keys]
    if is_stack and len(set(in_file)) == 1:  # a family may save each stack under a child of the experts
        in_file = [re.sub(r"(?<=\.experts)\.[^.]+$", "", in_file[0])]
    elif is_stack:  # the parent of the single experts
        in_file = [re.sub(r"\.\d+(\.[^.]+)?$", "", in_file[0])]
    names = dict.fromkeys(transformers_preview.with_other_prefix(state.model, filter(None, (*modules, *in_file))))
    return ExportedLayer(tuple(names), is_stack, is_stack or (isinstance(module, nn.Linear) and parameter == "weight"))


def carried_layers(tensors: Mapping[str, Tensor]) -> dict[ExportedLayer, list[str]]:
    """Returns the layers among the carried tensors, with their keys. It has only names and shapes to go by."""
    found: dict[ExportedLayer, list[str]] = {}
    for key, each in tensors.items():
        path, _, leaf = key.rpartition(".")
        parent = _SINGLE_EXPERT.sub("", path)
        if path and each.dim() > 1 and (leaf == "weight" or parent.endswith("experts")):
            is_stack = parent.endswith("experts") and (parent != path or each.dim() == 3)
            found.setdefault(ExportedLayer((parent,), is_stack), []).append(key)
    return found


def with_joined(layers: Sequence[ExportedLayer]) -> list[ExportedLayer]:
    """Adds the names of the layers that engines make of these, which not every family's class can work out."""
    names = {name: None for layer in layers for name in layer.names}
    joined: dict[str, None] = {}
    for parent, _, leaf in (name.rpartition(".") for name in names):
        for whole, parts in (pair for engine in ENGINES for pair in engine.fused.items()):
            if leaf == parts[0] and all(f"{parent}.{part}" in names for part in parts):
                joined[f"{parent}.{whole}"] = None
        for other in (engine.other_names[leaf] for engine in ENGINES if leaf in engine.other_names):
            joined[f"{parent}.{other}"] = None
    return [*layers, *(ExportedLayer((name,)) for name in joined if name not in names)]


def taken_in(entries: Iterable[str], layers: Collection[ExportedLayer], method: str) -> dict[ExportedLayer, str]:
    """Returns those of the layers that an engine would find among the entries, each with the reason."""
    found = {}
    names = [(name, layer) for layer in layers for name in layer.names]
    for entry in entries:
        ending = entry.rpartition(".")[2]
        candidates = [(name, layer) for name, layer in names if ending in name]
        for engine in (each for each in ENGINES if method in each.matching):
            for layer in (layer for name, layer in candidates if engine.matching[method](entry, name)):
                found[layer] = f"{engine.name} cannot tell its name from that of a float layer"
    return found
