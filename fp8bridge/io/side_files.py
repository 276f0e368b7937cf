"""The tokenizer, chat template and processor of the folder that a model came from."""

from importlib.util import find_spec
from pathlib import Path

from torch import nn

from fp8bridge import records

_PATTERNS = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model*", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "spiece.model", "sentencepiece*.model", "spm.model", "*.spm"),
    *("tekken.json", "*.tiktoken", "tiktoken.model", "normalizer.json", "*processor_config.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)


def in_folder(folder: Path) -> dict[str, Path]:
    found = (path for pattern in _PATTERNS for path in folder.glob(pattern) if not path.name.startswith("."))
    return {path.relative_to(folder).as_posix(): path for path in found if path.is_file()}


def of(model: nn.Module) -> dict[str, Path]:
    """For a model from the Hub, those that are in the cache."""
    name = str(records.of(model).folder or getattr(getattr(model, "config", None), "_name_or_path", None) or "")
    if name and not Path(name).is_dir() and find_spec("huggingface_hub"):
        from huggingface_hub import try_to_load_from_cache

        try:
            cached = try_to_load_from_cache(name, "config.json")
        except ValueError:  # a folder that is gone, and no name on the Hub
            cached = None
        name = str(Path(cached).parent) if isinstance(cached, str) else ""
    return in_folder(Path(name)) if name else {}
