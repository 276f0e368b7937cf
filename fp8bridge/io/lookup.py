"""Finding the files that hold a model's weights, by the names and in the order that `from_pretrained` tries."""

import os
import re
from pathlib import Path

from fp8bridge.errors import Error
from fp8bridge.io import files

_INDEX = ".index.json"
_SINGLE = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.bin",
)
_NAMES = [name + end for name in _SINGLE for end in ("", _INDEX)]
_VARIANT = re.compile(
    r"(model|(diffusion_)?pytorch_model)\.(\w+\.(safetensors|bin)|(safetensors|bin)\.index\.\w+\.json)"
)


def weight_files(path: Path) -> list[Path]:
    """Of a folder, an index or a single file."""
    if path.is_dir():
        path = _chosen(path)
    return [path.parent / name for name in _listed_in(path)] if path.suffix == ".json" else [path]


def _listed_in(index: Path) -> list[str]:
    places = files.read_json(index).get("weight_map")
    if not isinstance(places, dict):
        raise Error(f"{index} is no index of weights: it has no weight_map. Pass the model's folder.")
    return sorted(set(places.values()))


def _chosen(folder: Path) -> Path:
    names = sorted(each.name for each in folder.glob("[!.]*"))  # not the hidden companions that macOS makes
    variants = list(filter(_VARIANT.fullmatch, names))
    for found in (
        [name for name in _NAMES if name in names][:1],
        [name for name in variants if "safetensors" in name] or variants,
        [name for name in names if name.endswith(f".safetensors{_INDEX}")],
        [name for name in names if name.endswith(".safetensors")],
    ):
        if len(found) > 1:
            raise Error(f"{folder} has {found[0]} and {found[1]}, and no {_NAMES[0]}. Pass the file that you want.")
        if found:
            return folder / found[0]
    if "model_index.json" in names:
        raise Error(f"{folder} is a whole pipeline. Pass the folder of one model in it, such as transformer or unet.")
    raise Error(
        f"{folder} has no manifest of a checkpoint, no {_NAMES[0]} and no index of several. "
        "Pass a folder that fp8bridge.save or save_pretrained has written."
    )


def is_hub_name(given: object) -> bool:
    """A name that starts with a folder on this machine is a path, so that a typing error downloads nothing."""
    return (
        isinstance(given, str)
        and bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", given))
        and not os.path.exists(given.partition("/")[0])
    )


def download(name: str) -> Path:
    """`name` is a repository, and maybe a folder or a file in it. Returns the weights' file or index, in the cache."""
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils import EntryNotFoundError
    except ImportError as error:
        raise Error(f"{name} does not exist on this machine. To load from the Hub, install huggingface_hub.") from error
    repository, inside = "/".join(name.split("/")[:2]), Path(*name.split("/")[2:])
    folder, wanted = (
        (inside.parent, [inside.name]) if inside.suffix in (".safetensors", ".bin", ".json") else (inside, _NAMES)
    )

    def fetch(file: str) -> Path:
        return Path(hf_hub_download(repository, (folder / file).as_posix()))

    def fetch_if_there(file: str) -> Path | None:
        try:
            return fetch(file)
        except EntryNotFoundError:
            return None

    try:
        first = next(filter(None, map(fetch_if_there, wanted)), None) or fetch(wanted[0])
        for file in _listed_in(first) if first.suffix == ".json" else ():
            fetch(file)
        fetch_if_there("config.json")
    except (OSError, ValueError, EntryNotFoundError) as error:
        raise Error(
            f"{name} does not exist on this machine, and the Hub has no weights by that name: {error}"
        ) from error
    return first
