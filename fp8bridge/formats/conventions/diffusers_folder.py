"""Our own convention, for diffusers, which has none: any layer's `weight` with a `weight_scale` beside it."""

from collections.abc import Iterable, Mapping
from typing import Any

from fp8bridge.errors import Error, listed, warn
from fp8bridge.formats.conventions.protocol import USUAL_BLOCKS, Convention, ExportedLayer, ScaleLayout, blocks_for
from fp8bridge.kernels.scaling import PER_GROUP, Scaled
from fp8bridge.tensor import blocks
from fp8bridge.tensor.recipes import STORAGE, StorageRecipe, name_of

METHOD, DIFFUSERS = "fp8bridge", "diffusers"


class DiffusersFolder(Convention):
    methods = (METHOD,)
    config_keys = ("recipe",)
    format = DIFFUSERS

    def layout(self, config: Mapping[str, Any], where: object) -> ScaleLayout:
        """Returns the possible blocks with the recipe's own first, because a small weight's one scale fits several."""
        own = [each.weight.block for name, each in STORAGE.items() if name == config.get("recipe")]
        return ScaleLayout((*own, *USUAL_BLOCKS, PER_GROUP))

    def config(self, layers: Mapping[ExportedLayer, StorageRecipe], floats: Iterable[ExportedLayer]) -> dict[str, Any]:
        recipes = set(map(name_of, layers.values())) or {"weight_only"}
        if len(recipes) > 1:
            raise Error(
                f"A diffusers folder holds one named recipe, and the model has {listed(recipes)}. Use fp8bridge.save."
            )
        return {"quant_method": METHOD, "recipe": recipes.pop()}

    def in_own_blocks(self, key: str, parts: Scaled, recipe: StorageRecipe) -> Scaled | None:
        for layout in (each for each in (recipe.weight.block, *USUAL_BLOCKS) if each in USUAL_BLOCKS or recipe.is_mx):
            for block in blocks_for(parts.codes.dim(), layout):
                if (exact := blocks.in_blocks(parts, block)) is not None:
                    return exact
        warn(f"{key} will be float, with the values that the model has: the format has no such blocks.")
        return None
