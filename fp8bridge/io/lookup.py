"""Finding the files that hold a model's weights, by the names and in the order that `from_pretrained` tries."""

import re
from pathlib import Path, PureWindowsPath

from fp8bridge.errors import Error
from fp8bridge.io import files

PIPELINE_INDEX = "model_index.json"
_INDEX = ".index.json"
_SINGLE = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.bin",
)
NAMES = [name + end for name in _SINGLE for end in ("", _INDEX)]
_VARIANT = re.compile(
    r"(model|(diffusion_)?pytorch_model)\.(\w+\.(safetensors|bin)|(safetensors|bin)\.index\.\w+\.json)"
)


def weight_files(path: Path) -> list[Path]:
    """Of a folder, an index or a single file."""
    if path.is_dir():
        path = entry_in(path)
    return [path.parent / name for name in listed_in(path)] if path.suffix == ".json" else [path]


def listed_in(index: Path) -> list[str]:
    places = files.read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise Error(f"{index} is no index of weights: it has no weight_map. Pass the model's folder.")
    for key, name in places.items():
        if not (isinstance(name, str) and is_inside(name)):
            raise Error(f"{index} puts {key} in {name!r}, which is no file in its folder. Download the model again.")
    return sorted(set(places.values()))


def is_inside(name: str) -> bool:
    """By the name alone: the Hub's cache is made of links that lead out of a folder."""
    path = PureWindowsPath(name)  # it knows both kinds of slash
    return bool(path.parts) and not path.anchor and ".." not in path.parts and "\0" not in name


def entry_in(folder: Path) -> Path:
    """The index or the single file that a loader starts from."""
    names = sorted(each.name for each in folder.glob("[!.]*"))  # not the hidden companions that macOS makes
    variants = list(filter(_VARIANT.fullmatch, names))
    for found in (
        [name for name in NAMES if name in names][:1],
        [name for name in variants if "safetensors" in name] or variants,
        [name for name in names if name.endswith(f".safetensors{_INDEX}")],
        [name for name in names if name.endswith(".safetensors")],
    ):
        if len(found) > 1:
            raise Error(f"{folder} has {found[0]} and {found[1]}, and no {NAMES[0]}. Pass the file that you want.")
        if found:
            return folder / found[0]
    if PIPELINE_INDEX in names:
        raise Error(f"{folder} is a whole pipeline. Pass the folder of one model in it, such as transformer or unet.")
    raise Error(
        f"{folder} has no manifest of a checkpoint, no {NAMES[0]} and no index of several. "
        "Pass a folder that fp8bridge.save or save_pretrained has written."
    )
