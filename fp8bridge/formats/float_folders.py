"""A Hugging Face folder of float weights, read one tensor at a time."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp8bridge.errors import Error
from fp8bridge.formats import conversions, files
from fp8bridge.formats.state import HIDDEN, State, listed
from fp8bridge.parallel import dtensors
from fp8bridge.tensor.wrappers import is_fp8
from fp8bridge.tensor.writes import has_independent_rows, quantize_like

Sources = tuple[list[conversions.Source], dict[str, Path]]  # and the file of each key


def plan(state: State, path: Path) -> Sources:
    found = {key: (file, *about) for file in _weight_files(path) for key, about in files.contents(file).items()}
    if packed := [key for key, (_, dtype, _) in found.items() if dtype.startswith("F8")]:
        raise Error(f"{path} is quantized already ({listed(packed)}). Load the float model that it was made from.")
    if any(map(state.is_calibrated, state.tensors)) or any(
        "2:4" in str(each["variant"]) for each in state.layers().values()
    ):
        raise Error("Calibration and sparsity depend on the weights. Load the float weights first, and then prepare.")
    sources, filled, spare = [], set(), []
    for source in conversions.sources(state.model, found, set(state.tensors)):
        if source.name not in state.tensors:
            spare += [] if _is_ignorable(state, source.name) else [source.name]
            continue
        for name, each in source.tensors(state.model, lambda key: torch.empty(found[key][2], device="meta")).items():
            if each.shape != state.tensors[name].shape:
                raise Error(
                    f"{path} is another model's: {name} is {list(each.shape)}, not {list(state.tensors[name].shape)}."
                )
            filled.add(state.ties.get(name, name))
        sources.append(source)
    if missing := {
        name for name in state.tensors if name not in filled and name not in state.ties and HIDDEN not in name
    }:
        raise Error(
            f"{path} is another model's: it lacks {listed(missing)}. If that is tied, call model.tie_weights() first."
        )
    if spare:
        raise Error(f"{path} is another model's: it also has {listed(spare)}. Build the model that was saved.")
    return sources, {key: file for key, (file, _, _) in found.items()}


def read(state: State, planned: Sources) -> None:
    (sources, places), reader = planned, files.Reader()
    for source in sources:
        for name, whole in source.tensors(state.model, lambda key: reader.read(places[key], key)).items():
            _fill(state, state.ties.get(name, name), whole)


def _fill(state: State, name: str, whole: Tensor) -> None:
    """`whole` is mapped from its file, so only the part that is used takes up memory."""
    target = state.tensors[name]
    local = dtensors.local_part(target).detach()
    own = whole[tuple(slice(span.start, span.stop) for span in dtensors.box(target))]
    if not is_fp8(local):
        local.copy_(own)
    elif own.numel() and own.shape[1:] == whole.shape[1:] and has_independent_rows(local):
        local.copy_(quantize_like(own.to(local.device), local))
    else:
        stored = quantize_like(whole.to(local.device), local)
        local.copy_(dtensors.local_part(dtensors.shard_like(stored, target)))


def _weight_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    # The glob would also find the hidden companions that macOS puts beside each file.
    indexes, singles = (sorted(path.glob(f"[!.]*.safetensors{end}")) for end in (".index.json", ""))
    for stem in ("model", "diffusion_pytorch_model"):
        if path / f"{stem}.safetensors" in singles:
            return [path / f"{stem}.safetensors"]
        indexes = [each for each in indexes if each.name == f"{stem}.safetensors.index.json"] or indexes
    if len(indexes) == 1:
        return [path / name for name in sorted(set(files.read_json(indexes[0])["weight_map"].values()))]
    if len(singles) != 1:
        raise Error(
            f"{path} has no manifest of a checkpoint, no model.safetensors and no index of several. "
            "Pass a folder that fp8bridge.save or save_pretrained has written."
        )
    return singles


def _is_ignorable(state: State, key: str) -> bool:
    """Old files hold buffers that models now compute."""
    patterns: Any = getattr(state.model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(each, key) for each in (*patterns, r"(inv_freq|position_ids|attn\.(masked_)?bias)$"))
