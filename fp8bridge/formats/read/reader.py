"""The one way from a published file into a model: for `load`, `Fp8Config`, `prepare` and `load_state_dict`.

It puts whole tensors into one rank's part of the model, and makes no collective.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8bridge import adapters
from fp8bridge._torch.modules import own_parameters
from fp8bridge.adapters.protocol import Scheme
from fp8bridge.errors import Error, listed, warn
from fp8bridge.formats import weight_conversions
from fp8bridge.formats.conventions.protocol import USUAL_BLOCKS, ScaleLayout
from fp8bridge.formats.file_tensor import FileFp8Tensor
from fp8bridge.formats.read import model_files
from fp8bridge.formats.read.model_files import ModelFiles
from fp8bridge.kernels.scaling import MX, PER_GROUP, Scaled, scales_as
from fp8bridge.layers import storing
from fp8bridge.parallel import dtensors
from fp8bridge.planning.selection import Skip
from fp8bridge.planning.state import State, without_adapter
from fp8bridge.planning.targets import Target
from fp8bridge.tensor import blocks, stacks
from fp8bridge.tensor.native import Fp8Tensor
from fp8bridge.tensor.recipes import STORAGE, StorageRecipe
from fp8bridge.tensor.wrappers import WRAPPERS, is_fp8, repack, unpack
from fp8bridge.tensor.writes import quantize_like, quantize_rows
from fp8bridge.ties import Place


class Part(NamedTuple):
    """Holds a tensor from a file, or one of its experts, and the indices in it that belong to this rank."""

    tensor: Tensor
    box: list[range]

    def own(self) -> Tensor:
        return self.tensor[tuple(slice(span.start, span.stop) for span in self.box)]


class FileReader:
    """Fills a model's tensors from its files.

    The constructor works out, on the meta device, what the files have for each of them.
    """

    def __init__(
        self,
        model: nn.Module,
        file: ModelFiles,
        rules: Sequence[Any] = (),
        state: State | None = None,
        with_wrapped: bool = False,
    ) -> None:
        """Names tensors as `state` does, if given. `with_wrapped` also finds the layers that an adapter has wrapped."""
        self.model, self.file = model, file
        self.modules = state.modules if state else dict(model.named_modules(remove_duplicate=False))
        self.reserved: dict[str, Tensor] = {}
        own = state.tensors if state else model.state_dict(keep_vars=True)
        names = {*own, *(without_adapter(name) for name in own if with_wrapped)}
        self.found: dict[str, Tensor] = {}
        self.sources: dict[str, weight_conversions.SourceKeys] = {}
        self.spare: dict[str, list[str]] = {}  # the keys that the model has no tensor for, by their would-be name
        for source in weight_conversions.sources(model, file.tensors, names, rules):
            if source.name not in names:
                self.spare[source.name] = source.all_keys
                continue
            if source.converter is None and isinstance(own.get(source.name), Tensor):
                file.remove_padding(source.all_keys[0], own[source.name].shape)
            try:
                made = source.tensors(model, lambda key: file.tensors[key].to("meta"))
            except (RuntimeError, ValueError, KeyError) as error:
                raise Error(
                    f"{listed(source.all_keys)} in {file.where} cannot be made into {source.name} ({error}). "
                    "Some may be missing: download the model again."
                ) from error
            self.found |= made
            self.sources |= dict.fromkeys(made, source)
        self.has_fp8 = any(isinstance(each, FileFp8Tensor) for each in self.found.values())

    def read(self, name: str) -> Tensor:
        return self.sources[name].tensors(self.model, self.file.read)[name]

    def parts(self, name: str, target: Tensor) -> Iterator[Part]:
        """Yields this rank's part of a tensor. Experts that are saved one by one are read so too."""
        box = dtensors.box(target)
        if not self.sources[name].is_by_expert:
            yield Part(self.read(name), box)
            return
        for index in box[0] or range(1):
            yield Part(self.read_expert(name, index), [range(bool(box[0])), *box[1:]])

    def read_expert(self, name: str, index: int) -> Tensor:
        """Reads one expert, as a stack of one."""
        expert, like = self.sources[name].expert(index).tensors(self.model, self.file.read)[name], self.found[name]
        if isinstance(expert, FileFp8Tensor) and isinstance(like, FileFp8Tensor):
            expert.recipe = like.recipe  # the input's scale is that of all experts
        elif isinstance(expert, FileFp8Tensor):  # others are float, or in another FP8 format
            expert = expert.to(torch.float32)
        return expert

    def as_stored(self, name: str, tensors: Iterable[Tensor], device: Any) -> Fp8Tensor:
        """Returns the native weight that `fill` would make of a file's tensor, or of some of its experts."""
        target, scheme = self.target(name), adapters.existing_scheme(*self.place(name))
        parts = (Part(each, list(map(range, each.shape))) for each in tensors)
        matrices, recipes = zip(*(_stored(part, target, scheme, device) for part in parts), strict=True)
        matrix = blocks.join(matrices, 0) if len(matrices) > 1 else matrices[0]
        shape = (matrix.codes.numel() // target.shape[1:].numel(), *target.shape[1:])
        return Fp8Tensor(matrix, recipes[0], target.dtype, shape)

    def place(self, name: str) -> Place:
        path, _, key = name.rpartition(".")
        return self.modules[path] if path in self.modules else self.model.get_submodule(path), key

    def target(self, name: str) -> Tensor:
        module, key = self.place(name)
        tensor: Tensor | None = own_parameters(module).get(key)
        return module.state_dict(keep_vars=True)[key] if tensor is None else tensor

    def check_experts(self) -> None:
        """Refuses a file that lacks experts. A stack is as long as its list of keys, whichever is missing."""
        for name in (name for name, source in self.sources.items() if source.is_by_expert):
            if (count := len(self.found[name])) != (wanted := len(self.target(name))):
                raise Error(
                    f"{self.file.where} has {count} experts for {name}, not {wanted}. Download the model again."
                )

    def decisions(self, found: Sequence[Target], if_absent: str) -> dict[Place, str | None]:
        """Returns, for each weight of an unprepared model, why the file keeps it in float, or None if it is FP8."""
        own = {each: name for each in found for name in reversed(each.keys) if name in self.found}
        tied, decisions = {id(each.matrix): name for each, name in own.items()}, dict[Place, str | None]()
        for each in found:
            name = own.get(each) or tied.get(id(each.matrix))
            if name is None or self.found[name].shape != each.shape:
                decisions[each.place] = if_absent
            elif self.has_fp8:
                decisions[each.place] = (
                    None if each in own and isinstance(self.found[name], FileFp8Tensor) else Skip.FLOAT_IN_FILE
                )
        return decisions

    def check(self, schemes: Mapping[Place, Scheme], index: int = 0, count: int = 1) -> None:
        """Checks the `schemes` of the weights to be stored, and one of `count` shares of the codes.

        It changes nothing.
        """
        self.check_schemes(schemes)
        self.file.check_codes(index, count)

    def check_schemes(self, schemes: Mapping[Place, Scheme]) -> None:
        again, has_scale, where = {}, {}, self.file.where
        for name, found in self.found.items():
            if not isinstance(found, FileFp8Tensor) or (scheme := schemes.get(self.place(name))) is None:
                continue
            if (rule := _rule_for_inputs(found.recipe, scheme)) and scheme.backend != adapters.DEFAULT:
                raise Error(
                    f"{name} in {where} has {rule}, which backend='{scheme.backend}' cannot take from a "
                    f"file. Use backend='{adapters.DEFAULT}', or leave recipe unset."
                )
            if not _keeps_codes(found.recipe, scheme):
                again[name] = found.recipe.weight.block, scheme.recipe
            if scheme.recipe == "tensorwise" and found.recipe.activation and self.file.layout.is_declared:
                has_scale[name] = found.recipe.input_scale is not None
        self._check_input_scales(has_scale)
        if again:
            block, recipe = next(iter(again.values()))
            warn(
                f"{where} has one scale for {model_files.describe(block)}, so recipe='{recipe}' "
                f"rounds {listed(again)} a second time. Leave recipe unset to keep the file's values."
            )

    def _check_input_scales(self, has_scale: Mapping[str, bool]) -> None:
        """Refuses a missing input scale. Where the config does not say which layers have one, all must or none."""
        has_any = any(has_scale.values())
        for name in (name for name, is_present in has_scale.items() if not is_present):
            layers = [key.rpartition(".")[0] for key in (name, self.sources[name].all_keys[0])]
            is_static = self.file.layout.has_static_input(layers)
            if is_static or (is_static is None and has_any):
                raise Error(
                    f"The static input scale of {name} is missing in {self.file.where}. "
                    "Download the model again, or leave recipe unset."
                )

    @functools.cached_property
    def replacer(self) -> storing.Replacer:
        return storing.Replacer(self.model)

    def reserve(self, name: str, device: Any) -> None:
        """Allocates a weight's codes ahead. Made between the temporaries of reading, they would fragment the heap."""
        codes = unpack(dtensors.local_part(self.target(name))).codes
        self.reserved[name] = torch.empty_like(codes, dtype=torch.uint8, device=device)

    def fill(self, name: str, device: Any = None) -> None:
        """Fills a tensor, in FP8 or in float as the model has it. One on the meta device gets memory on `device`."""
        target = self.target(name)
        local, start = dtensors.local_part(target).detach(), 0
        if is_fp8(local):
            return self._store(name, device)
        if local.is_meta and device is not None:
            local = torch.empty_like(local, device=device)
            self.replacer.replace(*self.place(name), dtensors.with_local(target, local))
        for own in map(Part.own, self.parts(name, target)):  # mapped, so only the part that is used takes up memory
            rows = local if own.shape == local.shape else local[start : (start := start + len(own))]
            rows.copy_(own.to(local.device, local.dtype) if isinstance(own, FileFp8Tensor) else own)

    def _store(self, name: str, device: Any) -> None:
        place, target = self.place(name), self.target(name)
        local, scheme = dtensors.local_part(target).detach(), adapters.existing_scheme(*place)
        device, own = device if local.is_meta else local.device, unpack(local)
        done, start = list[Scaled](), 0
        for part in self.parts(name, target):
            matrix, recipe = _stored(part, target, scheme, device)
            is_alike = matrix.form() == own.form() and (type(local) is not Fp8Tensor or recipe == local.recipe)
            if is_alike and matrix.codes.shape == own.codes.shape and not own.codes.is_meta:  # all in one part
                local.copy_(repack(matrix, local, shape=local.shape))
                return
            if name not in self.reserved:
                self.reserve(name, device)
            # A copy, so that nothing stays mapped from the file, with the bytes lying as the kernels want them.
            self.reserved[name][start : start + len(matrix.codes)].copy_(matrix.codes.view(torch.uint8))
            done.append(Scaled(matrix.codes.to("meta"), matrix.scale.to(device), matrix.block))
            start += len(matrix.codes)
        _, scale, block = blocks.join(done, 0) if len(done) > 1 else done[0]
        codes = self.reserved.pop(name).view(done[0].codes.dtype)
        new = Scaled(codes, scale.clone(memory_format=torch.contiguous_format), block)
        stored, is_alike = repack(new, local, shape=local.shape), new.form() == own.form()
        if type(stored) is Fp8Tensor:
            is_alike, stored.recipe = is_alike and recipe == stored.recipe, recipe
        if is_alike and not local.is_meta:
            local.copy_(stored)
        else:
            self.replacer.replace(*place, dtensors.with_local(target, stored))


@torch.no_grad()
def decode_on_load(model: nn.Module, state: dict[str, Any], prefix: str, *unused: object) -> None:
    """Decodes the FP8 file's tensors that Trainer gives to `load_state_dict`, which would take codes for values."""
    given = {key.removeprefix(prefix): each for key, each in state.items() if key.startswith(prefix)}
    _join_input_scales(model, given, state, prefix)
    scales = model_files.scale_keys(given)
    if not scales or (own := model.state_dict(keep_vars=True)).keys() & scales:
        return
    stored = (local for each in own.values() if is_fp8(local := dtensors.local_part(each)))
    candidates = (*(WRAPPERS[type(each)].recipe(each).weight.block for each in stored), *USUAL_BLOCKS, PER_GROUP)
    file = ModelFiles((), given, "The state dict").decode(ScaleLayout(tuple(dict.fromkeys(candidates))))
    file.check_codes()
    reader = FileReader(model, file, weight_conversions.loading_rules(model, file.tensors))
    foreign = {key for keys in reader.spare.values() for key in keys if not model_files.ATTENTION_SCALE.search(key)}
    for key in given.keys() - foreign:
        del state[prefix + key]
    for name, found in reader.found.items():
        target = own[name]
        if found.shape == target.shape and isinstance(found, FileFp8Tensor) and is_fp8(dtensors.local_part(target)):
            reader.fill(name)
            state[prefix + name] = reader.target(name)
        else:
            whole = reader.read(name)
            whole = whole.to(target.dtype) if isinstance(whole, FileFp8Tensor) else whole
            state[prefix + name] = whole if dtensors.is_sharded(whole) else dtensors.shard_like(whole, target)


def _join_input_scales(model: nn.Module, given: dict[str, Any], state: dict[str, Any], prefix: str) -> None:
    """Puts a static scale back into its weight, which `dcp_to_torch_save` has turned into floats."""
    names = (key.removesuffix("_input_scale") for key in given if key.endswith("_input_scale"))
    for name in [name for name in names if name in given and given[name].element_size() > 1]:
        scale, (path, _, key) = float(given.pop(f"{name}_input_scale")), name.rpartition(".")
        del state[f"{prefix}{name}_input_scale"]
        local = dtensors.local_weight(model.get_submodule(path), key)
        if type(local) is Fp8Tensor and local.recipe.activation == STORAGE["tensorwise"].activation:
            weight = dtensors.through_whole(given[name], functools.partial(quantize_like, part=local))
            own: Any = dtensors.local_part(weight)
            own.recipe = own.recipe._replace(input_scale=scale)
            state[prefix + name] = given[name] = weight


def _keeps_codes(in_file: StorageRecipe, scheme: Scheme) -> bool:
    """Returns whether a recipe can use a file's codes as they are. With float inputs, any blocks will do."""
    recipe = STORAGE.get(scheme.recipe)
    if recipe is None or recipe.is_mx:
        return recipe is not None and in_file.is_mx
    has_float_inputs = recipe.activation is None or in_file.activation is None
    return has_float_inputs or recipe.weight.block == in_file.weight.block or _is_static(in_file, scheme)


def _is_static(in_file: StorageRecipe, scheme: Scheme) -> bool:
    return in_file.input_scale is not None and scheme.recipe == "tensorwise"


def _rule_for_inputs(in_file: StorageRecipe, scheme: Scheme) -> str | None:
    """Names what a file says of a layer's inputs, if that applies under the scheme."""
    if scheme.recipe == "weight_only":
        return None
    if in_file.activation is None:
        return "full_precision_matrix_mult"
    if in_file.input_bound and scheme.recipe == "rowwise":
        return "an activation_scale_ub"
    return "a static input scale" if _is_static(in_file, scheme) else None


def _stored(part: Part, target: Tensor, scheme: Scheme | None, device: Any) -> tuple[Scaled, StorageRecipe]:
    local, coded = dtensors.local_part(target), part.tensor
    recipe = WRAPPERS[type(local)].recipe(local)._replace(input_scale=None, input_bound=None)
    if not isinstance(coded, FileFp8Tensor) or scheme is None or not _keeps_codes(coded.recipe, scheme):
        return _quantized(part, target, device), recipe
    cast = recipe.weight
    if type(local) is Fp8Tensor:  # it takes either kind of scale, and may have had the other from an earlier file
        cast = MX if coded.recipe.is_mx else STORAGE[scheme.recipe].weight
    cast = cast._replace(block=coded.recipe.weight.block, dtype=coded.parts.codes.dtype)
    activation = coded.recipe.activation and recipe.activation
    static = coded.recipe.input_scale if activation and _is_static(coded.recipe, scheme) else None
    bound = coded.recipe.input_bound if scheme.recipe == "rowwise" else None
    codes, scale, block = blocks.as_matrix(_own_codes(coded.parts, part.box, target), stacks.is_stack(local))
    recipe = recipe._replace(weight=cast, activation=activation, input_scale=static, input_bound=bound)
    return Scaled(codes, scales_as(scale, cast.scale_dtype), block), recipe


def _own_codes(whole: Scaled, box: list[range], target: Tensor) -> Scaled:
    """Cuts out this rank's codes, in blocks that no shard cuts, because all ranks must gather as many scales."""
    block = tuple(size and math.gcd(size, dtensors.grain(target, dim)) for dim, size in enumerate(whole.block))
    own = blocks.refine(whole, block)
    for dim, span in enumerate(each or range(0) for each in box):
        own = blocks.cut(own, dim, span.start, span.stop)
    return own


def _quantized(part: Part, target: Tensor, device: Any) -> Scaled:
    """Quantizes a part from the file's own dtype, in which an update may be finer than the model's can hold."""
    local, own = dtensors.local_part(target).detach(), part.own()
    dtype = local.dtype if isinstance(own, FileFp8Tensor) else None
    if stacks.is_stack(local):
        return unpack(quantize_like(own.to(device, dtype), local))
    is_some_rows = 0 < own.numel() < target.numel() and own.shape[1:] == target.shape[1:] and dtype is None
    if is_some_rows and (rows := quantize_rows(part.tensor, part.box[0], local, device)):
        return rows
    whole = quantize_like(part.tensor.to(device, dtype), local)
    return unpack(dtensors.local_part(dtensors.shard_like(whole, target)))
