"""The form of an engine's rules."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fp8bridge.kernels.scaling import Block

Matching = Callable[[str, str], bool]
"""Whether an entry in the list of float layers takes in the layer of that name."""


class Limit(NamedTuple):
    """Weights in such blocks that an engine would refuse or misread, and that are therefore written in float."""

    reason: str
    block: Block
    needs_multiples: Sequence[int] | None = None  # of the outputs and the inputs. None: no size will do.
    format: str | None = None  # None: in any
    only_experts: bool = False
    only_without_gpu: bool = False  # then an export keeps the FP8 that its source had

    def rules_out(self, format: str, block: Block, shape: Sequence[int], is_stack: bool) -> bool:
        applies = block == self.block and self.format in (None, format) and (is_stack or not self.only_experts)
        multiples = self.needs_multiples
        return applies and (multiples is None or any(size % each for size, each in zip(shape, multiples, strict=True)))


class Engine(NamedTuple):
    name: str
    version: str  # whose source the rules were read from
    ignore_key: str  # in a config of format="fp8": the list of the layers that are float
    matching: Mapping[str, Matching]  # by quant_method. Where there is none, only an equal name matches.
    limits: Sequence[Limit] = ()
    fused: Mapping[str, Sequence[str]] = {}  # the layers that it joins into each, which is FP8 or float as a whole
    other_names: Mapping[str, str] = {}  # by which some of its classes look a layer up in the list of float ones
    float_only: Mapping[str, str] = {}  # by model_type, or "" for all: how the layers end that it builds only in float
    experts_aliases: Sequence[str] = ()  # each follows a stack's name, where it looks that up by another
    experts_recipes: Mapping[Block, str] = {}  # the only recipe that it has a kernel for, for experts in such blocks
    rounds_inputs_for: Sequence[Block] = ()  # in compressed-tensors, it has no scheme for these beside float inputs
    lacks_experts_in: Sequence[Block] = ()  # and none at all for experts in these
    plain_linear_formats: Sequence[str] = ()  # those that it reads into no subclass of nn.Linear
