"""diffusers' `NVIDIAModelOptConfig` fails on newer ModelOpt, whose defaults are a list and which skips a lone layer."""

import functools
import importlib
from typing import Any

from torch import nn

from fp8bridge.patches.ledger import Edit, Patch, with_attributes

_MODULE = "diffusers.quantizers.auto"
_DISABLED = "_default_disabled_quantizer_cfg"


def _has_defect() -> bool:
    """By diffusers alone, because importing ModelOpt would slow the start of every script."""
    return hasattr(importlib.import_module(_MODULE), "NVIDIAModelOptConfig")


def _edits() -> list[Edit]:
    cls = importlib.import_module(_MODULE).NVIDIAModelOptConfig
    loader = importlib.import_module(_MODULE).NVIDIAModelOptQuantizer
    upstream, upstream_create = cls.get_config_from_quant_type, loader.create_quantized_param

    @functools.wraps(upstream)
    def build(config: Any) -> Any:
        from modelopt.torch.quantization import config as theirs

        if isinstance(entries := getattr(theirs, _DISABLED), dict):
            return upstream(config)
        with with_attributes(theirs, **{_DISABLED: dict(map(_as_pair, entries))}):
            return upstream(config)

    def create(quantizer: Any, model: Any, value: Any, name: str, *args: Any, **kwargs: Any) -> None:
        from modelopt.torch.quantization.qtensor.base_qtensor import pack_real_quantize_weight

        upstream_create(quantizer, model, value, name, *args, **kwargs)
        if not quantizer.pre_quantized:  # newer versions compress only the children of what they are given
            pack_real_quantize_weight(nn.Sequential(model.get_submodule(name.rpartition(".")[0])))

    return [Edit(cls, "get_config_from_quant_type", build), Edit(loader, "create_quantized_param", create)]


def _as_pair(entry: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    name, settings = entry["quantizer_name"], {"enable": entry["enable"]}
    return (entry["parent_class"], {name: settings}) if entry.get("parent_class") else (name, settings)


PATCH = Patch(
    name="diffusers-modelopt-config",
    module=_MODULE,
    errors=[
        "'list' object is not a mapping",
        "linear(): argument 'weight' (position 2) must be Tensor, not FP8QTensor",
    ],
    has_defect=_has_defect,
    edits=_edits,
)
