"""`mtq.quantize`, held to the layers that `prepare` has chosen, and undone if a later step refuses."""

import contextlib
import copy
import io
from collections.abc import Iterator
from typing import Any

from modelopt.torch import quantization as mtq
from torch import nn

from fp8bridge import batches
from fp8bridge._torch.modules import Convolution, own_children
from fp8bridge.adapters.modelopt import quantizers
from fp8bridge.adapters.protocol import PrepareJob, Scheme
from fp8bridge.errors import Error


def config_of(scheme: Scheme) -> dict[str, Any]:
    return scheme.config or (quantizers.config_for(scheme.recipe) if scheme.recipe in quantizers.RECIPES else {})


def insert_quantizers(job: PrepareJob) -> None:
    is_own_config, chosen = job.scheme.config is not None, {*job.new.values(), *job.experts}
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            mtq.quantize(job.model, config_of(job.scheme) | {"algorithm": None})
    except Exception as error:
        raise Error(f"ModelOpt refuses this model or config: {error}") from error
    follows_config = is_own_config and job.scheme.mode == "train"
    for module in job.model.modules():
        has_matrix = any(each.dim() > 1 for each in module.parameters(recurse=False))
        if module in job.unwanted or (
            module not in chosen and not (follows_config or (is_own_config and not has_matrix))
        ):
            for quantizer in quantizers.own(module):
                quantizer.disable()
        if not is_own_config:
            _complete_recipe(module, job.scheme.recipe, chosen)
    for name, quantizer in quantizers.enabled(job.model):
        if quantizer.num_bits != quantizers.E4M3:
            raise Error(f"The config gives {name} num_bits={quantizer.num_bits}, which is not FP8. Use (4, 3).")
    recipes = {quantizers.recipe_of(module) for module in chosen if quantizers.rounds_weight(module)}
    if not recipes and not job.experts:
        raise Error(
            "Nothing to convert: the ModelOpt config enables no weight quantizer on a layer that is not skipped. "
            "Enable some, or skip fewer layers."
        )
    weights = (quantizers.pair_of(module)[0] for module in chosen if quantizers.rounds_weight(module))
    if job.scheme.mode == "inference" and not all(map(quantizers.cast_of, weights)):
        raise Error("mode='inference' stores a scale for a tensor, a row or a block. Use such a config.")


def _complete_recipe(module: Any, recipe: str, chosen: set[nn.Module]) -> None:
    """What a pattern of names cannot say."""
    if module in chosen and recipe == "rowwise" and isinstance(module, Convolution):
        module.input_quantizer = type(module.input_quantizer)(
            mtq.config.QuantizerAttributeConfig(**quantizers.PER_TENSOR)
        )
    if (
        recipe in ("tensorwise", "rowwise")
        and own_children(module).get("to_q") in chosen
        and hasattr(module, "q_bmm_quantizer")
    ):
        for name in quantizers.ATTENTION:
            getattr(module, name).set_from_attribute_config(quantizers.PER_TENSOR | {"enable": True})


@contextlib.contextmanager
def on_failure(model: nn.Module) -> Iterator[None]:
    """Restores classes and attributes, not the values in tensors. The random state is put back in any case."""
    before = [(module, type(module), _attributes(module)) for module in model.modules()]
    # Tables are refilled in place, because the handles of hooks refer to them.
    tables = [(each, dict(each)) for *_, attributes in before for each in attributes.values() if isinstance(each, dict)]
    try:
        with batches.keeping_random_state():
            yield
    except BaseException:
        for table, items in tables:
            table.clear()
            table.update(items)
        for module, cls, attributes in before:
            object.__setattr__(module, "__class__", cls)
            vars(module).clear()
            vars(module).update(attributes)
        raise


def _attributes(module: nn.Module) -> dict[str, Any]:
    own_record = "_dm_attribute_manager"  # ModelOpt's, of a module that it has converted before
    copied = (name for name, value in vars(module).items() if name == own_record or isinstance(value, list))
    return vars(module) | {name: (copy.deepcopy if name == own_record else list)(vars(module)[name]) for name in copied}
