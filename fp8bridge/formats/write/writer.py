"""The one way from a model to a published file's tensors: for `export`, and for `save_pretrained` of both libraries."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge import adapters, records
from fp8bridge._torch import fsdp
from fp8bridge.adapters import gather_weight
from fp8bridge.adapters.protocol import MASK, Description
from fp8bridge.errors import Error, listed, warn
from fp8bridge.formats import conventions, weight_conversions
from fp8bridge.formats.conventions.protocol import Convention, ExportedLayer
from fp8bridge.formats.file_tensor import FileFp8Tensor
from fp8bridge.formats.read.model_files import ATTENTION_SCALE
from fp8bridge.formats.source.carried_tensors import CarriedTensors
from fp8bridge.formats.source.origin import Origin, input_scales_of
from fp8bridge.formats.source.source_names import Spelling
from fp8bridge.formats.weight_conversions import SavedGroup
from fp8bridge.formats.write import lora
from fp8bridge.kernels.scaling import (
    MX,
    PER_GROUP,
    PER_ROW,
    PER_TENSOR,
    PER_TILE,
    Block,
    Cast,
    Scaled,
    grid,
)
from fp8bridge.layers import kinds, storing
from fp8bridge.parallel import agreement, dtensors
from fp8bridge.planning import dithering
from fp8bridge.planning.calibration import scale_for
from fp8bridge.planning.state import State
from fp8bridge.planning.targets import FsdpRecords
from fp8bridge.tensor import rounding, stacks, writes
from fp8bridge.tensor.native import Fp8Tensor
from fp8bridge.tensor.recipes import STORAGE, StorageRecipe
from fp8bridge.tensor.wrappers import as_floats, is_fp8, unpack

_RECIPE_OF_BLOCK = {each.weight.block: name for name, each in STORAGE.items() if each.activation}


class FileWriter:
    """Writes every tensor under its own name, and every FP8 weight in FP8. `ServingWriter` decides otherwise."""

    def __init__(self, state: State, convention: Convention, origin: Origin) -> None:
        """Finds the weights that run in FP8. It may refuse, and makes no collective."""
        self.state, self.convention, self.origin = state, convention, origin
        held = fsdp.records(state.model)
        self.weights = {name: Weight(state, name, origin, held) for name in state.tensors if _runs_in_fp8(state, name)}
        self.groups = [SavedGroup([name], [name], False) for name in state.tensors if not state.is_bookkeeping(name)]
        self.rules: Sequence[Any] = ()  # that turn a group's names into transformers' keys
        self.spelling = Spelling()  # that turns those into the source's
        self.loading_rules: Sequence[Any] = ()  # that turn its keys back into its names
        self.floats: dict[str, str] = {}  # the FP8 weights that are written in float, with the reasons
        self.served = {name: each.declared for name, each in self.weights.items()}  # by key
        self.input_scales: set[str] = set()  # the keys of those from the source that have been written
        self.has_only_powers_of_two = True  # among the scales that have been

    @functools.cached_property
    def carried(self) -> CarriedTensors:
        # An engine has them from its start, and they belong to no one stage of a pipeline.
        origin = self.origin if self.state.stage is None else dataclasses.replace(self.origin, tensors={})
        return CarriedTensors(self.state.model, origin, {key for group in self.groups for key in group.keys})

    def check_recipes(self, names: Iterable[str]) -> None:
        weights = {name.removesuffix(".weight"): self.weights[name] for name in names}
        for name, each in weights.items():
            if each.recipe_name not in STORAGE:
                raise Error(
                    f"No serving format holds the recipe {each.recipe_name!r} of {name}. "
                    "Use fp8bridge.save, or a named recipe."
                )
        self.convention.check({name: each.declared for name, each in weights.items()})

    def config(self) -> dict[str, Any] | None:
        """Returns the `quantization_config`, or None if no layer is in FP8. It is final once all is written."""
        layers = {
            ExportedLayer((name,)): each.declared for name, each in self.weights.items() if each.kind.takes_recipe
        }
        unknown = conventions.unknown_keys(self.origin.quantization)
        return unknown | self.convention.config(layers, ()) if self.weights else None

    def tensors(self, is_wanted: bool = True) -> Iterator[dict[str, Tensor]]:
        """Yields the tensors a few at a time. On a mesh this is a collective, and only ranks that want them get any."""
        return (self._gathered(group, is_wanted) for group in self.groups)

    def carried_tensors(self) -> Iterator[dict[str, Tensor]]:
        """Yields the source's unused tensors, after `tensors` and with no collective.

        At its end, it warns of what is lost or out of date.
        """
        dtype = next(self.state.model.parameters()).dtype
        for key, each in self.carried.tensors():
            yield self._entries(key, each, dtype) if isinstance(each, FileFp8Tensor) else {key: each.clone()}
        unwritten = self.origin.input_scales.keys() - self.input_scales - self.origin.left.keys()
        self.carried.lose(_input_scale_keys(unwritten), "the recipe takes no static input scales from a file")
        self.carried.warn()

    def on_meta(self) -> dict[str, Tensor]:
        """Returns what `tensors` and `carried_tensors` will yield, on the meta device. It reads no weight."""
        found: dict[str, Tensor] = {}
        for group in self.groups:
            own = {name: self._on_meta(name, group.keys[0] in self.served) for name in group.names}
            found |= self._as_saved(group, own, {})
        dtype, entries = next(self.state.model.parameters()).dtype, dict[str, Tensor]()
        for key, each in (found | self.carried.on_meta()).items():
            if not isinstance(each, FileFp8Tensor):
                entries[key] = each
            elif (recipe := self.served.get(key)) is None:
                entries[key] = torch.empty(each.shape, dtype=dtype, device="meta")
            else:
                block = recipe.weight.block
                parts = _on_meta(each.parts.codes, block)
                static = recipe.input_scale and each.recipe.input_scale
                entries |= self.convention.encode(key, parts, recipe._replace(input_scale=static))
        return entries

    def _on_meta(self, name: str, is_served: bool) -> Tensor:
        own = self.state.tensors[name]
        return self.weights[name].on_meta() if is_served else torch.empty(own.shape, dtype=own.dtype, device="meta")

    def has_changed_weights(self) -> bool:
        """Returns whether the model differs from its source, or that is not there to tell. It is a collective."""
        mesh = self.state.mesh
        for _ in self.tensors():
            if self.carried.changed and mesh is None:
                break
        files = self.carried.file.tensors  # a save of this very model may have replaced them
        own = bool(self.carried.changed), bool(files) and input_scales_of(files) == self.origin.input_scales
        changed, has_source = zip(*agreement.gather_objects(mesh, own).values(), strict=True)
        return any(changed) or not any(has_source)

    @torch.no_grad()
    def _gathered(self, group: SavedGroup, is_wanted: bool) -> dict[str, Tensor]:
        wholes = {name: _whole(self.state, name) for name in group.names}
        if group.keys[0] not in self.served:  # an adapter has been added in fp32
            wholes = {name: each.to(self.state.tensors[name].dtype) for name, each in wholes.items()}
        return agreement.together(self.state.mesh, lambda: self.encoded(group, wholes) if is_wanted else {})

    def encoded(self, group: SavedGroup, wholes: dict[str, Tensor], keys: Mapping[str, str] = {}) -> dict[str, Tensor]:
        """Returns a group's tensors as the file holds them.

        For one expert, as a stack of one, `keys` has its own key for each of the first expert's.
        """
        is_served = group.keys[0] in self.served
        own = {name: self.weights[name].coded(each) if is_served else as_floats(each) for name, each in wholes.items()}
        entries: dict[str, Tensor] = {}
        for key, each in self._as_saved(group, own, keys).items():
            self.carried.compare(key, each)
            if isinstance(each, FileFp8Tensor):
                entries |= self._entries(key, each, wholes[group.names[0]].dtype)
            else:
                is_shared = group.is_converted or group.names[0] in self.state.ties
                entries[key] = each.clone(memory_format=torch.contiguous_format) if is_shared else each
        return entries

    def _as_saved(self, group: SavedGroup, own: dict[str, Any], keys: Mapping[str, str]) -> dict[str, Tensor]:
        if not group.is_converted:
            return dict(zip(group.keys, own.values(), strict=True))
        saved = self.spelling.applied(weight_conversions.as_saved(self.state.model, own, self.rules))
        assert saved.keys() == set(keys or group.keys), "the conversion is the one that ran on the meta device"
        return {keys.get(key, key): each for key, each in saved.items()}

    def _entries(self, key: str, coded: FileFp8Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
        recipe = self.served.get(key)
        if recipe is None or (parts := self.convention.in_own_blocks(key, coded.parts, recipe)) is None:
            return {key: coded.dequantized(dtype)}
        static = recipe.input_scale and coded.recipe.input_scale
        if static and key in self.origin.input_scales and static in self._scales_of_source:
            static = self.origin.input_scales[key]  # its own, where a stack has run on the largest
            self.input_scales.add(key)
        self.has_only_powers_of_two &= bool((torch.frexp(parts.scale)[0] == 0.5).all())
        return self.convention.encode(key, parts, recipe._replace(input_scale=static))

    @functools.cached_property
    def _scales_of_source(self) -> set[float]:
        return set(self.origin.input_scales.values())


def _input_scale_keys(weights: Iterable[str]) -> list[str]:
    return [f"{key.removesuffix('.weight')}.input_scale" for key in weights]


class Weight:
    """Gives the codes and scales that the model multiplies by, for a weight that is stored or trains in FP8."""

    def __init__(self, state: State, name: str, origin: Origin, held: FsdpRecords) -> None:
        self.name, self.module, self.parameter = name, state.owner(name), name.rpartition(".")[2]
        scheme: Any = adapters.existing_scheme(self.module, self.parameter)
        self.kind = kinds.claimed(self.module)[self.parameter]
        self.is_transposed = self.kind.is_transposed
        self.shape, local = state.tensors[name].shape, dtensors.local_part(state.tensors[name])
        description = adapters.describe(self.module, self.parameter)
        self.recipe_name = state.recipes.get(name) or description.served_recipe or scheme.recipe
        self.amaxes = {} if description.scales == "delayed" else description.amaxes
        self.trained = dithering.forward_cast(self.module, self.parameter, held)
        self.cast = self._cast(local, self.recipe_name)
        if self.trained is not None and self.recipe_name == "weight_only" and name not in state.recipes:
            self.cast = self.cast._replace(block=self.trained.cast.block)  # beside float inputs, any blocks will do
        input_scale = local.recipe.input_scale if type(local) is Fp8Tensor else None
        if input_scale is None and "input" in self.amaxes and self.recipe_name == "tensorwise":
            input_scale = scale_for(max(float(self.amaxes["input"]), self.cast.least_amax))
        activation = STORAGE.get(self.recipe_name, STORAGE["weight_only"]).activation
        self.recipe = StorageRecipe(self.cast, activation, input_scale)
        is_named = name in state.recipes or records.of(self.module).is_named_weight_only
        is_default = self.recipe_name == "weight_only" and not is_named
        self.has_scheme_of_source = is_default and is_fp8(local)
        if self.has_scheme_of_source:
            self._take_scheme_of(origin, local)

    def _take_scheme_of(self, origin: Origin, local: Tensor) -> None:
        """Takes the source's recipe for inputs, which by default stay float here and are rounded when served."""
        block = local.recipe.weight.block if type(local) is Fp8Tensor else self.cast.block
        block = PER_TENSOR if type(local) is not Fp8Tensor and unpack(local).block == PER_TENSOR else block
        static = origin.largest_input_scales.get(self.name) if block in (PER_TENSOR, PER_ROW) else None
        name = "tensorwise" if static else _RECIPE_OF_BLOCK.get(block)
        if name and self.kind.takes_recipe and (static or block in origin.layout.rounding_inputs):
            self.cast, self.recipe_name = self.cast._replace(block=block), name
            self.recipe = StorageRecipe(self.cast, STORAGE[name].activation, static)

    @property
    def declared(self) -> StorageRecipe:
        """Returns as much of the recipe as a config says, so that two which are declared alike are equal."""
        activation, input_scale = self.recipe.activation, self.recipe.input_scale
        return StorageRecipe(MX if self.recipe.is_mx else Cast(self.cast.block), activation, input_scale and 1.0)

    def _cast(self, local: Tensor, recipe: str) -> Cast:
        """Returns the weight's cast, with the recipe's blocks, however sharding has cut them since."""
        cast = STORAGE.get(recipe, STORAGE["weight_only"]).weight
        if type(local) is Fp8Tensor and (
            recipe != "weight_only" or local.recipe.weight.block not in (PER_ROW, PER_TENSOR)
        ):
            return local.recipe.weight
        if is_fp8(local) and recipe == "weight_only" and unpack(local).block == PER_GROUP:
            return Cast(PER_GROUP, unpack(local).codes.dtype)  # from an MXFP8 file, in a class that has float scales
        if is_fp8(local):
            block = unpack(local).block  # in a stack, one that spans an expert's rows has their number
            has_tiles = min(block) > 1 if self.kind.is_stack else block[not self.is_transposed] > 1
            is_tiled = recipe == "weight_only" and has_tiles and type(local) is not Fp8Tensor
            return cast._replace(block=PER_TILE if is_tiled else cast.block, dtype=unpack(local).codes.dtype)
        return cast

    def on_meta(self) -> FileFp8Tensor:
        """Returns a linear layer's or a stack's weight as it will be written, on the meta device."""
        block = self.cast.block[::-1] if self.is_transposed else self.cast.block
        block = (1, *block) if self.kind.is_stack else block
        codes = torch.empty(self.shape, dtype=self.cast.dtype, device="meta")
        return FileFp8Tensor(_on_meta(codes, block), self.recipe)

    def coded(self, whole: Tensor, cast: Cast | None = None) -> FileFp8Tensor:
        """Returns the weight's codes. A float matrix may be given another cast than its own."""
        if is_fp8(whole):
            coded = FileFp8Tensor.of(whole, self.recipe)
        elif self.kind.is_stack:
            matrix = stacks.quantize(whole, self.cast, self.is_transposed, trained=self.trained)
            coded = FileFp8Tensor.of(Fp8Tensor(matrix, shape=whole.shape), self.recipe)
        else:
            # A calibrated amax holds only for the weight by itself, in its own cast.
            trained = self.trained._replace(amax=None) if cast and self.trained else self.trained
            coded = FileFp8Tensor(rounding.quantize(whole, cast or self.cast, trained=trained), self.recipe)
        if not coded.parts.scale.isfinite().all():
            layer = self.name.removesuffix(".weight")
            raise Error(f"The weight of {layer} holds NaN or inf. Export a checkpoint from before the run diverged.")
        return coded


