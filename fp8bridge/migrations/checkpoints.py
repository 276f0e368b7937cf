"""Manifests of format 1, in the terms of format 2."""

from typing import Any


def upgraded(content: dict[str, Any]) -> dict[str, Any]:
    """Its tensors keep their lists of `pieces`, and `extra` may have a value for each rank."""
    if content["format"] != 1:
        return content
    optimizer, tensors = content["optimizer"], {name: dict(entry) for name, entry in content["tensors"].items()}
    for parameter, moments in (optimizer or {}).get("state", {}).items():
        for name in _strings_in(moments) & tensors.keys():
            tensors[name]["like"] = parameter
    files = {name: {"size": size, "checksum": None} for name, size in content["files"].items()}
    return content | {"tensors": tensors, "files": files, "optimizers": {"0": optimizer} if optimizer else {}}


def recipe_names(content: dict[str, Any], layer: dict[str, Any]) -> set[str]:
    """What a layer's recipe may be called today. When format 1 was written, MXFP8 had no name."""
    is_mxfp8 = (layer["backend"], layer["recipe"]) in (("te", "MXFP8BlockScaling"), ("modelopt", "custom"))
    return {layer["recipe"], "mxfp8"} if is_mxfp8 and content["format"] == 1 else {layer["recipe"]}


def _strings_in(tree: Any) -> set[str]:
    if isinstance(tree, (dict, list)):
        return {each for value in (tree.values() if isinstance(tree, dict) else tree) for each in _strings_in(value)}
    return {tree} if isinstance(tree, str) else set()
