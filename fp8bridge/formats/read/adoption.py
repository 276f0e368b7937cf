"""Layers that transformers, a backend or a cast has put in FP8, made into ones of ours with the same codes."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fp8bridge import adapters, kernels
from fp8bridge._torch.modules import own_buffers, own_children, own_parameters, replace_tables
from fp8bridge.adapters.modelopt import packed
from fp8bridge.adapters.protocol import Packed
from fp8bridge.errors import Error
from fp8bridge.formats import weight_conversions
from fp8bridge.formats.conventions import layout_of, mxfp4
from fp8bridge.formats.conventions.protocol import ScaleLayout
from fp8bridge.formats.file_tensor import FileFp8Tensor
from fp8bridge.formats.read import model_files
from fp8bridge.formats.read.model_files import ModelFiles
from fp8bridge.formats.read.reader import FileReader
from fp8bridge.kernels.scaling import E4M3, E8M0, FLOAT_DTYPES, MX, PER_TENSOR, Cast, check_codes, element_scales
from fp8bridge.parallel import agreement, dtensors, meshes
from fp8bridge.planning import targets
from fp8bridge.planning.plan import ConversionPlan, Default, Request
from fp8bridge.tensor.native import Fp8Tensor
from fp8bridge.tensor.recipes import StorageRecipe
from fp8bridge.ties import Place

_METHODS = ("compressed-tensors", "fp8", "mxfp8", "fbgemm_fp8")
_LOADED_IN_FLOAT = "transformers loaded it in float; from_pretrained with Fp8Config keeps all of a file's FP8"
_BY_CONFIG = "Load it with from_pretrained(..., quantization_config=fp8bridge.Fp8Config())."


@dataclasses.dataclass
class Adoption:
    request: Request
    weights: dict[Place, FileFp8Tensor] = dataclasses.field(default_factory=dict)
    reader: FileReader | None = None

    def check(self, plan: ConversionPlan) -> None:
        if self.reader is not None:
            self.reader.check(plan.schemes_by_place())


@contextlib.contextmanager
def published_layers(model: nn.Module, request: Request) -> Iterator[Adoption]:
    """Gives the layers that others have put in FP8 float weights on the meta device, for `prepare` to convert.

    Afterwards it fills them with their codes. An error puts them back as they were.
    """
    loaded = [each for each in model.modules() if _method(each) in _METHODS]
    unscaled = (
        [] if loaded or (request.mode == "train" and not isinstance(request.mode, Default)) else _in_raw_float8(model)
    )
    compressed = [(name, each, parts) for name, each in model.named_modules() if (parts := packed.parts(each))]
    own = [each for each in model.modules() if adapters.concerned_with(each)]
    if not (loaded or unscaled or compressed or own):
        yield Adoption(request)
        return
    mesh = dtensors.mesh_of(model) if request.mesh is None else request.mesh
    if mesh is not None:
        meshes.check(mesh)
    in_codes = agreement.together(mesh, lambda: _packed_weights(own))
    is_static = any(each.input_scale for each in in_codes.values())
    if isinstance(request.mode, Default) and (loaded or unscaled or compressed or is_static):
        request = dataclasses.replace(request, mode="inference")
    if is_static and request.mode == "inference" and request.recipe is None:
        request = dataclasses.replace(request, recipe="tensorwise")
    adoption, before, undo = Adoption(request), dict[nn.Module, Any](), contextlib.ExitStack()

    def take() -> None:
        for module in own:
            _remember(module, before)
        _take_own(own, in_codes, adoption, undo)
        for root in loaded:
            _make_plain(root, before, None if request.mode == "train" else adoption.weights)
        _take_unscaled(model, unscaled, adoption, before)
        for name, layer, parts in compressed:
            _take_packed(name, layer, parts, before)

    try:
        agreement.together(mesh, take)
        if not (loaded or unscaled or compressed or adoption.weights):
            yield adoption
            return
        paths = {module: path for path, module in model.named_modules()}
        named = {f"{paths[module]}.{key}".lstrip("."): each for (module, key), each in adoption.weights.items()}
        reader = adoption.reader = FileReader(model, ModelFiles((), named, "The model's file"))
        if request.mode == "inference" and not compressed:
            reason = _LOADED_IN_FLOAT if loaded else "it was float beside float8 weights"
            adoption.request = dataclasses.replace(request, by_file=reader.decisions(targets.find(model), reason))
        yield adoption
    except BaseException:
        undo.close()
        _put_back(before)
        raise
    for root in loaded:
        _forget(root)
    with torch.inference_mode(False), torch.no_grad():
        for name, coded in named.items():
            reader.fill(name, coded.device if request.mesh is None else request.mesh.device_type)


def _packed_weights(modules: list[nn.Module]) -> dict[Place, Packed]:
    found = {}
    for module in modules:
        for (key, weight), backend in itertools.product(
            own_parameters(module).items(), adapters.concerned_with(module)
        ):
            if weight is not None and (parts := backend.packed(dtensors.local_part(weight))):
                if dtensors.is_sharded(weight):
                    raise Error(f"A {type(module).__name__} was sharded with its weight in FP8. Call prepare first.")
                found[module, key] = parts
    return found


def _take_own(
    modules: list[nn.Module], in_codes: dict[Place, Packed], adoption: Adoption, undo: contextlib.ExitStack
) -> None:
    """Opens the backends' own modules. Their packed weights become floats to train, or else give up their codes."""
    for module in modules:
        for backend in adapters.concerned_with(module):
            backend.open(module)
    for (module, key), (matrix, input_scale) in in_codes.items():
        if (weight := own_parameters(module).get(key)) is None:  # the module held another's, and has let go of it
            continue
        if adoption.request.mode == "train":  # the parameter stays the same object, which an optimizer may hold
            floats = nn.Parameter(kernels.dequantize(matrix, weight.dtype), weight.requires_grad)
            torch.utils.swap_tensors(weight, floats)
            undo.callback(torch.utils.swap_tensors, weight, floats)
            continue
        cast = (MX if matrix.scale.dtype == E8M0 else Cast(matrix.block))._replace(dtype=matrix.codes.dtype)
        adoption.weights[module, key] = FileFp8Tensor(matrix, StorageRecipe(cast, Cast(PER_TENSOR), input_scale))
        placeholder = nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype, device="meta"), requires_grad=False)
        replace_tables(module, {**own_parameters(module), key: placeholder}, own_buffers(module))
        vars(module).pop("extra_repr", None)  # it describes the earlier tensor


