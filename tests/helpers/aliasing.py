"""Random programs of views, copies, pickles and writes, run on an FP8 tensor and on its float twin."""

import copy
import io
import random

import torch
from support import data

REQUANTIZED = 0.07  # the most that one e4m3 rounding moves a value, as a share of the largest


def saved_and_loaded(tensors):
    torch.save(tensors, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def draw_derivation(draw, shape):
    dim = draw.randrange(len(shape))
    start = draw.choice((0, 1, 128, draw.randrange(shape[dim]))) % shape[dim]
    length, count = draw.randint(1, shape[dim] - start), draw.randint(1, 3)
    order = draw.sample(range(len(shape)), len(shape))
    factor = draw.choice([each for each in (1, 2, 4) if shape[dim] % each == 0])
    return draw.choice(
        [
            lambda w: w.permute(order),
            lambda w: w.transpose(0, -1),
            lambda w: w.narrow(dim, start, length),
            lambda w: w[(slice(None),) * dim + (slice(start, None, count),)],
            lambda w: w.chunk(count, dim)[-1],
            lambda w: w.select(dim, start) if w.dim() > 1 else w.unsqueeze(0),
            lambda w: w.unbind(dim)[start] if w.dim() > 1 and shape[dim] < 20 else w.unsqueeze(dim),
            lambda w: w.unflatten(dim, (factor, -1)),
            lambda w: w.diagonal() if w.dim() > 1 else w,
            lambda w: w.reshape(-1),  # these three are views or copies, by the strides
            lambda w: w.contiguous(),
            lambda w: w.flatten(dim),
            lambda w: w.detach(),
            lambda w: w.data,
            lambda w: w.to(w.dtype),
            lambda w: w.to("cpu", copy=True),
            lambda w: w.clone(),
            lambda w: torch.cat([w], dim),
            lambda w: torch.nn.functional.pad(w, (0, 0)),
        ]
    )


def draw_write(draw, like):
    new = data(*like.shape, seed=draw.randrange(99), dtype=like.dtype) * like.abs().max().clamp(1, 100)
    return draw.choice(
        [
            lambda w: w.copy_(new),
            lambda w: w.neg_(),
            lambda w: w.mul_(3),
            lambda w: w.zero_(),
            lambda w: w.__setitem__(0, new[0]),
            lambda w: w.masked_fill_(new > 0, 50),
        ]
    )


def floats(tensor):
    return tensor if type(tensor) is torch.Tensor else tensor.dequantize()


def run_program(weight, seed, steps=24):
    draw, live, twins = random.Random(seed), [weight], [weight.dequantize()]
    for step in range(steps):
        index, action = draw.randrange(len(live)), draw.random()
        if action < 0.55:
            derive = draw_derivation(draw, twins[index].shape)
            live.append(derive(live[index]))
            twins.append(derive(twins[index]))
        elif action < 0.7:
            together = draw.sample(range(len(live)), min(len(live), 3))
            duplicate = draw.choice((copy.deepcopy, saved_and_loaded))
            live += duplicate([live[each] for each in together])
            twins += duplicate([twins[each] for each in together])
        else:
            memory = twins[index].untyped_storage()
            write, everything = draw_write(draw, twins[index]), twins[index].new_empty(0).set_(memory)
            write(live[index])
            write(twins[index])
            # Rounding is allowed in the memory that was written to. Its twins then take the rounded values.
            sharing = [pair for pair in zip(live, twins, strict=True) if pair[1].untyped_storage() is memory]
            bound = REQUANTIZED * everything.abs().max()
            assert all((floats(got) - want).abs().max() <= bound for got, want in sharing), (seed, step)
            for got, want in sharing:
                want.copy_(floats(got))
        for position, (got, want) in enumerate(zip(live, twins, strict=True)):
            assert torch.equal(floats(got), want), (seed, step, position)
            assert got.is_contiguous() == want.is_contiguous(), (seed, step, position)
