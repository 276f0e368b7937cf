"""A linear layer that multiplies through Transformer Engine, or where its kernels cannot run on ours."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge import records
from fp8bridge.adapters.protocol import CARRIED, Scheme
from fp8bridge.adapters.te import package, recipes, tensors
from fp8bridge.adapters.te.engine import LinearRunner
from fp8bridge.errors import Error, warn
from fp8bridge.functional.activations import as_tokens, shaped_like
from fp8bridge.layers import classes
from fp8bridge.tensor import dither
from fp8bridge.tensor.splits import Split

# Not attributes: neither can be copied or pickled with its layer.
RUNNERS: "weakref.WeakKeyDictionary[nn.Module, LinearRunner]" = weakref.WeakKeyDictionary()
GROUPS: "weakref.WeakKeyDictionary[nn.Module, Any]" = weakref.WeakKeyDictionary()


class TeLayer(classes.Fp8Layer):
    te_scheme: Scheme

    def local_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, split: Split | None) -> Tensor:
        if checked_fallback_reason(self.te_scheme, x.device) or x.shape[-1] != weight.shape[1]:
            return super().local_linear(x, weight, bias, None)  # it too scales each shard by itself
        out = shaped_like(dither.around(self._multiply, as_tokens(x), weight, self.fp8_dither, None), x)
        return out if bias is None else out + bias.to(out.dtype)

    def enlist(self) -> None:
        """Enters the layer among those whose amaxes are reduced, which must be the same on all ranks."""
        runner(self).enlist()

    def history(self) -> dict[str, Tensor]:
        """Returns the tensors of delayed scaling that are not in the state dict, to be read or written."""
        if self.te_scheme.recipe != "delayed":
            return {}
        return runner(self).history(self.te_scheme.config, GROUPS.get(self))

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle takes the history along."""
        history = self.history() if self in RUNNERS else records.of(self).te_history or {}
        record = records.with_changes(self, te_history={key: each.clone() for key, each in history.items()})
        return super().__getstate__() | record  # type: ignore[no-untyped-call,no-any-return]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars and (history := self.history()) and f"{prefix}weight" in destination:
            setattr(destination[f"{prefix}weight"], CARRIED, torch.cat([each.flatten() for each in history.values()]))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        carried = getattr(state_dict.get(f"{prefix}weight"), CARRIED, None)
        if carried is not None and not carried.is_meta and (history := list(self.history().values())):
            if len(carried) == sum(sizes := [each.numel() for each in history]):
                for each, saved in zip(history, carried.split(sizes), strict=True):
                    each.copy_(saved.view_as(each))
            else:
                warn("The saved amax history has another amax_history_len. Delayed scaling starts a new one.")
        if type(self).set_extra_state is nn.Module.set_extra_state:
            drop_extra_state(state_dict.pop(f"{prefix}_extra_state", None))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _multiply(self, tokens: Tensor, weight: Tensor) -> Tensor:
        weight = tensors.as_theirs(weight)
        return runner(self).multiply(tokens, weight, recipes.theirs(self.te_scheme), GROUPS.get(self))


def drop_extra_state(pickled: Any) -> None:
    """Takes that of one of Transformer Engine's own layers, which is empty without delayed scaling."""
    if pickled is not None and len(pickled):
        warn("Transformer Engine's pickled amax history is not loaded. Delayed scaling starts a new one.")


def runner(layer: TeLayer) -> LinearRunner:
    if layer not in RUNNERS:
        with torch.inference_mode(False):
            RUNNERS[layer] = LinearRunner()
            for key, values in (records.of(layer).te_history or {}).items():
                layer.history()[key].copy_(values)
        records.update(layer, te_history=None)
    return RUNNERS[layer]


def checked_fallback_reason(scheme: Scheme, device: torch.device) -> str | None:
    reason = package.fallback_reason(device.type, scheme.recipe)
    if reason and scheme.recipe not in recipes.PORTABLE:
        raise Error(
            f"{reason}, and {type(scheme.config).__name__} runs on no others. "
            "Move the model to a GPU with FP8, or use recipe='tensorwise', 'blockwise' or 'mxfp8'."
        )
    return reason
