"""The modules around the converted layers: those in which layers share a cast, and those that pack activations.

A block is an innermost module that holds two or more converted layers. Attention and norms go by the names that the
whole ecosystem gives their classes.
"""

import re
from collections.abc import Collection, Iterator

from torch import nn

from fp8bridge._torch import autograd
from fp8bridge.errors import Error, warn
from fp8bridge.layers import kinds, packed_activations, shared_casts

_ATTENTION = re.compile(r"(Attention|Attn|Mixer|DeltaNet)\d*$")  # and what stands in for it
_NORM = re.compile(r"(Layer|RMS)_?Norm", re.IGNORECASE)


def share_casts(model: nn.Module, layers: Collection[nn.Module]) -> None:
    for block in _blocks(model, layers):
        if not isinstance(block, nn.Sequential):  # in which each layer has another input
            shared_casts.enter(block)


def check_packing(model: nn.Module, layers: Collection[nn.Module]) -> None:
    if not autograd.shows_saved_tensor_hooks():
        raise Error("fp8_activations=True needs torch 2.8 or later. Upgrade torch, or leave it out.")
    if not _packing(model, layers):
        warn("fp8_activations=True has no effect: the model has no feed-forward block, experts or norm.")


def pack_activations(model: nn.Module, layers: Collection[nn.Module]) -> None:
    for module in _packing(model, layers):
        packed_activations.enter(module, packs=True)
        for attention in _outermost_attention(module):
            packed_activations.enter(attention, packs=False)


def forget(model: nn.Module) -> None:
    for module in model.modules():
        shared_casts.leave(module)
        packed_activations.leave(module)


def _blocks(model: nn.Module, layers: Collection[nn.Module]) -> list[nn.Module]:
    found = []

    def unclaimed(module: nn.Module) -> int:
        count = (module in layers) + sum(map(unclaimed, module.children()))
        if count < 2 or isinstance(module, (nn.ModuleList, nn.ModuleDict)):  # these are never called
            return count
        found.append(module)
        return 0

    unclaimed(model)
    return found


def _packing(model: nn.Module, layers: Collection[nn.Module]) -> list[nn.Module]:
    """A block around other feed-forward blocks has only stray layers, such as a head, and may compute the loss."""
    in_attention = {inner for each in _outermost_attention(model) for inner in each.modules()}
    experts = {
        each
        for each in model.modules()
        if any(isinstance(kind, kinds.Experts) for kind in kinds.claimed(each).values())
    }
    blocks = {*_blocks(model, layers), *experts} - in_attention
    innermost = {each for each in blocks if sum(inner in blocks for inner in each.modules()) == 1}
    norms = {each for each in model.modules() if _NORM.search(type(each).__name__)} - in_attention
    return [each for each in model.modules() if each in innermost or each in norms]


def _outermost_attention(module: nn.Module) -> Iterator[nn.Module]:
    if _ATTENTION.search(type(module).__name__):
        yield module
    else:
        for child in module.children():
            yield from _outermost_attention(child)
