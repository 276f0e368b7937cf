"""`fp8_activations`: within a module's forward, the activations that autograd saves are held as MXFP8.

It works through autograd's hooks for saved tensors, so it needs to know nothing of the module's code.
"""

import contextlib
import enum
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from fp8bridge import kernels
from fp8bridge._torch import autograd, modules
from fp8bridge._torch.dispatch import constant_when_compiled
from fp8bridge._torch.exporters import is_exporting
from fp8bridge._torch.pytree import tree_tensors
from fp8bridge.errors import Error
from fp8bridge.kernels.scaling import FLOAT_DTYPES, MX, MX_WIDTH, Scaled
from fp8bridge.layers import shared_casts

_Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]
# The ops whose backward bears a rounded operand. Others do not: `amax` looks for its result among its input, `clamp`
# compares with its limits, a loss subtracts near values, and `sigmoid` needs the last bits of a result close to one.
_SMOOTH = re.compile(
    r"(Mul|Erf|Gelu|Silu|Mish|Glu|FusedRmsNorm|Mm|Addmm|GroupedMm|_Linear|_Combine|matmul_with_hp_or_float8_args)"
    r"Backward\d*"
)
_BY_SIGN = re.compile(r"(Relu|LeakyRelu)Backward\d*")


class _Need(enum.Enum):
    """What an op's backward needs of a tensor."""

    VALUES = enum.auto()  # to within a few percent
    SIGNS = enum.auto()  # and that nothing is rounded to zero
    DEVIATIONS = enum.auto()  # from the mean of each row, however large that is


def _need_of(node: Any) -> _Need | None:
    """Returns None for an op that needs its tensors as they are."""
    name = node.name()
    if _SMOOTH.fullmatch(name) or (name == "PowBackward0" and autograd.exponent_of(node) in (2, 3)):
        return _Need.VALUES
    return _Need.SIGNS if _BY_SIGN.fullmatch(name) else _Need.DEVIATIONS if name == "NativeLayerNormBackward0" else None


def _packed(tensor: Tensor, needs: set[_Need | None]) -> list[Tensor] | None:
    """Returns the codes, the scales and perhaps each row's mean, if those meet all needs."""
    if None in needs or (_Need.DEVIATIONS in needs and len(needs) > 1):
        return None
    tokens = tensor.detach().reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    if _Need.DEVIATIONS in needs:
        mean = tokens.mean(1, keepdim=True)
        return [*kernels.quantize(tokens - mean, MX)[:2], mean]
    codes, scale, _ = kernels.quantize(tokens, MX)
    if _Need.SIGNS in needs:  # the least code stands for whatever is positive, and has rounded to zero
        torch.maximum(codes.view(torch.uint8), tokens > 0, out=codes.view(torch.uint8))
    return [codes, scale]


def enter(module: nn.Module, packs: bool) -> None:
    """A module that does not pack keeps its tensors float inside one that does."""
    leave(module)
    # transformers drops a wrapped forward when it looks for kernels, and an interrupt would skip a closing hook.
    modules.replace_call(module, _packing if packs else _not_packing)
    module.register_forward_pre_hook(_before_forward)


def leave(module: nn.Module) -> None:
    if _before_forward in modules.forward_pre_hooks(module).values():
        modules.remove_forward_hook(module, _before_forward)
        modules.replace_call(module, None)


def is_on(module: nn.Module) -> bool:
    return modules.replaced_call(module) is _packing


