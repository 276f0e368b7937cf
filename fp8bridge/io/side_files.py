"""The files beside a model's weights. Those that loaders read travel with it, and so do its licence and its card.

All others stay behind: the folder may hold a whole project, and what we write is often uploaded.
"""

import fnmatch
import itertools
import json
import posixpath
import re
import zlib
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from fp8bridge.errors import Error
from fp8bridge.io import custom_code, files, folders, lookup

PathOf = Callable[[str], Path]
"""Returns where a file of the folder can be read. For a folder on the Hub, it downloads the file."""

_VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model", "tokenizer.model.v[0-9]*", "vocab.json", "vocab.txt", "spiece.model"),
    *("sentencepiece.model", "sentencepiece.bpe.model", "spm.model", "spm_char.model", "source.spm", "target.spm"),
    *("tekken.json", "*.tiktoken", "tiktoken.model", "prophetnet.tokenizer", "vocab-src.json", "byte_maps.json"),
)
_TOKENIZER = (
    *_VOCABULARIES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt", "normalizer.json"),
    *("bpe.codes", "dict.txt", "emoji.json", "entity_vocab.json", "target_vocab.json", "vocab-tgt.json"),
    *("word_pronunciation.json", "word_shape.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
_CONFIGS = (
    *("config.json", "generation_config.json", "tokenizer_config.json", "processor_config.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json", "audio_tokenizer_config.json"),
    *(lookup.PIPELINE_INDEX, "modular_model_index.json", "scheduler_config.json", "guider_config.json"),
    *("config_sentence_transformers.json", "sentence_bert_config.json"),
)
_MODULES = "modules.json"  # of a SentenceTransformer, which keeps each further module in a folder
_READ_BY_LOADERS = (*_TOKENIZER, *_CONFIGS, _MODULES, "spk_dict.pt")  # the last holds Qwen2.5-Omni's voices
_CUSTOM_GENERATE = ("custom_generate/generate.py", "custom_generate/requirements.txt")
_LICENCE = re.compile(
    r"(MODEL[-_])?(LICEN[SC]E|NOTICE|COPYING|USE_POLICY)([-_.](MODEL|CODE|APACHE|MIT))?(\.(md|txt|pdf))?", re.IGNORECASE
)
_WRITTEN_ANEW = ("config.json", "generation_config.json", "hf_quant_config.json", "*.index.json", "__pycache__")

ANOTHER_MODEL, OTHER_WEIGHTS = "a folder with weights of its own", "a file of weights that were not loaded"
MAY_BE_NEEDED = (ANOTHER_MODEL, OTHER_WEIGHTS)
UNKNOWN = "no loader is known to read it, and it may be private"
# These only explain. What is not allowed above stays behind under any name.
_EXPLANATIONS = {
    "another copy of the weights, which would be out of date": (
        *("consolidated*", "params.json", "original", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.ot", "*.gguf"),
        *("*.onnx*", "onnx", "openvino", "coreml", "metal", "*.tflite", "*.mlpackage", "*.nemo"),
    ),
    "the state of a training run": (
        *("checkpoint-*", "global_step*", "optimizer.*", "scheduler.pt", "scaler.pt", "adapter_*"),
    ),
    OTHER_WEIGHTS: ("*.pt", "*.safetensors"),
}
_MOST_FILES, _SAMPLE_BYTES = 1000, 2**26


def is_tokenizer(name: str) -> bool:
    return matches(name, _TOKENIZER)


def tokenizer_in(folder: Path) -> set[str]:
    found = (path for pattern in _TOKENIZER for path in folder.glob(pattern) if not path.name.startswith("."))
    return {path.relative_to(folder).as_posix() for path in found}


def has_vocabulary(names: Iterable[str]) -> bool:
    return any(matches(name, _VOCABULARIES) for name in names)


def is_licence(name: str) -> bool:
    return _LICENCE.fullmatch(name) is not None


def in_folder(folder: Path, weights: Collection[str]) -> tuple[list[str], dict[str, str]]:
    """Returns the files that travel with a model, and why each other file or folder stays behind."""
    names = [name for name in names_in(folder) if name not in weights]
    chosen = travelling(names, folder.joinpath)
    return chosen, left_behind([name for name in names if not _is_written_anew(name)], chosen)


def names_in(folder: Path) -> list[str]:
    """Lists a folder's visible files. A subfolder with a dataset in it is not listed to its end."""
    names = []
    for entry in folder.glob("[!.]*"):
        if (entry / folders.LOCK).exists():
            continue  # an export or a checkpoint of ours
        paths = itertools.islice(entry.rglob("*"), _MOST_FILES) if entry.is_dir() else [entry]
        names += [path.relative_to(folder).as_posix() for path in paths if path.is_file()]
    return sorted(name for name in names if "/." not in name)


def travelling(names: Collection[str], path_of: PathOf) -> list[str]:
    """Returns the files that go beside a model's new weights and config."""
    return [name for name in allowed(names, path_of) if not _is_written_anew(name)]


def allowed(names: Collection[str], path_of: PathOf) -> list[str]:
    """Returns the files of a model, a pipeline or a component that may be copied, apart from its own weights."""
    names = {name for name in names if "/." not in f"/{name}"}
    found = {name for name in names if matches(name, _READ_BY_LOADERS) or is_licence(name) or name == "README.md"}
    found |= {name for name in names if _is_of_second_tokenizer(name) or name in _CUSTOM_GENERATE}
    for module in _module_folders(path_of(_MODULES)) if _MODULES in found else ():
        found |= allowed_inside(module, names, path_of) | names & {f"{module}/{each}" for each in lookup.NAMES}
    return sorted(found | code_among(names, found, path_of))


def allowed_inside(folder: str, names: Collection[str], path_of: PathOf) -> set[str]:
    inside = [name.removeprefix(f"{folder}/") for name in names if name.startswith(f"{folder}/")]
    return {f"{folder}/{name}" for name in allowed(inside, lambda name: path_of(f"{folder}/{name}"))}


def code_among(names: Collection[str], present: Collection[str], path_of: PathOf) -> set[str]:
    """Returns the code that the configs among the `present` files name, with what that imports."""
    configs = [files.read_json(path_of(name)) for name in _CONFIGS if name in present]
    roots = [name for config in configs for name in custom_code.named_in(config)]
    return custom_code.with_imports([*roots, *(name for name in _CUSTOM_GENERATE if name in present)], names, path_of)


def left_behind(names: Iterable[str], copied: Collection[str]) -> dict[str, str]:
    """Returns why each other file is not copied. A folder of which nothing is copied is named as a whole."""
    left, entered = {}, {posixpath.dirname(name) for name in copied}
    for name in (name for name in names if name not in copied):
        parts = name.split("/")
        depth = next(count for count in range(1, len(parts) + 1) if "/".join(parts[:count]) not in entered)
        entry, own = "/".join(parts[:depth]), parts[depth - 1]
        reason = next((why for why, patterns in _EXPLANATIONS.items() if matches(own, patterns)), None)
        if reason or (entry != name and folders.WEIGHTS.fullmatch(parts[-1])):
            left[entry] = reason or ANOTHER_MODEL
        left.setdefault(entry, UNKNOWN)
    return left


def _is_written_anew(name: str) -> bool:
    top = name.partition("/")[0]
    return matches(top, _WRITTEN_ANEW) or folders.WEIGHTS.fullmatch(top) is not None


def _is_of_second_tokenizer(name: str) -> bool:
    """Returns whether it is in a folder such as `qformer_tokenizer`, where a processor saves a further tokenizer."""
    folder, _, inside = name.partition("/")
    return folder.endswith("_tokenizer") and is_tokenizer(inside)


def _module_folders(path: Path) -> list[str]:
    try:
        return [str(each["path"]) for each in json.loads(path.read_bytes()) if each["path"]]
    except (ValueError, TypeError, KeyError) as error:
        raise Error(f"{path} is no list of a SentenceTransformer's modules ({error!r}). Copy it again.") from error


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
    """Returns whether a glob matches the name. Its `*` does not reach into a subfolder."""
    return any(fnmatch.fnmatchcase(name, each) and name.count("/") == each.count("/") for each in patterns)
