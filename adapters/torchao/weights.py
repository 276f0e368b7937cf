"""What torchao's FP8 weight classes share, and which of them the installed version has."""

import importlib
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from fp8bridge.kernels.scaling import PER_STRIP, PER_TENSOR, PER_TILE, QUOTIENT, WHOLE, Block, Cast, Scaled
from fp8bridge.tensor import serialization
from fp8bridge.tensor.recipes import StorageRecipe
from fp8bridge.tensor.splits import Split
from fp8bridge.tensor.wrappers import WRAPPERS, Wrapper, unpack

NO_FP8_CORES = "torchao's kernels need an NVIDIA GPU from sm89 on"
NO_ROW_SCALING = "torchao's rowwise kernel needs row scales in torch's scaled matmul, which this GPU may lack"
PER_SHARD = "torchao's kernels would scale each tensor-parallel shard by itself"
IN_OP_TABLE = "_fp8bridge_in_op_table"
OF_STACK = "_fp8bridge_of_stack"  # on the experts that prepare has stored. Other stacks stay torchao's own.
_EXACT_BLOCK = "_fp8bridge_block"  # block_size cannot tell a one-row shard with row scales from one with a single scale


class WeightWrapper(Wrapper):
    def recipe(self, tensor: Any) -> StorageRecipe:
        codes, _, block = self.unpack(tensor)
        activation = self.activation_cast(tensor)
        # A shard may have cut the tiles, which the weight itself does not remember.
        block = PER_TILE if activation is not None and activation.block == PER_STRIP else block
        if tensor.dim() == 3 and block == (tensor.shape[1], WHOLE):  # one scale for each expert
            block = PER_TENSOR
        return StorageRecipe(Cast(block, codes.dtype, QUOTIENT, 0.0), activation)

    def activation_cast(self, tensor: Any) -> Cast | None:
        return None

    def pickled_state(self, tensor: Any) -> dict[str, Any]:
        return serialization.state_of(tensor)


def is_in_op_table(cls: type) -> bool:
    """Whether a class's ops and products come to us, as they do while the patch `torchao-tensor-ops` is on."""
    return bool(vars(cls).get(IN_OP_TABLE))


def rounded_by(upstream: Callable[[Tensor], Tensor], x: Tensor, split: Split | None) -> Scaled:
    """torchao's own cast cannot be told the amax of other ranks, so that rides along as one more column."""
    if split is None:
        return unpack(upstream(x.contiguous()))
    amax = split.peers.maximum(x.abs().amax(1, keepdim=True).float()).to(x.dtype)
    matrix = unpack(upstream(torch.cat([x, amax], 1)))
    return matrix._replace(codes=matrix.codes[:, :-1])


def classes() -> list[Any]:
    """Also enters them in the op table."""
    if hasattr(importlib.import_module("torchao.quantization"), "Float8Tensor"):
        importlib.import_module(f"{__package__}.float8_tensor")
    if TorchVersion(importlib.import_module("torchao").__version__) >= "0.18":  # it changed with every release before
        importlib.import_module(f"{__package__}.mx_tensor")
    if find_spec("torchao.dtypes.affine_quantized_tensor"):
        importlib.import_module(f"{__package__}.affine_tensor")
    return [cls for cls, wrapper in WRAPPERS.items() if isinstance(wrapper, WeightWrapper)]


def block_of(tensor: Any, codes: Tensor) -> Block:
    block: Block | None = getattr(tensor, _EXACT_BLOCK, None)
    if block is None:
        sizes = zip(tensor.block_size or codes.shape, codes.shape, strict=True)
        height, width = (WHOLE if extent >= size or extent == -1 else extent for extent, size in sizes)
        block = height, width
    return block


def stack_notes(tensor: Any) -> dict[str, Any]:
    """The attributes that make a tensor one of our stacks."""
    return {name: getattr(tensor, name) for name in (OF_STACK, _EXACT_BLOCK) if hasattr(tensor, OF_STACK)}


def sizes_of(matrix: Scaled) -> tuple[int, int]:
    """torchao's `block_size`."""
    return matrix.block[0] or matrix.codes.shape[0], matrix.block[1] or matrix.codes.shape[1]


def remember_block(tensor: Tensor, matrix: Scaled) -> Tensor:
    setattr(tensor, _EXACT_BLOCK, matrix.block)
    return tensor
