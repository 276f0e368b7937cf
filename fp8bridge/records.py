"""The one record that fp8bridge keeps on a module. It travels with copies, pickles and parts of a model."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from fp8bridge.migrations import attributes

_ATTRIBUTE = "fp8bridge_record"


@dataclasses.dataclass(frozen=True)
class Record:
    """Pickled models name this class and its fields. Frozen, because a shallow copy of a module shares it."""

    # Of any module that prepare has decided on.
    decisions: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # a Scheme or a reason, by Target.suffix
    need: object = None  # keeps its patches on
    experts: Any = None  # how its stacks were converted
    uncalled: bool = False  # it trains in FP8, and has not been seen to multiply so
    is_named_weight_only: bool = False  # and not by default, in place of a file's own recipe
    warned: bool = False  # that it runs in float after all
    linear_weights: tuple[str, ...] = ()  # of a backend's own layer, which may have several
    is_watched: bool = False  # such a layer then multiplies by F.linear, so that calibration sees each input
    is_included: bool = False  # include= has named it
    included_as: str | None = None  # "linear" or "experts", where only include= has said so
    shares_casts: bool = False
    seen: Any = None  # how its parameters were when the model got its static scales
    seen_adapter: Any = None  # and how PEFT's layer around it was set
    load_hooks: tuple[Callable[..., None], ...] = ()
    # Of a whole model.
    origin: Any = None  # the source that it was loaded from
    folder: str | None = None  # all that a pickle of 0.1 knows of that
    stage: int | None = None  # in a pipeline, which its parameters need not show
    was_given_mesh: bool = False  # so no stage means no pipeline
    fsdp_options: Mapping[str, Any] | None = None
    averager: object = None  # of the gradients of late parameters
    # Under tensor parallelism and FSDP.
    tp_mesh: Any = None
    tp_style: Any = None  # for the adapters that come later
    runs: Sequence[int] = ()  # the proportions of a packed layer's parts
    rotary_width: int = 0
    # For each parameter that stays whole, whether a rank computes only a term of its gradient.
    replicas: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    replica_owners: Sequence[nn.Module] = ()  # those whose replicas this module's forward may read
    # For each parameter that came after FSDP, whether FSDP holds others in the module.
    late_parameters: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    # Of the backends and of PEFT.
    pruned: bool = False
    gathered_mask: Any = None
    te_history: Mapping[str, Any] | None = None  # in a copy, until it first runs
    te_layers: Sequence[Any] = ()
    before_merge: Any = None  # on PEFT's layer, so that unloading the adapter frees it


_EMPTY = Record()


def of(module: nn.Module) -> Record:
    record: Record | None = module.__dict__.get(_ATTRIBUTE)
    if record is None and (old := attributes.take_from(module.__dict__)):
        record = vars(module)[_ATTRIBUTE] = Record(**old)
    return record or _EMPTY


def update(module: nn.Module, **fields: Any) -> None:
    vars(module).update(with_changes(module, **fields))


def with_changes(module: nn.Module, **fields: Any) -> dict[str, Record]:
    """The attribute that `update` would set."""
    return {_ATTRIBUTE: dataclasses.replace(of(module), **fields)}


def hook_loading(module: nn.Module, hook: Callable[..., None]) -> None:
    """Has `load_state_dict` call it first. Asking again changes nothing."""
    if hook not in of(module).load_hooks:
        update(module, load_hooks=(*of(module).load_hooks, hook))
        module.register_load_state_dict_pre_hook(hook)
