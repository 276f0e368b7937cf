"""diffusers' `save_pretrained` cannot write a stored FP8 weight."""

import functools
import inspect
from typing import Any

from torch import Tensor

from fp8bridge.errors import Error, warn
from fp8bridge.formats import conventions, encoding
from fp8bridge.formats.coded import Coded
from fp8bridge.formats.state import State, listed
from fp8bridge.parallel import collectives, dtensors
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.patches.transformers.saving import has_stored_weights, save_safely, with_attributes, writes_here
from fp8bridge.tensor.recipes import STORAGE
from fp8bridge.tensor.wrappers import as_floats


def _edits() -> list[Edit]:
    from diffusers.configuration_utils import FrozenDict
    from diffusers.models.modeling_utils import ModelMixin

    upstream = ModelMixin.save_pretrained

    @functools.wraps(upstream)
    def save(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not has_stored_weights(model):
            return upstream(model, *args, **kwargs)
        state = State(model)
        collectives.together(state.mesh, state.read_offloaded)
        call = inspect.signature(upstream).bind(model, *args, **kwargs)
        is_leader = writes_here(state, call)
        weights = {name: encoding.Weight(state, name) for name in state.tensors if encoding.runs_in_fp8(state, name)}
        quantization = {"quant_method": conventions.OWN_METHOD, "recipe": _recipe(state, weights)}
        tensors: dict[str, Tensor] = {}
        for name in (name for name in state.tensors if not state.is_bookkeeping(name)):
            encode = functools.partial(_entries, name, dtensors.whole(state.tensors[name]), weights.get(name))
            tensors |= collectives.together(state.mesh, encode if is_leader else dict)
        config = FrozenDict({**model.config, "quantization_config": quantization})
        with with_attributes(model, hf_quantizer=None, state_dict=lambda: tensors, _internal_dict=config):
            return collectives.together(state.mesh, lambda: save_safely(upstream, call) if is_leader else None)

    return [Edit(ModelMixin, "save_pretrained", save)]


def _recipe(state: State, weights: dict[str, encoding.Weight]) -> str:
    if empty := [name for name, each in state.tensors.items() if each.is_meta]:
        raise Error(f"{listed(empty)} is on the meta device. Load the model's weights first.")
    if unmerged := [name for name in state.tensors if ".base_layer." in name]:
        raise Error(f"The model has LoRA layers ({listed(unmerged)}). Unload them, and save the adapter apart.")
    recipes = {each.served.recipe for each in weights.values() if each.kind.takes_recipe} or {"weight_only"}
    if len(recipes) > 1 or not recipes <= STORAGE.keys():
        raise Error(
            f"A diffusers folder holds one named recipe, and the model has {listed(recipes)}. Use fp8bridge.save."
        )
    return recipes.pop()


def _entries(name: str, whole: Tensor, weight: encoding.Weight | None) -> dict[str, Tensor]:
    if weight is None:
        return {name: whole.cpu()}
    coded = weight.coded(whole)
    found = (
        _in_layout(coded, each)
        for each in (weight.cast.block, *conventions.USUAL_BLOCKS)
        if each in conventions.USUAL_BLOCKS or weight.scaling.is_mx
    )
    exact = next((each for each in found if each is not None), None)
    if exact is None:
        warn(f"{name} will be float, with the values that the model has: the format has no such blocks.")
        return {name: as_floats(whole).cpu()}
    return {key: each.cpu() for key, each in encoding.entries(name, exact, "weight_scale").items()}


def _in_layout(coded: Coded, layout: tuple[int, int]) -> Coded | None:
    return next(
        (each for block in conventions.blocks_for(coded.dim(), layout) if (each := coded.in_blocks(block)) is not None),
        None,
    )


PATCH = Patch(
    name="diffusers-save-pretrained",
    module="diffusers.models.modeling_utils",
    errors=["Attempted to access the data pointer on an invalid python storage"],
    report_url=None,
    has_defect=lambda: True,  # it knows nothing of fp8bridge's weights
    edits=_edits,
)