def _packing(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Pickled models name it, and the next two."""
    if not _saves():
        return shared_casts.call(module, *args, **kwargs)
    packer = _Packer(tree_tensors((args, kwargs)))
    try:
        with saved_tensors_hooks(packer.note, _Saved.get):
            out = shared_casts.call(module, *args, **kwargs)
        packer.pack(tree_tensors(out))
        return out
    finally:
        packer.forget()


def _not_packing(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with saved_tensors_hooks(*_enclosing_hooks()) if _saves() else contextlib.nullcontext():
        return shared_casts.call(module, *args, **kwargs)


def _before_forward(module: nn.Module, args: object) -> None:
    if torch.compiler.is_compiling() and torch.is_grad_enabled() and not is_exporting():
        _refuse_compiler()


@constant_when_compiled
def _refuse_compiler() -> None:
    raise Error(
        "fp8_activations=True does not work under torch.compile, which decides by itself what to save. "
        "Leave out one of the two. Activation checkpointing saves memory in a compiled model."
    )


class _Kept(NamedTuple):
    """A tensor that is saved as it is. With hooks, autograd leaves it to them to notice a write."""

    tensor: Tensor
    version: int

    @classmethod
    def of(cls, tensor: Tensor) -> "_Kept":
        # A saved output would otherwise keep its own node alive.
        return cls(tensor if tensor.grad_fn is None else tensor.detach(), autograd.version_of(tensor))

    def get(self) -> Tensor:
        if autograd.version_of(self.tensor) != self.version:
            raise RuntimeError(
                f"A tensor of shape {tuple(self.tensor.shape)} that is needed for gradient computation has been "
                "modified by an inplace operation. Change a copy of it, or change it after the backward."
            )
        return self.tensor


class _Saved:
    """What the graph holds for one tensor. It is float until the module has returned."""

    def __init__(self, tensor: Tensor, hooks: _Hooks) -> None:
        self.hold([tensor], hooks)
        self.form: tuple[torch.Size, torch.dtype] | None = None  # once it is in FP8

    def hold(self, parts: Sequence[Tensor], hooks: _Hooks) -> None:
        self.parts, self.restore = [hooks[0](each) for each in parts], hooks[1]

    def get(self) -> Tensor:
        parts = [self.restore(each) for each in self.parts]
        if self.form is None:
            return parts[0]
        values = kernels.dequantize(Scaled(parts[0], parts[1], MX.block), self.form[1])
        return (values.add_(parts[2]) if parts[2:] else values).view(self.form[0])


class _Candidate(NamedTuple):
    saved: _Saved
    tensor: Tensor
    version: int
    saver: int  # the number of the node that has saved it


class _Packer:
    """For one call of a module. A hook cannot see which op is saving, so it decides afterwards, from the graph.

    It hands each tensor, packed or not, to the enclosing hooks, such as those of checkpointing or offloading.
    """

    def __init__(self, inputs: list[Tensor]) -> None:
        self.hooks, self.first_node = _enclosing_hooks(), autograd.next_node_number()
        self.most_dims = max([3, *(each.dim() for each in inputs)])  # attention's tensors have one more, for the heads
        self.inputs = {get_gradient_edge(each).node for each in inputs if each.requires_grad}
        self.candidates: dict[int, list[_Candidate]] = {}  # by the tensor's id

    def note(self, tensor: Tensor) -> _Saved:
        if not self._is_wide(tensor):
            return _Saved(tensor, self.hooks)
        saver, saved = autograd.next_node_number() - 1, _Saved(tensor, _AS_IT_IS)
        self.candidates.setdefault(id(tensor), []).append(_Candidate(saved, tensor, autograd.version_of(tensor), saver))
        return saved

    def pack(self, outputs: list[Tensor]) -> None:
        nodes = self._nodes_before(outputs)
        activations = self._activations(nodes)
        needs = {number: _need_of(node) for number, node in nodes.items()}
        for uses in self.candidates.values():
            tensor = uses[0].tensor
            # One that has been written to since is left as it is, so that the backward refuses it.
            uses = [each for each in uses if each.version == autograd.version_of(tensor)]
            is_activation = uses and tensor.grad_fn in activations
            parts = _packed(tensor, {needs.get(each.saver) for each in uses}) if is_activation else None
            for each in uses:
                each.saved.hold(parts or [tensor], self.hooks)
                each.saved.form = (tensor.shape, tensor.dtype) if parts else None

    def forget(self) -> None:
        """The graph holds this object, so this must not go on holding the graph."""
        self.inputs.clear()
        self.candidates.clear()

    def _is_wide(self, tensor: Tensor) -> bool:
        """Narrow tensors, such as a norm's variances and the weights of routes, are small and need their precision."""
        is_plain = type(tensor) is Tensor and tensor.dtype in FLOAT_DTYPES and tensor.layout == torch.strided
        if not is_plain or tensor.grad_fn is None or tensor.is_nested or not 2 <= tensor.dim() <= self.most_dims:
            return False
        return tensor.shape[-1] >= MX_WIDTH and tensor.stride(-1) == 1

    def _nodes_before(self, outputs: list[Tensor]) -> dict[int, Any]:
        """Those that this call has made, by their numbers."""
        waiting, nodes, last = [each.grad_fn for each in outputs], {}, autograd.next_node_number()
        while waiting:
            node = waiting.pop()
            if (
                node is not None
                and self.first_node <= (number := autograd.number_of(node)) < last
                and number not in nodes
            ):
                nodes[number] = node
                waiting += [each for each, _ in node.next_functions]
        return nodes

    def _activations(self, nodes: dict[int, Any]) -> set[Any]:
        """The nodes of what comes from the module's inputs, and so is no weight, nor a cast or a view of one."""
        found = set(self.inputs)
        for _, node in sorted(nodes.items()):
            if getattr(node, "is_fp8_product", False) or any(each in found for each, _ in node.next_functions):
                found.add(node)
        return found


_AS_IT_IS: _Hooks = (_Kept.of, _Kept.get)


def _enclosing_hooks() -> _Hooks:
    hooks = autograd.saved_tensor_hooks()
    packer = getattr(hooks and hooks[0], "__self__", None)
    return packer.hooks if isinstance(packer, _Packer) else hooks or _AS_IT_IS


def _saves() -> bool:
    return not torch.compiler.is_compiling() and torch.is_grad_enabled() and not is_exporting()
