"""ModelOpt warns for every module that it has had to guess the ranks that share an amax.

The guess, all ranks, is right for whole and for DTensor weights. It keeps the warning for plain shards of a layer.
"""

from typing import Any

from fp8bridge.patches.ledger import Edit, Patch


def _owner() -> Any:
    from modelopt.torch.opt.dynamic import DynamicModule
    from modelopt.torch.quantization.nn.modules import quant_module

    classes = (getattr(quant_module, "QuantModule", DynamicModule), DynamicModule)
    return next((cls for cls in classes if "_initialize_parallel_state" in vars(cls)), None)


def _has_defect() -> bool:
    return _owner() is not None


def _edits() -> list[Edit]:
    from modelopt.torch.utils.distributed import ParallelState

    upstream = _owner()._initialize_parallel_state

    def initialize(module: Any) -> None:
        if any("Parallel" in cls.__name__ for cls in type(module).__mro__):  # as Megatron's and Fairscale's layers are
            upstream(module)
        else:
            module.parallel_state = ParallelState(data_parallel_group=None)

    return [Edit(_owner(), "_initialize_parallel_state", initialize)]


PATCH = Patch(
    name="modelopt-parallel-state",
    module="modelopt.torch.quantization",
    errors=["Distributed training is initialized but no parallel_state is set"],
    has_defect=_has_defect,
    edits=_edits,
)
