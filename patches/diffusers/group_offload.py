"""Group offloading cannot write an FP8 weight to disk, and moves one in a way that compiled blocks forbid."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from packaging.version import Version

from fp8bridge.layers.offloading import OFFLOADED_GROUPS, GroupStore, as_parts, from_parts, update_groups
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor.wrappers import is_fp8

_MODULE = "diffusers.hooks.group_offloading"
_OUTDATED_FOLDERS: set[str] = set()  # whose files may no longer hold what their names say


def _has_defect() -> bool:
    from diffusers.hooks.group_offloading import ModuleGroup

    return hasattr(ModuleGroup, "_offload_to_disk")


def _edits() -> list[Edit]:
    from diffusers.hooks import group_offloading

    group_class = group_offloading.ModuleGroup
    upstream_offload, upstream_to_disk, upstream_from_disk = (
        getattr(group_class, name) for name in ("_offload_to_memory", "_offload_to_disk", "_onload_from_disk")
    )

    def offload(group: Any) -> None:
        """`Module.to` swaps a tensor subclass for a new object, of which the compiler's guards hold the old."""
        OFFLOADED_GROUPS.add(group)
        if group.cpu_param_dict or not any(is_fp8(each) for module in group.modules for each in module.parameters()):
            return upstream_offload(group)  # type: ignore[no-any-return]
        held = (each for module in group.modules for each in (*module.parameters(), *module.buffers()))
        for each in (*held, *group.parameters, *group.buffers):
            each.data = each.data.to(group.offload_device)
            if each.grad is not None:
                each.grad.data = each.grad.data.to(group.offload_device)

    def restore(hook: Any, module: Any) -> Any:
        """Around each LoRA, diffusers makes its groups anew, from placeholders and from the first files."""
        if hook.group.offload_to_disk_path and hook.group in OFFLOADED_GROUPS:
            _OUTDATED_FOLDERS.add(hook.group.offload_to_disk_path)
            for each in hook.group.tensor_to_key:
                each.data = GroupStore(hook.group, each).read()
        return module

    def to_disk(group: Any) -> None:
        if group not in OFFLOADED_GROUPS and group.offload_to_disk_path in _OUTDATED_FOLDERS:
            update_groups([group], {})
        _by_parts(upstream_to_disk)(group)

    edits = [
        Edit(group_offloading.GroupOffloadingHook, "deinitalize_hook", restore),
        Edit(group_class, "_offload_to_memory", offload),
        Edit(group_class, "_offload_to_disk", to_disk),
        Edit(group_class, "_onload_from_disk", _by_parts(upstream_from_disk)),
    ]
    return edits + _without_swapping(group_offloading)


def _without_swapping(module: Any) -> list[Edit]:
    """Has an FP8 weight moved by `.data =`, which the op table takes, as the oldest versions move every tensor."""
    import diffusers

    if Version(diffusers.__version__).release >= (0, 44):
        upstream_swap = module._swap_wrapper_tensor

        def swap(weight: Any, source: Any) -> None:
            if is_fp8(weight):
                weight.data = source
            else:
                upstream_swap(weight, source)

        return [Edit(module, "_swap_wrapper_tensor", swap)]
    if is_torchaos := getattr(module, "_is_torchao_tensor", None):
        return [Edit(module, "_is_torchao_tensor", lambda each: not is_fp8(each) and is_torchaos(each))]
    return []


def _by_parts(upstream: Any) -> Any:
    @functools.wraps(upstream)
    def move(group: Any) -> None:
        OFFLOADED_GROUPS.add(group)
        with _as_plain_parts(group):
            upstream(group)

    return move


@contextlib.contextmanager
def _as_plain_parts(group: Any) -> Iterator[None]:
    """The group moves each FP8 weight's codes and scales, as two plain tensors."""
    whole = group.tensor_to_key
    by_key = {name: part for tensor, key in whole.items() for name, part in as_parts(tensor, key).items()}
    group.key_to_tensor, group.tensor_to_key = by_key, {tensor: key for key, tensor in by_key.items()}
    try:
        yield
    finally:
        group.tensor_to_key, group.key_to_tensor = whole, {key: tensor for tensor, key in whole.items()}
    for tensor, key in whole.items():
        if is_fp8(tensor):
            tensor.data = from_parts(by_key.get, key, tensor)


PATCH = Patch(
    name="diffusers-group-offload",
    module=_MODULE,
    errors=[
        "Attempted to access the data pointer on an invalid python storage",
        "Error while serializing: invalid shape, data type, or offset for tensor",
        "Disk offloading is not supported for TorchAO quantized tensors",
        "Disk offloading is not supported for wrapper subclass tensors",
        "Cannot swap t1 because it has weakref associated with it",
    ],
    has_defect=_has_defect,
    edits=_edits,
)
