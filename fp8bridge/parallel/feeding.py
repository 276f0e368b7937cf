"""Running a model, sharded or not, on the user's batches, and finding the largest values that pass through it."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge import batches
from fp8bridge.errors import Error
from fp8bridge.parallel import agreement, dtensors, meshes

_END = object()


def check(option: str, given: Any) -> None:
    is_batch = isinstance(given, (Tensor, Mapping, str))
    if given is not None and (is_batch or not (callable(given) or hasattr(given, "__iter__"))):
        raise Error(f"{option} takes batches, not one {type(given).__name__}. Put it in a list.")


def feed(model: nn.Module, option: str, given: Any, mesh: Any) -> None:
    """`given` is batches, or a function that runs the model. Ranks may have different numbers of batches."""
    try:
        if callable(given):
            given(model)
            return
        device = device_of(model)
        for batch in given if dtensors.mesh_of(model) is None else _in_lockstep(option, iter(given), mesh):
            batches.run(model, batch, device)
    except Error:
        raise
    except Exception as error:
        remedy = "Pass batches that model(batch) takes, or a function that runs the model."
        raise Error(f"{option} raised {error!r}. {remedy}") from error


def device_of(model: nn.Module) -> torch.device:
    """For its inputs. The hooks of an offloaded model move them on from the CPU."""
    if (mesh := dtensors.mesh_of(model)) is not None:
        return meshes.device_of(mesh)
    return next((each.device for each in model.parameters() if not each.is_meta), torch.device("cpu"))


def _in_lockstep(option: str, source: Iterator[Any], mesh: Any) -> Iterator[Any]:
    """A sharded forward needs every rank. One that has run out repeats its last batch, which changes no maximum."""
    last = _END
    while True:
        batch = agreement.together(mesh, lambda: next(source, _END))
        last = last if batch is _END else batch
        states = agreement.gather_objects(mesh, (batch is _END, last is _END)).values()
        if any(has_none for _, has_none in states):
            raise Error(f"{option} is empty. Pass at least one batch to every rank.")
        if all(is_done for is_done, _ in states):
            return
        yield last


class Amaxes:
    """The largest magnitude under each key. It raises nothing inside a forward, where other ranks would wait."""

    def __init__(self) -> None:
        self.own: dict[str, Tensor] = {}

    def note(self, key: str, values: Tensor) -> None:
        local = dtensors.local_part(values)
        for part in (each for each in (local.unbind() if local.is_nested else [local]) if each.numel()):
            amax = part.detach().abs().amax().float().nan_to_num(math.inf, math.inf)
            self.own[key] = torch.maximum(amax, self.own.get(key, amax))

    def shared(self, option: str, mesh: Any) -> dict[str, float]:
        """Over all ranks, by key, because one may never have used an expert that another has."""
        everyones = agreement.gather_objects(mesh, {key: float(each) for key, each in self.own.items()}).values()
        if not all(everyones):
            raise Error(
                f"{option} is empty: it ran no layer that needs a scale. Pass at least one batch to every rank."
            )
        keys = dict.fromkeys(key for theirs in everyones for key in theirs)
        found = {key: max(theirs.get(key, 0.0) for theirs in everyones) for key in keys}
        if spoiled := [key for key, amax in found.items() if amax == math.inf]:
            raise Error(f"{option} gives NaN or inf at {spoiled[0]}. Take the batches that cause it out.")
        return found
