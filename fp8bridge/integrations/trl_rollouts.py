"""TRL sends float weights and no scales to the vLLM engine that it starts, which is wrong for an FP8 folder's engine.

Such an engine gets the model's export instead. TRL 1.21 refuses to start one, and no longer needs to.
"""

import functools
import math
from types import SimpleNamespace
from typing import Any

from torch import nn

from fp8bridge.errors import Error
from fp8bridge.formats.conventions.protocol import method_of
from fp8bridge.formats.source import origin, source_names
from fp8bridge.formats.write.export import ExportedTensors, export_tensors
from fp8bridge.formats.write.transformers_preview import COMPRESSED, HUB
from fp8bridge.patches.ledger import Edit, Patch, TooOldError, with_attributes

_FORMATS = {COMPRESSED: COMPRESSED, "fp8": HUB, "mxfp8": HUB}


def _tensors_for_engine(model: nn.Module) -> ExportedTensors | None:
    """Returns the model's weights as the folder that it came from holds them, or None if that is no FP8 folder."""
    source = origin.known_in(model)
    if source is None or not source.quantization:
        return None
    remedy = (
        "Write the folder with fp8bridge.export or convert, and load it with "
        "Fp8Config(mode='train', recipe=...) and the folder's recipe, or with Fp8Config() for LoRA."
    )
    if (format := _FORMATS.get(method_of(source.quantization) or "")) is None:
        raise Error(f"No weights can be sent to an engine that starts from {source.folder}. {remedy}")
    tensors = export_tensors(model, format)
    sent = {name: math.prod(shape) for name, _, shape in tensors.metadata()}
    held = {name: each.numel() for name, each in source_names.files_of(source).raw.items()}
    for key in sorted(sent.keys() | held.keys()):
        if key.endswith(("weight_scale", "weight_scale_inv", "input_scale")) and sent.get(key) != held.get(key):
            raise Error(f"The engine starts from {source.folder}, which differs from the model in {key}. {remedy}")
    return tensors


def _edits() -> list[Edit]:
    from trl.generation import vllm_generation

    generation: Any = vllm_generation.VLLMGeneration
    if not hasattr(generation, "_iter_named_params"):
        raise TooOldError
    start, sync = generation._init_vllm, generation.sync_weights

    @functools.wraps(start)
    def start_engine(self: Any) -> None:
        if self.mode != "colocate" or _tensors_for_engine(self.model) is None:
            return start(self)  # type: ignore[no-any-return]
        as_if_float = SimpleNamespace(from_pretrained=lambda *args, **kwargs: SimpleNamespace(to_dict=dict))
        with with_attributes(vllm_generation, AutoConfig=as_if_float):
            start(self)

    @functools.wraps(sync)
    def sync_weights(self: Any) -> None:
        if self.mode != "colocate" or (tensors := _tensors_for_engine(self.model)) is None:
            return sync(self)  # type: ignore[no-any-return]
        if self.enable_sleep_mode:
            vllm_generation.empty_cache()
            self.llm.wake_up(tags=["weights"])
            self._llm_weights_sleeping = False
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": tensors})
        self.llm.reset_prefix_cache()
        self.llm.llm_engine.reset_encoder_cache()

    return [Edit(generation, "_init_vllm", start_engine), Edit(generation, "sync_weights", sync_weights)]


PATCH = Patch(
    name="trl-rollouts",
    module="trl.generation.vllm_generation",
    errors=["but the weight sync sends unquantized weights, which a quantized engine can't load"],
    edits=_edits,
)
