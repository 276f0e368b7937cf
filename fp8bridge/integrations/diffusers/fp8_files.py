"""diffusers' `from_pretrained` loads FP8 codes without their scales.

Such a file loads as floats. A quantizer that has a `store_from` is offered the file first.
"""

import inspect
from typing import Any

from fp8bridge.formats.read import model_files
from fp8bridge.formats.read.model_files import ModelFiles
from fp8bridge.formats.read.reader import FileReader
from fp8bridge.formats.source import accounting, origin
from fp8bridge.patches.ledger import Edit, Patch


def _edits() -> list[Edit]:
    from diffusers.models.modeling_utils import ModelMixin

    upstream = vars(ModelMixin)["_load_pretrained_model"].__func__
    signature = inspect.signature(upstream)

    def load(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        given = call.arguments
        model, quantizer, paths = given["model"], given.get("hf_quantizer"), given["resolved_model_file"]
        if hasattr(quantizer, "store_from"):
            file: Any = ModelFiles(paths)
        elif not (
            quantizer is None
            and (file := model_files.opened(paths))
            and model_files.scales_would_be_dropped(model, file)
        ):
            return upstream(*args, **kwargs)
        model._fix_state_dict_keys_on_load(file.decode().tensors)
        given["loaded_keys"], given["state_dict"] = list(file.tensors), file.tensors
        reader = FileReader(model, file)
        missing = model.state_dict().keys() - reader.found.keys()
        accounting.check_missing(model, missing, reader.spare, {}, reader.has_fp8, file.where)
        if quantizer is not None:
            origin.pin(reader)
        if quantizer is not None and quantizer.quantization_config.mode == "inference":
            given["state_dict"] = quantizer.store_from(
                model, file, given.get("device_map"), given.get("offload_folder")
            )
        else:
            file.check_codes()
        return upstream(*call.args, **call.kwargs)

    return [Edit(ModelMixin, "_load_pretrained_model", classmethod(load))]


PATCH = Patch(
    name="diffusers-fp8-files",
    module="diffusers.models.modeling_utils",
    errors=["No error: FP8 weights load without their scales"],
    edits=_edits,
)
