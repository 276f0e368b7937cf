"""Which files go into a folder beside the weights: those of the model's source, and a tokenizer that fits."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from fp8bridge.errors import Error, listed, warn
from fp8bridge.formats.source import accounting
from fp8bridge.formats.source.origin import Origin
from fp8bridge.io import custom_code, files, hub, side_files
from fp8bridge.io.model_folder import ModelFolder


def add_to_export(place: ModelFolder, model: nn.Module, origin: Origin, tokenizer: Any) -> None:
    is_in_place = bool(origin.folder) and Path(origin.folder).resolve() == place.folder
    found = {} if is_in_place else _of_source(origin)
    own = {name: path for name, path in found.items() if side_files.is_tokenizer(name)}
    misfit = own and _misfit(model, origin, own)
    if tokenizer is not None or misfit:
        found = {name: path for name, path in found.items() if name not in own}
    with _saved(model, origin, tokenizer) as given:
        shipped = place.add_side_files(found | given, replaces=tokenizer is not None, keeps_earlier=is_in_place)
    rows, theirs = _rows(model), {name: place.folder / name for name in shipped.users_own}
    is_sources = is_in_place and all(origin.files.get(n) == side_files.checksum(path) for n, path in theirs.items())
    if theirs and (cause := _misfit(model, origin if is_sources else Origin(), theirs)):
        raise Error(f"The tokenizer in {place.folder} does not fit: {cause}. Remove it, or pass tokenizer=.")
    if rows and not side_files.has_vocabulary((*shipped.names, *theirs)):
        cause = f"That of {origin.folder} is not shipped: {misfit}. " if misfit else ""
        warn(f"The export has no tokenizer. {cause}Save the model's own into {place.folder}, or pass it to export.")
    if not is_in_place:
        _warn_of_left(origin)


def add_to_component(place: ModelFolder, origin: Origin) -> None:
    """Adds the source's files to a component of a pipeline, which has its tokenizers in folders of their own."""
    place.add_side_files(
        {name: Path(origin.folder, name) for name in origin.files}, replaces=False, keeps_earlier=False
    )
    _warn_of_left(origin)


def _warn_of_left(origin: Origin) -> None:
    for reason in side_files.MAY_BE_NEEDED:
        if names := [name for name, each in origin.left.items() if each == reason]:
            warn(f"{listed(names)} in {origin.folder} is not written: it is {reason}. Copy it if the model needs it.")


def add_to_saved(place: ModelFolder, origin: Origin) -> None:
    """Adds only the code that the config names, and the licence, because `push_to_hub` uploads all that is saved."""
    paths = {name: Path(origin.folder, name) for name in origin.files}
    intact = {name: path for name, path in paths.items() if _is_unchanged(path, origin.files[name])}
    code = custom_code.with_imports(list(custom_code.named_in(origin.config)), intact, intact.__getitem__)
    found = {name: path for name, path in intact.items() if name in code or side_files.is_licence(name)}
    place.add_side_files(found, replaces=False, keeps_earlier=True)


def _of_source(origin: Origin) -> dict[str, Path]:
    folder = Path(origin.folder)
    if not origin.config:
        return {}
    snapshot = hub.snapshot_of(folder)
    try:
        if snapshot is not None and not hub.is_offline():
            folder = hub.fetch_more(snapshot, side_files.travelling)
    except Exception as error:  # the Hub's client has no one class for them
        warn(f"Only the cached files of {folder} are copied. The Hub says: {error}")
    # While the folder holds the same model, its files are that model's, even if they have been edited.
    is_same_model = snapshot or any(_is_unchanged(folder / name, origin.checksum) for name in origin.weight_files[:1])
    present = side_files.in_folder(folder, origin.weight_files)[0]
    if not snapshot:
        present = [name for name in present if name in origin.files or side_files.is_tokenizer(name)]
    if not is_same_model:
        present = [name for name in present if _is_unchanged(folder / name, origin.files.get(name))]
    # A checkpoint of an earlier release may list files that do not travel.
    if gone := {name for name in origin.files.keys() - present if not _is_unchanged(folder / name, origin.files[name])}:
        warn(f"{listed(gone)} is not written: it is gone from {folder}, or has changed since the model was loaded.")
    is_partial = not is_same_model and any(map(side_files.is_tokenizer, gone))
    return {name: folder / name for name in present if not (is_partial and side_files.is_tokenizer(name))}


def _is_unchanged(path: Path, checksum: int | None) -> bool:
    return path.is_file() and side_files.checksum(path) == checksum


def _rows(model: nn.Module) -> int | None:
    rows = accounting.own_option(model, "vocab_size")
    return rows if isinstance(rows, int) else None


def _misfit(model: nn.Module, origin: Origin, tokenizer: dict[str, Path]) -> str | None:
    rows, before = _rows(model), accounting.text_option(origin.config, "vocab_size")
    if rows and before not in (None, rows):
        return f"the embeddings have been resized from {before} to {rows}"
    count = side_files.token_count(tokenizer)
    return f"it has {count} tokens, and the embeddings {rows}" if rows and count > rows else None


@contextmanager
def _saved(model: Any, origin: Origin, tokenizer: Any) -> Iterator[dict[str, Path]]:
    """Saves the user's tokenizer, and the code of a model that is not transformers' own, to a temporary folder."""
    with tempfile.TemporaryDirectory() as folder:
        if getattr(model, "_auto_class", None) and hasattr(model, "base_model_prefix"):
            from transformers.dynamic_module_utils import custom_object_save

            for each in (each for each in (model, model.config) if each._auto_class):
                custom_object_save(each, folder)
        if tokenizer is not None:
            _check_fits(model, origin, tokenizer)
            tokenizer.save_pretrained(folder)
        yield {name: Path(folder, name) for name in side_files.names_in(Path(folder))}


def _check_fits(model: nn.Module, origin: Origin, given: Any) -> None:
    if not hasattr(given, "save_pretrained"):
        raise Error(f"tokenizer= takes a tokenizer or a processor, not {type(given).__name__}. Load it first.")
    tokenizer, rows = getattr(given, "tokenizer", given), _rows(model)
    count = len(tokenizer) if hasattr(tokenizer, "__len__") else 0
    if rows and count > rows and count > _published_count(origin):
        raise Error(
            f"The tokenizer has {count} tokens, and the model's embeddings {rows}. "
            "Call resize_token_embeddings, or pass the model's own tokenizer."
        )


def _published_count(origin: Origin) -> int:
    """Counts the source's tokens. Some models have added tokens past their embeddings, such as one for images."""
    path = Path(origin.folder, "tokenizer.json")
    added = files.read_json(path).get("added_tokens", ()) if "tokenizer.json" in origin.files and path.is_file() else ()
    return max((each["id"] + 1 for each in added), default=0)
