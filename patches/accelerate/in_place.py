"""Accelerate's conversion to FP8, done as `prepare` does it: the modules and the parameters stay."""

from torch import nn

from fp8bridge.errors import NothingToConvertError, warn
from fp8bridge.planning import checks, conversion, targets
from fp8bridge.planning.plan import Request


def convert(model: nn.Module, request: Request) -> list[nn.Module]:
    """Returns the layers that it has converted. A model that has FP8 layers keeps what it has."""
    if schemes := [scheme for each in targets.find(model) if (scheme := targets.scheme_of(each))]:
        if (schemes[0].backend, schemes[0].config) != (request.backend, request.recipe):
            warn(
                f"The model has {schemes[0]} already, and keeps it in place of Accelerate's FP8 recipe. "
                "mixed_precision='bf16' does the same without this warning."
            )
        return []
    try:
        conversion.apply(model, plan := checks.agreed_plan(model, request))
    except NothingToConvertError as error:  # it may be made of Transformer Engine's own layers
        warn(str(error))
        return []
    return [each.module for each in plan.convert]
