"""The backend that needs no quantizer."""

from torch import Tensor, nn

from fp8bridge import kernels
from fp8bridge.adapters.protocol import Adapter, Scheme, Site, check_recipe
from fp8bridge.layers import classes
from fp8bridge.parallel.dtensors import local_weight
from fp8bridge.scaled.recipes import STORAGE, TRAINING
from fp8bridge.scaled.tensor import Fp8Tensor


class NativeAdapter(Adapter):
    def resolve(self, mode: str, recipe: object) -> Scheme:
        return Scheme("native", mode, check_recipe("native", mode, recipe, TRAINING if mode == "train" else STORAGE))

    def carried(self, module: nn.Module) -> Scheme | None:
        if isinstance(module, classes.Fp8Layer) and module.fp8_origin[1] is classes.Fp8Layer:
            return Scheme("native", "train", next(name for name in TRAINING if TRAINING[name] == module.fp8_recipe))
        weight = local_weight(module)
        return Scheme("native", "inference", weight.recipe) if isinstance(weight, Fp8Tensor) else None

    def kernel(self, scheme: Scheme, site: Site) -> str:
        cast = TRAINING[scheme.recipe].output.a if scheme.mode == "train" else STORAGE[scheme.recipe].activation
        return kernels.describe(site.device, cast)

    def convert(self, module: nn.Module, scheme: Scheme) -> None:
        classes.convert(module, classes.Fp8Layer, TRAINING[scheme.recipe])

    def quantize(self, weight: Tensor, scheme: Scheme, module: nn.Module) -> Tensor:
        matrix = kernels.quantize(weight, STORAGE[scheme.recipe].weight)
        return Fp8Tensor(matrix, scheme.recipe, weight.dtype, weight.shape)


ADAPTER = NativeAdapter()
