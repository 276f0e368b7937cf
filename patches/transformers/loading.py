"""`from_pretrained` drops the scales of ModelOpt's and of static FP8 files, misreads blocks that a width or a shard
cuts, and does not know `Fp8Config`.

Without an `Fp8Config`, such a file loads as floats, as transformers itself loads FP8 files that it cannot run.
"""

import dataclasses
import functools
import importlib
from importlib.util import find_spec
from typing import Any

import torch.distributed as dist

from fp8bridge.errors import Error
from fp8bridge.formats import conventions, conversions
from fp8bridge.formats.coded import Coded
from fp8bridge.formats.importing import Contents
from fp8bridge.formats.published import Published
from fp8bridge.parallel import dtensors
from fp8bridge.patches.ledger import Edit, Patch

_TAKEN_OVER = "_fp8bridge_file"  # of a quantizer that would misread its file: that file


def is_supported() -> bool:
    has_config = hasattr(importlib.import_module("transformers.modeling_utils"), "LoadStateDictConfig")
    return has_config and find_spec("transformers.core_model_loading") is not None


def _edits() -> list[Edit]:
    from transformers.quantizers import auto

    from fp8bridge.patches import pretrained
    from fp8bridge.patches.quantization_config import Fp8Config
    from fp8bridge.patches.transformers.quantizer import Fp8Quantizer

    chooser = auto.AutoHfQuantizer
    merge = functools.partial(pretrained.merged, upstream=chooser.merge_quantization_configs)
    return [
        Edit(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, conventions.OWN_METHOD, Fp8Config),
        Edit(auto.AUTO_QUANTIZER_MAPPING, conventions.OWN_METHOD, Fp8Quantizer),
        Edit(chooser, "merge_quantization_configs", staticmethod(merge)),
        *(_loading_edits() if is_supported() else ()),
    ]


def _loading_edits() -> list[Edit]:
    from transformers.modeling_utils import PreTrainedModel
    from transformers.quantizers import HfQuantizer

    from fp8bridge.patches import pretrained
    from fp8bridge.patches.transformers.quantizer import Fp8Quantizer

    upstream_preprocess = HfQuantizer.preprocess_model
    upstream_load, upstream_finalize = PreTrainedModel._load_pretrained_model, PreTrainedModel._finalize_model_loading

    def preprocess(quantizer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if quantizer.pre_quantized and (file := _misread(quantizer, model, kwargs.get("checkpoint_files"))):
            # The quantizer then neither replaces layers nor converts tensors.
            quantizer.quantization_config.dequantize, quantizer.pre_quantized = True, False
            vars(quantizer)[_TAKEN_OVER] = file
        return upstream_preprocess(quantizer, model, *args, **kwargs)

    def load(model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, expected_keys: Any = None) -> Any:
        paths, config, quantizer, file = checkpoint_files, load_config, load_config.hf_quantizer, None
        is_ours = isinstance(quantizer, Fp8Quantizer) and not quantizer.has_loaded  # an adapter may come next
        if is_ours:
            file = Published(paths or (), state_dict, config.pretrained_model_name_or_path).decode()
        elif quantizer is not None and (file := vars(quantizer).pop(_TAKEN_OVER, None)):
            quantizer.pre_quantized = True  # so that it takes its config off the model
        elif quantizer is None and expected_keys is None and (found := pretrained.opened(paths)):
            file = found.decode() if pretrained.scales_would_be_dropped(model, found) else None
            if file is not None:  # the model is float, and must not be saved as anything else
                vars(model.config).pop("quantization_config", None)
        if file is None:
            return upstream_load(model, state_dict, paths, config, expected_keys)
        added = conversions.unstacked_experts(model)
        config = dataclasses.replace(config, weight_mapping=[*(config.weight_mapping or ()), *added], hf_quantizer=None)
        stored, rest, on_disk = set[str](), file.tensors, dict[str, Any]()
        if is_ours and quantizer.quantization_config.mode == "inference":
            stored, rest, on_disk = _store(model, file, config, quantizer.quantization_config)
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

    def finalize(model: Any, load_config: Any, loading_info: Any) -> Any:
        """Training starts here: after the ties are made, and before Accelerate hooks the layers."""
        info, quantizer = upstream_finalize(model, load_config, loading_info), load_config.hf_quantizer
        if isinstance(quantizer, Fp8Quantizer) and not quantizer.has_loaded:
            quantizer.has_loaded = True
            if quantizer.quantization_config.mode == "train":
                pretrained.prepare_for_training(model, quantizer.quantization_config)
        return info

    return [
        Edit(HfQuantizer, "preprocess_model", preprocess),
        Edit(PreTrainedModel, "_load_pretrained_model", staticmethod(load)),
        Edit(PreTrainedModel, "_finalize_model_loading", staticmethod(finalize)),
    ]


def _store(model: Any, file: Published, config: Any, options: Any) -> Any:
    from transformers.integrations.accelerate import get_device
    from transformers.utils import logging

    from fp8bridge.patches import pretrained

    contents = Contents(model, file, model.state_dict(), config.weight_mapping)
    for name, source in model.all_tied_weights_keys.items():  # early, so that a tied pair gets one decision
        if name not in contents.found and not dtensors.is_sharded(model.get_parameter_or_buffer(name)):
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, model.get_parameter_or_buffer(source))
    return pretrained.Loading(model, options, contents).store(
        lambda name: get_device(config.device_map or {"": "cpu"}, name),
        config.disk_offload_folder,
        functools.partial(logging.tqdm, desc="Loading FP8 weights"),
    )


def _misread(quantizer: Any, model: Any, paths: Any) -> Published | None:
    """The decoded file, if it is plain FP8 and the quantizer would get it wrong."""
    from fp8bridge.patches import pretrained

    options = quantizer.quantization_config
    file = pretrained.opened(paths) if options.quant_method in ("fp8", "mxfp8", "compressed-tensors") else None
    try:
        weights = {key: each for key, each in file.decode().tensors.items() if isinstance(each, Coded)} if file else {}
    except Error:
        return None
    if file is None or not weights:
        return None
    tiled = {key: each for key, each in weights.items() if max(each.block[-2:]) > 1 and each.scale.numel() > 1}
    odd = [
        k for k, each in tiled.items() if any(0 < b < n and n % b for n, b in zip(each.shape, each.block, strict=True))
    ]
    if options.quant_method in ("fp8", "mxfp8"):
        has_other_names = any(key.endswith("weight_scale") for key in conventions.scale_keys(file.raw))
        is_sharded = getattr(model.config, "distributed_config", None) is not None
        is_cut = bool(odd or is_sharded) if options.dequantize else any("experts" in key for key in odd)
        return file if has_other_names or is_cut else None
    has_ranks = dist.is_initialized() and dist.get_world_size() > 1 and not options.dequantize
    return file if odd or has_ranks or any("experts" in key for key in tiled) else None


PATCH = Patch(
    name="transformers-fp8-files",
    module="transformers.modeling_utils",
    errors=[
        "No error: ModelOpt's and static FP8 files load without their scales",
        "Weight shape (…) not divisible by scale grid (…)",
    ],
    report_url=None,
    has_defect=lambda: True,  # it knows nothing of Fp8Config
    edits=_edits,
)
