"""Exports of 0.1, which have no record of the files that were written."""

import re
from collections.abc import Mapping
from typing import Any


def own_shards(index: Mapping[str, Any]) -> set[str] | None:
    """They have a mark in their index, and shards that are named by one token. None if this is no such index."""
    if "fp8bridge" not in index.get("metadata", {}):
        return None
    return {
        name for name in index["weight_map"].values() if re.fullmatch(r"model-\d{5}-[0-9a-f]{8}\.safetensors", name)
    }
