"""diffusers' `from_pretrained` loads FP8 codes without their scales, and does not know `Fp8Config`."""

import functools
import inspect
from typing import Any

from fp8bridge.formats import conventions
from fp8bridge.formats.published import Published
from fp8bridge.patches.ledger import Edit, Patch


def _edits() -> list[Edit]:
    from diffusers.models.modeling_utils import ModelMixin
    from diffusers.quantizers import auto

    from fp8bridge.patches import pretrained
    from fp8bridge.patches.diffusers.quantizer import Fp8Quantizer
    from fp8bridge.patches.quantization_config import Fp8Config

    upstream = vars(ModelMixin)["_load_pretrained_model"].__func__
    signature = inspect.signature(upstream)

    def load(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        given = call.arguments
        model, quantizer, paths = given["model"], given.get("hf_quantizer"), given["resolved_model_file"]
        if isinstance(quantizer, Fp8Quantizer):
            file: Any = Published(paths)
        elif not (
            quantizer is None and (file := pretrained.opened(paths)) and pretrained.scales_would_be_dropped(model, file)
        ):
            return upstream(*args, **kwargs)
        model._fix_state_dict_keys_on_load(file.decode().tensors)
        given["loaded_keys"], given["state_dict"], on_disk = list(file.tensors), file.tensors, dict[str, Any]()
        if quantizer is not None and quantizer.quantization_config.mode == "inference":
            device_of = functools.partial(_device_of, given.get("device_map") or {"": "cpu"})
            _, given["state_dict"], on_disk = quantizer.loading(model, file).store(
                device_of, given.get("offload_folder")
            )
        else:
            file.check_codes()
        if on_disk:
            from accelerate.utils import save_offload_index

            save_offload_index(on_disk, given["offload_folder"])
        return upstream(*call.args, **call.kwargs)

    chooser = auto.DiffusersAutoQuantizer
    merge = functools.partial(pretrained.merged, upstream=chooser.merge_quantization_configs)
    return [
        Edit(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, conventions.OWN_METHOD, Fp8Config),
        Edit(auto.AUTO_QUANTIZER_MAPPING, conventions.OWN_METHOD, Fp8Quantizer),
        Edit(chooser, "merge_quantization_configs", staticmethod(merge)),
        Edit(ModelMixin, "_load_pretrained_model", classmethod(load)),
    ]


def _device_of(device_map: dict[str, Any], name: str) -> Any:
    return device_map[max((key for key in device_map if not key or f"{name}.".startswith(f"{key}.")), key=len)]


PATCH = Patch(
    name="diffusers-fp8-files",
    module="diffusers.models.modeling_utils",
    errors=["No error: FP8 weights load without their scales", "Unknown quantization type, got fp8bridge"],
    report_url=None,
    has_defect=lambda: True,  # it knows nothing of Fp8Config
    edits=_edits,
)