def expand(model: nn.Module) -> None:
    """Makes a model that transformers has loaded from an FP8 file a plain float one, whose weights train."""
    for root in [each for each in model.modules() if _method(each) in _METHODS and _is_of_fp8_file(each)]:
        before: dict[nn.Module, Any] = {}
        try:
            _make_plain(root, before, None)
        except BaseException:
            _put_back(before)
            raise
        _forget(root)


def _is_of_fp8_file(root: Any) -> bool:
    """Returns False for the integers and the four-bit floats that compressed-tensors also holds."""
    try:
        layout_of(root.config.quantization_config.to_dict(), "The model")
    except Error:
        return False
    return True


def _remember(module: nn.Module, before: dict[nn.Module, Any]) -> None:
    before.setdefault(module, (type(module), dict(vars(module))))


def _put_back(before: dict[nn.Module, Any]) -> None:
    for module, (cls, attributes) in before.items():
        object.__setattr__(module, "__class__", cls)
        object.__setattr__(module, "__dict__", attributes)


def _is_raw(parameter: Any) -> bool:
    """Returns whether a parameter is plain float8, and no stored weight that poses as such."""
    return type(parameter) is nn.Parameter and model_files.is_raw_fp8(parameter)


def _in_raw_float8(model: nn.Module) -> list[nn.Module]:
    """Returns the modules of a model that was cast to float8.

    It returns none if a layer has further tensors, which may be scales of its own.
    """
    found = [each for each in model.modules() if any(map(_is_raw, own_parameters(each).values()))]
    linear = [each for each in found if isinstance(each, nn.Linear) and _is_raw(each.weight)]
    is_plain = all(type(each) is nn.Linear and len(each.state_dict()) == 1 + (each.bias is not None) for each in linear)
    return found if linear and is_plain and not any(each.weight.is_meta for each in linear) else []


def _take_unscaled(
    model: nn.Module, modules: list[nn.Module], adoption: Adoption, before: dict[nn.Module, Any]
) -> None:
    floats = (each.dtype for each in model.parameters() if each.dtype in FLOAT_DTYPES) if modules else iter(())
    default, ties = next(floats, torch.bfloat16), dict[int, nn.Parameter]()
    for module in modules:
        casting = getattr(vars(module).get("_diffusers_hook"), "hooks", {}).get("layerwise_casting")
        dtype, parameters = casting.compute_dtype if casting else default, dict(own_parameters(module))
        for key, each in parameters.items():
            if _is_raw(each) and type(module) is nn.Linear and key == "weight":
                adoption.weights[module, key] = ModelFiles((), {key: each.detach()}).decode().tensors[key]
                parameters[key] = ties.setdefault(id(each), nn.Parameter(each.to("meta", dtype), requires_grad=False))
            elif _is_raw(each) and not casting:  # whose hook casts it at each call
                parameters[key] = ties.setdefault(id(each), nn.Parameter(each.to(dtype), each.requires_grad))
        _remember(module, before)
        replace_tables(module, parameters, own_buffers(module))


def _take_packed(name: str, layer: nn.Module, parts: tuple[Any, ...], before: dict[nn.Module, Any]) -> None:
    codes, scale, block, dtype = parts
    if codes.is_meta:
        raise Error(f"The packed weight of {name} is offloaded. Call prepare before you offload the model.")
    layout = ScaleLayout((block,))
    coded = ModelFiles((), {"weight": codes, "weight_scale": scale}, name).decode(layout).tensors["weight"]
    for module in packed.changed_by_unpacking(layer):
        _remember(module, before)
    packed.unpack(layer, Fp8Tensor(coded.matrix(), StorageRecipe(coded.recipe.weight, None), dtype))


