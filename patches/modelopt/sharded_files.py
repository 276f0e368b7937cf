"""`mto.save` writes one rank's shards as if they were the model, and `mto.restore` cannot fill a sharded one."""

from typing import Any

from torch import nn

from fp8bridge._torch import fsdp
from fp8bridge._torch.modules import FSDP1_WRAPPED, own_children
from fp8bridge.errors import Error
from fp8bridge.parallel import dtensors
from fp8bridge.patches.ledger import Edit, Patch


def _has_defect() -> bool:
    from modelopt.torch.opt import conversion

    return not hasattr(conversion, "DTensor")


def _edits() -> list[Edit]:
    from modelopt.torch.opt import conversion

    upstream_unwrap, upstream_restore = conversion.unwrap_model, conversion.restore_from_modelopt_state

    def unwrap(model: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("warn") and _is_sharded(model):  # only save passes that
            raise Error(
                "mto.save would write only this rank's shards. Use fp8bridge.save(model, folder) on every rank, "
                "or save mto.modelopt_state(model) beside a full state dict."
            )
        return upstream_unwrap(model, *args, **kwargs)

    def restore(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(model, nn.Module) or not _is_sharded(model):
            return upstream_restore(model, *args, **kwargs)
        fsdp.reshard(model)
        model = upstream_restore(model, *args, **kwargs)

        def take_own_part(module: nn.Module, state: dict[str, Any], prefix: str, *unused: object) -> None:
            hook.remove()
            for name, own in model.state_dict(prefix=prefix).items():
                if name in state and dtensors.is_sharded(own) and not dtensors.is_sharded(state[name]):
                    state[name] = dtensors.shard_like(state[name].to(own.device), own)

        hook = model.register_load_state_dict_pre_hook(take_own_part)
        return model

    return [Edit(conversion, "unwrap_model", unwrap), Edit(conversion, "restore_from_modelopt_state", restore)]


def _is_sharded(model: nn.Module) -> bool:
    wrappers: list[Any] = [module for module in model.modules() if FSDP1_WRAPPED in own_children(module)]
    if wrappers:
        return any(each.training_state.name != "SUMMON_FULL_PARAMS" for each in wrappers)
    return any(dtensors.cuts(each) for each in model.state_dict().values())


PATCH = Patch(
    name="modelopt-sharded-files",
    module="modelopt.torch.opt",
    errors=["No error: mto.save of a sharded model writes only one rank's part"],
    has_defect=_has_defect,
    edits=_edits,
)