def _runs_in_fp8(state: State, name: str) -> bool:
    if name in state.recipes:
        return True
    path, _, parameter = name.rpartition(".")
    if path not in state.modules or parameter not in kinds.claimed(state.modules[path]):
        return False
    scheme = adapters.existing_scheme(state.modules[path], parameter)
    # A state dict that the caller gives may have floats for a stored weight.
    return scheme is not None and (scheme.mode == "train" or is_fp8(dtensors.local_part(state.tensors[name])))


def without_stale_scales(source: Origin, make: Callable[[], FileWriter], measures_cache: bool = False) -> Origin:
    """Returns the source without its input and KV-cache scales, if the weights have changed. It is a collective."""
    cache = [key for key in source.tensors if ATTENTION_SCALE.search(key)]
    if not (source.input_scales or cache) or not (writer := make()).has_changed_weights():
        return source
    # A model that has run on the file's static scales has said so when it dropped them.
    is_carried = any(each.recipe.input_scale and each.has_scheme_of_source for each in writer.weights.values())
    lost = [*(_input_scale_keys(source.input_scales) if is_carried else ()), *(() if measures_cache else cache)]
    message = (
        f"The weights have changed since they were loaded, or their source is gone, so {listed(lost)} is not written. "
        "Engines will do without. For new scales, pass calibration= to prepare, or kv_cache= to export."
    )
    agreement.together(writer.state.mesh, lambda: warn(message) if lost else None)
    return source.without_static_scales()


