"""The quantizer that diffusers makes for an `Fp8Config`. Pickled models name it."""

from typing import Any

import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.quantizers import DiffusersQuantizer

from fp8bridge.errors import Error
from fp8bridge.formats.read.model_files import ModelFiles
from fp8bridge.formats.read.reader import FileReader
from fp8bridge.formats.source import accounting, origin
from fp8bridge.integrations import pretrained
from fp8bridge.integrations.diffusers import single_file
from fp8bridge.planning import static_scales


class DiffusersFp8Quantizer(DiffusersQuantizer):  # type: ignore[misc]
    is_serializable = is_trainable = is_compileable = use_keep_in_fp32_modules = True

    def __init__(self, quantization_config: Any, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self.dtype: torch.dtype | None = None
        self.paths: list[str] = []

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        for name in ("diffusers-fp8-files", "diffusers-single-file"):
            pretrained.check_patch(name)

    def update_torch_dtype(self, torch_dtype: Any) -> Any:
        self.dtype = torch_dtype
        return torch_dtype

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        self.paths = checkpoint_files
        return loaded_keys

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        return single_file.decoded(state_dict) if single_file.has_bare_codes(state_dict) else state_dict

    def store_from(self, model: Any, file: ModelFiles, device_map: Any, offload_folder: Any) -> dict[str, Any]:
        """Returns the tensors that are left to diffusers."""
        places = device_map or {"": "cpu"}

        def device_of(name: str) -> Any:
            return places[max((key for key in places if not key or f"{name}.".startswith(f"{key}.")), key=len)]

        _, rest, on_disk = pretrained.store(
            FileReader(model, file), self.quantization_config, device_of, offload_folder
        )
        if on_disk:
            from accelerate.utils import save_offload_index

            save_offload_index(on_disk, offload_folder)
        return rest

    def get_special_dtypes_update(self, model: Any, torch_dtype: Any) -> dict[str, torch.dtype]:
        """Tells the planning of a device map which weights will take one byte."""
        if not self.paths or self.quantization_config.mode == "train":
            return {}
        reader = FileReader(model, ModelFiles(self.paths).decode())
        return dict.fromkeys(pretrained.stored_names(reader, self.quantization_config), torch.uint8)

    def _process_model_before_weight_loading(self, model: Any, state_dict: Any = None, **options: Any) -> None:
        """Stores the FP8 weights of `from_single_file`, which alone passes its tensors here."""
        if single_file.has_bare_codes(state_dict or {}):  # older versions do not call `maybe_update_state_dict`
            raise Error(
                "from_single_file would drop the scales of these FP8 weights. "
                "Make the Fp8Config on a line before that call."
            )
        if state_dict is None or self.quantization_config.mode == "train":
            return
        for each in model.parameters():  # it builds the model in fp32, and casts each tensor as it loads
            each.data = each.data.to(self.dtype or each.dtype) if each.dim() > 1 else each.data
        reader = FileReader(model, file := ModelFiles((), state_dict, "The single file"))
        missing = model.state_dict().keys() - reader.found.keys()
        accounting.check_missing(model, missing, reader.spare, {}, reader.has_fp8, file.where)
        origin.pin(reader)
        rest = self.store_from(model, file, None, None)
        for key in state_dict.keys() - rest.keys():
            del state_dict[key]

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        """Leaves a prepared model, which may be cast and is saved like any other."""
        if self.quantization_config.mode == "train":
            pretrained.prepare_for_training(model, self.quantization_config)
        static_scales.accept(model)
        model.is_quantized = False
        model._internal_dict = FrozenDict({k: v for k, v in model.config.items() if k != "quantization_config"})
        return model
