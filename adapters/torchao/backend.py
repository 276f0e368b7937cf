"""torchao's recipes and tensor classes, on its kernels where they run and on ours elsewhere."""

from torch import Tensor, nn

from fp8bridge import kernels
from fp8bridge.adapters.protocol import Adapter, Scheme, Site
from fp8bridge.adapters.torchao import float8_tensor, inference, training
from fp8bridge.scaled.recipes import STORAGE


class TorchaoAdapter(Adapter):
    def resolve(self, mode: str, recipe: object) -> Scheme:
        return training.resolve(recipe) if mode == "train" else inference.resolve(recipe)

    def carried(self, module: nn.Module) -> Scheme | None:
        return training.carried(module) or inference.carried(module)

    def obstacle(self, scheme: Scheme, site: Site) -> str | None:
        if scheme.mode == "train":
            return training.obstacle(scheme.config, site.device, site.tp_dim is not None)
        return None if scheme.recipe == "weight_only" else float8_tensor.obstacle(scheme.recipe, site)

    def kernel(self, scheme: Scheme, site: Site) -> str:
        if scheme.recipe == "weight_only":
            return kernels.describe(site.device, None)
        if obstacle := self.obstacle(scheme, site):
            train = scheme.mode == "train"
            cast = training.as_recipe(scheme.config).output.a if train else STORAGE[scheme.recipe].activation
            return f"{kernels.describe(site.device, cast)}, as a fallback: {obstacle}"
        return "torchao (emulated)" if getattr(scheme.config, "emulate", False) else "torchao"

    def convert(self, module: nn.Module, scheme: Scheme) -> None:
        training.convert(module, scheme.config)

    def quantize(self, weight: Tensor, scheme: Scheme, module: nn.Module) -> Tensor:
        return inference.quantize(weight, scheme.config)

    def adopt(self, weight: Tensor) -> None:
        inference.mend_zero_blocks(weight)


ADAPTER = TorchaoAdapter()
