"""What fp8bridge's own FP8 tensor classes share."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor

from fp8bridge._torch.dispatch import without_torch_function
from fp8bridge.tensor import functions, serialization
from fp8bridge.tensor.wrappers import dequantized


class Subclass(Tensor):
    op_table: ClassVar[Callable[..., Any]]  # set by the table, which makes instances of these classes

    def dequantize(self) -> Tensor:
        return dequantized(self)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return serialization.reduce(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (own := functions.FUNCTIONS.get(func)) is None or kwargs:
            return functions.call(func, args, kwargs or {})
        with without_torch_function():  # the same, with one call less on the way to a kernel
            return own(*args)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return Subclass.op_table(func, args, kwargs or {})
