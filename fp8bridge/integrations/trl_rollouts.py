"""TRL sends float weights and no scales to the vLLM engine that it starts, which is wrong for an FP8 folder's engine.

Such an engine gets the model's export instead. TRL 1.21 refuses to start one, and no longer needs to.
"""

import functools
import math
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from fp8bridge.errors import Error
from fp8bridge.formats.conventions.protocol import method_of
from fp8bridge.formats.read import model_files
from fp8bridge.formats.read.model_files import ModelFiles
from fp8bridge.formats.write.export import ExportedTensors, export_tensors
from fp8bridge.formats.write.transformers_preview import COMPRESSED, HUB
from fp8bridge.io import hub, lookup
from fp8bridge.patches.ledger import Edit, Patch, TooOldError, with_attributes

_FORMATS = {COMPRESSED: COMPRESSED, "fp8": HUB, "mxfp8": HUB}


def _tensors_for_engine(model: Any) -> ExportedTensors | None:
    """Returns the model's weights as the engine's folder holds them, or None if that is no FP8 folder."""
    name = str(model.name_or_path)
    folder = Path(name) if Path(name).is_dir() else next(iter(hub.cached_snapshots(name)), None)
    config = model_files.config_in(folder)[0]
    if folder is None or not config or not model_files.holds_fp8(held := ModelFiles(lookup.weight_files(folder)).raw):
        return None
    remedy = (
        "Write the folder with fp8bridge.export or convert, without calibration. Load it with "
        "Fp8Config(mode='train', recipe=...) and the folder's recipe, or with Fp8Config() for LoRA."
    )
    if any(key.endswith(("input_scale", "k_scale")) for key in held):
        raise Error(f"The engine starts from {folder}, whose static scales would not hold after an update. {remedy}")
    if (format := _FORMATS.get(method_of(config) or "")) is None:
        raise Error(f"No weights can be sent to an engine that starts from {folder}. {remedy}")
    tensors = export_tensors(model, format)
    sent = {key: math.prod(shape) for key, _, shape in tensors.metadata()}
    for key in sorted(key for key in sent.keys() | held.keys() if key.endswith(("weight_scale", "weight_scale_inv"))):
        if key not in held or sent.get(key) != held[key].numel():
            raise Error(f"The engine starts from {folder}, which differs from the model in {key}. {remedy}")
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
