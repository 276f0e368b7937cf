"""The backends, behind one small protocol. A backend's package is imported only when it is used."""

import importlib
import re
from collections.abc import Mapping

from torch import Tensor, nn

from fp8bridge import records
from fp8bridge._torch.modules import own_buffers, own_parameters
from fp8bridge.adapters import native
from fp8bridge.adapters.protocol import MASK, Adapter, Description, Scheme
from fp8bridge.errors import Error
from fp8bridge.kernels.scaling import PER_TILE
from fp8bridge.layers import experts, kinds
from fp8bridge.parallel.dtensors import box, local_part, local_weight, through_whole, with_local
from fp8bridge.tensor import stacks
from fp8bridge.tensor.dither import ForwardCast
from fp8bridge.tensor.wrappers import WRAPPERS, is_fp8, repack

_MODULES = {"native": "native", "torchao": "torchao.backend", "modelopt": "modelopt.backend", "te": "te.backend"}
NAMES = tuple(_MODULES)
DISTRIBUTIONS = ("torchao", "nvidia-modelopt", "transformer-engine")
DEFAULT = "native"
WEIGHT_ONLY = Scheme(DEFAULT, "inference", "weight_only")


def load(name: str) -> Adapter:
    try:
        adapter: Adapter = importlib.import_module(f"{__name__}.{_MODULES[name]}").ADAPTER
    except ImportError as error:
        raise Error(
            f"backend='{name}' needs a package that is missing or too old ({error}). "
            f"Install fp8bridge with its extra, fp8bridge[{name}], or use backend='native'."
        ) from error
    return adapter


def existing_scheme(module: nn.Module, parameter: str = "weight") -> Scheme | None:
    """The FP8 scheme that a weight has, whoever gave it that. For stacked experts, "weight" stands for any."""
    if (converted := experts.record(module)) is not None:
        names = converted.shapes if parameter == "weight" else converted.shapes.keys() & {parameter}
        trains = converted.recipe is not None and experts.is_entered(module)
        is_on = any(trains or is_fp8(local_weight(module, name)) for name in names)
        is_on |= converted.is_simulated and bool(names) and rounded_by(module) is not None
        return converted.scheme if is_on else None
    for name in _owners(module):  # they may hold their weight as a native tensor
        if (scheme := load(name).existing_scheme(module, parameter)) is not None:
            return scheme
    return native.ADAPTER.existing_scheme(module, _real_name(module, parameter))


def _real_name(module: nn.Module, parameter: str) -> str:
    """Returns the first weight for "weight", in a module that has several under other names."""
    return next(iter(records.of(module).linear_weights), parameter) if parameter == "weight" else parameter


def rounded_by(module: nn.Module) -> str | None:
    """The backend that rounds the weights of a module that has no scheme, such as stacked experts."""
    return next((name for name in _owners(module) if load(name).describe(module).rounds), None)


def concerned_with(module: nn.Module) -> list[Adapter]:
    """The backends that a module or its weights come from."""
    return [load(name) for name in _owners(module)]


def describe(module: nn.Module, parameter: str = "weight") -> Description:
    """By the backend that a module comes from, if any, unless that one leaves its stored weights to us."""
    adapter, name = load(next(iter(_owners(module)), DEFAULT)), _real_name(module, parameter)
    if not adapter.stores and is_fp8(local_weight(module, name)):
        return native.ADAPTER.describe(module, name)
    return adapter.describe(module, parameter)


def is_backends_class(cls: type) -> bool:
    return _backend_of(cls) is not None


def owner_of(module: nn.Module) -> str | None:
    """Returns the backend whose own class a module has, or derives from."""
    return next(filter(None, map(_backend_of, type(module).__mro__)), None)


def backend_of_recipe(recipe: object) -> str | None:
    """Returns the backend whose config object a recipe is."""
    if isinstance(recipe, Mapping):
        return "modelopt" if "quant_cfg" in recipe else None
    return next(filter(None, map(_backend_of, type(recipe).__mro__)), None)


def convert(module: nn.Module, scheme: Scheme) -> None:
    load(scheme.backend).convert(module, scheme)
    if MASK in own_buffers(module):  # it is applied before the cast, so FSDP must gather floats
        vars(module).pop("gathered_cast", None)


def stored(module: nn.Module, parameter: str, weight: Tensor, scheme: Scheme, trained: ForwardCast | None) -> Tensor:
    """A layer's weight in FP8. A sharded one gets the codes and scales that it would get whole, by a collective."""
    kind = kinds.claimed(module)[parameter]
    if isinstance(kind, kinds.Experts):  # they are sharded by experts, which share no scale
        local = local_part(weight).detach()
        like = load(scheme.backend).quantize(local.new_ones(PER_TILE), scheme, module)
        trained = trained and trained.for_experts(box(weight)[0])
        matrix = stacks.quantize(local, WRAPPERS[type(like)].recipe(like).weight, kind.is_transposed, trained=trained)
        return with_local(weight, WRAPPERS[type(like)].pack_stack(matrix, like, local.shape))

    def quantize(whole: Tensor) -> Tensor:
        out = load(scheme.backend).quantize(matrix := kind.as_matrix(whole), scheme, module)
        if trained is not None and trained.fits(WRAPPERS[type(out)].recipe(out).weight):
            out = repack(trained.quantize(matrix), out)
        return kind.from_matrix(out, whole.shape)

    return through_whole(weight, quantize)


def check_parallel_style(style: object, scheme: Scheme) -> None:
    is_fit = (scheme.backend, scheme.mode, scheme.recipe) == ("torchao", "train", "tensorwise")
    if _backend_of(type(style)) == "torchao" and not is_fit:
        raise Error(
            f"{type(style).__name__} needs backend='torchao' and its tensorwise training. Use torch's own style."
        )


def is_calibration(name: str) -> bool:
    """By the name in a file alone, because the backend that wrote it need not be installed."""
    return re.search(r"_quantizer(s\.\d+)?\._amax$", name) is not None


def _owners(module: nn.Module) -> list[str]:
    classes = (*type(module).__mro__, *(type(local_part(weight)) for weight in own_parameters(module).values()))
    found = set(map(_backend_of, classes))
    return [name for name in reversed(NAMES) if name in found]


def _backend_of(cls: type) -> str | None:
    package = cls.__module__.removeprefix(f"{__name__}.").partition(".")[0]
    if package == "transformer_engine" or cls.__module__.startswith(f"{__name__}.te."):
        return "te"
    return package if package in ("torchao", "modelopt") else None
