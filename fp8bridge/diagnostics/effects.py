"""Each layer's effect on the model's output, from one backward through the reference.

With g the gradient at a layer's output along a random direction of the model's output, and e the error that FP8 makes
there, the effect is the sum over tokens of (g . e) ** 2.
"""

import collections
import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge._torch.modules import own_buffers
from fp8bridge.diagnostics.outputs import Wanted
from fp8bridge.diagnostics.pair import Pair, first_of, with_first

Gradients = dict[str, list[Tensor | None]]
"""For each layer, one for each of its calls. None where the output does not depend on it."""


def with_gradients(pair: Pair, batch: Any, generator: torch.Generator) -> tuple[Wanted, Gradients | str]:
    """The reference's output, and the gradients or the reason that there are none. No parameter gets a gradient."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            return _differentiated(pair, batch, generator)
    except torch.cuda.OutOfMemoryError:
        raise
    except RuntimeError as error:  # a fault of the batch's own is raised again below
        reason = str(error).partition("\n")[0]
    finally:
        _detach_kept(pair.reference)
    return pair.wanted(batch), reason


def _differentiated(pair: Pair, batch: Any, generator: torch.Generator) -> tuple[Wanted, Gradients]:
    probes: dict[str, list[Tensor]] = collections.defaultdict(list)

    def probe(name: str, module: nn.Module, args: object, output: Any) -> Any:
        """A zero that is added to the output has its gradient, whatever is done to that in place."""
        if not torch.is_grad_enabled():
            raise RuntimeError(f"{name} runs under no_grad")
        out = first_of(output)
        probes[name].append(zero := out.new_zeros((), requires_grad=True).expand_as(out))
        return with_first(output, out + zero)

    with contextlib.ExitStack() as hooks:
        if pair.offloaded:
            hooks.enter_context(_saving_on_the_cpu())
        for name, original in pair.originals.items():
            hooks.enter_context(original.register_forward_hook(functools.partial(probe, name)))
        wanted = pair.wanted(batch)
    if not (flat := [each for calls in probes.values() for each in calls]):
        return wanted, {}
    if wanted.tensor is None or not wanted.tensor.requires_grad:
        raise RuntimeError("its output has no gradient")
    found = iter(torch.autograd.grad(wanted.tensor, flat, wanted.direction(generator), allow_unused=True))
    wanted.tensor = wanted.tensor.detach()
    return wanted, {name: [next(found) for _ in calls] for name, calls in probes.items()}


def _saving_on_the_cpu() -> torch.autograd.graph.saved_tensors_hooks:
    """Offloaded weights do not fit on their device. Torch's own would keep a parameter, which a hook then empties."""
    return torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: (tensor.detach().cpu(), tensor.device), lambda saved: saved[0].to(saved[1])
    )


def _detach_kept(model: nn.Module) -> None:
    """A module that keeps an activation would hold the graph, and could no longer be copied."""
    for table in (table for module in model.modules() for table in (vars(module), own_buffers(module))):
        kept = {name: each for name, each in table.items() if isinstance(each, Tensor) and each.grad_fn is not None}
        table.update({name: each.detach() for name, each in kept.items()})


def of(error: Tensor, gradient: Tensor | None, features: int) -> float:
    """Of one call of a layer. `features` is the dimension of its output that holds those."""
    if gradient is None or not gradient.numel():
        return 0.0
    error, gradient = (each.float().movedim(features, -1) for each in (error, gradient.to(error.device)))
    if error.shape == gradient.shape:
        return float(torch.linalg.vecdot(error, gradient).square().sum())
    # An expert has been routed other tokens than its original, so errors and gradients count as independent.
    error, gradient = (each.reshape(-1, each.shape[-1]).square() for each in (error, gradient))
    return float(error.sum(0) @ gradient.mean(0))
