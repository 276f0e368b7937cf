"""A GPU kernel is trusted only once it has passed its self-test, in this process, on this card and in this form."""

import re
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fp8bridge._torch import autograd
from fp8bridge._torch.dispatch import constant_when_compiled
from fp8bridge.errors import Error, warn
from fp8bridge.kernels import plans
from fp8bridge.kernels.scaling import Cast

SelfTest = Callable[..., None]
"""Takes a device and a form. It raises if the kernel fails to compile, to launch, or to agree with the reference."""


class Failure(NamedTuple):
    kernel: str
    device: torch.device
    form: tuple[Any, ...]
    cause: str

    def __str__(self) -> str:
        form = ", ".join(filter(None, map(_described, self.form)))
        return f"The kernel '{self.kernel}' failed its check on {self.device} ({form}): {self.cause}"


class _Strictness(threading.local):
    refuses_fallback = False


_CAST = "cast"
_FULL_CARD = re.compile("out of memory|ALLOC_FAILED")  # as the driver and cuBLAS say it
_strictness = _Strictness()
VERDICTS: dict[tuple[Any, ...], Failure | None] = {}


def failures() -> list[Failure]:
    return [each for each in VERDICTS.values() if each is not None]


@constant_when_compiled
def refuse_fallback(refuses: bool) -> None:
    """Sets whether a failed self-test is an error in this thread."""
    _strictness.refuses_fallback = refuses
    if refuses and any(VERDICTS.values()):
        plans.KNOWN.clear()  # some of them go round a failed kernel


@constant_when_compiled
def refuses_fallback() -> bool:
    """A product keeps the answer on its `ctx`, under this name, so that it also holds in the backward."""
    return _strictness.refuses_fallback or getattr(autograd.running_node(), "refuses_fallback", False)


def has_failed(kernel: str) -> bool:
    """In any form."""
    return any(each.kernel == kernel for each in failures())


def is_required(device: torch.device) -> bool:
    """The C kernels are tested on the processors that they are built for."""
    return device.type == "cuda" and torch.cuda.is_available()


def passes_self_test(kernel: str, self_test: SelfTest, device: torch.device, *form: Any) -> bool:
    """Whether the kernel may run. The first call for a form runs the self-test, and waits for it."""
    if not is_required(device):
        return True
    # The compiler hands on a named tuple that it has built without its fields.
    plain = [(_CAST, each.block, each.dtype, each.rule) if isinstance(each, Cast) else each for each in form]
    return _passes_self_test(kernel, self_test, device, *plain)


@constant_when_compiled
def _passes_self_test(kernel: str, self_test: SelfTest, device: torch.device, *plain: Any) -> bool:
    form = tuple(Cast(*each[1:]) if isinstance(each, tuple) and each[0] == _CAST else each for each in plain)
    key, is_news = (kernel, self_test, device, form), False
    if key not in VERDICTS:
        _refuse_capture(kernel, device)
        is_news = not has_failed(kernel)
        VERDICTS[key] = attempt(kernel, self_test, device, *form)
    if (failure := VERDICTS[key]) is None:
        return True
    if refuses_fallback():
        refuse_fallback(False)  # the compiler would not get to the layer's closing hook
        raise Error(f"{failure}. Pass fallback=True to prepare, which then takes the next kernel.")
    if is_news:
        advice = "The next kernel runs in its place, and may be slower. Please report what `fp8bridge doctor` prints."
        warn(f"{failure}. {advice}", on_any_rank=True)
    return False


def attempt(kernel: str, self_test: SelfTest, device: torch.device, *form: Any) -> Failure | None:
    """In a thread of its own, which has none of the caller's state: no autocast, dispatch mode, hook or compiler."""

    errors: list[Exception] = []

    def run() -> None:
        try:
            # The default tensor type is the whole process's, and may be a GPU's.
            with torch.cuda.device(device if device.type == "cuda" else -1), torch.device("cpu"), torch.no_grad():
                self_test(device, *form)
        except Exception as error:  # whatever a kernel raises is what a self-test is there to find
            errors.append(error)

    thread = threading.Thread(target=run)  # a pool takes no work once the main thread has returned
    thread.start()
    thread.join()
    error = errors[0] if errors else None
    if isinstance(error, torch.OutOfMemoryError) or (
        error and _FULL_CARD.search(str(error))
    ):  # no fault of the kernel's
        raise error
    if error is None:
        return None
    lines = str(error).strip().splitlines() or [""]  # a compiler lists the source first, and its complaint last
    return Failure(kernel, device, form, f"{type(error).__name__}: {lines[-1].rstrip('.')}")


def _refuse_capture(kernel: str, device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise Error(
            f"The kernel '{kernel}' is checked at its first use, which cannot be done while a CUDA graph is captured. "
            "Run the step once before you capture it, with inputs of the same shapes."
        )


def _described(part: object) -> str:
    if isinstance(part, Cast):
        return f"{part.dtype} in blocks of {part.block}"
    return str(part) if isinstance(part, torch.dtype) else ""
