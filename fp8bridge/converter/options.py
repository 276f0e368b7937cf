"""What `convert` is asked for, and the format and the recipe that follow from that and from the source."""

from typing import NamedTuple

from fp8bridge.errors import Error
from fp8bridge.formats.conventions.comfyui import COMFYUI
from fp8bridge.formats.conventions.diffusers_folder import DIFFUSERS
from fp8bridge.formats.file_tensor import FileFp8Tensor
from fp8bridge.formats.read.model_files import ModelFiles
from fp8bridge.formats.write.transformers_preview import COMPRESSED, HUB
from fp8bridge.io import single_file
from fp8bridge.kernels.scaling import PER_GROUP, PER_TENSOR, PER_TILE
from fp8bridge.planning.selection import Patterns
from fp8bridge.tensor import blocks
from fp8bridge.tensor.recipes import STORAGE

FLOAT = "float"
FORMATS = (COMPRESSED, HUB, DIFFUSERS, COMFYUI, FLOAT)
_RECIPES = {HUB: ("blockwise", "mxfp8"), COMFYUI: ("tensorwise", "mxfp8")}  # of the formats that hold only some


class Options(NamedTuple):
    recipe: str | None
    format: str | None
    skip: Patterns
    include: Patterns
    is_single_file: bool
    adapter: str | None = None

    def checked(self) -> "Options":
        """With a single file's format filled in."""
        for name, value, known in (("recipe", self.recipe, tuple(STORAGE)), ("format", self.format, FORMATS)):
            if value is not None and value not in known:
                raise Error(f"Unknown {name} {value!r}. Choose from {', '.join(map(repr, known))}.")
        format = self.format or (COMFYUI if self.is_single_file else None)
        if format != FLOAT and self.is_single_file != (format == COMFYUI):
            target = f"a file that ends in {single_file.SUFFIX}" if format == COMFYUI else "a folder"
            raise Error(f"format={format!r} is written as {target}. Pass such a target.")
        if format == FLOAT and (self.recipe or self.skip or self.include):
            raise Error("format='float' puts no layer in FP8. Leave recipe, skip and include unset.")
        if format in _RECIPES and self.recipe not in (None, *_RECIPES[format]):
            raise Error(f"format={format!r} holds only {' or '.join(_RECIPES[format])}. Leave recipe unset.")
        return self._replace(format=format)

    def recipe_for(self, file: ModelFiles) -> str | None:
        """None keeps an FP8 file's own codes and scheme."""
        found = {each.recipe.weight.block for each in file.tensors.values() if isinstance(each, FileFp8Tensor)}
        if self.recipe is not None:
            return self.recipe
        if self.format == HUB and found in ({PER_TILE}, {PER_GROUP}):
            return None
        if self.format == COMFYUI and found == {PER_GROUP}:
            return "mxfp8"
        if self.format in _RECIPES:
            return _RECIPES[self.format][0]
        return None if found else "rowwise"

    def keep_codes(self, file: ModelFiles) -> None:
        """format="fp8" holds a weight that has one scale exactly, with that scale for each block."""
        for key, each in file.tensors.items() if (self.format, self.recipe) == (HUB, None) else ():
            if isinstance(each, FileFp8Tensor) and each.recipe.weight.block == PER_TENSOR and each.dim() == 2:
                recipe = each.recipe._replace(weight=each.recipe.weight._replace(block=PER_TILE), input_scale=None)
                file.tensors[key] = FileFp8Tensor(blocks.refine(each.parts, PER_TILE), recipe)
