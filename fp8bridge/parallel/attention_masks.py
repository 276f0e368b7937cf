"""Keeping the positions whose `attention_mask` is 0 out of what is measured on a transformers model."""

import contextlib
import inspect
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from fp8bridge.parallel import dtensors


class _Masks(NamedTuple):
    """What one model, or one of its towers, was called with."""

    own: Any
    encoder_states: Any
    of_encoder: Any


class _Running(threading.local):
    masks: tuple[_Masks, ...] = ()  # the innermost is last


_running = _Running()


@contextlib.contextmanager
def watching(model: nn.Module) -> Iterator[None]:
    """Meanwhile `cleared` knows the masks. Routing mixes tokens up, so experts get zeros for the padding."""
    with contextlib.ExitStack() as hooks:
        hooks.callback(setattr, _running, "masks", _running.masks)
        for module in model.modules():
            if hasattr(module, "main_input_name"):
                hooks.enter_context(module.register_forward_pre_hook(_enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(_leave))
            elif any("expert" in name for name, _ in module.named_children()):
                hooks.enter_context(module.register_forward_pre_hook(_clear_input))
        yield


def cleared(values: Tensor) -> Tensor:
    """Returns the values with zeros for the padding, if they have an entry for each token of the running model."""
    if not _running.masks or values.is_nested or dtensors.is_sharded(values):
        return values
    own, encoder_states, of_encoder = _running.masks[-1]
    mask = of_encoder if values is encoder_states else own
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        return values
    if values.dim() > 2 and values.shape[:2] == mask.shape:
        return values.masked_fill(mask.to(values.device).view(*mask.shape, *[1] * (values.dim() - 2)) == 0, 0)
    if values.dim() == 2 and len(values) == mask.numel():
        return values.masked_fill(mask.to(values.device).reshape(-1, 1) == 0, 0)
    return values


def _enter(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    names = inspect.signature(module.forward).parameters
    given = dict(zip(names, args, strict=False)) | kwargs
    # Outside its two towers, an encoder-decoder has only the head, which reads the decoder's tokens.
    own = given.get("decoder_attention_mask" if "decoder_attention_mask" in names else "attention_mask")
    _running.masks += (_Masks(own, given.get("encoder_hidden_states"), given.get("encoder_attention_mask")),)


def _leave(*unused: object) -> None:
    _running.masks = _running.masks[:-1]


def _clear_input(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (cleared(args[0]), *args[1:]) if args and isinstance(args[0], Tensor) else args
