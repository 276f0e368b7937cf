"""Which weights are dithered in training: those that lie on a grid, where the nearest code would hide their updates.

It is decided when a weight gets its values, and then stays, however far training moves them.
"""

import functools
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fp8bridge import adapters, records
from fp8bridge._torch import fsdp
from fp8bridge._torch.modules import own_parameters
from fp8bridge.adapters import gather_weight
from fp8bridge.kernels.scaling import Cast
from fp8bridge.parallel import dtensors, zero
from fp8bridge.parallel.dtensors import Peers
from fp8bridge.planning import targets
from fp8bridge.planning.state import plain
from fp8bridge.planning.targets import Target
from fp8bridge.tensor import grids
from fp8bridge.tensor.dither import ForwardCast

_Samples = dict[str, Tensor | None]  # a few values of each layer's weight, by its name, or None where it had none
# As they were at `prepare`, until the model's first step; and as they were before a load, until its end.
_prepared: "weakref.WeakKeyDictionary[nn.Module, _Samples]" = weakref.WeakKeyDictionary()
_loading: "weakref.WeakKeyDictionary[nn.Module, _Samples]" = weakref.WeakKeyDictionary()


def begin(model: nn.Module, converted: Collection[nn.Module]) -> None:
    """Decides for layers that have just been converted, and sees to it that later values get their decision too."""
    decide(model, [each for each in _layers(model) if each.module in converted])
    if _before_load not in records.of(model).load_hooks:
        records.hook_loading(model, _before_load)
        model.register_load_state_dict_post_hook(_after_load)


def note_values(model: nn.Module) -> None:
    """Has the first step of an optimizer look again at any weight that has been filled in place since."""
    _prepared[model] = _samples(_layers(model))
    _watch_optimizers()


def forward_cast(module: nn.Module, parameter: str, held: targets.FsdpRecords) -> ForwardCast | None:
    """Returns how a weight is rounded in training. It is None if the weight does not train in FP8 by a known cast."""
    if not (casts := _casts(module, parameter)):
        return None
    dither, description = getattr(module, "fp8_dither", None), adapters.describe(module, parameter)
    amax = description.amaxes.get("weight") if description.scales != "delayed" else None
    dtype = getattr(held.get((module, parameter)), "param_dtype", None)
    return ForwardCast(dither or casts[0], dither is not None, dtype, amax, False, description.expert_amaxes)


def restore(model: nn.Module, saved: Mapping[tuple[nn.Module, str], ForwardCast]) -> None:
    """Takes over the decisions of a checkpoint."""
    held = fsdp.records(model)
    for (module, parameter), each in saved.items():
        own = [cast for cast in _casts(module, parameter) if cast[:3] == each.cast[:3]]
        if own:
            _set(module, own[0] if each.dithers else None, held)


def _casts(module: nn.Module, parameter: str) -> list[Cast]:
    scheme = adapters.existing_scheme(module, parameter)
    return adapters.load(scheme.backend).weight_casts(module, scheme) if scheme and scheme.mode == "train" else []


def decide(model: nn.Module, layers: Iterable[Target], before: Mapping[str, Tensor | None] = {}) -> None:
    """Judges weights by their values. One that is dithered stays so if it is an update of its sample in `before`.

    It is a collective for sharded weights.
    """
    held = fsdp.records(model)
    for target in layers:
        with zero.gathered(target.weight):
            if (now := _sample(target.weight)) is not None and (casts := _casts(*target.place)):
                verdict = [not _is_update(before.get(plain(target.name)), now), _choice(target, casts)]
                is_other, choice = map(int, _largest(verdict, getattr(target.weight, "device_mesh", None)))
                if is_other or getattr(target.module, "fp8_dither", None) is None:
                    _set(target.module, casts[choice - 1] if choice else None, held)


def _layers(model: nn.Module) -> list[Target]:
    """Returns a target for each module that could train in FP8. Its stacks go by the first."""
    first: dict[nn.Module, Target] = {}
    for each in (each for each in targets.find(model) if each.takes_recipe):
        if own_parameters(each.module).get(each.parameter) is not None:  # else it is computed, or FSDP1 has taken it
            first.setdefault(each.module, each)
    return list(first.values())


