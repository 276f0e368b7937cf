"""A stored weight catches `F.linear` by itself, but not from inside a DTensor. There its layer has to."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fp8bridge.layers import interception
from fp8bridge.parallel import dtensors, forwards, fsdp
from fp8bridge.scaled import stored
from fp8bridge.scaled.splits import Split
from fp8bridge.scaled.wrappers import is_fp8

_REROUTED = "_fp8bridge_rerouted"


def reroute(module: nn.Module) -> None:
    if isinstance(module, nn.Linear) and _REROUTED not in vars(module):
        vars(module)[_REROUTED] = True
        forwards.wrap(module, _forward)


def _forward(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return interception.run(module, _multiply, forward, args, kwargs, insist=False)


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None, split: Split | None) -> Tensor:
    return stored.linear(x, weight, bias, split=split if split and split.dim == 1 else None)


def _on_new_parameter(module: nn.Module, name: str, parameter: Tensor) -> None:
    is_stored_shard = name == "weight" and dtensors.is_sharded(parameter) and is_fp8(dtensors.local_part(parameter))
    if is_stored_shard and not fsdp.is_managed(module):
        reroute(module)


# The only notice that anyone gives when a script shards a layer by hand. Until then the layer pays nothing.
nn.modules.module.register_module_parameter_registration_hook(_on_new_parameter)
