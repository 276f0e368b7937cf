"""`from_pretrained` does not know `Fp8Config`.

That is a plain class, so that it needs neither transformers nor diffusers, and serves both.
"""

import enum
import json
from collections.abc import Mapping
from typing import Any

from fp8bridge import patches
from fp8bridge.errors import Error, listed
from fp8bridge.formats.conventions import layout_of
from fp8bridge.formats.conventions.diffusers_folder import METHOD
from fp8bridge.integrations.transformers import default_config
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.planning import selection
from fp8bridge.planning.plan import Request
from fp8bridge.planning.selection import Patterns

_OPTIONS = ("backend", "mode", "recipe", "skip", "include")
_FLAGS = ("fp8_gradients", "fp8_activations")  # shown and saved only if they are on


class _Method(str, enum.Enum):
    FP8BRIDGE = METHOD  # diffusers reads `.value`


class Fp8Config:
    """Pass this to `from_pretrained` as `quantization_config`, to load a float or FP8 file as an FP8 model.

    The file is read a tensor at a time, so the float model never has to fit in memory.

    Args:
        mode: "inference" stores frozen weights in FP8, with the file's own codes if it has any. "train" gives float
            weights that multiply in FP8, and that are saved as a float model.
        recipe: if unset, only weights are in FP8. A recipe that matches the file's scales also rounds each layer's
            input, as the file says. Any other rounds the weights again, and warns.
        backend, skip, include: as for `prepare`. A layer that an FP8 file keeps in float stays so, unless included.
        fp8_gradients, fp8_activations: as for `prepare`.
    """

    quant_method = _Method.FP8BRIDGE

    def __init__(
        self,
        backend: str = "auto",
        mode: str = "inference",
        recipe: object = None,
        skip: Patterns = None,
        include: Patterns = None,
        fp8_gradients: bool = False,
        fp8_activations: bool = False,
    ) -> None:
        Request(backend, mode=mode, fp8_gradients=fp8_gradients, fp8_activations=fp8_activations).check()
        skip, include = (each and selection.as_list(each) for each in (skip, include))  # an iterator is read only once
        values = backend, mode, recipe, skip, include, fp8_gradients, fp8_activations
        self.__setstate__(dict(zip(_OPTIONS + _FLAGS, values, strict=True)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """It may arrive in another process, where neither library knows of it yet."""
        vars(self).update(dict.fromkeys(_FLAGS, False) | state)
        patches.enable(patches.names_for("Fp8Config"))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fp8Config) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"Fp8Config({', '.join(f'{name}={value!r}' for name, value in self.options().items())})"

    def options(self) -> dict[str, Any]:
        """As `prepare` takes them."""
        return {name: vars(self)[name] for name in _OPTIONS + _FLAGS if name in _OPTIONS or vars(self)[name]}

    def to_dict(self) -> dict[str, Any]:
        """As JSON can hold it: without predicates, and with a recipe object's class in place of the object."""
        options = self.options()
        for name in ("skip", "include"):
            options[name] = [each for each in options[name] or () if isinstance(each, str)] or None
        if not isinstance(options["recipe"], str | None):
            options["recipe"] = type(options["recipe"]).__name__
        return {"quant_method": METHOD} | options

    def get(self, key: str, default: Any = None) -> Any:
        """transformers takes it for a dict where a loaded model's config is used again."""
        return self.to_dict().get(key, default)

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()

    def to_json_string(self, use_diff: bool = True) -> str:
        return json.dumps(self.to_dict(), indent=2)

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> "Fp8Config":
        return cls(**{name: config[name] for name in _OPTIONS + _FLAGS if name in config})


def _as_given(config: Any) -> Any:
    """Returns an `Fp8Config` for the caller's dict, as YAML gives it. A file's dict may have others' keys too."""
    if not (isinstance(config, Mapping) and config.get("quant_method") == METHOD):
        return config
    if unknown := config.keys() - {"quant_method", *_OPTIONS, *_FLAGS}:
        raise Error(f"quantization_config has no key {listed(unknown)}. Its keys are {', '.join(_OPTIONS + _FLAGS)}.")
    return Fp8Config.from_dict(config)


def _registration(auto: Any, chooser: Any, quantizer: type) -> list[Edit]:
    upstream_merge, upstream_choose = chooser.merge_quantization_configs, chooser.from_config

    def merge(from_file: Any, given: Any) -> Any:
        """The caller's `Fp8Config` wins over the file's config. What is not FP8 is refused before its download."""
        if not isinstance(given := _as_given(given), Fp8Config):
            return upstream_merge(from_file, given)
        layout_of(from_file.to_dict() if hasattr(from_file, "to_dict") else from_file, "The model's config.json")
        return given

    def choose(quantization_config: Any, **options: Any) -> Any:
        is_given = options.get("pre_quantized") is False
        return upstream_choose(_as_given(quantization_config) if is_given else quantization_config, **options)

    return [
        Edit(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, METHOD, Fp8Config),
        Edit(auto.AUTO_QUANTIZER_MAPPING, METHOD, quantizer),
        Edit(chooser, "merge_quantization_configs", staticmethod(merge)),
        Edit(chooser, "from_config", staticmethod(choose)),
    ]


def _transformers_edits() -> list[Edit]:
    from transformers.quantizers import auto

    from fp8bridge.integrations.transformers import quantizer as ours

    edits = _registration(auto, auto.AutoHfQuantizer, ours.TransformersFp8Quantizer)
    return edits + ours.edits() + default_config.edits(Fp8Config)


def _diffusers_edits() -> list[Edit]:
    from diffusers.quantizers import auto

    from fp8bridge.integrations.diffusers import quantizer as ours

    return _registration(auto, auto.DiffusersAutoQuantizer, ours.DiffusersFp8Quantizer)


TRANSFORMERS = Patch(
    name="transformers-fp8-config",
    module="transformers.modeling_utils",
    errors=["Unknown quantization type, got …"],
    edits=_transformers_edits,
)
DIFFUSERS = Patch(
    name="diffusers-fp8-config",
    module="diffusers.models.modeling_utils",
    errors=TRANSFORMERS.errors,
    edits=_diffusers_edits,
)
