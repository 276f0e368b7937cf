"""A few numbers that tell one stored weight from another, on any mesh: its values summed with pseudo-random signs."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from fp8bridge.parallel import dtensors
from fp8bridge.tensor import dither
from fp8bridge.tensor.wrappers import as_floats

Fingerprints = dict[str, list[float]]

_COUNT = 4  # sums, after which comes that of the squares
_TOLERANCE = 2e-4  # of the weight's norm: far above the order of summation, and below a few changed codes


def of_shards(weights: dict[str, Tensor], ranks: int) -> Fingerprints:
    """This rank's terms of `total`. Weights on the meta device get none."""
    found = {}
    for name, weight in weights.items():
        if not weight.is_meta:
            shards = math.prod(weight.device_mesh.size(dim) for dim, _ in dtensors.cuts(weight))  # type: ignore[attr-defined]
            found[name] = [each * shards / ranks for each in of_shard(weight)]  # the other ranks hold replicas
    return found


def total(terms: Iterable[Fingerprints]) -> Fingerprints:
    every = list(terms)
    return {name: [sum(column) for column in zip(*(each[name] for each in every), strict=True)] for name in every[0]}


def are_same(own: list[float], saved: list[float]) -> bool:
    return math.dist(own[:_COUNT], saved[:_COUNT]) <= _TOLERANCE * math.sqrt(saved[_COUNT])


def of_shard(weight: Tensor) -> list[float]:
    local, sums = dtensors.local_part(weight).detach(), torch.zeros(_COUNT + 1, dtype=torch.float64, device="cpu")
    if not local.numel():
        return sums.tolist()
    box = dtensors.box(weight)
    if local.dim() < 2:  # a bias
        local, box = local.reshape(1, -1), [range(1), *(box or [range(1)])]
    signs = [_signs(span, dim, local.device) for dim, span in enumerate(box)]
    step = max(1, 2**22 * len(local) // local.numel())
    for start in range(0, len(local), step):
        values = as_floats(local[start : start + step].float())
        terms = values.reshape(-1, len(signs[-1])).double() @ signs[-1]
        for each in (*reversed(signs[1:-1]), signs[0][start : start + step]):
            terms = (terms.unflatten(0, (-1, len(each))) * each).sum(1)
        sums += torch.cat([terms[0], values.double().square().sum()[None]]).cpu()
    return sums.tolist()


def _signs(span: range, dim: int, device: torch.device) -> Tensor:
    places = torch.arange(span.start * _COUNT, span.stop * _COUNT, device=device).view(-1, _COUNT)
    return (dither.uniform(places, dim + 1) < 0.5).double() * 2 - 1
