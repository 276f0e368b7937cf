"""`mts.sparsify` on a sharded model: the search for a mask needs the whole weight, and meets a shard."""

import contextlib
import importlib
import weakref
from typing import Any

from fp8bridge._torch import fsdp
from fp8bridge.parallel import dtensors
from fp8bridge.patches.ledger import Edit, Patch


def _has_defect() -> bool:
    from fp8bridge.adapters.modelopt import masks

    return not hasattr(masks.upstream("magnitude"), "DTensor")


def _edits() -> list[Edit]:
    from torch.distributed.fsdp import FullyShardedDataParallel

    from fp8bridge.adapters.modelopt import masks

    magnitude, searcher = masks.upstream("magnitude"), masks.upstream("searcher").BaseSparseSearcher
    callers = {masks.upstream("sparsification"), importlib.import_module("modelopt.torch.sparsity.sparsification")}
    upstream_mask, upstream_search = magnitude.MagnitudeSearcher._compute_mask, searcher.run_search
    entries = [(each, name) for each in callers for name in ("apply_mode", "unwrap_model") if hasattr(each, name)]
    wrappers: Any = weakref.WeakKeyDictionary()

    def on_the_inner_module(upstream: Any) -> Any:
        def call(model: Any, *args: Any, **kwargs: Any) -> Any:
            fsdp.reshard(model)
            if isinstance(model, FullyShardedDataParallel):  # the search is given only the module inside
                wrappers[model.module] = weakref.ref(model)
                model = model.module
            return upstream(model, *args, **kwargs)

        return call

    def compute_mask(self: Any, module: Any) -> Any:
        weight = masks.raw_weight(module)
        if not dtensors.is_sharded(weight):
            return upstream_mask(self, module)
        masks.check_layout("A sparse layer", weight)
        return dtensors.through_whole(
            weight, lambda whole: magnitude.create_asp_mask(whole, self.config["pattern"]).to(whole.device)
        )

    def search(self: Any) -> None:
        root = wrappers[self.model]() if self.model in wrappers else self.model
        is_flat = any(isinstance(module, FullyShardedDataParallel) for module in root.modules())
        with FullyShardedDataParallel.summon_full_params(root) if is_flat else contextlib.nullcontext():
            upstream_search(self)
            for module in self.model.modules():
                masks.zero_pruned(module)  # or they would still count towards a quantizer's amax

    return [
        *(Edit(each, name, on_the_inner_module(getattr(each, name))) for each, name in entries),
        Edit(magnitude.MagnitudeSearcher, "_compute_mask", compute_mask),
        Edit(searcher, "run_search", search),
    ]


PATCH = Patch(
    name="modelopt-sharded-search",
    module="modelopt.torch.sparsity",
    errors=["aten.mm.default… got mixed torch.Tensor and DTensor, need to convert all torch.Tensor to DTensor"],
    has_defect=_has_defect,
    edits=_edits,
)
