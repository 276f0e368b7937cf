"""The files beside a model's weights: its tokenizer, its code, its licence, and whatever else was published with it."""

import fnmatch
import itertools
import json
import zlib
from collections.abc import Collection, Iterable
from pathlib import Path

from fp8bridge.errors import Error
from fp8bridge.io import files, folders, hub

_VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model*", "vocab.json", "vocab.txt", "spiece.model", "sentencepiece*.model"),
    *("spm.model", "*.spm", "tekken.json", "*.tiktoken", "tiktoken.model"),
)
_TOKENIZER = (
    *_VOCABULARIES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt", "normalizer.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
_WRITTEN_ANEW = ("config.json", "generation_config.json", "hf_quant_config.json", "*.index.json", "__pycache__")
_LEFT = {
    "another copy of the weights, which would be out of date": (
        *("consolidated*", "params.json", "original", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.ot", "*.gguf"),
        *("*.onnx*", "onnx", "openvino", "coreml", "metal", "*.tflite", "*.mlpackage", "*.nemo"),
    ),
    "the state of a training run": (
        *("checkpoint-*", "global_step*", "runs", "logs", "wandb", "*.log", "events.out.*", "optimizer.*"),
        *("scheduler.pt", "scaler.pt", "training_args.bin", "trainer_state.json", "adapter_*", "*.before-export-*"),
    ),
}
ANOTHER_MODEL, TOO_MANY = "a folder with weights of its own", "a folder of more than 100 files"
OTHER_WEIGHTS = "a file of weights that were not loaded"
MAY_BE_NEEDED = (ANOTHER_MODEL, TOO_MANY, OTHER_WEIGHTS)
_PRIVATE = {
    "it may hold a secret": ("*.env", "*secret*", "*credential*", "*password*", "*token", "*.pem", "*.key", "id_*"),
    "data, or the settings of a run": (
        *("*.jsonl", "*.csv", "*.tsv", "*.parquet", "*.arrow", "*.xlsx", "*.db", "*.sqlite*", "*.pkl", "*.ipynb"),
        *("data", "dataset*", "train*", "*args*", "*.sh"),
    ),
    OTHER_WEIGHTS: ("*.pt", "*.safetensors"),
}
_OF_A_DOWNLOAD = ".cache/huggingface/download"  # which `hf download --local-dir` leaves
_MOST_FILES, _SAMPLE_BYTES = 100, 2**26


def is_tokenizer(name: str) -> bool:
    return matches(name, _TOKENIZER)


def tokenizer_in(folder: Path) -> set[str]:
    found = (path for pattern in _TOKENIZER for path in folder.glob(pattern) if not path.name.startswith("."))
    return {path.relative_to(folder).as_posix() for path in found}


def has_vocabulary(names: Iterable[str]) -> bool:
    return any(matches(name, _VOCABULARIES) for name in names)


def in_folder(folder: Path, weights: Collection[str]) -> tuple[list[str], dict[str, str]]:
    is_published = hub.snapshot_of(folder) is not None or (folder / _OF_A_DOWNLOAD).is_dir()
    return sorted_out(names_in(folder), weights, is_published)


def names_in(folder: Path) -> list[str]:
    """Of a subfolder, only enough to see that it is too large."""
    names = []
    for entry in folder.glob("[!.]*"):
        if (entry / folders.LOCK).exists():
            continue  # an export or a checkpoint of ours
        paths = itertools.islice(filter(Path.is_file, entry.rglob("*")), _MOST_FILES + 1) if entry.is_dir() else [entry]
        names += [path.relative_to(folder).as_posix() for path in paths if path.is_file()]
    return sorted(names)


def sorted_out(
    names: Collection[str], weights: Collection[str], is_published: bool
) -> tuple[list[str], dict[str, str]]:
    """The files that travel with a model, and why each other file or folder stays behind."""
    travelling, left = [], {}
    names = sorted(name for name in names if name not in weights and "/." not in f"/{name}")
    for top, group in itertools.groupby(names, lambda name: name.partition("/")[0]):
        members = list(group)
        if matches(top, _WRITTEN_ANEW) or folders.WEIGHTS.fullmatch(top):
            continue
        if reason := next((reason for reason, patterns in _LEFT.items() if matches(top, patterns)), None):
            left[top] = reason
        elif len(members) > _MOST_FILES:
            left[top] = TOO_MANY
        elif any(folders.WEIGHTS.fullmatch(Path(each).name) for each in members) and not _is_module(top, names):
            left[top] = ANOTHER_MODEL
        else:
            reasons = {name: _reason_to_keep_private(name, names, is_published) for name in members}
            travelling += [name for name in members if not reasons[name]]
            left |= {name: why for name, why in reasons.items() if why}
    return travelling, left


def _reason_to_keep_private(name: str, names: Collection[str], is_published: bool) -> str | None:
    """A folder of the user's own may hold a whole project beside the model."""
    parts = name.lower().split("/")
    if is_published or is_tokenizer(name) or _is_module(name, names):
        return None
    return next((why for why, patterns in _PRIVATE.items() if any(matches(each, patterns) for each in parts)), None)


def _is_module(folder: str, names: Collection[str]) -> bool:
    """Of a SentenceTransformer, such as 2_Dense."""
    return "modules.json" in names and folder[0].isdigit()


def checksum(path: Path) -> int:
    """Of a large file, only its size and its start count."""
    with path.open("rb") as file:
        value = path.stat().st_size
        while file.tell() < _SAMPLE_BYTES and (chunk := file.read(1 << 20)):
            value = zlib.crc32(chunk, value)
        return value


def token_count(paths: dict[str, Path]) -> int:
    """Without added tokens, of which published tokenizers may have more than their model. 0 if it is not known."""
    try:
        if "tokenizer.json" in paths:
            return len(files.read_json(paths["tokenizer.json"])["model"]["vocab"])
        if "vocab.json" in paths:
            return len(json.loads(paths["vocab.json"].read_bytes()))
    except (Error, KeyError, TypeError, ValueError):
        return 0
    return len(paths["vocab.txt"].read_bytes().splitlines()) if "vocab.txt" in paths else 0


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
