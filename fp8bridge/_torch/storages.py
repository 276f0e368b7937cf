"""Weak references to a storage itself.

Older torch drops those to its Python object when that is collected as part of a cycle, as after a `torch.save`, even
though tensors still use the storage.
"""

from torch import UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef as WeakStorage

__all__ = ["WeakStorage", "revived"]


def revived(reference: WeakStorage) -> UntypedStorage | None:
    storage: UntypedStorage | None = UntypedStorage._new_with_weak_ptr(reference.cdata)
    return storage
