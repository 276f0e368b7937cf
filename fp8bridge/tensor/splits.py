"""Quantizing one rank's part of a matrix to the codes and scales that it has in the whole."""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fp8bridge import kernels
from fp8bridge.kernels import casts, reference
from fp8bridge.kernels.scaling import ALIGNMENT, MATMUL_WIDTHS, WHOLE, Block, Cast, Scaled, block_count


class AmaxReducer(Protocol):
    def maximum(self, amax: Tensor) -> Tensor: ...

    def maximum_of_bits(self, bits: Tensor) -> None: ...


class Split(NamedTuple):
    """A dimension of `size` that is dealt out in runs of `step`. This rank's run begins at `start`."""

    dim: int
    start: int
    step: int
    size: int
    peers: AmaxReducer

    def t(self) -> "Split":
        return Split(1 - self.dim, self.start, self.step, self.size, self.peers)

    def shares(self, block: Block) -> bool:
        """Whether some block has values on more than one rank."""
        return block[self.dim] == WHOLE or self.step % block[self.dim] != 0

    def refined(self, block: Block) -> Block:
        """The largest block that lines up with every rank's part."""
        extent = block[self.dim] and math.gcd(block[self.dim], self.step)
        return (block[0], extent) if self.dim else (extent, block[1])

    def to_whole(self, amax: Tensor, block: Block) -> Tensor:
        """Enters the amax of this rank's refined blocks into a grid over all blocks, which is zero elsewhere."""
        if block[self.dim] == WHOLE:
            return amax
        shape = list(amax.shape)
        shape[self.dim] = block_count(self.size, block[self.dim])
        index = self._index(amax.shape[self.dim], block, amax.device).unsqueeze(1 - self.dim).expand(amax.shape)
        return amax.new_zeros(shape).scatter_reduce(self.dim, index, amax, "amax")

    def from_whole(self, grid: Tensor, block: Block, shape: tuple[int, ...]) -> Tensor:
        """The amax of each refined block in this rank's part, which has `shape`."""
        if block[self.dim] == WHOLE:
            return grid
        count = block_count(shape[self.dim], self.refined(block)[self.dim])
        return grid.index_select(self.dim, self._index(count, block, grid.device))

    def _index(self, count: int, block: Block, device: torch.device) -> Tensor:
        return (self.start + torch.arange(count, device=device) * self.refined(block)[self.dim]) // block[self.dim]


def quantize(x: Tensor, cast: Cast, split: Split | None) -> Scaled:
    if split is None or not split.shares(cast.block):
        return kernels.quantize(x, cast)
    needs_no_padding = math.gcd(split.step, split.size) % ALIGNMENT == 0  # on any rank: `operands` would add it
    if split.dim == 1 and needs_no_padding and casts.can_share(x, cast):
        return operands(x, cast, None, split)[0]  # type: ignore[return-value]
    return _with_peers(x, cast, split, 1)


def operands(
    x: Tensor | casts.Deferred, plain: Cast | None, transposed: Cast | None, split: Split | None
) -> tuple[Scaled | None, Scaled | None]:
    """`kernels.operands` for a part of a matrix."""
    if split is None:
        return kernels.operands(x, plain, transposed)
    shares = plain is not None and split.shares(plain.block)
    shares_t = transposed is not None and split.t().shares(transposed.block)
    if not (shares or shares_t):
        return kernels.operands(x, plain, transposed)
    if all(cast is None or casts.can_share(x, cast) for cast in (plain, transposed)):
        return kernels.operands(x, plain, transposed, casts.Shared(split.dim, split.step, split.peers.maximum_of_bits))
    x = x.floats() if isinstance(x, casts.Deferred) else x
    first, second = kernels.operands(x, None if shares else plain, None if shares_t else transposed)
    if plain is not None and shares:
        block = split.refined(plain.block)
        if plain == transposed and plain.block[0] == plain.block[1]:  # one amax serves both
            amax, turned = _amax(x, plain.block, split), (block[1], block[0])
            first = kernels.encode(x, amax, _with_block(plain, block), alignment(block))
            return first, kernels.encode(x.t(), amax.t(), _with_block(plain, turned), alignment(turned))
        first = _with_peers(x, plain, split, alignment(block))
    if transposed is not None and shares_t:
        second = _with_peers(x.t(), transposed, split.t(), alignment(split.t().refined(transposed.block)))
    return first, second


def alignment(block: Block) -> int:
    """Finely cut blocks never reach tensor cores, and padding would add to their count."""
    return ALIGNMENT if block[1] in MATMUL_WIDTHS else 1


def _with_peers(x: Tensor, cast: Cast, split: Split, align: int) -> Scaled:
    return kernels.encode(x, _amax(x, cast.block, split), _with_block(cast, split.refined(cast.block)), align)


def _amax(x: Tensor, block: Block, split: Split) -> Tensor:
    mine = reference.block_amax(x.detach(), split.refined(block))
    return split.from_whole(split.peers.maximum(split.to_whole(mine, block)), block, x.shape)


def _with_block(cast: Cast, block: Block) -> Cast:
    return Cast(block, cast.dtype, cast.rule, cast.least_amax)