def _method(module: nn.Module) -> str | None:
    method = vars(module).get("quantization_method")
    return getattr(method, "value", method)


def _make_plain(root: Any, before: dict[nn.Module, Any], coded: dict[Place, FileFp8Tensor] | None) -> None:
    """Moves the FP8 weights into `coded` and leaves placeholders, or without that expands them."""
    layout = layout_of(root.config.quantization_config.to_dict(), "The model")
    if _method(root) == "compressed-tensors":
        from compressed_tensors.offload import remove_dispatch

        remove_dispatch(root)  # it wraps the tables of every module at the first forward
    skeleton, dtype = None, root.config.dtype
    for name, module in list(root.named_modules()):
        if not (tensors := _decoded(module, name, layout)):
            continue
        if type(module) is not nn.Linear and skeleton is None:
            with torch.device("meta"):
                skeleton = type(root)(copy.deepcopy(root.config))
        _remember(module, before)
        if type(module) is not nn.Linear:
            _take_class(module, skeleton.get_submodule(name))  # type: ignore[union-attr]
        parameters = {key: None for key, each in own_parameters(module).items() if each is None and "scale" not in key}
        for key, each in tensors.items():
            if isinstance(each, FileFp8Tensor) and coded is None:
                each = nn.Parameter(each.dequantized(dtype), _is_meant_to_train(root, name, key))
            elif isinstance(each, FileFp8Tensor) and coded is not None:
                coded[module, key] = each
                each = nn.Parameter(torch.empty(each.shape, dtype=dtype, device="meta"), requires_grad=False)
            parameters[key] = each
        replace_tables(module, parameters, {})
        for key in ("quantization_scheme", "quantization_status"):
            vars(module).pop(key, None)
        vars(module).pop("_old_forward" if "_hf_hook" in vars(module) else "forward", None)
        if "_hf_hook" in vars(module):  # Accelerate's, which calls this
            vars(module)["_old_forward"] = type(module).forward.__get__(module)


def _is_meant_to_train(root: nn.Module, path: str, key: str) -> bool:
    """Returns whether the user has left a weight trainable.

    transformers freezes one as it expands it. That one goes by the nearest modules that it has left in float.
    """
    weight = own_parameters(root.get_submodule(path)).get(key)
    if weight is not None and weight.element_size() == 1 and weight.is_floating_point():
        return bool(weight.requires_grad)
    while True:
        path = path.rpartition(".")[0]
        floats = (each for each in root.get_submodule(path).modules() if "quantization_scheme" not in vars(each))
        flags = [p.requires_grad for each in floats for p in each.parameters(recurse=False) if p.dim() == 1]
        if flags or not path:
            return any(flags) or not flags


def _decoded(module: nn.Module, name: str, layout: ScaleLayout) -> dict[str, Any]:
    """Returns a module's tensors with their scales attached, or nothing if it has no FP8 weight."""
    tensors = {key: each for key, each in (own_parameters(module) | own_buffers(module)).items() if each is not None}
    has_codes = model_files.holds_fp8(tensors) or bool(mxfp4.packed_keys(tensors))
    is_expanded = "weight_scale" in tensors and not has_codes  # by its first forward
    if not (is_expanded or has_codes):
        return {}
    if any(each.is_meta or dtensors.is_sharded(each) for each in tensors.values()):
        raise Error(f"transformers has offloaded or sharded the FP8 layer {name}. {_BY_CONFIG}")
    tensors = {key: each for key, each in tensors.items() if not model_files.ATTENTION_SCALE.search(f".{key}")}
    codes = {"weight": torch.empty_like(tensors["weight"], dtype=E4M3)} if is_expanded else {}
    with torch.no_grad():
        found = ModelFiles((), tensors | codes, name).decode(layout).tensors
        if is_expanded:
            empty, scale, block = found["weight"].parts
            quotient = (tensors["weight"] / element_scales(scale, block, empty.shape)).nan_to_num(0)
            empty.copy_(quotient.clamp(torch.finfo(E4M3).min, torch.finfo(E4M3).max))
        for each in (each for each in found.values() if isinstance(each, FileFp8Tensor)):
            check_codes(each.matrix(), f"The weight of {name}")
    return found


def _take_class(module: nn.Module, plain: nn.Module) -> None:
    """Gives a module the class of `plain`, with the attributes that this class's constructor sets."""
    public = {key: each for key, each in vars(plain).items() if key[0] != "_" and key not in ("config", "training")}
    module.__class__, module.__dict__ = type(plain), vars(module) | public
    if own_children(plain).keys() != own_children(module).keys():
        raise Error(f"transformers has replaced a {type(plain).__name__} by a module of another form. {_BY_CONFIG}")


def _forget(root: Any) -> None:
    if hook := vars(root).pop("ct_decompress_hook", None):
        hook.remove()
    vars(root).pop(weight_conversions.USED, None)
    weight_conversions.forget_quantizer(root)
