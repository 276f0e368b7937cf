"""The way into a layer for training: the module object stays, and its class is swapped."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fp8bridge.functional import training
from fp8bridge.kernels.scaling import Cast
from fp8bridge.layers import calls, interception
from fp8bridge.layers.kinds.transposed import is_conv1d
from fp8bridge.parallel import dtensors, forwards, sharded
from fp8bridge.tensor.recipes import TrainingRecipe
from fp8bridge.tensor.splits import Split


class Fp8Layer(nn.Module):
    """What a converted layer's class derives from. A backend's subclass may multiply in its own way."""

    weight: Tensor
    bias: Tensor | None
    fp8_recipe: TrainingRecipe
    fp8_origin: tuple[type[nn.Module], type["Fp8Layer"]]
    linear_base: type[nn.Linear] = nn.Linear
    replaces_forwards_in: tuple[str, ...] = ()  # the packages whose own layers' forward this one stands for
    last_bases: tuple[type, ...] = ()  # of a layer that has a forward of its own, after the original class
    gathered_cast: Cast | None = None  # the form in which FSDP may gather the weight
    fp8_dither: Cast | None = None  # by which the forward dithers the weight, if that lies on a grid

    def fp8_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if dtensors.is_sharded(weight):
            return sharded.linear(self.local_linear, x, weight, bias)
        return self.local_linear(x, weight, bias, None)

    def local_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, split: Split | None) -> Tensor:
        keep = sharded.keeps_cast_weight(self, weight)
        return training.linear(x, weight, bias, self.fp8_recipe, keep, split, self.fp8_dither)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # The class is made at run time, so pickle cannot find it by name.
        return _new_layer, self.fp8_origin, self.__getstate__()  # type: ignore[no-untyped-call]


def own_forwards(cls: type, plain: type = nn.Linear, replaced: tuple[str, ...] = ()) -> list[Callable[..., Any]]:
    """The `forward` methods that subclasses put before that of the `plain` linear layer."""
    forwards = [(base, vars(base)["forward"]) for base in cls.__mro__ if "forward" in vars(base) and base is not plain]
    libraries = ("torch.nn.modules.", "transformers.pytorch_utils", __name__, *replaced)
    return [forward for base, forward in forwards if not base.__module__.startswith(libraries)]


def convert(module: nn.Module, layer: type, recipe: TrainingRecipe) -> None:
    if forwards.is_opaque(module):  # transformers 5 does that for tensor parallelism, around the old class's forward
        forwards.wrap(module, _rerouted)
    elif not forwards.is_replaced(module):
        vars(module).pop("forward", None)  # Accelerate leaves the old bound method behind when it removes a hook
    cls = swap_class(module, lambda inner: _converted_class(inner, layer))
    vars(module)["fp8_recipe"] = recipe
    if recipe.can_gather_fp8 and issubclass(cls, (_Direct, _Transposed)):  # another forward may change the weight first
        cast: Any = recipe.output.b
        vars(module)["gathered_cast"] = cast._replace(block=cast.block[::-1]) if is_conv1d(cls) else cast


def irreversible_reason(module: nn.Module) -> str | None:
    if not isinstance(module, Fp8Layer):
        return None
    arounds, innermost = forwards.unwrapped(module)
    is_foreign = innermost is not None and _rerouted not in arounds and not forwards.hook_slots(module)
    return "another library has wrapped its forward since" if is_foreign else None


def revert(module: Any) -> None:
    arounds, innermost = forwards.unwrapped(module)
    original = module.fp8_origin[0]
    swap_class(module, lambda _: original)
    for name in ("forward", "fp8_recipe", "gathered_cast", "fp8_dither"):
        vars(module).pop(name, None)
    if innermost is not None:
        vars(module)["forward"] = innermost
    for around in (each for each in reversed(arounds) if each is not _rerouted):
        forwards.wrap(module, around)


def wrap_class(module: nn.Module, layer: type) -> None:
    """Puts a layer that has a forward of its own before the module's class."""
    swap_class(module, lambda inner: _converted_class(inner, layer))


def original_class(module: nn.Module) -> type:
    """Returns the class that a module had before FSDP or we swapped it."""
    cls = type(module)
    return module.fp8_origin[0] if isinstance(module, Fp8Layer) else cls.__bases__[1] if _is_of_fsdp(cls) else cls


def _is_of_fsdp(cls: type) -> bool:
    return cls.__bases__[0].__name__ in ("FSDPModule", "ReplicateModule")


def swap_class(module: nn.Module, change: Callable[[type], type]) -> type:
    cls: Any = type(module)
    slots = forwards.hook_slots(module)
    if _is_of_fsdp(cls):
        # FSDP finds the class that it wrapped by its position among the bases.
        inner = change(cls.__bases__[1])
        cls = type(f"FSDP{inner.__name__}", (cls.__bases__[0], inner), {"__deepcopy__": vars(cls)["__deepcopy__"]})
    else:
        cls = change(cls)
    module.__class__ = cls
    for owner, name in slots:
        vars(owner)[name] = cls.forward.__get__(module)
    return type(module)


@functools.cache
def _converted_class(cls: type, layer: Any) -> type[nn.Module]:
    bases: list[type]
    if layer.forward is not nn.Module.forward:
        bases = [layer, cls, *layer.last_bases]
    elif is_conv1d(cls):
        bases = [_Intercepting if own_forwards(cls) else _Transposed, layer, cls]
    elif own_forwards(cls, layer.linear_base, layer.replaces_forwards_in):
        bases = [_Intercepting, layer, cls, _PlainLinear, layer.linear_base]
    else:
        bases = [_Direct, layer, *([] if issubclass(layer.linear_base, cls) else [cls]), layer.linear_base]
    return type(f"Fp8{cls.__name__}", tuple(bases), {"fp8_origin": (cls, layer), "__module__": __name__})


def _new_layer(cls: type, layer: type) -> nn.Module:
    return object.__new__(_converted_class(cls, layer))


class _Direct(Fp8Layer):
    def forward(self, input: Tensor) -> Tensor:
        calls.note(self)
        return self.fp8_linear(input, self.weight, self.bias)


class _Transposed(Fp8Layer):
    def forward(self, x: Tensor) -> Tensor:
        calls.note(self)
        return self.fp8_linear(x, self.weight.t(), self.bias)


class _PlainLinear(nn.Linear):
    """Ends a subclass's `super().forward` in `F.linear`, whichever linear the backend derives from."""

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input, self.weight, self.bias)


class _Intercepting(Fp8Layer):
    """Keeps a subclass's own forward, and catches the multiplication in it."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return interception.run(self, self.local_linear, super().forward, args, kwargs)


def _rerouted(layer: Fp8Layer, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return interception.run(layer, layer.local_linear, forward, args, kwargs)
