"""Putting a model back, after a backend's own tool has failed halfway through it."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn


@contextlib.contextmanager
def on_failure(model: nn.Module) -> Iterator[None]:
    """Restores classes and attributes, not the values in tensors. The random state is put back in any case."""
    before = [(module, type(module), _attributes(module)) for module in model.modules()]
    # Tables are refilled in place, because the handles of hooks refer to them.
    tables = [(each, dict(each)) for *_, attributes in before for each in attributes.values() if isinstance(each, dict)]
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            yield
    except BaseException:
        for table, items in tables:
            table.clear()
            table.update(items)
        for module, cls, attributes in before:
            object.__setattr__(module, "__class__", cls)
            vars(module).clear()
            vars(module).update(attributes)
        raise


def _attributes(module: nn.Module) -> dict[str, Any]:
    own_record = "_dm_attribute_manager"  # ModelOpt's, of a module that it has converted before
    copied = (name for name, value in vars(module).items() if name == own_record or isinstance(value, list))
    return vars(module) | {name: (copy.deepcopy if name == own_record else list)(vars(module)[name]) for name in copied}
