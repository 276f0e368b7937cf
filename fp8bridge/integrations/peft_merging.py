"""PEFT merges an adapter in the weight's own dtype, and unmerges it by subtracting. Both lose values of an FP8 weight.

Here PEFT's own code works on a whole fp32 copy, which is then rounded once. The base is kept in host memory until the
adapter is unmerged or unloaded.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from fp8bridge import records
from fp8bridge._torch import fsdp
from fp8bridge._torch.modules import own_parameters
from fp8bridge.checkpoint import fingerprints
from fp8bridge.layers import offloading, storing
from fp8bridge.parallel import agreement, dtensors
from fp8bridge.parallel.fsdp import late_parameters
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor.wrappers import is_fp8
from fp8bridge.ties import Place

# The initialisations that take the adapter out of the base.
_SUBTRACTING = ("pissa_init", "olora_init", "corda_init", "astra_init", "lora_ga_init")


@dataclasses.dataclass(eq=False)
class Unmerged:
    """A weight as it was before any merge. The layers that are tied to it share this. Pickled models name the class."""

    weight: Tensor
    merged: list[float] | None = None  # the fingerprint of what the merges have made of it
    layers: int = 0
    parameter: Tensor | None = None  # kept, so that no other can get the id that this is filed under

    def fits(self, weight: Tensor) -> bool:
        """False if the weight has been loaded or written to since. Its old base is then not the one to go back to."""
        return self.merged is None or fingerprints.are_same(_fingerprint(weight), self.merged)


_by_weight: "weakref.WeakValueDictionary[int, Unmerged]" = weakref.WeakValueDictionary()


def _fingerprint(weight: Tensor) -> list[float]:
    return fingerprints.of_shard(dtensors.whole(weight))


def _places(layer: Any) -> list[Place]:
    """The base's weights and the adapter's, or none if PEFT can merge this layer by itself."""
    base, only = layer.get_base_layer(), getattr(layer, "parameter_name", None)
    names = [name for name, each in own_parameters(base).items() if each is not None and only in (None, name)]
    weights = [own_parameters(base)[name] for name in names]
    is_late = any(map(late_parameters.of, layer.modules()))
    if not any(is_fp8(dtensors.local_part(each)) or (is_late and dtensors.is_sharded(each)) for each in weights):
        return []
    inner = set(base.modules())
    tables = ((module, own_parameters(module)) for module in layer.modules() if module not in inner)
    own = [(module, n) for module, table in tables for n, p in table.items() if p is not None and p.is_floating_point()]
    return [(base, name) for name in names] + own


def _run_in_fp32(layer: Any, places: list[Place], step: Callable[[], Any]) -> dict[Place, Tensor]:
    if any(own_parameters(module)[name].is_meta for module, name in places):
        step()  # there are no values to lose
        return {}
    merged, mesh = list(layer.merged_adapters), dtensors.mesh_of(layer)
    try:
        with storing.in_fp32(places) as changed:
            agreement.together(mesh, step)
    except BaseException:
        layer.merged_adapters[:] = merged  # no weight has changed
        raise
    return changed


def _merge(layer: Any, step: Callable[[], Any]) -> None:
    base, known = layer.get_base_layer(), _known(layer) if layer.merged else {}
    has_base = not layer.merged or records.of(layer).before_merge is not None  # else it was stored after a merge
    changed = _run_in_fp32(layer, _places(layer), step)
    for (module, name), values in changed.items():
        weight = own_parameters(module)[name]
        if module is base and has_base and name not in known and _is_stored(base):
            tied = _by_weight.get(id(weight))
            known[name] = tied if tied and tied.layers and tied.fits(weight) else Unmerged(_on_host(weight))
            known[name].layers += 1
            known[name].parameter = weight
            _by_weight[id(weight)] = known[name]
        _write(weight, values, known.get(name) if module is base else None)
    if has_base:
        records.update(layer, before_merge=known)


def _unmerge(layer: Any, step: Callable[[], Any]) -> None:
    base = layer.get_base_layer()
    changed, known = _run_in_fp32(layer, _places(layer), step), _known(layer)
    records.update(layer, before_merge=None)
    for name, before in known.items():
        before.layers -= 1
        if before.layers < 1 and before.fits(weight := own_parameters(base)[name]):
            storing.write(weight, dtensors.whole(before.weight))
            changed.pop((base, name), None)
    for (module, name), values in changed.items():
        _write(own_parameters(module)[name], values, known.get(name) if module is base else None)


def _initialize(layer: Any, step: Callable[[], Any]) -> None:
    base = layer.get_base_layer()
    for (_, name), values in _run_in_fp32(layer, [(base, "weight")], step).items():
        storing.write(own_parameters(base)[name], values)


def _write(weight: Tensor, values: Tensor, before: Unmerged | None) -> None:
    is_followed = before is not None and before.fits(weight)
    storing.write(weight, values)
    if before is not None and is_followed:
        before.merged = _fingerprint(weight)


def _known(layer: Any) -> dict[str, Unmerged]:
    known = records.of(layer).before_merge
    return {"weight": Unmerged(known)} if isinstance(known, Tensor) else dict(known or {})  # 0.1 kept the weight alone


def _is_stored(module: Any) -> bool:
    return any(is_fp8(dtensors.local_weight(module, name)) for name in own_parameters(module))


def _on_host(weight: Tensor) -> Tensor:
    return dtensors.with_local(weight, dtensors.local_part(weight).detach().to("cpu", copy=True))


def _through(way: Callable[[Any, Callable[[], Any]], None], upstream: Any) -> Any:
    @functools.wraps(upstream)
    def method(layer: Any, *args: Any, **kwargs: Any) -> Any:
        fsdp.reshard_around(layer)  # a write to a gathered weight would never reach its shards
        step, around = functools.partial(upstream, layer, *args, **kwargs), offloading.with_groups_around(layer)
        if not (_places(layer) or offloading.stores(around)):
            return step()
        with offloading.onloaded(around):  # PEFT would merge into the placeholder of a float layer too
            return way(layer, step) if _places(layer) else step()

    return method


def _subclasses(cls: Any) -> Iterator[type]:
    for each in cls.__subclasses__():
        yield from (each, *_subclasses(each))


def _edits() -> list[Edit]:
    from peft.tuners.tuners_utils import BaseTunerLayer

    ways = {"merge": _merge, "unmerge": _unmerge} | dict.fromkeys(_SUBTRACTING, _initialize)
    return [
        Edit(cls, name, _through(way, vars(cls)[name]))
        for cls in dict.fromkeys(_subclasses(BaseTunerLayer))
        for name, way in ways.items()
        if name in vars(cls)
    ]


PATCH = Patch(
    name="peft-unmerge",
    module="peft",
    errors=[
        "No error: after unfuse_lora or unmerge_adapter, the FP8 base is not what it was",
        "No error: merging an adapter into an FP8 weight loses part of it",
    ],
    edits=_edits,
)
