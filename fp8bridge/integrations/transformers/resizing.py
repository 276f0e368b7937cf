"""`resize_token_embeddings` builds a new float head, and cannot give an FP8 embedding another shape."""

import functools
from typing import Any

import torch
from torch import nn

from fp8bridge import adapters, ties
from fp8bridge.errors import warn
from fp8bridge.parallel import dtensors
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.planning import checks, conversion, targets
from fp8bridge.tensor.wrappers import dequantized, is_fp8


def _edits() -> list[Edit]:
    from transformers.modeling_utils import PreTrainedModel

    upstream = PreTrainedModel.resize_token_embeddings

    @functools.wraps(upstream)
    def resize(model: Any, *args: Any, **kwargs: Any) -> Any:
        is_query = all(each is None or isinstance(each, bool) for each in (*args, *kwargs.values()))
        before = {} if is_query else _vocabulary_layers(model)
        schemes = {name: scheme for name, target in before.items() if (scheme := targets.scheme_of(target))}
        if not schemes or dtensors.mesh_of(model) is not None:
            return upstream(model, *args, **kwargs)
        originals = _make_float(model, [before[name].weight for name in schemes])
        try:
            out = upstream(model, *args, **kwargs)
        except BaseException:
            for holder, weight in originals:
                setattr(holder.module, holder.parameter, weight)
            raise
        _convert_again(model, before, schemes)
        return out

    return [Edit(PreTrainedModel, "resize_token_embeddings", resize)]


def _vocabulary_layers(model: Any) -> dict[str, targets.Target]:
    """Returns the input and output embeddings, with all that is tied to them."""
    found, ends = targets.find(model), (model.get_input_embeddings(), model.get_output_embeddings())
    weights = {id(target.matrix) for target in found if target.module in ends and target.matrix is not None}
    return {target.name: target for target in found if id(target.matrix) in weights}


def _make_float(model: nn.Module, weights: list[torch.Tensor]) -> list[tuple[ties.Holder, torch.Tensor]]:
    holders, originals = ties.holders(model), []
    for weight in filter(is_fp8, weights):
        floats = nn.Parameter(dequantized(weight), requires_grad=False)
        for holder in holders.pop(id(weight), []):
            setattr(holder.module, holder.parameter, floats)
            originals.append((holder, weight))
    return originals


@torch.no_grad()
def _convert_again(model: nn.Module, before: dict[str, targets.Target], schemes: dict[str, Any]) -> None:
    after = {target.name: target for target in targets.find(model)}
    for name in schemes.keys() & after.keys():
        scheme, target = schemes[name], after[name]
        if not adapters.load(scheme.backend).converts_single_layers and target.module is not before[name].module:
            warn(f"Resizing has replaced the FP8 layer {name} by a float one. Resize the model before prepare.")
            del schemes[name]
    lost = {
        after[name]: scheme for name, scheme in schemes.items() if name in after and not targets.scheme_of(after[name])
    }
    conversion.convert(model, lost, conversion.need_in(model), set())
    checks.watch(model, {target.module for target in lost})


PATCH = Patch(
    name="transformers-resize",
    module="transformers.modeling_utils",
    errors=[
        "No error: after resize_token_embeddings, an FP8 output head is float",
        "Assigning .data of another shape or device is not supported on an FP8 tensor",
    ],
    edits=_edits,
)
