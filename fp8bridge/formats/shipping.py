"""Which files go into a folder beside the weights: those of the model's source, and a tokenizer that fits."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from fp8bridge.errors import Error, listed, warn
from fp8bridge.formats import accounting
from fp8bridge.formats.origin import Origin
from fp8bridge.io import files, hub, lookup, side_files
from fp8bridge.io.model_folder import ModelFolder

_REMEDY = "Pass export the model's own, as tokenizer=."


def add_to_export(place: ModelFolder, model: nn.Module, origin: Origin, tokenizer: Any) -> None:
    found = _of_source(origin, fetch=True)
    own = {name: path for name, path in found.items() if side_files.is_tokenizer(name)}
    misfit = own and _misfit(model, origin, own)
    if tokenizer is not None or misfit:
        found = {name: path for name, path in found.items() if name not in own}
    with _saved(model, origin, tokenizer) as given:
        shipped = place.add_side_files(found | given, replaces=tokenizer is not None)
    rows, theirs = _rows(model), {name: place.folder / name for name in shipped.users_own}
    if rows and (count := side_files.token_count(theirs)) > rows:
        raise Error(
            f"{place.folder} holds a tokenizer of {count} tokens, and the model has {rows}. "
            "Remove that, or pass tokenizer=."
        )
    if rows and not side_files.has_vocabulary((*shipped.names, *theirs)):
        cause = f"That of {origin.folder} is not shipped: {misfit}. " if misfit else ""
        warn(f"The export has no tokenizer. {cause}{_REMEDY}")
    unexpected = (side_files.ANOTHER_MODEL, side_files.TOO_MANY)
    for name in (name for name, reason in origin.left.items() if reason in unexpected):
        warn(f"{name} in {origin.folder} is not written: it is {origin.left[name]}. Copy it if the model needs it.")


def add_to_saved(place: ModelFolder, model: nn.Module, origin: Origin) -> None:
    """`save_pretrained` adds no tokenizer, and keeps the one of an earlier export only if it is this model's."""
    found = _of_source(origin, fetch=False)
    own = {name: path for name, path in found.items() if side_files.is_tokenizer(name)}
    fits = not _misfit(model, origin, own)
    kept = (name for name in found if name not in own or (fits and name in place.own_side_files()))
    place.add_side_files({name: found[name] for name in kept}, replaces=False)


def _of_source(origin: Origin, fetch: bool) -> dict[str, Path]:
    folder = Path(origin.folder)
    if not origin.config:
        return {}
    if (snapshot := hub.snapshot_of(folder)) is not None:  # its commit pins it
        try:
            if fetch and not hub.is_offline():
                folder = hub.fetch_more(snapshot, lambda names: side_files.sorted_out(names, origin.weight_files)[0])
        except Exception as error:  # the Hub's client has no one class for them
            warn(f"Only the cached files of {snapshot.repository} are copied. The Hub says: {error}")
        present = side_files.sorted_out(side_files.names_in(folder), origin.weight_files)[0]
    else:
        paths = {name: folder / name for name in origin.files if lookup.is_inside(name)}
        present = [
            name for name, path in paths.items() if path.is_file() and side_files.checksum(path) == origin.files[name]
        ]
    if gone := origin.files.keys() - set(present):
        warn(f"{listed(gone)} is not written: it is gone from {folder}, or has changed since the model was loaded.")
    is_partial = any(map(side_files.is_tokenizer, gone))
    return {name: folder / name for name in present if not (is_partial and side_files.is_tokenizer(name))}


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
    """The user's tokenizer, and the code of a model that is not transformers' own, in a temporary folder."""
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
    """Some models are published with added tokens past their embeddings, such as one for images."""
    path = Path(origin.folder, "tokenizer.json")
    added = files.read_json(path).get("added_tokens", ()) if "tokenizer.json" in origin.files and path.is_file() else ()
    return max((each["id"] + 1 for each in added), default=0)
