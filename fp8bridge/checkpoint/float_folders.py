"""A Hugging Face folder of float weights, read one tensor at a time."""

import re
from pathlib import Path
from typing import Any

from fp8bridge import adapters
from fp8bridge.checkpoint import files, manifest
from fp8bridge.checkpoint.state import HIDDEN, State, listed
from fp8bridge.errors import Error
from fp8bridge.parallel import dtensors
from fp8bridge.scaled.wrappers import is_fp8

Sources = dict[str, tuple[Path, str]]  # for each of the model's tensors, its file and its key there


def plan(state: State, path: Path) -> Sources:
    found = {key: (file, *about) for file in _weight_files(path) for key, about in files.contents(file).items()}
    if packed := [key for key, (_, dtype, _) in found.items() if dtype.startswith("F8")]:
        raise Error(f"{path} is quantized already ({listed(packed)}). Load the float model that it was made from.")
    prefix, keys = getattr(state.model, "base_model_prefix", ""), {}
    sources: Sources = {}
    for key in found:  # a base model's file has no prefix, and a file with a head has one
        names = (key, f"{prefix}.{key}", key.removeprefix(f"{prefix}."))
        keys[key] = next((name for name in names if name in state.tensors), None)
        if (name := keys[key]) is not None:
            if found[key][2] != list(state.tensors[name].shape):
                raise Error(
                    f"{path} is another model's: {key} is {found[key][2]}, not {list(state.tensors[name].shape)}."
                )
            sources.setdefault(state.ties.get(name, name), (found[key][0], key))
    missing = {name for name in state.tensors if name not in sources and name not in state.ties and HIDDEN not in name}
    spare = [key for key, name in keys.items() if name is None and not _is_ignorable(state, key)]
    if missing or spare:
        cause = f"lacks {listed(missing)}" if missing else f"also has {listed(spare)}"
        raise Error(
            f"{path} is another model's, or names its weights in an older way: it {cause}. Use from_pretrained."
        )
    return sources


def read(state: State, sources: Sources) -> None:
    for name, (file, key) in sources.items():
        target = state.tensors[name]
        local = dtensors.local_part(target).detach()
        if not is_fp8(local):
            local.copy_(files.read(file, key, [slice(span.start, span.stop) for span in dtensors.box(target)]))
            continue
        layers = (each.rpartition(".")[0] for each in (name, *(tied for tied, to in state.ties.items() if to == name)))
        layer = next(each for each in layers if each in state.schemes)
        stored = adapters.stored(
            state.modules[layer], files.read(file, key).to(local.device, local.dtype), state.schemes[layer]
        )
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
        return [path / name for name in sorted(set(manifest.read_json(indexes[0])["weight_map"].values()))]
    if any(each.name.startswith("rank0-") for each in singles):
        raise Error(f"{path / manifest.NAME} is missing: the save did not finish, or the file was not copied.")
    if len(singles) != 1:
        raise Error(
            f"{path} has no {manifest.NAME}, no model.safetensors and no index of several. "
            "Pass a folder that fp8bridge.save or save_pretrained has written."
        )
    return singles


def _is_ignorable(state: State, key: str) -> bool:
    """Old files hold buffers that models now compute."""
    patterns: Any = getattr(state.model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(each, key) for each in (*patterns, r"(inv_freq|position_ids|attn\.(masked_)?bias)$"))
