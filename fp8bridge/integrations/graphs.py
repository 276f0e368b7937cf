"""A graph from `torch.export`, ONNX or `jit.trace` would hold fp8bridge's tensors and ops, and need them to run.

While one is made, each stored weight is two plain buffers, for its codes and scales, and a property over them.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge._torch import exporters
from fp8bridge._torch.modules import own_buffers, own_parameters
from fp8bridge._torch.pytree import tree_tensors
from fp8bridge.errors import Error
from fp8bridge.kernels import portable
from fp8bridge.kernels.scaling import Block, with_float_scales
from fp8bridge.layers import classes
from fp8bridge.parallel import forwards
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.planning import checks, targets
from fp8bridge.planning.targets import Target
from fp8bridge.tensor.recipes import StorageRecipe
from fp8bridge.tensor.wrappers import WRAPPERS, is_fp8, unpack

_PROPERTIES = ("dtype", "device", "shape", "ndim", "requires_grad", "is_cuda")
_DESCRIPTIONS = {Tensor.size, Tensor.dim, *(getattr(Tensor, name).__get__ for name in _PROPERTIES)}


@contextlib.contextmanager
def plain_weights(model: nn.Module) -> Iterator[None]:
    """Weights that torchao has made by itself are left to torchao's own way into a graph."""
    stored = [each for each in targets.find(model) if targets.was_stored(each) and is_fp8(each.weight)]
    for target in stored:
        if reason := _unportable_reason(target):
            raise _refusal(target.name, reason)
    with contextlib.ExitStack() as undo:
        undo.callback(checks.refresh, model)
        for target in stored:
            undo.enter_context(_as_buffers(target))
        yield


def _unportable_reason(target: Target) -> str | None:
    """The graph rounds a layer's argument, which only a plain forward multiplies as it is."""
    if target.is_stack:
        scheme = targets.scheme_of(target)
        return "it is a stack of experts" if scheme and scheme.recipe != "weight_only" else None
    if WRAPPERS[type(target.weight)].recipe(target.weight).activation is None:
        return None
    has_own_forward = classes.own_forwards(type(target.module)) or forwards.is_replaced(target.module)
    return "it has a forward of its own" if has_own_forward else None


def _refusal(name: str, reason: str) -> Error:
    return Error(
        f"{name or 'The model'} rounds its inputs to FP8, and a graph cannot, because {reason}. "
        "Prepare the model with recipe='weight_only' to export it."
    )


class _OnlyDescribed(Tensor):
    """Stands for the weight of a layer that rounds its input. A parent may only ask for its dtype or size."""

    layer_name: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DESCRIPTIONS:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        weight = next(each for each in tree_tensors((args, kwargs)) if isinstance(each, cls))
        raise _refusal(weight.layer_name, "its parent uses its weight directly")


@contextlib.contextmanager
def _as_buffers(target: Target) -> Iterator[None]:
    module, name, weight, cls = target.module, target.parameter, target.weight, type(target.module)
    (codes, scale, block), recipe = with_float_scales(unpack(weight)), WRAPPERS[type(weight)].recipe(weight)
    buffers = {f"{name}_fp8_codes": codes.detach(), f"{name}_fp8_scale": scale.detach()}
    decode = _decoder(name, block, (codes.shape[0], codes.shape[1]), tuple(weight.shape), weight.dtype)
    members: dict[str, Any] = {name: property(decode), "__module__": cls.__module__}
    if recipe.activation is not None and target.kind is not None and target.is_linear:
        empty = torch.empty((), dtype=weight.dtype, device=weight.device)
        described = empty.expand(weight.shape).as_subclass(_OnlyDescribed)
        described.layer_name = target.name
        members[name] = property(lambda module: described)
        members["forward"] = _rounding_forward(recipe, decode, target.kind.is_transposed)
    own_parameters(module)[name] = None
    own_buffers(module).update(buffers)
    module.__class__ = type(cls.__name__, (cls,), members)
    try:
        yield
    finally:
        module.__class__ = cls
        own_parameters(module)[name] = weight
        for key in buffers:
            del own_buffers(module)[key]


def _decoder(
    name: str, block: Block, matrix: tuple[int, int], shape: tuple[int, ...], dtype: torch.dtype
) -> Callable[[nn.Module], Tensor]:
    def decode(module: nn.Module) -> Tensor:
        codes, scale = getattr(module, f"{name}_fp8_codes"), getattr(module, f"{name}_fp8_scale")
        return portable.dequantize(codes, scale, block, matrix).reshape(shape).to(dtype)

    return decode


def _rounding_forward(recipe: StorageRecipe, decode: Callable[[nn.Module], Tensor], is_transposed: bool) -> Any:
    def forward(layer: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
        assert recipe.activation is not None
        (x,), width = (*args, *kwargs.values()), layer.nx if is_transposed else layer.in_features
        rounded = portable.rounded(recipe.clipped(x), recipe.activation, width, recipe.input_scale)
        return nn.functional.linear(rounded, decode(layer).t() if is_transposed else decode(layer), layer.bias)

    return forward


def _around(place: tuple[str, str]) -> list[Edit]:
    owner = importlib.import_module(place[0])
    upstream = getattr(owner, place[1])

    @functools.wraps(upstream)
    def make_graph(model: Any, *args: Any, **kwargs: Any) -> Any:
        root = getattr(model, "__self__", model)  # jit.trace also takes a model's forward
        is_eager = isinstance(root, nn.Module) and not isinstance(root, torch.jit.ScriptModule)
        with plain_weights(root) if is_eager else contextlib.nullcontext():
            return upstream(model, *args, **kwargs)

    return [Edit(owner, place[1], make_graph)]


def _export_edits() -> list[Edit]:
    return _around(exporters.EXPORT)


def _trace_edits() -> list[Edit]:
    return _around(exporters.TRACE)


def _onnx_edits() -> list[Edit]:
    return _around(exporters.TRACED_ONNX)


EXPORT = Patch(
    name="torch-export-stored",
    module=exporters.EXPORT[0],
    errors=["No error: an exported program needs fp8bridge to load"],
    edits=_export_edits,
)
TRACE = Patch(
    name="torch-trace-stored",
    module=exporters.TRACE[0],
    errors=["No error: a traced module needs fp8bridge to load"],
    edits=_trace_edits,
)
TRACED_ONNX = Patch(
    name="torch-onnx-stored",
    module=exporters.TRACED_ONNX[0],
    errors=["No error: ONNX's tracing exporter leaves no weight in FP8"],
    edits=_onnx_edits,
)
