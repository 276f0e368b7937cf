"""`torch.load` cannot place a tensor subclass by a function, and does not find its device in a dict of names."""

from typing import Any

import torch

from fp8bridge.patches.ledger import Edit, Patch


def _has_defect() -> bool:
    settings: Any = torch.serialization._serialization_tls
    outer, settings.map_location = settings.map_location, lambda storage, location: storage
    try:
        torch._utils._get_restore_location(torch.device("cpu"))
    except RuntimeError:
        return True
    finally:
        settings.map_location = outer
    return False


def _edits() -> list[Edit]:
    upstream: Any = torch._utils._get_restore_location

    def locate(device: Any) -> Any:
        wanted: Any = torch.serialization._serialization_tls.map_location
        if callable(wanted):
            storage = wanted(torch.UntypedStorage(0), str(device))
            return device if storage is None else storage.device
        return wanted.get(str(device), upstream(device)) if isinstance(wanted, dict) else upstream(device)

    return [Edit(torch._utils, "_get_restore_location", locate)]


PATCH = Patch(
    name="torch-map-location",
    module="torch",
    errors=["Callable map_location not supported with _rebuild_wrapper_subclass"],
    has_defect=_has_defect,
    edits=_edits,
)
