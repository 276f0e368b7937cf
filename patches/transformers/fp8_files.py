"""`from_pretrained` drops the scales of ModelOpt's and of static FP8 files, and misreads blocks that a width or a shard
cuts.

Such a file loads as floats, as transformers itself loads FP8 files that it cannot run. A quantizer that has a
`store_from` is offered the file first.
"""

import dataclasses
import importlib
import inspect
from typing import Any

from fp8bridge.errors import Error
from fp8bridge.formats import conversions, published
from fp8bridge.formats.coded import Coded
from fp8bridge.formats.published import Published
from fp8bridge.patches.ledger import Edit, Patch

_TAKEN_OVER = "_fp8bridge_file"  # of a quantizer that would misread its file: that file


def is_supported() -> bool:
    """From transformers 5.4 on."""
    load = importlib.import_module("transformers.modeling_utils").PreTrainedModel._load_pretrained_model
    return {"load_config", "expected_keys"} <= inspect.signature(load).parameters.keys()


def _edits() -> list[Edit]:
    if not is_supported():
        return []
    from transformers.modeling_utils import PreTrainedModel
    from transformers.quantizers import HfQuantizer

    upstream_preprocess = HfQuantizer.preprocess_model
    upstream_load = PreTrainedModel._load_pretrained_model

    def preprocess(quantizer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        file = plain_fp8_file(quantizer, kwargs.get("checkpoint_files"))
        if file is not None and _is_misread(file, quantizer.quantization_config, model):
            load_as_floats(quantizer, file)
        return upstream_preprocess(quantizer, model, *args, **kwargs)

    def load(model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, expected_keys: Any = None) -> Any:
        paths, config, quantizer, file = checkpoint_files, load_config, load_config.hf_quantizer, None
        is_ours = hasattr(quantizer, "store_from") and not quantizer.has_loaded  # an adapter may come next
        if is_ours:
            file = Published(paths or (), state_dict, config.pretrained_model_name_or_path).decode()
        elif quantizer is not None and (file := vars(quantizer).pop(_TAKEN_OVER, None)):
            quantizer.pre_quantized = True  # so that it takes its config off the model
        elif quantizer is None and expected_keys is None and (found := published.opened(paths)):
            file = found.decode() if published.scales_would_be_dropped(model, found) else None
            if file is not None:  # the model is float, and must not be saved as anything else
                vars(model.config).pop("quantization_config", None)
        if file is None:
            return upstream_load(model, state_dict, paths, config, expected_keys)
        added = conversions.unstacked_experts(model)
        config = dataclasses.replace(config, weight_mapping=[*(config.weight_mapping or ()), *added], hf_quantizer=None)
        stored, rest, on_disk = set[str](), file.tensors, dict[str, Any]()
        if is_ours and quantizer.quantization_config.mode == "inference":
            stored, rest, on_disk = quantizer.store_from(model, file, config)
        else:
            file.check_codes()
        if config.device_map and "disk" in config.device_map.values() and config.disk_offload_folder is None:
            raise Error(
                "The device_map puts weights on disk, where they need files of their own. Pass offload_folder=."
            )
        # Without the paths, it writes what it offloads, and does not point at the file's codes.
        info, index = upstream_load(model, rest, None, config, [key for key in model.state_dict() if key not in stored])
        info.missing_keys -= stored
        vars(model)[conversions.USED] = [each for each in vars(model)[conversions.USED] if each not in added]
        return info, index if not on_disk else index | on_disk

    return [
        Edit(HfQuantizer, "preprocess_model", preprocess),
        Edit(PreTrainedModel, "_load_pretrained_model", staticmethod(load)),
    ]


def plain_fp8_file(quantizer: Any, paths: Any) -> Published | None:
    """Decoded, if one of transformers' own FP8 quantizers is about to read it."""
    is_fp8 = quantizer.pre_quantized and quantizer.quantization_config.quant_method in (
        "fp8",
        "mxfp8",
        "compressed-tensors",
    )
    try:
        file = published.opened(paths) if is_fp8 else None
        return file if file and any(isinstance(each, Coded) for each in file.decode().tensors.values()) else None
    except Error:
        return None


def load_as_floats(quantizer: Any, file: Published) -> None:
    """The quantizer then neither replaces layers nor converts tensors."""
    quantizer.quantization_config.dequantize, quantizer.pre_quantized = True, False
    vars(quantizer)[_TAKEN_OVER] = file


def _is_misread(file: Published, options: Any, model: Any) -> bool:
    weights = {key: each for key, each in file.tensors.items() if isinstance(each, Coded)}
    tiled = {
        key: each for key, each in weights.items() if max(each.parts.block[-2:]) > 1 and each.parts.scale.numel() > 1
    }
    odd = [
        k
        for k, each in tiled.items()
        if any(0 < b < n and n % b for n, b in zip(each.shape, each.parts.block, strict=True))
    ]
    if options.quant_method in ("fp8", "mxfp8"):
        has_other_names = any(key.endswith("weight_scale") for key in published.scale_keys(file.raw))
        is_sharded = getattr(model.config, "distributed_config", None) is not None
        is_cut = bool(odd or is_sharded) if options.dequantize else any("experts" in key for key in odd)
        return has_other_names or is_cut
    return bool(odd) or any("experts" in key for key in tiled)


PATCH = Patch(
    name="transformers-fp8-files",
    module="transformers.modeling_utils",
    errors=[
        "No error: ModelOpt's and static FP8 files load without their scales",
        "Weight shape (…) not divisible by scale grid (…)",
    ],
    edits=_edits,
)
