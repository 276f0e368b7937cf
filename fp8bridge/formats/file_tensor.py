"""An FP8 tensor on its way from or to a file.

Loaders stack, split, transpose and permute what they read. This tensor hands those ops to `tensor/blocks.py`, and so
keeps its codes. Any other op, a cast above all, gets its values.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8bridge import kernels
from fp8bridge._torch.dispatch import is_composite, no_torch_function, shell, written_arguments
from fp8bridge._torch.pytree import tree_map_only
from fp8bridge.errors import UnsupportedOpError
from fp8bridge.kernels.scaling import FLOAT_DTYPES, Block, Scaled, grid, with_float_scales
from fp8bridge.tensor import blocks, stacks
from fp8bridge.tensor.recipes import StorageRecipe
from fp8bridge.tensor.wrappers import unpack

_POSED = torch.float8_e5m2fnuz  # no model has this dtype, so a loader's cast to the model's is never skipped
_aten = torch.ops.aten


class FileFp8Tensor(Tensor):
    parts: Scaled  # with fp32 scales that have a dimension for each of the codes'
    recipe: StorageRecipe  # how it was quantized, whatever has been done to its blocks since

    __torch_function__ = no_torch_function

    def __new__(cls, parts: Scaled, recipe: StorageRecipe) -> "FileFp8Tensor":
        with torch.inference_mode(False):  # or torch could not make it a view of one from outside that mode
            self: FileFp8Tensor = shell(cls, parts.codes.shape, None, _POSED, parts.codes.device)
        self.parts, self.recipe = with_float_scales(parts), recipe
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FileFp8Tensor(shape={tuple(self.shape)}, block={self.parts.block})"

    @staticmethod
    def of(stored: Tensor, recipe: StorageRecipe) -> "FileFp8Tensor":
        """Wraps a model's FP8 weight, and shares its memory."""
        if (stack := stacks.of(stored)) is not None:
            return FileFp8Tensor(Scaled(stack.codes, stack.scale, (1, *stack.block)), recipe)
        return FileFp8Tensor(blocks.reshape(unpack(stored), stored.shape), recipe)

    def parts_on(self, device: torch.device) -> Scaled:
        codes, scale, block = self.parts
        return Scaled(codes.to(device), scale.to(device), block)

    def with_raw(self, raw: Tensor) -> "FileFp8Tensor":
        """Returns the same tensor over another mapping of its codes' bytes."""
        return FileFp8Tensor(self.parts._replace(codes=raw.view(self.parts.codes.dtype)), self.recipe)

    def matrix(self) -> Scaled:
        return blocks.as_matrix(self.parts, self.dim() == 3)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        if self.is_meta or not self.numel():
            return torch.empty(self.shape, dtype=dtype, device=self.device)
        values = kernels.dequantize(self.matrix(), dtype if dtype in FLOAT_DTYPES else torch.float32)
        return values.reshape(self.shape).to(dtype)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, rule = kwargs or {}, _RULES.get(func.overloadpacket)
        if rule is not None and (out := rule(func, *args, **kwargs)) is not NotImplemented:
            return FileFp8Tensor(out, args[0].recipe) if isinstance(out, Scaled) else out
        if is_composite(func):
            return func.decompose(*args, **kwargs)
        if any(isinstance(each, FileFp8Tensor) for each in written_arguments(func, args, kwargs)):
            raise UnsupportedOpError(f"{func}, by a loader's conversion,")
        args, kwargs = tree_map_only(FileFp8Tensor, lambda each: each.dequantized(torch.float32), (args, kwargs))
        return func(*args, **kwargs)


class LazyFileFp8Tensor(FileFp8Tensor):
    """Makes its `parts` anew at each use, because they take more memory than its file does."""

    raw: Tensor
    widen: Callable[[Tensor], Scaled]
    form: tuple[Sequence[int], Block, torch.dtype]  # of the codes

    def __new__(cls, raw: Tensor, widen: Any, form: Any, recipe: StorageRecipe) -> "LazyFileFp8Tensor":
        with torch.inference_mode(False):
            self: LazyFileFp8Tensor = shell(cls, form[0], None, _POSED, raw.device)
        self.raw, self.widen, self.form, self.recipe = raw, widen, form, recipe
        return self

    @property
    def parts(self) -> Scaled:  # type: ignore[override]
        return self.widen(self.raw)

    def parts_on(self, device: torch.device) -> Scaled:
        if device.type != "meta":
            return super().parts_on(device)
        shape, block, dtype = self.form
        scale = torch.empty(grid(shape, block), dtype=torch.float32, device=device)
        return Scaled(torch.empty(shape, dtype=dtype, device=device), scale, block)

    def with_raw(self, raw: Tensor) -> FileFp8Tensor:
        return FileFp8Tensor(self.widen(raw.view(self.raw.dtype)), self.recipe)


def _reshape(func: Any, tensor: FileFp8Tensor, *args: Any, **kwargs: Any) -> Any:
    if func is _aten.view.dtype:
        return NotImplemented
    return blocks.reshape(tensor.parts, func(torch.empty(tensor.shape, device="meta"), *args, **kwargs).shape)


def _transpose(func: Any, tensor: FileFp8Tensor, first: int = 0, second: int = -1) -> Scaled:
    dims = list(range(tensor.dim()))
    dims[first], dims[second] = dims[second], dims[first]
    return blocks.permute(tensor.parts, dims)


def _slice(func: Any, tensor: FileFp8Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Scaled:
    span = range(tensor.shape[dim])[start:end:step] or range(0)
    return blocks.cut(tensor.parts, dim % tensor.dim(), span.start, span.stop, span.step)


def _split(func: Any, tensor: FileFp8Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    runs = func(torch.empty(tensor.shape[dim], device="meta"), sizes)
    return [tensor.narrow(dim, each.storage_offset(), len(each)) for each in runs]


def _cat(func: Any, tensors: Sequence[Any], dim: int = 0) -> Any:
    if (
        not all(isinstance(each, FileFp8Tensor) for each in tensors)
        or len({each.parts.codes.dtype for each in tensors}) > 1
    ):
        return NotImplemented
    # The parts now share their input, and the largest of their scales saturates none of it.
    static = [each.recipe.input_scale for each in tensors]
    recipe = tensors[0].recipe._replace(input_scale=None if None in static else max(static))
    return FileFp8Tensor(blocks.join([each.parts for each in tensors], dim % tensors[0].dim()), recipe)


def _to_copy(func: Any, tensor: FileFp8Tensor, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
    moved = FileFp8Tensor(tensor.parts_on(device or tensor.device), tensor.recipe)
    return moved if dtype in (None, _POSED) else moved.dequantized(dtype)


_BY_NAMES: dict[str, Callable[..., Any]] = {
    "view _unsafe_view squeeze unsqueeze alias detach clone": _reshape,
    "t transpose": _transpose,
    "permute": lambda func, tensor, dims: blocks.permute(tensor.parts, dims),
    "slice": _slice,
    "select": lambda func, tensor, dim, index: tensor.narrow(dim, index, 1).squeeze(dim),
    "unbind": lambda func, tensor, dim=0: [tensor.select(dim, index) for index in range(tensor.shape[dim])],
    "split split_with_sizes": _split,
    "index_select": lambda func, tensor, dim, indices: blocks.pick(tensor.parts, dim % tensor.dim(), indices),
    "cat": _cat,
    "stack": lambda func, parts, dim=0: _cat(func, [each.unsqueeze(dim) for each in parts], dim),
    "_to_copy": _to_copy,
}
_RULES = {getattr(_aten, name): rule for names, rule in _BY_NAMES.items() for name in names.split()}
