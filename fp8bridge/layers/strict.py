"""The layers of a model with `fallback=False`, in which a kernel that fails its self-test is an error."""

from torch import nn

from fp8bridge._torch.modules import remove_forward_hook
from fp8bridge.kernels import proofs


def enter(layer: nn.Module) -> None:
    leave(layer)
    layer.register_forward_pre_hook(_before)
    layer.register_forward_hook(_after, always_call=True)


def leave(layer: nn.Module) -> None:
    remove_forward_hook(layer, _before)
    remove_forward_hook(layer, _after)


def _before(layer: nn.Module, args: object) -> None:
    """Pickled models name this hook, and the next."""
    proofs.refuse_fallback(True)


def _after(layer: nn.Module, args: object, output: object) -> None:
    proofs.refuse_fallback(False)
