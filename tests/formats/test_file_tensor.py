"""Whatever a loader does to the layout of an FP8 tensor, it keeps its codes and its values."""

import random

import pytest
import torch
from support import data

import fp8bridge
from fp8bridge.formats.file_tensor import FileFp8Tensor
from fp8bridge.kernels.scaling import Scaled, grid
from fp8bridge.tensor.recipes import STORAGE


def draw_tensor(draw, shape):
    block = [draw.choice([0, 1, 2, 4, 5]) for _ in shape]
    codes = data(*shape, seed=draw.randrange(999)).to(torch.float8_e4m3fn)
    scale = data(*grid(shape, block), seed=draw.randrange(999)).abs()
    places = torch.meshgrid(*(torch.arange(n) // (b or n) for n, b in zip(shape, block, strict=True)), indexing="ij")
    return FileFp8Tensor(Scaled(codes, scale, tuple(block)), STORAGE["tensorwise"]), codes.float() * scale[places]


def draw_step(draw, shape):
    dim, other = draw.randrange(len(shape)), draw.randrange(len(shape))
    start, order = draw.randrange(shape[dim]), torch.tensor(draw.sample(range(shape[dim]), shape[dim]))
    return draw.choice(
        [
            lambda x, y: torch.cat([x, y, x], dim),
            lambda x, y: torch.stack([x, y], dim),
            lambda x, y: x.transpose(dim, other).contiguous(),
            lambda x, y: x.chunk(3, dim)[-1],
            lambda x, y: x.split([start, shape[dim] - start], dim)[1],
            lambda x, y: x[start % shape[0] :: 2],
            lambda x, y: x.unsqueeze(0).unbind(dim + 1)[start],
            lambda x, y: x.flatten(min(dim, other), max(dim, other)).clone(),
            lambda x, y: x.reshape(2, -1, 1) if x.numel() % 2 == 0 else x[...],
            lambda x, y: x.index_select(dim, order),
        ]
    )


@pytest.mark.parametrize("inference", [False, True])
def test_layout_ops_change_no_value(inference):
    for seed in range(150):
        draw = random.Random(seed)
        coded, values = draw_tensor(draw, [draw.choice([1, 4, 6, 10]) for _ in range(2)])
        with torch.inference_mode(inference):
            for _ in range(3):
                step, (other, other_values) = draw_step(draw, coded.shape), draw_tensor(draw, coded.shape)
                coded, values = step(coded, other), step(values, other_values)
                assert type(coded) is FileFp8Tensor and coded.parts.scale.shape == grid(
                    coded.shape, coded.parts.block
                ), seed
                assert torch.equal(coded.to(torch.float32), values), seed


def test_other_ops_get_the_values_and_writes_are_refused():
    coded, values = draw_tensor(random.Random(0), [6, 10])
    assert torch.equal(coded * 2, values * 2) and torch.equal(torch.cat([coded, values]), torch.cat([values, values]))
    with pytest.raises(fp8bridge.Error, match="not supported"):
        coded.mul_(2)


@pytest.mark.parametrize(("scales", "want"), [((0.5, 2.0, 1.0), 2.0), ((0.5, None), None)])
def test_joined_layers_take_the_static_scale_that_saturates_no_input(scales, want):
    parts = draw_tensor(random.Random(0), [6, 10])[0].parts
    tensors = [FileFp8Tensor(parts, STORAGE["tensorwise"]._replace(input_scale=each)) for each in scales]
    assert torch.cat(tensors).recipe.input_scale == want
