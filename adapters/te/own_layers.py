"""Transformer Engine's own modules, opened so that `prepare` can shard and store their weights.

A fused module keeps its class as a base, and its own kernels wherever those can run. An operation of `te.ops` becomes
an `nn.Linear`, because the fuser around it would read its weight without ever calling it.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge import records
from fp8bridge._torch.modules import own_buffers, own_parameters, replace_tables
from fp8bridge.adapters.te import engine, package, plain_forwards, recipes, tensors
from fp8bridge.adapters.te.layer import GROUPS, TeLayer, checked_fallback_reason, drop_extra_state, runner
from fp8bridge.errors import Error
from fp8bridge.kernels.scaling import round_up
from fp8bridge.layers import calls, classes
from fp8bridge.parallel import dtensors
from fp8bridge.tensor import dither
from fp8bridge.tensor.wrappers import is_fp8


def open_module(module: Any) -> None:
    """Opens a module if it has weights to multiply by. It replaces attributes, and changes none of their values."""
    cls, te = classes.original_class(module), package.module()
    if issubclass(cls, te.ops.Sequential):
        vars(module)["_module_groups"] = None  # it has sorted its operations into those that it fuses, and others
    elif issubclass(cls, (te.ops.BasicLinear, te.ops.Linear)):
        _open_operation(module, issubclass(cls, te.ops.BasicLinear))
    elif issubclass(cls, getattr(te.ops, "GroupedLinear", ())):
        raise Error("te.ops.GroupedLinear runs only inside its fuser, which hides its weights. Use te.GroupedLinear.")
    fused = [layer for name, layer in _FUSED.items() if issubclass(cls, getattr(te, name))]
    if fused and not isinstance(module, FusedLayer):
        _open_fused(module, fused[0])


def _open_fused(module: Any, layer: type["FusedLayer"]) -> None:
    _check_is_whole(module, module.tp_size)
    name = type(module).__name__
    if getattr(module, "single_grouped_weight", False) or getattr(module, "single_grouped_bias", False):
        raise Error(f"A {name} holds all its experts in one parameter. Build it with a parameter for each.")
    if getattr(module, "activation", "gelu") not in plain_forwards.ACTIVATIONS:
        raise Error(f"A {name} has the activation {module.activation!r}, which fp8bridge does not know. Use another.")
    records.update(module, linear_weights=tuple(layer.weights_of(module)))
    is_plain = records.of(module).linear_weights == ("weight",)
    classes.wrap_class(module, _SINGLE[layer] if is_plain else layer)
    if is_plain and not (module.use_bias or module.return_bias):
        vars(module)["bias"] = None  # in place of an empty tensor, which torch's styles would try to split
    vars(module)["primary_weights_in_fp8"] = False


def _check_is_whole(module: nn.Module, ranks: int) -> None:
    if ranks > 1:
        raise Error(
            f"A {type(module).__name__} holds one rank's shard as a plain tensor, which checkpoints and gradient "
            "clipping take for the whole. Build it without tensor parallelism, and pass mesh= and tp_plan= to prepare."
        )


def _open_operation(module: Any, is_basic: bool) -> None:
    if is_basic:
        _check_is_whole(module, module.tensor_parallel_size)
    elif len(module.basic_ops) > 1 + (module.bias is not None):
        _check_is_whole(module, 2)
    # A `Linear` holds its operations' parameters a second time, though not in its state dict.
    parameters = {"weight": module.weight, "bias": None} if is_basic else {}
    replace_tables(module, parameters, own_buffers(module))
    classes.swap_class(module, lambda _: BasicLinear if is_basic else Linear)


class BasicLinear(nn.Linear):
    """Stands for `te.ops.BasicLinear`, with its keys. Pickled models name it, and the next."""

    def get_extra_state(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state: Any) -> None:
        drop_extra_state(state)


class Linear(nn.Module):
    """Stands for `te.ops.Linear`, which is a `BasicLinear` and maybe a `Bias`."""

    basic_ops: Any

    @property
    def weight(self) -> Any:
        return self.basic_ops[0].weight

    @property
    def bias(self) -> Any:
        return self.basic_ops[1].bias if len(self.basic_ops) > 1 else None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias"):  # as FSDP sets them, if it has come first
            setattr(self.basic_ops[name == "bias"], name, value)
        else:
            super().__setattr__(name, value)

    def forward(self, x: Tensor) -> Any:
        out = self.basic_ops[0](x)
        return out if self.bias is None else out + self.bias.to(out.dtype)


class FusedLayer(TeLayer):
    """Comes before a fused module's own class."""

    te_scheme: Any = None  # unless it trains in FP8
    plain_forward: Callable[..., Any]
    gemms = 1

    @staticmethod
    def weights_of(module: Any) -> Sequence[str]:
        names: Sequence[str] = module.weight_names
        return names

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, inp: Tensor, *args: Any, **kwargs: Any) -> Any:
        scheme, weights = self.te_scheme, {name: getattr(self, name) for name in records.of(self).linear_weights}
        if records.of(self).is_watched:
            return self.plain_forward(self._plain_product, inp, *args, **kwargs)
        if scheme is not None:
            calls.note(self)
        if any(is_fp8(each) or dtensors.is_sharded(each) for each in weights.values()):
            if scheme is not None and scheme.recipe not in recipes.PORTABLE:
                raise Error(f"{scheme} cannot be split by tensor parallelism in a fused module. Use 'tensorwise'.")
            return self.plain_forward(self._product, inp, *args, **kwargs)
        if scheme is None:  # it is skipped, whatever autocast is open
            with package.autocast(False, None, None):
                return super().forward(inp, *args, **kwargs)
        if checked_fallback_reason(scheme, inp.device) or not inp.numel():
            return self.plain_forward(self._product, inp, *args, **kwargs)
        with self._lending(weights):
            return runner(self).call(
                self, lambda: self._padded(inp, *args, **kwargs), recipes.theirs(scheme), GROUPS.get(self), self.gemms
            )

    def _product(self, x: Tensor, names: Sequence[str], bias: Tensor | None) -> Tensor:
        if self.te_scheme is None:
            return self._plain_product(x, names, bias)
        weights = [getattr(self, name) for name in names]  # Transformer Engine gives joined weights one scale
        return self.fp8_linear(x, torch.cat(weights) if len(weights) > 1 else weights[0], bias)

    def _plain_product(self, x: Tensor, names: Sequence[str], bias: Tensor | None) -> Tensor:
        weights = [getattr(self, name) for name in names]
        if len(weights) == 1:
            return nn.functional.linear(x, weights[0], bias)
        out = torch.cat([nn.functional.linear(x, each) for each in weights], -1)
        return out if bias is None else out + bias.to(out.dtype)

    @contextlib.contextmanager
    def _lending(self, weights: dict[str, Tensor]) -> Iterator[None]:
        """Shows its kernels a dithered weight as floats, and one that FSDP has gathered in FP8 as their own tensor."""
        own, cast = own_parameters(self), self.fp8_dither
        lent: Any = {
            name: dither.straight_through(each, cast, None) if cast else tensors.as_theirs(each)
            for name, each in weights.items()
        }
        before = {name: own[name] for name in lent}
        own.update(lent)
        try:
            yield
        finally:
            own.update(before)

    def _padded(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Repeats the last token as often as tensor cores need. After a norm, zeros could change a scale."""
        count = x.shape[:-1].numel()
        if (missing := -count % package.alignment()) == 0 or not package.state().is_fp8_enabled():
            return super().forward(x, *args, **kwargs)
        tokens = x.reshape(count, -1)
        out = super().forward(torch.cat([tokens, tokens[-1:].expand(missing, -1)]), *args, **kwargs)
        parts = list(out) if isinstance(out, tuple) else [out]
        for index in (0, -1) if getattr(self, "return_layernorm_output", False) else (0,):
            parts[index] = parts[index][:count].view(*x.shape[:-1], -1)
        return tuple(parts) if isinstance(out, tuple) else parts[0]

    def enlist(self) -> None:
        engine.enlist(self, self.gemms)

    def history(self) -> dict[str, Tensor]:
        return {}  # it is in the module's own extra state


class FusedLinear(FusedLayer):
    plain_forward = plain_forwards.linear


class FusedLayerNormLinear(FusedLayer):
    plain_forward = plain_forwards.layer_norm_linear


class FusedLayerNormMlp(FusedLayer):
    plain_forward = plain_forwards.layer_norm_mlp
    gemms = 2

    @staticmethod
    def weights_of(module: Any) -> Sequence[str]:
        return "fc1_weight", "fc2_weight"


class FusedGroupedLinear(FusedLayer):
    plain_forward = plain_forwards.grouped_linear

    @property
    def gemms(self) -> int:  # type: ignore[override]
        return len(records.of(self).linear_weights)

    @staticmethod
    def weights_of(module: Any) -> Sequence[str]:
        return [f"weight{index}" for index in range(module.num_gemms)]

    def _padded(self, x: Tensor, m_splits: Any, *args: Any, **kwargs: Any) -> Any:
        """Pads each expert's tokens with zeros."""
        forward, counts = super(FusedLayer, self).forward, [int(count) for count in m_splits]
        padded = [round_up(count, package.alignment()) for count in counts]
        if padded == counts or not package.state().is_fp8_enabled():
            return forward(x, m_splits, *args, **kwargs)
        starts = itertools.accumulate(padded, initial=0)
        places = torch.cat([torch.arange(start, start + count) for start, count in zip(starts, counts, strict=False)])
        places, tokens = places.to(x.device), x.flatten(0, -2)
        sizes = m_splits.new_tensor(padded) if isinstance(m_splits, Tensor) else padded
        out = forward(tokens.new_zeros(sum(padded), x.shape[-1]).index_copy(0, places, tokens), sizes, *args, **kwargs)
        product, *biases = out if isinstance(out, tuple) else (out,)
        product = product[places].view(*x.shape[:-1], -1)
        return (product, *biases) if biases else product


class SingleLinear(FusedLinear):
    """Has one weight, and so passes for an `nn.Linear`, which torch's parallel styles ask for."""

    last_bases = (nn.Linear,)


class SingleLayerNormLinear(FusedLayerNormLinear):
    last_bases = (nn.Linear,)


_FUSED: dict[str, type[FusedLayer]] = {
    "Linear": FusedLinear,
    "LayerNormLinear": FusedLayerNormLinear,
    "LayerNormMLP": FusedLayerNormMlp,
    "GroupedLinear": FusedGroupedLinear,
}
_SINGLE: dict[type, type] = {FusedLinear: SingleLinear, FusedLayerNormLinear: SingleLayerNormLinear}
