"""The experts in transformers' registry, for which fp8bridge registers an implementation of its own.

The user's choice of one is on the config that all layers share. So a converted module gets a view of that config which
names ours, and the other modules keep theirs.
"""

import contextlib
import copy
import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from fp8bridge.functional import grouped
from fp8bridge.kernels.routes import Routes
from fp8bridge.parallel.sharded import keeps_cast_weight
from fp8bridge.tensor import stacks
from fp8bridge.tensor.wrappers import as_floats

_NAME = "fp8bridge"
_MODULE = "transformers.integrations.moe"


def is_registered(module: Any) -> bool:
    return "is_transposed" in vars(module) and "config" in vars(module) and hasattr(type(module), "_apply_gate")


def projections(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def unsupported_reason(module: Any) -> str | None:
    interface = inspect.getclosurevars(type(module).forward).nonlocals.get("experts_interface")
    if interface is not importlib.import_module(_MODULE).ALL_EXPERTS_FUNCTIONS:
        return f"{type(module).__name__}.forward does not go through transformers' experts implementations"
    return None


def enter(module: Any, recipe: Any, rounding: dict[str, str]) -> None:
    """`recipe` is for training, and None if the weights are stored."""
    leave(module)
    module.config = ConfigView(module.config, recipe, rounding)


def leave(module: Any) -> None:
    if isinstance(module.config, ConfigView):
        module.config = module.config.shared


@contextlib.contextmanager
def observing(module: Any, observe: Callable[[str, Tensor], None]) -> Iterator[None]:
    """`observe` gets the name of each stack and its inputs, whichever implementation multiplies them."""
    before = module.config
    is_ours = isinstance(before, ConfigView)
    module.config = copy.copy(before) if is_ours else ConfigView(before, None, {})
    module.config.fp8_observer = observe
    try:
        yield
    finally:
        module.config = before


def _observe(module: Any, hidden_states: Tensor, top_k_index: Tensor) -> None:
    first, last = projections(module)
    stack = getattr(module, first)
    for expert in (each for each in top_k_index.unique().tolist() if each < len(stack)):
        x, weight = hidden_states[(top_k_index == expert).any(-1)], as_floats(stack[expert])
        module.config.fp8_observer(first, x)
        x = x @ (weight if module.is_transposed else weight.t()).to(x.dtype)
        x = x + getattr(module, f"{first}_bias")[expert] if module.has_bias else x
        module.config.fp8_observer(last, _activated(module, x))


def _activated(module: Any, x: Tensor) -> Tensor:
    out: Tensor = module._apply_gate(x) if getattr(module, "has_gate", True) else module.act_fn(x)
    return out


class ConfigView:
    """Pickled models name this class."""

    _experts_implementation = _NAME
    fp8_observer: Any = None

    def __init__(self, shared: Any, fp8_recipe: Any, fp8_rounding: dict[str, str]) -> None:
        self.shared, self.fp8_recipe, self.fp8_rounding = shared, fp8_recipe, fp8_rounding
        self.functions = importlib.import_module(_MODULE).ALL_EXPERTS_FUNCTIONS
        self.functions.register(_NAME, _forward)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # copy and pickle look for their methods on the instance
            raise AttributeError(name)
        return getattr(self.shared, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return ConfigView, (self.shared, self.fp8_recipe, self.fp8_rounding)


def _chosen_by_user(module: Any) -> Callable[..., Tensor]:
    forwards = (vars(base).get("forward") for base in type(module).__mro__)
    eager = next(each.__wrapped__ for each in forwards if hasattr(each, "__wrapped__"))  # type: ignore[union-attr]
    chosen: Callable[..., Tensor] = module.config.functions.get_interface(
        module.config.shared._experts_implementation, eager
    )
    return chosen


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Under expert parallelism, an index past the last expert marks a route to another rank."""
    config, (first, last) = module.config, projections(module)
    if config.fp8_observer is not None:
        _observe(module, hidden_states, top_k_index)
    recipe, weights = config.fp8_recipe, {name: getattr(module, name) for name in (first, last)}
    stored = {name: stacks.of(weight) for name, weight in weights.items()}
    if recipe is None and not all(stored.values()):  # as when PEFT has added its adapter
        return _chosen_by_user(module)(module, hidden_states, top_k_index, top_k_weights)
    count = weights[first].shape[0]
    routes = Routes.of(top_k_index, count)
    experts = routes.experts
    if getattr(module, "_is_expert_parallel", True):  # older versions do not say
        experts, top_k_weights = experts.clamp(max=count - 1), top_k_weights.masked_fill(top_k_index >= count, 0)

    def project(x: Tensor, name: str, gather: Routes | None) -> Tensor:
        weight = weights[name]
        if gather is not None and (recipe is None or name in config.fp8_rounding):
            x, gather = x.index_select(0, gather.tokens), None
        if name in config.fp8_rounding:
            x = getattr(module, config.fp8_rounding[name])(x)
        if recipe is None:
            out = grouped.stored(x, weight, routes.ends, module.is_transposed, stored[name])
        else:
            how = gather, keeps_cast_weight(module, weight), getattr(module, "fp8_dither", None)
            out = grouped.training(recipe, x, weight if module.is_transposed else weight.mT, routes.ends, *how)
        return out + getattr(module, f"{name}_bias")[experts].to(out.dtype) if module.has_bias else out

    x = project(hidden_states, first, routes)
    x = project(_activated(module, x), last, None)
    if getattr(module, "has_post_expert_norm", False):
        x = module._apply_post_expert_norm(x, experts)
    return grouped.combine(x, routes.places, top_k_weights, hidden_states.dtype)
