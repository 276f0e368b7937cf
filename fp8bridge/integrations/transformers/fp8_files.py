"""`from_pretrained` drops the scales of ModelOpt's and of static FP8 files, and misreads blocks that a width or a shard
cuts. Where a tensor is missing, or experts are saved one by one and it has no rule for that, it leaves weights random.

Such a file loads as floats, as transformers itself loads FP8 files that it cannot run. A quantizer that has a
`store_from` is offered the file first.
"""

import dataclasses
import importlib
import inspect
from typing import Any, NamedTuple

from fp8bridge.errors import Error
from fp8bridge.formats import conventions, weight_conversions
from fp8bridge.formats.conventions.protocol import NotFp8Error
from fp8bridge.formats.file_tensor import FileFp8Tensor
from fp8bridge.formats.read import model_files
from fp8bridge.formats.read.model_files import ModelFiles
from fp8bridge.formats.read.reader import FileReader
from fp8bridge.formats.source import accounting, origin
from fp8bridge.io import files
from fp8bridge.parallel import zero
from fp8bridge.patches.ledger import Edit, Patch, TooOldError, with_attributes

_TAKEN_OVER = "_fp8bridge_file"  # of a quantizer that would misread its file: that file
_TO_CHECK = "_fp8bridge_expected"  # of one that reads it right
_INPUT_SCALES = (".input_scale", ".activation_scale")


class _Expected(NamedTuple):
    file: ModelFiles
    names: set[str]  # of the float model's tensors


def is_supported() -> bool:
    """Returns whether transformers has the loader that this builds on, as it does from 5.4 on."""
    load = importlib.import_module("transformers.modeling_utils").PreTrainedModel._load_pretrained_model
    return {"load_config", "expected_keys"} <= inspect.signature(load).parameters.keys()


def check_supported() -> None:
    if not is_supported():
        raise TooOldError("reading FP8 files needs transformers 5.4")


