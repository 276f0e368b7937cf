"""`fuse_qkv_projections` copies FP8 projections into a new float layer.

With the patch the fused layer is FP8. Where the parts cannot be joined, it calls each of them.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import nn

from fp8bridge import adapters
from fp8bridge.parallel import dtensors, forwards
from fp8bridge.patches import ledger
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.planning import conversion, dithering, targets
from fp8bridge.tensor.wrappers import WRAPPERS, is_fp8

_PARTS = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}


def _edits() -> list[Edit]:
    """Wraps every `fuse_projections`, also that of a subclass which has not been imported yet."""
    from diffusers.models import attention

    def watch(cls: Any) -> None:
        if "fuse_projections" in vars(cls):
            cls.fuse_projections = _keeping_fp8(cls.fuse_projections)

    mixins: list[Any] = [attention.AttentionModuleMixin] if hasattr(attention, "AttentionModuleMixin") else []
    classes = (attention.Attention, *mixins, *(each for mixin in mixins for each in mixin.__subclasses__()))
    edits = [
        Edit(each, "fuse_projections", _keeping_fp8(each.fuse_projections))
        for each in classes
        if "fuse_projections" in vars(each)
    ]
    return edits + [Edit(mixin, "__init_subclass__", classmethod(watch)) for mixin in mixins]


class Concatenated(nn.Module):
    """Stands for a fused projection, and calls its parts. Pickled models name it."""

    def __init__(self, attention: nn.Module, names: tuple[str, ...]) -> None:
        super().__init__()
        self.parts = (attention, names)  # in a tuple, which makes none of them a child

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        attention, names = self.parts
        return torch.cat([getattr(attention, name)(x) for name in names], -1)


def _keeping_fp8(upstream: Any) -> Any:
    @functools.wraps(upstream)
    def fuse(attention: Any, *args: Any, **kwargs: Any) -> Any:
        parts = {
            name: each for name, each in attention.named_children() if any(name in names for names in _PARTS.values())
        }
        found = {each.name: each for each in targets.find(attention) if each.name.partition(".")[0] in parts}
        if not (any(map(targets.scheme_of, found.values())) and ledger.is_on(PATCH)):
            return upstream(attention, *args, **kwargs)
        before, can_join = {name: getattr(attention, name, None) for name in _PARTS}, _can_join(parts, found)
        with contextlib.ExitStack() as stack:
            for name in () if can_join else parts:
                stack.callback(setattr, attention, name, parts[name])
                setattr(attention, name, nn.Linear(1, 1, device="meta"))
            out = upstream(attention, *args, **kwargs)
        for name in (name for name in _PARTS if getattr(attention, name, None) is not before[name]):
            if can_join:
                _join(attention, name, [found[part] for part in _PARTS[name]])
            else:
                setattr(attention, name, Concatenated(attention, _PARTS[name]))
        return out

    return fuse


def _can_join(parts: dict[str, nn.Module], found: dict[str, targets.Target]) -> bool:
    """Returns whether the projections can be one layer: they have no adapters, hooks, shards or own roundings."""
    schemes, weights = [targets.scheme_of(each) for each in found.values()], [each.weight for each in found.values()]
    if found.keys() != parts.keys() or schemes[0] is None or any(each != schemes[0] for each in schemes):
        return False
    if any(each.is_meta or dtensors.is_sharded(each) for each in weights) or any(
        map(forwards.is_replaced, parts.values())
    ):
        return False
    roundings = {WRAPPERS[type(each)].recipe(each)[1:] for each in weights if is_fp8(each)}
    return len(roundings) <= 1 and adapters.load(schemes[0].backend).converts_single_layers


@torch.no_grad()
def _join(attention: nn.Module, name: str, parts: list[targets.Target]) -> None:
    fused = next(each for each in targets.find(attention) if each.name == name)
    scheme: Any = targets.scheme_of(parts[0])
    if scheme.mode == "train":
        conversion.convert(attention, {fused: scheme}, conversion.need_in(attention), set())
        dithering.decide(attention, [fused])
    else:  # with the same codes and scales
        fused.module.weight = nn.Parameter(torch.cat([each.weight.detach() for each in parts]), requires_grad=False)
        targets.mark(fused, scheme, conversion.need_in(attention))


PATCH = Patch(
    name="diffusers-fusion",
    module="diffusers.models.attention",
    errors=[
        "No error: after fuse_qkv_projections, the projections of an FP8 model are float",
        "\"check_uniform_bounds\" not implemented for 'Float8_e4m3fn'",
    ],
    edits=_edits,
)