def _samples(layers: Iterable[Target]) -> _Samples:
    return {plain(each.name): _sample(each.weight) for each in layers}


def _sample(weight: Tensor) -> Tensor | None:
    """Returns None for a weight without values, or of which FSDP1 or ZeRO-3 has left only a flat part."""
    local = gather_weight.unwrapped(dtensors.local_part(weight))
    has_values = type(local) in (Tensor, nn.Parameter) and not local.is_meta and local.dim() > 1
    return grids.sample(local) if has_values else None


def _is_update(before: Tensor | None, now: Tensor) -> bool:
    return before is not None and before.shape == now.shape and bool((now - before).norm() <= before.norm() / 2)


def _choice(target: Target, casts: list[Cast]) -> int:
    """Returns the number of the cast to dither by, counted from 1, or 0 for the nearest codes."""
    kind: Any = target.kind
    local = gather_weight.unwrapped(dtensors.local_part(target.weight)).detach()
    if target.is_stack:  # a rank holds whole experts
        return _choice_for(local[0].t() if kind.is_transposed else local[0], casts) if len(local) else 0
    own = _choice_for(kind.as_matrix(local), casts) if local.numel() else 0
    # A shard has other scales than the whole, but shows whether that is worth gathering.
    weight: Any = target.weight
    if not dtensors.is_sharded(weight) or not _largest([own], weight.device_mesh)[0]:
        return own
    return _choice_for(kind.as_matrix(dtensors.whole(dtensors.with_local(weight, local))), casts)


def _choice_for(matrix: Tensor, casts: list[Cast]) -> int:
    found = [grids.positions(matrix, cast) for cast in casts]
    closest = max(range(len(casts)), key=lambda index: found[index].closeness)
    return closest + 1 if found[closest].closeness > max(0.5, 1.1 * found[0].closeness) else int(found[0].is_uneven)


def _largest(values: list[Any], mesh: Any) -> list[Any]:
    shared = torch.tensor(values, dtype=torch.float32, device="cpu")
    for dim in range(0 if mesh is None else mesh.ndim):
        shared = Peers(mesh, dim).maximum(shared)
    return shared.tolist()


def _set(module: nn.Module, cast: Cast | None, held: targets.FsdpRecords) -> None:
    scheme = adapters.existing_scheme(module)
    if scheme is not None and cast != getattr(module, "fp8_dither", None):
        adapters.load(scheme.backend).set_dither(module, cast)
        for name in own_parameters(module):  # FSDP would gather the nearest codes, by us or by torchao
            if (record := held.get((module, name))) is not None:
                fsdp.gather_from_shard(record)
        gather_weight.unwrap(module, held)


def _before_load(model: nn.Module, state: dict[str, Any], prefix: str, *unused: object) -> None:
    """Pickled models name it, and the next."""
    given = {plain(key.removeprefix(prefix)) for key in state if key.startswith(prefix)}
    _loading[model] = _samples(each for each in _layers(model) if plain(each.keys[0]) in given)


@torch.no_grad()
def _after_load(model: nn.Module, keys: object) -> None:
    if before := _loading.pop(model, None):
        loaded = [each for each in _layers(model) if plain(each.name) in before]
        decide(model, loaded, before)
        if model in _prepared:
            _prepared[model] |= _samples(loaded)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


@torch.no_grad()
def _before_step(optimizer: torch.optim.Optimizer, *unused: object) -> None:
    """Finds the weights that were filled in place, as by `dcp.load`, before their first update."""
    if torch.compiler.is_compiling() or not _prepared:
        return
    stepped = {id(each) for group in optimizer.param_groups for each in group["params"]}
    for model in [each for each in _prepared if not stepped.isdisjoint(map(id, each.parameters()))]:
        before, layers = _prepared.pop(model), _layers(model)
        pairs = ((before.get(name), now) for name, now in _samples(layers).items() if now is not None)
        is_filled = any(not _is_update(old, now) for old, now in pairs)
        if _largest([is_filled], dtensors.mesh_of(model))[0]:
            decide(model, layers, before)