def check_is_exportable(state: State, takes_stage: bool = False) -> None:
    """Refuses a model that cannot be written, with no collective. It reads offloaded weights into `state`."""
    state.read_offloaded()
    if unmerged := [name for name in state.tensors if ".lora_" in name or ".base_layer." in name]:
        raise Error(
            f"The model has unmerged LoRA or other adapters ({listed(unmerged)}). "
            "Call merge_and_unload(), or serve them apart."
        )
    for name, each in state.tensors.items():
        local = gather_weight.unwrapped(dtensors.local_part(each))
        module, is_plain = state.modules.get(name.rpartition(".")[0]), type(local) in (Tensor, nn.Parameter)
        description = Description() if module is None else adapters.describe(module)
        if description.is_transformed:
            raise Error(
                f"{name} is right only beside its rescaled or rotated input, or a low-rank branch, and no serving "
                "format holds those. Calibrate with 'max', 'mse' or 'gptq', or use fp8bridge.save."
            )
        other = description.other_format
        if other or not (is_plain or is_fp8(local)):
            raise Error(
                f"{name} is quantized to {other or type(local).__name__}, which fp8bridge does not write. "
                "Export the model with the library that quantized it."
            )
    if empty := [name for name, each in state.tensors.items() if each.is_meta]:
        raise Error(f"{listed(empty)} is on the meta device. Load the model's weights first.")
    if state.stage is not None and not takes_stage:
        raise Error(
            "This is one stage of a pipeline. Save all stages with fp8bridge.save, load that folder into the whole "
            "model, and export it."
        )


def _whole(state: State, name: str) -> Tensor:
    own = state.tensors[name]
    whole: Tensor = lora.merged(state, name) if name in state.adapters else gather_weight.unwrapped(dtensors.whole(own))
    if name in state.adapters and is_fp8(local := dtensors.local_part(own)):
        whole = updated(dtensors.whole(own), whole, local)
    mask = state.tensors.get(name.removesuffix("weight") + MASK)
    return whole if mask is None else whole * dtensors.whole(mask).to(whole.device)


def updated(stored: Tensor, values: Tensor, like: Tensor) -> Tensor:
    """Returns a whole stored weight as a merge would leave it. An adapter that adds nothing changes no code."""
    return stored if values.equal(storing.whole_floats(stored)) else writes.updated(stored, values, like)


def _on_meta(codes: Tensor, block: Block) -> Scaled:
    return Scaled(codes, torch.empty(grid(codes.shape, block), dtype=torch.float32, device="meta"), block)
