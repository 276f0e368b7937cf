"""fbgemm's FP8, as Meta publishes Llama."""

from collections.abc import Mapping
from typing import Any

from fp8bridge.formats.conventions import config_fields
from fp8bridge.formats.conventions.protocol import Convention, ScaleLayout
from fp8bridge.kernels.scaling import PER_ROW


class Fbgemm(Convention):
    methods = ("fbgemm_fp8",)
    markers = ("input_scale_ub",)  # a copy of the config's bound

    def layout(self, config: Mapping[str, Any], where: object) -> ScaleLayout:
        bound = config_fields.number(config, "activation_scale_ub")
        if bound is not None and bound <= 0:
            raise config_fields.OddValueError("activation_scale_ub", bound, "above zero")
        return ScaleLayout((PER_ROW,), stacks_by_column=True, rounding_inputs=(PER_ROW,), input_bound=bound)
