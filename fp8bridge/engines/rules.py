"""The form of an engine's rules."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fp8bridge.kernels.formats import Block


class Limit(NamedTuple):
    """Weights in such blocks that an engine would refuse or misread, and that are therefore written in float."""

    reason: str
    block: Block
    needs_multiples: Sequence[int] | None = None  # of the outputs and the inputs. None: no size will do.
    format: str | None = None  # None: in any
    only_experts: bool = False

    def rules_out(self, format: str, block: Block, shape: Sequence[int], is_stack: bool) -> bool:
        applies = block == self.block and self.format in (None, format) and (is_stack or not self.only_experts)
        multiples = self.needs_multiples
        return applies and (multiples is None or any(size % each for size, each in zip(shape, multiples, strict=True)))


class Engine(NamedTuple):
    name: str
    ignore_key: str  # in a config of format="fp8": the list of the layers that are float
    limits: Sequence[Limit] = ()
    fused: Sequence[Sequence[str]] = ()  # the layers that it joins into one, which is then FP8 or float as a whole
    experts_pattern: str | None = None  # follows a stack's name, where it looks that up by another
    experts_recipes: Mapping[Block, str] = {}  # the only recipe that it has a kernel for, for experts in such blocks
    plain_linear_formats: Sequence[str] = ()  # those that it reads into no subclass of nn.Linear
