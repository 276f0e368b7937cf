"""The backend that needs no quantizer."""

from torch import Tensor, nn

from fp8bridge._torch.modules import own_parameters
from fp8bridge.adapters.protocol import Adapter, Scheme, Site, check_recipe
from fp8bridge.layers import classes
from fp8bridge.parallel.dtensors import local_weight
from fp8bridge.tensor import rounding
from fp8bridge.tensor.native import Fp8Tensor
from fp8bridge.tensor.recipes import STORAGE, TRAINING, TrainingRecipe, name_of


def input_scales(module: nn.Module) -> dict[str, float]:
    """The static ones that a module's weights have from a file, by the parameter's name."""
    weights = {name: local_weight(module, name) for name in own_parameters(module)}
    found = {name: each.recipe.input_scale for name, each in weights.items() if isinstance(each, Fp8Tensor)}
    return {name: scale for name, scale in found.items() if scale is not None}


class NativeAdapter(Adapter):
    def resolve(self, mode: str, recipe: object) -> Scheme:
        return Scheme("native", mode, check_recipe("native", mode, recipe, TRAINING if mode == "train" else STORAGE))

    def existing_scheme(self, module: nn.Module, parameter: str = "weight") -> Scheme | None:
        if parameter == "weight" and isinstance(module, classes.Fp8Layer) and module.fp8_origin[1] is classes.Fp8Layer:
            return Scheme("native", "train", name_of(module.fp8_recipe))
        weight = local_weight(module, parameter)
        return Scheme("native", "inference", name_of(weight.recipe)) if isinstance(weight, Fp8Tensor) else None

    def float_experts_reason(self, scheme: Scheme, module: nn.Module, under_ep: bool) -> str | None:
        return None

    def training_recipe(self, scheme: Scheme) -> TrainingRecipe:
        return TRAINING[scheme.recipe]

    def kernel(self, scheme: Scheme, site: Site) -> str:
        if scheme.mode == "train":
            return site.kernel(TRAINING[scheme.recipe].output.a, TRAINING[scheme.recipe].output.b)
        return site.kernel(site.activation)

    def scales(self, module: nn.Module) -> str:
        return "calibrated" if input_scales(module) else "dynamic"

    def convert(self, module: nn.Module, scheme: Scheme) -> None:
        classes.convert(module, classes.Fp8Layer, TRAINING[scheme.recipe])

    def quantize(self, weight: Tensor, scheme: Scheme, module: nn.Module) -> Tensor:
        matrix = rounding.quantize(weight, STORAGE[scheme.recipe].weight)
        return Fp8Tensor(matrix, STORAGE[scheme.recipe], weight.dtype)


ADAPTER = NativeAdapter()
