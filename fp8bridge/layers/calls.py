"""Seeing which training layers really multiply in FP8. One does so only when it is called."""

from torch import nn
from torch.compiler import is_compiling

from fp8bridge import records
from fp8bridge._torch.dispatch import constant_when_compiled
from fp8bridge._torch.modules import forward_pre_hooks, remove_forward_hook
from fp8bridge.errors import warn

_has_compiled = False


def expect(layer: nn.Module, by_hook: bool) -> None:
    """Marks a layer as not yet called. One whose forward is not ours gets a hook, until its first call."""
    records.update(layer, uncalled=True)
    if by_hook and _on_first_call not in forward_pre_hooks(layer).values():
        layer.register_forward_pre_hook(_on_first_call)


def forget(layer: nn.Module) -> None:
    if records.of(layer).uncalled:
        records.update(layer, uncalled=False)
        remove_forward_hook(layer, _on_first_call)


def note(layer: nn.Module, in_fp8: bool = True) -> None:
    if is_compiling():
        _note_compiling()
    elif in_fp8:
        forget(layer)
    elif records.of(layer).uncalled and not records.of(layer).warned:
        records.update(layer, warned=True)
        warn(
            f"A {type(layer).__name__} runs in float: its forward ran no F.linear, matmul or addmm with its weight. "
            "fp8bridge.report() now lists it under `skipped`."
        )


def _on_first_call(layer: nn.Module, args: object) -> None:
    """Pickled models name this hook."""
    note(layer)


@constant_when_compiled
def _note_compiling() -> None:
    global _has_compiled
    _has_compiled = True


def are_all_seen() -> bool:
    """Returns False once a layer has been compiled. A graph notes no call, and may serve any layer like its own."""
    return not _has_compiled
