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
from fp8bridge.errors import Error
from fp8bridge.kernels import portable
from fp8bridge.kernels.scaling import Block, with_float_scales
from fp8bridge.layers import classes
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.planning import bytecode, checks, targets
from fp8bridge.planning.targets import Target
from fp8bridge.tensor.recipes import StorageRecipe
from fp8bridge.tensor.wrappers import WRAPPERS, is_fp8, unpack


@contextlib.contextmanager
def plain_weights(model: nn.Module) -> Iterator[None]:
    """Weights that torchao has made by itself are left to torchao's own way into a graph."""
    stored = [each for each in targets.find(model) if targets.was_stored(each) and is_fp8(each.weight)]
    for target in stored:
        if reason := _unportable_reason(target):
            raise Error(
                f"{target.name or 'The model'} rounds its inputs to FP8, and a graph cannot, because {reason}. "
                "Prepare the model with recipe='weight_only' to export it."
            )
    with contextlib.ExitStack() as undo:
        undo.callback(checks.refresh, model)
        for target in stored:
            undo.enter_context(_as_buffers(target))
        yield


def _unportable_reason(target: Target) -> str | None:
    """A hook rounds a layer's argument, which only a plain forward multiplies as it is."""
    if target.is_stack:
        scheme = targets.scheme_of(target)
        return "it is a stack of experts" if scheme and scheme.recipe != "weight_only" else None
    if WRAPPERS[type(target.weight)].recipe(target.weight).activation is None:
        return None
    if classes.own_forwards(type(target.module)):
        return "it has a forward of its own"
    for path, parent in zip(target.paths, target.parents, strict=True):
        if parent is not None and bytecode.reads_weight(parent, path.rpartition(".")[2]):
            return "its parent uses its weight directly"
    return None


@contextlib.contextmanager
def _as_buffers(target: Target) -> Iterator[None]:
    module, name, weight, cls = target.module, target.parameter, target.weight, type(target.module)
    (codes, scale, block), recipe = with_float_scales(unpack(weight)), WRAPPERS[type(weight)].recipe(weight)
    buffers = {f"{name}_fp8_codes": codes.detach(), f"{name}_fp8_scale": scale.detach()}
    decoded = property(_decoder(name, block, (codes.shape[0], codes.shape[1]), tuple(weight.shape), weight.dtype))
    hook = None
    if recipe.activation is not None and target.kind is not None and target.is_linear:
        rounding = functools.partial(_round_input, recipe, weight.shape[target.kind.matrix_dim(1)])
        hook = module.register_forward_pre_hook(rounding, with_kwargs=True)
    own_parameters(module)[name] = None
    own_buffers(module).update(buffers)
    module.__class__ = type(cls.__name__, (cls,), {name: decoded, "__module__": cls.__module__})
    try:
        yield
    finally:
        module.__class__ = cls
        own_parameters(module)[name] = weight
        for key in buffers:
            del own_buffers(module)[key]
        if hook is not None:
            hook.remove()


def _decoder(
    name: str, block: Block, matrix: tuple[int, int], shape: tuple[int, ...], dtype: torch.dtype
) -> Callable[[nn.Module], Tensor]:
    def decode(module: nn.Module) -> Tensor:
        codes, scale = getattr(module, f"{name}_fp8_codes"), getattr(module, f"{name}_fp8_scale")
        return portable.dequantize(codes, scale, block, matrix).reshape(shape).to(dtype)

    return decode


def _round_input(recipe: StorageRecipe, width: int, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    def rounded(x: Tensor) -> Tensor:
        assert recipe.activation is not None
        return portable.rounded(recipe.clipped(x), recipe.activation, width, recipe.input_scale)

    if args:
        return (rounded(args[0]), *args[1:]), kwargs
    first = next(iter(kwargs))
    return args, kwargs | {first: rounded(kwargs[first])}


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
