"""Accelerate, transformers and PEFT look for ties by the address of a storage. torchao's weights have none."""

from typing import Any

from fp8bridge.patches.ledger import Edit, Patch


def _edits() -> list[Edit]:
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor

    from fp8bridge.adapters.torchao import weights

    def storage(weight: Any) -> Any:
        """They all ask for this once `untyped_storage` has failed them, and torch itself never does."""
        return getattr(weight, weight.__tensor_flatten__()[0][0]).storage()

    return [Edit(cls, "storage", storage) for cls in (WeightWithDynamicFloat8CastTensor, *weights.classes())]


PATCH = Patch(
    name="torchao-storage",
    module="torchao",
    errors=["Attempted to access the data pointer on an invalid python storage"],
    edits=_edits,
)
