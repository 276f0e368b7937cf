"""The subclasses of `nn.Linear` that torchao's own calls put into a model for training."""

from collections.abc import Collection

from torch import nn

from fp8bridge._torch.modules import own_children
from fp8bridge.layers import classes

# By class: what each has beyond a plain layer.
_ATTRIBUTES = {
    "Float8Linear": (
        "config",
        "linear_mm_config",
        *(f"scaling_type_{each}" for each in ("input", "weight", "grad_output")),
    ),
    "MXFP8Linear": ("kernel_preference", "scale_calculation_mode", "wgrad_with_hp"),
    "Float8BlockwiseLinear": ("block_size", "dtype", "use_triton"),
    "FakeQuantizedLinear": ("activation_fake_quantizer", "weight_fake_quantizer"),
    "MXFakeQuantizedLinear": ("activation_config", "weight_config"),
}


def is_theirs(module: nn.Module, *names: str) -> bool:
    """Returns whether a layer was made as one of these classes of torchao's, or of any. Prototypes need no import."""
    return any(_is_one_of(cls, names or _ATTRIBUTES) for cls in classes.original_class(module).__mro__)


def irreversible_reason(module: nn.Module) -> str | None:
    cls = classes.original_class(module)
    is_derived = is_theirs(module) and not _is_one_of(cls, _ATTRIBUTES)
    return f"{cls.__name__} is a subclass of torchao's layer" if is_derived else None


def make_plain(module: nn.Module) -> None:
    """Turns one of torchao's own layers into an `nn.Linear` with the same parameters."""
    if _is_one_of(cls := classes.original_class(module), _ATTRIBUTES):
        classes.swap_class(module, lambda _: nn.Linear)
        for name in _ATTRIBUTES[cls.__name__]:
            vars(module).pop(name, None)
            own_children(module).pop(name, None)


def _is_one_of(cls: type, names: Collection[str]) -> bool:
    return cls.__module__.startswith("torchao.") and cls.__name__ in names
