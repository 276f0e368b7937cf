"""Reading a config's values, which people and other programs have edited."""

import re
from collections.abc import Mapping
from typing import Any


class OddValueError(Exception):
    """A config's value has the wrong form. The caller that knows the file's name makes an `Error` of it."""

    def __init__(self, key: str, value: object, wanted: str) -> None:
        super().__init__(f"{key} is {value!r:.80}, not {wanted}")


def table(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """Returns the table of options under a key, or an empty one if the key is not set."""
    if not isinstance(value := config.get(key) or {}, Mapping):
        raise OddValueError(key, value, "a table of options")
    return value


def tables(config: Mapping[str, Any], key: str) -> list[Mapping[str, Any]]:
    """Returns the tables that are listed under a key, in a list or in another table."""
    value = config.get(key) or []
    entries = list(value.values()) if isinstance(value, Mapping) else value
    if not isinstance(entries, list) or not all(isinstance(each, Mapping) for each in entries):
        raise OddValueError(key, value, "a set of tables")
    return entries


def text(config: Mapping[str, Any], key: str) -> str | None:
    value = getattr(config.get(key), "value", config.get(key))  # transformers makes enums of them
    if not isinstance(value, str | None):
        raise OddValueError(key, value, "a name")
    return value


def patterns(config: Mapping[str, Any], key: str) -> list[str]:
    """Returns the list under a key, which holds names, and regular expressions after "re:"."""
    value = config.get(key) or []
    if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
        raise OddValueError(key, value, "a list of names")
    for each in (each for each in value if each.startswith("re:")):
        try:
            re.compile(each.removeprefix("re:"))
        except re.error as error:
            raise OddValueError(key, each, "a regular expression") from error
    return value


def number(config: Mapping[str, Any], key: str) -> float | None:
    if (value := config.get(key)) is None:
        return None
    if not re.fullmatch(r"-?\d{1,12}(\.\d*)?", str(value)):
        raise OddValueError(key, value, "a number")
    return float(value)


def block(config: Mapping[str, Any], key: str) -> tuple[int, int] | None:
    """Returns the two sizes under a key. They may be written as 128.0 or "128", or together as "128x128"."""
    if not (value := config.get(key)):
        return None
    written = "x".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)
    if not (match := re.fullmatch(r"([1-9]\d{0,8})(?:\.0*)?x([1-9]\d{0,8})(?:\.0*)?", written)):
        raise OddValueError(key, value, "two sizes, such as [128, 128]")
    return int(match[1]), int(match[2])
