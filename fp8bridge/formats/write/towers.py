"""The parts of a multimodal model that lie outside its language model: its towers and projectors.

Engines build many of them without quantization, and they hold few of the weights. So files for engines have them in
float, unless `include=` has named them.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

REASON = "a tower or a projector, which engines often build only in float, and include= does not name"


def modules_of(model: nn.Module) -> set[nn.Module]:
    return {module for each in model.modules() for module in _beside_language_model(each)}


def _beside_language_model(model: Any) -> set[nn.Module]:
    config = vars(model).get("config")
    if not (hasattr(model, "base_model_prefix") and getattr(config, "sub_configs", None)):
        return set()
    kinds = set(map(type, _text_configs(config))) - {type(config)}
    language_models = [each for each in model.modules() if type(vars(each).get("config")) in kinds]
    if not language_models:
        return set()
    inside = {module for each in language_models for module in each.modules()}
    around = {each for each in model.modules() if not inside.isdisjoint(each.children())}
    return set(model.modules()) - inside - around - {model, model.get_output_embeddings()}


def _text_configs(config: Any) -> list[Any]:
    found = [config.get_text_config(**{side: True}) for side in ("encoder", "decoder")]
    if "encoder" in config.sub_configs and hasattr(of_encoder := config.encoder.get_text_config(), "vocab_size"):
        found.append(of_encoder)  # transformers does not look under that name
    return found


def patterns(modules: Mapping[str, nn.Module], towers: set[nn.Module], in_fp8: Iterable[str]) -> list[str]:
    """Returns regular expressions for all that is in the float towers, however an engine names their layers."""
    names = (name.rpartition(".") for name, each in modules.items() if each in towers and any(each.children()))
    roots = {leaf for parent, _, leaf in names if modules[parent] not in towers}
    taken = {part for name in in_fp8 for part in name.split(".")}
    return [rf"re:(.*\.)?{re.escape(root)}\..*" for root in sorted(roots - taken)]
