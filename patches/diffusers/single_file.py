"""`from_single_file` loads ComfyUI's FP8 codes without their scales."""

import functools
import inspect
import os
from pathlib import Path
from typing import Any

from fp8bridge.formats import diffusers_folder, published
from fp8bridge.formats.published import Published
from fp8bridge.io import files
from fp8bridge.patches.ledger import Edit, Patch

_MODULE = "diffusers.loaders.single_file_model"


def _edits() -> list[Edit]:
    from diffusers.loaders import single_file_model

    mixin, read = single_file_model.FromOriginalModelMixin, single_file_model.load_single_file_checkpoint
    upstream = vars(mixin)["from_single_file"].__func__
    options = set(inspect.signature(read).parameters)

    @functools.wraps(upstream)
    def load(cls: Any, pretrained_model_link_or_path_or_dict: Any = None, **kwargs: Any) -> Any:
        source, config = pretrained_model_link_or_path_or_dict, kwargs.get("quantization_config")
        is_ours = getattr(config, "quant_method", None) == diffusers_folder.METHOD
        source = kwargs.pop("pretrained_model_link_or_path", source) if is_ours else source
        if source is None or not (is_ours or config is None):
            return upstream(cls, source, **kwargs)
        where = "The single file" if isinstance(source, dict) else os.fspath(source)
        tensors = (
            source if isinstance(source, dict) else read(source, **{k: kwargs[k] for k in options & kwargs.keys()})
        )
        if is_ours or published.scale_keys(tensors):
            file = Published((), tensors, where)
            if where.endswith(".safetensors") and os.path.isfile(where):
                file.header = files.mapped(Path(where))[1]
            file.decode().check_codes()
            tensors = file.tensors
        return upstream(cls, tensors, **kwargs)

    return [Edit(mixin, "from_single_file", classmethod(load))]  # type: ignore[arg-type]


PATCH = Patch(
    name="diffusers-single-file",
    module=_MODULE,
    errors=["No error: a scaled FP8 file loads without its scales"],
    edits=_edits,
)
