"""The backend that needs no quantizer."""

import torch
from torch import Tensor, nn

from fp8bridge.adapters.protocol import Adapter, Description, PrepareJob, Scheme, Site, check_recipe
from fp8bridge.errors import Error
from fp8bridge.kernels.scaling import E4M3
from fp8bridge.layers import classes
from fp8bridge.parallel import feeding
from fp8bridge.parallel.dtensors import local_weight
from fp8bridge.tensor import rounding
from fp8bridge.tensor.native import Fp8Tensor
from fp8bridge.tensor.recipes import STORAGE, TRAINING, TrainingRecipe, name_of


class NativeAdapter(Adapter):
    def resolve(self, mode: str, recipe: object) -> Scheme:
        return Scheme("native", mode, check_recipe("native", mode, recipe, TRAINING if mode == "train" else STORAGE))

    def existing_scheme(self, module: nn.Module, parameter: str = "weight") -> Scheme | None:
        if parameter == "weight" and isinstance(module, classes.Fp8Layer) and module.fp8_origin[1] is classes.Fp8Layer:
            return Scheme("native", "train", name_of(module.fp8_recipe))
        weight = local_weight(module, parameter)
        if not isinstance(weight, Fp8Tensor):
            return None
        return Scheme("native", "inference", name_of(weight.recipe), None, weight.recipe.rounds_gradients)

    def check(self, job: PrepareJob) -> None:
        feeding.check("calibration", job.calibration)
        if job.calibration is not None and (job.scheme.mode, job.scheme.recipe) != ("inference", "tensorwise"):
            raise Error(
                f"{job.scheme} has no scale to calibrate. Pass mode='inference' and recipe='tensorwise', or to train "
                "with static scales, backend='modelopt'."
            )
        super().check(job._replace(calibration=None))

    def training_recipe(self, scheme: Scheme) -> TrainingRecipe:
        return TRAINING[scheme.recipe]

    def kernel(self, scheme: Scheme, site: Site) -> str:
        return site.kernel(TRAINING[scheme.recipe].output if scheme.mode == "train" else None)

    def describe(self, module: nn.Module, parameter: str = "weight") -> Description:
        weight = local_weight(module, parameter)
        if not isinstance(weight, Fp8Tensor) or weight.recipe.input_scale is None:
            return Description()
        amax = torch.tensor(weight.recipe.input_scale * torch.finfo(E4M3).max, dtype=torch.float64, device="cpu")
        return Description("calibrated", {"input": amax})

    def convert(self, module: nn.Module, scheme: Scheme) -> None:
        classes.convert(module, classes.Fp8Layer, TRAINING[scheme.recipe])

    def quantize(self, weight: Tensor, scheme: Scheme, module: nn.Module) -> Tensor:
        recipe = STORAGE[scheme.recipe]._replace(fp8_gradients=scheme.fp8_gradients)
        return Fp8Tensor(rounding.quantize(weight, recipe.weight), recipe, weight.dtype)


ADAPTER = NativeAdapter()
