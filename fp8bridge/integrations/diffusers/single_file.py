"""`from_single_file` loads ComfyUI's FP8 codes without their scales."""

import functools
import inspect
import os
from pathlib import Path
from typing import Any

import torch

from fp8bridge.formats.conventions.diffusers_folder import METHOD
from fp8bridge.formats.file_tensor import FileFp8Tensor
from fp8bridge.formats.read import model_files
from fp8bridge.io import files
from fp8bridge.patches.ledger import Edit, Patch

_MODULE = "diffusers.loaders.single_file_model"


def decoded(tensors: dict[str, Any], source: Any = None) -> dict[str, Any]:
    """Joins each FP8 weight with its scales. `source` is what `from_single_file` was given."""
    where = os.fspath(source) if isinstance(source, str | os.PathLike) else "The single file"
    is_file = where.endswith(".safetensors") and os.path.isfile(where)
    return model_files.decoded_components(tensors, where, files.mapped(Path(where))[1] if is_file else {})


def has_bare_codes(tensors: dict[str, Any]) -> bool:
    return model_files.holds_fp8(tensors) and not any(isinstance(each, FileFp8Tensor) for each in tensors.values())


def _edits() -> list[Edit]:
    from diffusers.loaders import single_file, single_file_model

    mixin, read = single_file_model.FromOriginalModelMixin, single_file_model.load_single_file_checkpoint
    upstream = vars(mixin)["from_single_file"].__func__
    options = set(inspect.signature(read).parameters)

    @functools.wraps(upstream)
    def load(cls: Any, pretrained_model_link_or_path_or_dict: Any = None, **kwargs: Any) -> Any:
        source, config = pretrained_model_link_or_path_or_dict, kwargs.get("quantization_config")
        is_ours = getattr(config, "quant_method", None) == METHOD
        source = kwargs.pop("pretrained_model_link_or_path", source) if is_ours else source
        if source is None or not (is_ours or config is None):
            return upstream(cls, source, **kwargs)
        tensors = (
            source if isinstance(source, dict) else read(source, **{k: kwargs[k] for k in options & kwargs.keys()})
        )
        if is_ours or model_files.scale_keys(tensors):
            tensors = decoded(tensors, source)
        return upstream(cls, tensors, **kwargs)

    @functools.wraps(read)
    def read_for_us(source: Any, *args: Any, **kwargs: Any) -> Any:
        """Serves a call whose own arguments make the first `Fp8Config`. Python has by then looked up the old method."""
        tensors = read(source, *args, **kwargs)
        return decoded(tensors, source) if (kwargs.get("user_agent") or {}).get("quant") == METHOD else tensors

    builders = ("create_diffusers_t5_model_from_checkpoint", "create_diffusers_clip_model_from_ldm")
    return [
        Edit(mixin, "from_single_file", classmethod(load)),  # type: ignore[arg-type]
        Edit(single_file_model, "load_single_file_checkpoint", read_for_us),
        *(Edit(single_file, name, _with_scales(getattr(single_file, name))) for name in builders),
    ]


def _with_scales(upstream: Any) -> Any:
    """Wraps a function that builds a pipeline's text encoder, so that it gets the file's scaled values."""

    @functools.wraps(upstream)
    def build(cls: Any, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
        own = {key: each for key, each in checkpoint.items() if model_files.TEXT_ENCODER.match(key)}
        if model_files.scale_keys(own):
            dtype = kwargs.get("torch_dtype") or torch.float32
            checkpoint = {key: each for key, each in checkpoint.items() if key not in own}
            checkpoint |= {
                key: each.to(dtype) if isinstance(each, FileFp8Tensor) else each for key, each in decoded(own).items()
            }
        return upstream(cls, checkpoint, *args, **kwargs)

    return build


PATCH = Patch(
    name="diffusers-single-file",
    module=_MODULE,
    errors=["No error: a scaled FP8 file loads without its scales"],
    edits=_edits,
)
