"""Running a model, sharded or not, on the user's batches, and finding the largest values that pass through it."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge import batches
from fp8bridge._torch import fsdp
from fp8bridge.errors import Error
from fp8bridge.parallel import agreement, attention_masks, dtensors, meshes

_END = object()


def check(option: str, given: Any) -> None:
    is_batch = isinstance(given, (Tensor, Mapping, str))
    if given is not None and (is_batch or not (callable(given) or hasattr(given, "__iter__"))):
        raise Error(f"{option} takes batches, not one {type(given).__name__}. Put it in a list.")


def feed(model: nn.Module, option: str, given: Any, mesh: Any) -> None:
    """`given` is batches, or a function that runs the model. Ranks may have different numbers of batches."""
    lockstep = _Lockstep(option, None if dtensors.mesh_of(model) is None else mesh)
    with contextlib.ExitStack() as stack:
        stack.enter_context(attention_masks.watching(model))
        for unit in filter(fsdp.is_wrapped, model.modules()):
            stack.enter_context(unit.register_forward_pre_hook(lockstep.before_gather, prepend=True))
        if callable(given):
            lockstep.run(lambda: given(model))
            return
        device, source = device_of(model), _each_of(option, given)
        for batch in source if lockstep.mesh is None else _in_lockstep(option, source, mesh):
            lockstep.run(functools.partial(batches.run, model, batch, device))


def _each_of(option: str, given: Any) -> Iterator[Any]:
    with _as_refusal(option):
        yield from given


@contextlib.contextmanager
def _as_refusal(option: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        remedy = "Pass batches that model(batch) takes, or a function that runs the model."
        raise Error(f"{option} raised {error!r}. {remedy}") from error


class _Lockstep:
    """The ranks of a sharded model meet before each of FSDP's gathers, and after each run.

    A rank whose forward has raised goes straight to the last meeting, which for the others is the next one.
    """

    def __init__(self, option: str, mesh: Any) -> None:
        self.option, self.mesh, self.has_refused = option, mesh, False

    def before_gather(self, *unused: object) -> None:
        self._meet(lambda: "gather")

    def run(self, step: Callable[[], object]) -> None:
        def fail(error: Error) -> str:
            raise error

        try:
            with _as_refusal(self.option):
                step()
        except Error as error:
            if self.has_refused:
                raise
            self._meet(functools.partial(fail, error))
        self._meet(lambda: "end")

    def _meet(self, place: Callable[[], str]) -> None:
        self.has_refused = True
        agreement.MeshChannel(self.mesh).agree(place, self._check_places)
        self.has_refused = False

    def _check_places(self, places: dict[int, str]) -> None:
        if len(set(places.values())) > 1:
            raise Error(
                f"{self.option} runs more of the model on some ranks. Run the same parts, equally often, on each."
            )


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
        local = attention_masks.cleared(dtensors.local_part(values))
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
