"""The quantizer that transformers makes for an `Fp8Config`. Pickled models name it."""

import functools
from typing import Any

from transformers.integrations.deepspeed import deepspeed_config, is_deepspeed_zero3_enabled
from transformers.modeling_utils import PreTrainedModel
from transformers.quantizers import HfQuantizer

from fp8bridge.errors import Error
from fp8bridge.formats import weight_conversions
from fp8bridge.formats.read.model_files import ModelFiles
from fp8bridge.formats.read.reader import FileReader
from fp8bridge.integrations import pretrained
from fp8bridge.integrations.transformers import fp8_files
from fp8bridge.parallel import dtensors
from fp8bridge.patches.ledger import Edit
from fp8bridge.planning import static_scales


class TransformersFp8Quantizer(HfQuantizer):  # type: ignore[misc]
    """Stores or prepares a model's weights as it loads. `transformers-fp8-files` hands it the file."""

    is_trainable = is_compileable = True

    def __init__(self, quantization_config: Any, **options: Any) -> None:
        super().__init__(quantization_config, **options | {"pre_quantized": False})
        self.has_loaded, self.stored_names = False, set[str]()

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        if not fp8_files.is_supported():
            raise Error(
                "Fp8Config needs transformers 5.4. Upgrade it, or build the model, prepare it and call fp8bridge.load."
            )
        pretrained.check_patch(fp8_files.PATCH.name)

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **options: Any) -> None:
        if options.get("device_map") and checkpoint_files and self.quantization_config.mode == "inference":
            file = ModelFiles(checkpoint_files).decode()
            reader = FileReader(model, file, weight_conversions.loading_rules(model, file.tensors))
            self.stored_names = pretrained.stored_names(reader, self.quantization_config)

    def store_from(self, model: Any, reader: FileReader, load_config: Any) -> Any:
        from transformers.integrations.accelerate import get_device
        from transformers.utils import logging

        for name, source in model.all_tied_weights_keys.items():  # early, so that a tied pair gets one decision
            if name not in reader.found and not dtensors.is_sharded(model.get_parameter_or_buffer(name)):
                setattr(*reader.place(name), model.get_parameter_or_buffer(source))
        return pretrained.store(
            reader,
            self.quantization_config,
            lambda name: get_device(load_config.device_map or {"": "cpu"}, name),
            load_config.disk_offload_folder,
            functools.partial(logging.tqdm, desc="Loading FP8 weights"),
        )

    def param_element_size(self, model: Any, param_name: str, param: Any) -> float:
        return 1 if param_name in self.stored_names else param.element_size()

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        static_scales.accept(model)
        self.stored_names = set()
        if self.quantization_config.mode == "train":  # its weights are floats, and are trained and saved as such
            weight_conversions.forget_quantizer(model)
            if is_deepspeed_zero3_enabled():
                _partition(model)
        return model

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True


def _partition(model: Any) -> None:
    """Partitions a model for ZeRO-3, as transformers does where there is no quantizer.

    Else the engine would move all of it to each device.
    """
    import deepspeed

    settings = deepspeed.zero.Init(config_dict_or_path=deepspeed_config())
    for each in model.parameters():
        each.data = each.data.to(settings.dtype) if each.is_floating_point() else each.data
    for each in model.buffers():
        each.data = each.data.to(settings.local_device)
    deepspeed.zero.Init(module=model, config_dict_or_path=deepspeed_config())


def edits() -> list[Edit]:
    if not fp8_files.is_supported():
        return []
    upstream = PreTrainedModel._finalize_model_loading

    def finalize(model: Any, load_config: Any, loading_info: Any) -> Any:
        """Prepares the model for training, after the ties are made and before Accelerate hooks the layers."""
        info, quantizer = upstream(model, load_config, loading_info), load_config.hf_quantizer
        if isinstance(quantizer, TransformersFp8Quantizer) and not quantizer.has_loaded:
            quantizer.has_loaded = True
            if quantizer.quantization_config.mode == "train":
                pretrained.prepare_for_training(model, quantizer.quantization_config)
        return info

    return [Edit(PreTrainedModel, "_finalize_model_loading", staticmethod(finalize))]
