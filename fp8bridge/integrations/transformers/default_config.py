"""The `Fp8Config` that `fp8bridge run --mode --recipe` gives each model which is loaded without a config."""

import json
import os
import sys
from typing import Any

from fp8bridge.formats import conventions
from fp8bridge.formats.conventions.protocol import NotFp8Error
from fp8bridge.integrations.transformers import fp8_files
from fp8bridge.patches.ledger import Edit

VARIABLE = "FP8BRIDGE_RUN_CONFIG"  # the config's arguments as JSON, which so reach every worker


def edits(config_class: type) -> list[Edit]:
    if VARIABLE not in os.environ:
        return []
    fp8_files.check_supported()
    from transformers import modeling_utils

    upstream, options = modeling_utils.get_hf_quantizer, json.loads(os.environ[VARIABLE])

    def get_quantizer(config: Any, quantization_config: Any, *args: Any, **kwargs: Any) -> Any:
        name = config.name_or_path or config.model_type
        if quantization_config is not None or _is_quantized_otherwise(config):
            sys.stderr.write(f"fp8bridge: {name} keeps its own quantization_config.\n")
        else:
            quantization_config = config_class(**options)
            sys.stderr.write(f"fp8bridge: loading {name} with {quantization_config}.\n")
        return upstream(config, quantization_config, *args, **kwargs)

    return [Edit(modeling_utils, "get_hf_quantizer", get_quantizer)]


def _is_quantized_otherwise(config: Any) -> bool:
    own: Any = getattr(config, "quantization_config", None)
    try:
        conventions.layout_of(own.to_dict() if hasattr(own, "to_dict") else own, config.name_or_path)
    except NotFp8Error:
        return True
    return False
