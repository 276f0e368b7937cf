"""The quantizer that transformers makes for an `Fp8Config`. Pickled models name it."""

from typing import Any

from transformers.quantizers import HfQuantizer

from fp8bridge.errors import Error
from fp8bridge.formats import conversions
from fp8bridge.formats.importing import Contents
from fp8bridge.formats.published import Published
from fp8bridge.patches import pretrained
from fp8bridge.patches.transformers import loading


class Fp8Quantizer(HfQuantizer):  # type: ignore[misc]
    """It only answers transformers' questions. The patch `transformers-fp8-files` does the loading."""

    is_trainable = is_compileable = True

    def __init__(self, quantization_config: Any, **options: Any) -> None:
        super().__init__(quantization_config, **options | {"pre_quantized": False})
        self.has_loaded, self.stored_names = False, set[str]()

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        if not loading.is_supported():
            raise Error(
                "Fp8Config needs transformers 5. Upgrade it, or build the model, prepare it and call fp8bridge.load."
            )

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **options: Any) -> None:
        if options.get("device_map") and checkpoint_files and self.quantization_config.mode == "inference":
            rules = conversions.loading_rules(model)
            contents = Contents(model, Published(checkpoint_files).decode(), model.state_dict(), rules)
            self.stored_names = pretrained.Loading(model, self.quantization_config, contents).stored_names()

    def param_element_size(self, model: Any, param_name: str, param: Any) -> float:
        return 1 if param_name in self.stored_names else param.element_size()

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        self.stored_names = set()
        if self.quantization_config.mode == "train":  # its weights are floats, and are trained and saved as such
            used = getattr(model, conversions.USED, None)
            self.remove_quantization_config(model)
            vars(model)[conversions.USED] = used
        return model

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True
