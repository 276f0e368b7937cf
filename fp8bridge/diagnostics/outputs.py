"""How far a model's output is from the reference's, and the direction in which a change to it counts."""

import collections
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge._torch.pytree import tree_leaves
from fp8bridge.parallel import dtensors
from fp8bridge.planning import selection, targets

Sums = collections.Counter[str]
_IGNORED = -100  # a label, as in torch's cross entropy
_CHUNK = 2**20  # logits at a time, which then stay in a CPU's cache


def energies(got: Tensor, want: Tensor) -> Sums:
    want = want.to(got.device).float()
    signal, noise = torch.linalg.vector_norm(want), torch.linalg.vector_norm(got.float() - want)
    return collections.Counter({"signal": float(signal) ** 2, "noise": float(noise) ** 2})


def main_tensor(output: Any) -> Tensor | None:
    """The logits, or else the first float tensor that is no scalar, or else any."""
    found = [each for each in (getattr(output, "logits", None), *_leaves(output)) if isinstance(each, Tensor)]
    found = [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in found]
    return min(found, key=lambda each: (not each.is_floating_point(), not each.dim()), default=None)


def _leaves(output: Any) -> Iterator[Any]:
    for leaf in tree_leaves(output):
        yield from _leaves(vars(leaf)) if dataclasses.is_dataclass(leaf) and hasattr(leaf, "__dict__") else [leaf]


def vocabulary_sizes(reference: nn.Module) -> set[int]:
    """Of its output heads. A model that has none is no language model."""
    found = targets.find(reference)
    heads = selection.heads_of(reference, found)
    return {each.shape[0] for each in found if each.module in heads}


class Wanted:
    """The reference's output for one batch."""

    def __init__(self, reference: Any, batch: Any, output: Any, vocabularies: set[int]) -> None:
        self.tensor = tensor = main_tensor(output)
        is_headless = isinstance(output, Mapping) and "logits" not in output
        self.is_logits = (
            tensor is not None and tensor.dim() == 3 and tensor.shape[2] in vocabularies and not is_headless
        )
        if tensor is not None and self.is_logits:
            counted, labels = _tokens(reference, batch, tensor.shape[:2])
            self.rows = counted.flatten().nonzero()[:, 0].to(tensor.device)
            self.labels = labels.flatten().to(tensor.device)

    def _chunks(self, logits: Tensor) -> tuple[Tensor, ...]:
        return torch.split(self.rows, max(_CHUNK // logits.shape[-1], 1))

    @torch.no_grad()
    def direction(self, generator: torch.Generator) -> Tensor:
        """A random gradient at the output. Its product with a change, squared, has that change's harm as its mean.

        For logits it is that of the log-probability of a sampled label, which gives twice the KL.
        """
        output: Any = self.tensor
        if not self.is_logits:
            signs: Tensor = torch.randint(2, output.shape, generator=generator, device="cpu") * 2 - 1
            return signs.to(output.device, output.dtype)
        logits = output.flatten(0, 1)
        gradient = torch.zeros_like(logits)
        for rows in self._chunks(logits):
            probabilities = logits[rows].float().softmax(1)
            draws = torch.rand(len(rows), 1, generator=generator, device="cpu").to(logits.device)
            labels = torch.searchsorted(probabilities.cumsum(1), draws).clamp(max=logits.shape[1] - 1)
            gradient[rows] = probabilities.scatter_add_(1, labels, -torch.ones_like(draws)).to(logits.dtype)
        return gradient.view_as(output)

    @torch.no_grad()
    def distance(self, output: Any) -> Sums:
        """On a sharded model, it is a collective."""
        if (got := main_tensor(output)) is None or self.tensor is None:
            return collections.Counter()
        got, want = dtensors.whole(got), self.tensor.detach()
        if not self.is_logits:
            return energies(got, want)
        got, want, sums = got.to(want.device).flatten(0, 1), want.flatten(0, 1), collections.Counter[str]()
        for rows in self._chunks(want):
            ours, theirs, labels = got[rows].float(), want[rows].float(), self.labels[rows]
            sums.update(energies(ours, theirs))
            ours, theirs = ours.log_softmax(1), theirs.log_softmax(1)
            is_labelled = (labels >= 0) & (labels < want.shape[1])  # an image's token may lie past the head's
            losses = [-each[is_labelled, labels[is_labelled].long()].sum() for each in (ours, theirs)]
            # A token that the reference rules out adds nothing.
            terms = (theirs - ours).masked_fill_(theirs.isneginf(), 0).mul_(theirs.exp_())
            found = {"kl": terms.sum(), "labels": is_labelled.sum(), "loss": losses[0], "reference loss": losses[1]}
            sums.update({key: float(each) for key, each in found.items()} | {"tokens": len(rows)})
        return sums


def _tokens(model: Any, batch: Any, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """Which positions of the logits are no padding, and the label that each should predict."""
    if isinstance(batch, Mapping):
        given = dict(batch)
    else:  # the first is taken for the ids, whatever its name
        names = ["input_ids", *list(inspect.signature(model.forward).parameters)[1:]]
        given = dict(zip(names, batch if isinstance(batch, (tuple, list)) else [batch], strict=False))
    fitting = {key: each.cpu() for key, each in given.items() if isinstance(each, Tensor) and each.shape == shape}
    unlabelled, everywhere = torch.full(shape, _IGNORED, device="cpu"), torch.ones(shape, device="cpu")
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        labels = fitting.get("labels", unlabelled)
        unpadded = labels != _IGNORED if "labels" in fitting else everywhere
        return fitting.get("decoder_attention_mask", unpadded) > 0, labels
    counted = fitting.get("attention_mask", everywhere) > 0
    if hasattr(model, "can_generate") and not model.can_generate():  # a masked language model
        return counted, fitting.get("labels", unlabelled)
    ids = fitting.get("labels", fitting.get("input_ids", unlabelled)).long().masked_fill(~counted, _IGNORED)
    return counted, torch.cat([ids[:, 1:], unlabelled[:, :1]], 1)
