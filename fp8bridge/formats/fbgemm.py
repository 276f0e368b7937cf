"""fbgemm's FP8, as Meta publishes Llama."""

from collections.abc import Mapping
from typing import Any

from fp8bridge.formats.convention import Convention, Layout
from fp8bridge.kernels.formats import (
    PER_ROW,
)


class Fbgemm(Convention):
    methods = ("fbgemm_fp8",)
    markers = ("input_scale_ub",)

    def layout(self, config: Mapping[str, Any], where: object) -> Layout:
        return Layout((PER_ROW,), stacks_by_column=True)
