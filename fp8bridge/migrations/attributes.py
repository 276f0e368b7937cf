"""Modules that 0.1 pickled have an attribute for each thing that is now a field of their record."""

from typing import Any

_PREFIXES = ("_fp8bridge", "fp8bridge_runs")
# The others only said that a hook was registered, or a forward wrapped.
_FIELDS = {
    *("need", "experts", "warned", "folder", "stage", "fsdp_options", "tp_mesh", "tp_style", "runs", "rotary_width"),
    *("replicas", "replica_owners", "pruned", "gathered_mask", "te_history", "te_layers", "before_merge"),
}


def take_from(attributes: dict[str, Any]) -> dict[str, Any]:
    """Removes them from a module's attributes, and returns them as fields."""
    fields: dict[str, Any] = {}
    if "fp8bridge" not in "".join(attributes):  # every module is asked, many times, and nearly none is old
        return fields
    for name in [name for name in attributes if name.startswith(_PREFIXES)]:
        value, rest = attributes.pop(name), name.partition("fp8bridge")[2]
        if not rest.startswith("_"):  # nothing, or a dot and a parameter's name
            fields.setdefault("decisions", {})[rest] = value
        elif rest[1:] in _FIELDS:
            fields[rest[1:]] = value
    return fields
