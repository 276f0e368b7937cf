"""The hooks through which FSDP2 gathers a stored weight, as its codes and its scales."""

from typing import Any

import torch
from torch import Tensor

from fp8bridge.errors import Error
from fp8bridge.kernels.scaling import FLOAT_DTYPES
from fp8bridge.parallel import dtensors
from fp8bridge.tensor import collectives
from fp8bridge.tensor.padding import GATHERED_DTYPE, PADDED_ROWS
from fp8bridge.tensor.wrappers import WRAPPERS, unpack


def fsdp_pre_all_gather(self: Tensor, mesh: object) -> tuple[tuple[Tensor, ...], Any]:
    if vars(self).setdefault(GATHERED_DTYPE, self.dtype) != self.dtype:
        # Beside FP8 bytes FSDP checks no dtype, and would copy the float parameters into buffers of the old one.
        raise Error("FSDP cannot change a model's dtype after its first forward. Convert the model before that.")
    matrix = unpack(self)
    codes, scale, block = collectives.to_send(matrix, getattr(self, PADDED_ROWS, len(matrix.codes)))
    return (codes, scale), ((len(codes), block), scale)


def fsdp_post_all_gather(
    self: Tensor, outputs: tuple[Tensor, ...], notes: Any, param_dtype: torch.dtype, *, out: Any = None
) -> tuple[Tensor, tuple[Tensor, ...]] | None:
    sent, own_scale = notes
    has_scales = len(outputs) == 2  # with nobody to gather from, some versions of FSDP pass on only the first tensor
    if out is None:
        scale = outputs[1] if has_scales else own_scale.clone()
        dtype = param_dtype if param_dtype in FLOAT_DTYPES else self.dtype
        return collectives.received(self, outputs[0], scale, sent, dtype), ()
    WRAPPERS[type(self)].follow_write(dtensors.local_part(out), self)
    if not has_scales:
        unpack(dtensors.local_part(out)).scale.data.copy_(own_scale)
    return None  # `out` is a view of the buffers that FSDP has just refilled


HOOKS = {hook.__name__: hook for hook in (fsdp_pre_all_gather, fsdp_post_all_gather)}
