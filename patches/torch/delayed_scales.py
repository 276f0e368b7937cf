"""`torch.distributed.checkpoint` loses the scales of delayed scaling, or refuses to load them into a new `te.Linear`.

A prepared layer adds no key to its `state_dict`: its history is an attribute of the weight there, and gets a key only
in the checkpoint. A `te.Linear` has an `_extra_state` whose size is known only once it has run.
"""

import copy
import importlib
from typing import Any

import torch
from torch import Tensor

from fp8bridge.adapters.protocol import CARRIED
from fp8bridge.patches.ledger import Edit, Patch

_PACKAGE = "torch.distributed.checkpoint"
_SUFFIX = ":amax_history"


def _with_keys(state: Any) -> Any:
    """Copies only the dicts and lists that it changes."""
    if not isinstance(state, (dict, list)):
        return state
    pairs = list(state.items() if isinstance(state, dict) else enumerate(state))
    changes = {key: new for key, value in pairs if (new := _with_keys(value)) is not value}
    if isinstance(state, dict):
        changes |= {f"{key}{_SUFFIX}": _carried(value) for key, value in pairs if _carried(value) is not None}
    state = copy.copy(state) if changes else state
    for key, value in changes.items():
        state[key] = value
    return state


def _carried(value: object) -> Tensor | None:
    return getattr(value, CARRIED, None) if isinstance(value, Tensor) else None


def _edits() -> list[Edit]:
    saver, planners, states = (
        importlib.import_module(f"{_PACKAGE}.{name}") for name in ("state_dict_saver", "default_planner", "state_dict")
    )
    planner = planners.DefaultLoadPlanner
    collect, set_up, move = saver._stateful_to_state_dict, planner.set_up_planner, states._maybe_full_or_cpu_state_dict

    def set_up_planner(self: Any, *args: Any, **kwargs: Any) -> None:
        set_up(self, *args, **kwargs)
        saved = getattr(self.metadata, "state_dict_metadata", {})
        for key, value in list(self.state_dict.items()):
            if _carried(value) is not None and f"{key}{_SUFFIX}" in saved:
                self.state_dict = self.state_dict | {f"{key}{_SUFFIX}": _carried(value)}
            is_pickle = str(key).endswith("_extra_state") and type(value) is Tensor and value.dtype == torch.uint8
            if is_pickle and (size := getattr(saved.get(key), "size", value.shape)) != value.shape:
                value.data = value.new_empty(size)

    def moved(state: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        out = move(state, *args, **kwargs)
        for key, value in out.items():
            if (history := _carried(state.get(key))) is not None:
                setattr(value, CARRIED, history.to(value.device))
        return out

    return [
        Edit(saver, "_stateful_to_state_dict", lambda state: _with_keys(collect(state))),
        Edit(planner, "set_up_planner", set_up_planner),
        Edit(states, "_maybe_full_or_cpu_state_dict", moved),
    ]


PATCH = Patch(
    name="torch-dcp-delayed-scales",
    module=_PACKAGE,
    errors=[
        "Size mismatch between saved torch.Size([…]) and current: torch.Size([0]) for …_extra_state",
        "No error: a run with delayed scaling resumes with a new history, and its first gradients are wrong",
    ],
    edits=_edits,
)