def _edits() -> list[Edit]:
    check_supported()
    from transformers import modeling_utils
    from transformers.modeling_utils import PreTrainedModel
    from transformers.quantizers import AutoHfQuantizer, HfQuantizer

    upstream_preprocess = HfQuantizer.preprocess_model
    upstream_supports = AutoHfQuantizer.supports_quant_method
    upstream_load = PreTrainedModel._load_pretrained_model

    def preprocess(quantizer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        file = plain_fp8_file(quantizer, kwargs.get("checkpoint_files"))
        if file is not None and _is_misread(file, quantizer.quantization_config, model):
            load_as_floats(quantizer, file)
        elif file is not None:
            vars(quantizer)[_TO_CHECK] = _Expected(file, set(model.state_dict()))
        return upstream_preprocess(quantizer, model, *args, **kwargs)

    def supports(config: Any) -> bool:
        """Treats a config that names no method, as ModelOpt 0.31 writes it, like one whose method is unknown."""
        is_unnamed = isinstance(config, dict) and "quant_method" not in config and conventions.convention_of(config)
        return not is_unnamed and upstream_supports(config)

    def load(model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, expected_keys: Any = None) -> Any:
        paths, config, quantizer, file = checkpoint_files, load_config, load_config.hf_quantizer, None
        is_ours = hasattr(quantizer, "store_from") and not quantizer.has_loaded  # an adapter may come next
        if is_ours:
            file = ModelFiles(paths or (), state_dict, config.pretrained_model_name_or_path).decode()
        elif quantizer is not None and (file := vars(quantizer).pop(_TAKEN_OVER, None)):
            quantizer.pre_quantized = True  # so that it takes its config off the model
        elif quantizer is None and expected_keys is None and (found := model_files.opened(paths)):
            file = found.decode() if model_files.scales_would_be_dropped(model, found) else None
            if file is not None:  # the model is float, and must not be saved as anything else
                vars(model.config).pop("quantization_config", None)
        if paths and expected_keys is None:
            origin.note_plain_load(model, paths)
        if file is not None:
            return load_decoded(model, file, config, quantizer if is_ours else None)
        info, index = upstream_load(model, state_dict, paths, config, expected_keys)
        if quantizer is not None and (checked := vars(quantizer).pop(_TO_CHECK, None)):
            # The quantizer's own layers may have tensors that they do without, such as zero points.
            missing = {name for name in info.missing_keys if name in checked.names or name.endswith(_INPUT_SCALES)}
            _check_missing(model, missing, info.unexpected_keys, checked.file)
        return info, index

    def load_decoded(model: Any, file: ModelFiles, config: Any, ours: Any) -> Any:
        own_rules = list(config.weight_mapping or ())
        rules = weight_conversions.loading_rules(model, file.tensors, own_rules)
        config = dataclasses.replace(config, weight_mapping=rules, hf_quantizer=None)
        with zero.full_shapes(model):
            reader = FileReader(model, file, rules)
        spare = {key for keys in reader.spare.values() for key in keys}
        _check_missing(model, model.state_dict().keys() - reader.found.keys(), spare, file)
        if not (config.ignore_mismatched_sizes or zero.manages(model)):
            reader.check_experts()
        stored, rest, on_disk = set[str](), file.tensors, dict[str, Any]()
        if ours is not None:
            origin.pin(reader)
        if ours is not None and ours.quantization_config.mode == "inference":
            stored, rest, on_disk = ours.store_from(model, reader, config)
        else:
            file.check_codes()
        if config.device_map and "disk" in config.device_map.values() and config.disk_offload_folder is None:
            raise Error(
                "The device_map puts weights on disk, where they need files of their own. Pass offload_folder=."
            )
        rest = {
            key: each for key, each in rest.items() if not (key in spare and model_files.ATTENTION_SCALE.search(key))
        }
        # Without the paths, it writes what it offloads, and does not point at the file's codes.
        expected = [key for key in model.state_dict() if key not in stored]
        # With no quantizer, it would take the model for one that ZeRO-3 has partitioned.
        with with_attributes(modeling_utils, is_deepspeed_zero3_enabled=lambda: zero.manages(model)):
            info, index = upstream_load(model, rest, None, config, expected)
        info.missing_keys -= stored
        added = rules[len(own_rules) :]
        vars(model)[weight_conversions.USED] = [
            each for each in vars(model)[weight_conversions.USED] if each not in added
        ]
        return info, index if not on_disk else index | on_disk

    return [
        Edit(HfQuantizer, "preprocess_model", preprocess),
        Edit(AutoHfQuantizer, "supports_quant_method", staticmethod(supports)),
        Edit(PreTrainedModel, "_load_pretrained_model", staticmethod(load)),
    ]


def plain_fp8_file(quantizer: Any, paths: Any) -> ModelFiles | None:
    """Returns the decoded files, if one of transformers' own FP8 quantizers is about to read them."""
    is_fp8 = quantizer.pre_quantized and quantizer.quantization_config.quant_method in (
        "fp8",
        "mxfp8",
        "compressed-tensors",
    )
    if not (file := model_files.opened(paths) if is_fp8 else None):
        return None
    try:
        file.decode()
    except NotFp8Error:  # as in a compressed-tensors file of integers, which is the quantizer's own business
        return None
    return file if any(isinstance(each, FileFp8Tensor) for each in file.tensors.values()) else None


def _check_missing(model: Any, missing: set[str], spare: set[str], file: ModelFiles) -> None:
    path = file.folder and file.folder / "config.json"
    config = files.read_json(path) if path and path.is_file() else {}
    is_fp8 = any(isinstance(each, FileFp8Tensor) for each in file.tensors.values())
    accounting.check_missing(model, missing, spare, config, is_fp8, file.where)


def load_as_floats(quantizer: Any, file: ModelFiles) -> None:
    """Takes a file over from its quantizer, which then neither replaces layers nor converts tensors."""
    quantizer.quantization_config.dequantize, quantizer.pre_quantized = True, False
    vars(quantizer)[_TAKEN_OVER] = file


def _is_misread(file: ModelFiles, options: Any, model: Any) -> bool:
    weights: dict[str, Any] = {
        key: each.to("meta") for key, each in file.tensors.items() if isinstance(each, FileFp8Tensor)
    }
    tiled = {
        key: each for key, each in weights.items() if max(each.parts.block[-2:]) > 1 and each.parts.scale.numel() > 1
    }
    if weight_conversions.stacking_rules(
        model, weight_conversions.single_experts(weights, weight_conversions.rules_of(model))
    ):
        # For compressed-tensors, it builds a few families with single experts. Any others would stay random.
        return options.quant_method != "compressed-tensors" or not weight_conversions.is_built_unstacked(model)
    odd = [
        k
        for k, each in tiled.items()
        if any(0 < b < n and n % b for n, b in zip(each.shape, each.parts.block, strict=True))
    ]
    if options.quant_method in ("fp8", "mxfp8"):
        has_other_names = any(key.endswith("weight_scale") for key in model_files.scale_keys(file.raw))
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
        "The model's quantization config from the arguments has no `quant_method` attribute",
    ],
    edits=_edits,
)
