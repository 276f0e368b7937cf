"""Checks of a fast kernel against the reference, shared by the C, interpreted Triton and GPU tests."""

import itertools
import random

import torch
from support import ROUNDING, data, error

from fp8bridge import kernels
from fp8bridge.kernels import casts, reference
from fp8bridge.kernels.scaling import (
    E4M3,
    E5M2,
    FLOAT_DTYPES,
    MX,
    PER_GROUP,
    PER_ROW,
    PER_STRIP,
    PER_TENSOR,
    PER_TILE,
    POWER_OF_TWO,
    QUOTIENT,
    RECIPROCAL,
    Cast,
    Scaled,
    Shard,
)

BLOCKS = (PER_TENSOR, PER_ROW, PER_STRIP, PER_TILE)
SIZES = (1, 2, 3, 5, 8, 11, 12, 15, 16, 17, 33, 64, 97, 128, 129, 200, 256, 300)
SCALE_PAIRS = [(PER_TENSOR,) * 2, (PER_ROW,) * 2, (PER_STRIP, PER_TILE), (PER_STRIP,) * 2, (PER_TENSOR, (7, 0))]


def to(matrix, device):
    return Scaled(matrix.codes.to(device), matrix.scale.to(device), matrix.block)


def restride(x, draw):
    """The same values as they are, column-major, or in the middle of a wider matrix."""
    layout = draw.choice(("dense", "transposed", "inset", "spaced"))
    if layout in ("dense", "transposed"):
        return x if layout == "dense" else x.t().contiguous().t()
    wide = torch.empty(x.shape[0], 2 * x.shape[1] + 3, dtype=x.dtype, device=x.device)
    wide.view(torch.uint8).fill_(0xFF)  # NaN in every dtype, so that reading past a row shows
    return (wide[:, 3 : 3 + x.shape[1]] if layout == "inset" else wide[:, 3::2]).copy_(x)


def uneven(rows, columns, seed, dtype=torch.float32):
    """Rows and columns of different magnitudes, so that a scale applied to the wrong block shows."""
    return (
        data(rows, columns, seed=seed) * data(rows, 1, seed=seed + 1).exp() * data(columns, seed=seed + 2).exp()
    ).to(dtype)


def assert_same(got, want):
    assert torch.equal(got.codes.cpu().view(torch.uint8), want.codes.view(torch.uint8))
    assert torch.equal(got.scale.cpu(), want.scale)


def every_code_decodes(device, dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype).view(4, 64)
    got = kernels.dequantize(to(Scaled(codes, torch.ones(1, 1), PER_TENSOR), device), torch.float32).cpu()
    torch.testing.assert_close(got, codes.float(), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit()[~got.isnan()], codes.float().signbit()[~got.isnan()])


def every_rounding_boundary_encodes(device, dtype):
    """Each code, each midpoint between two, and the floats on either side of those, at a scale of one."""
    largest = torch.finfo(dtype).max
    values = torch.arange(128, dtype=torch.uint8).view(dtype).float()
    values = values[values.isfinite()]
    points = torch.cat([values, (values[1:] + values[:-1]) / 2])
    points = torch.cat([points, points.nextafter(torch.tensor(0.0)), points.nextafter(torch.tensor(largest))])
    x = torch.stack([points, -points])
    got = kernels.quantize(x.to(device), Cast(PER_TENSOR, dtype))
    assert got.scale.item() == 1
    assert torch.equal(got.codes.cpu().view(torch.uint8), x.clamp(-largest, largest).to(dtype).view(torch.uint8))


def every_finite_code_multiplies(device, dtype, x_dtype):
    values = torch.arange(256, dtype=torch.uint8).view(dtype).float().nan_to_num(0, 0, 0).view(4, 64)
    weight = to(Scaled(values.to(dtype), torch.ones(1, 1), PER_TENSOR), device)
    identity = torch.eye(64, dtype=x_dtype, device=device)
    for rows in (identity, identity[:1], identity[5:9]):
        assert torch.equal(kernels.matmul(rows, weight, None, torch.float32).cpu(), rows.cpu().float() @ values.t())


def casts_match(device, seed, dtypes=FLOAT_DTYPES, sizes=SIZES):
    draw = random.Random(seed)
    cast = Cast(BLOCKS[seed % 4], draw.choice((E4M3, E5M2)), draw.choice((RECIPROCAL, POWER_OF_TWO, QUOTIENT)))
    x = uneven(draw.choice(sizes), draw.choice(sizes), seed, draw.choice(dtypes)) * 10.0 ** draw.randint(-5, 0)
    x[draw.randrange(len(x))] = 0
    placed = restride(x.to(device), draw)
    stored = kernels.quantize(placed, cast)
    assert_same(stored, reference.quantize(x, cast))
    for plain, transposed in ((cast, cast), draw.choice(((cast, None), (None, cast)))):
        for got, source in zip(kernels.operands(placed, plain, transposed), (x, x.t()), strict=True):
            if got is not None:
                assert_same(got, reference.quantize(source, cast, align=16))
    amax = 3 * reference.block_amax(x, cast.block)  # as if another rank held larger values
    assert_same(kernels.encode(placed, amax.to(device), cast, 16), reference.quantize(x, cast, 16, amax))
    for matrix in (stored, stored.t()):
        assert torch.equal(kernels.dequantize(matrix, x.dtype).cpu(), reference.dequantize(to(matrix, "cpu"), x.dtype))


def mx_matches(device, seed, dtypes=FLOAT_DTYPES, sizes=SIZES, fp8_sums=0.0):
    draw = random.Random(seed)
    (rows, columns, inner), dtype = (draw.choice(sizes) for _ in range(3)), draw.choice(dtypes)
    x, weight = uneven(rows, inner, seed, dtype), reference.quantize(uneven(columns, inner, seed + 9) / 64, MX)
    x[draw.randrange(rows), :32] = 0
    placed = restride(x.to(device), draw)
    for got, source in zip(kernels.operands(placed, MX, MX), (x, x.t()), strict=True):
        assert_same(got, reference.quantize(source, MX, align=16))
    stored, amax = kernels.quantize(placed, MX), 3 * reference.block_amax(x, PER_GROUP)
    assert_same(kernels.encode(placed, amax.to(device), MX), reference.quantize(x, MX, 1, amax))
    for matrix in (stored, stored.t()):
        assert torch.equal(kernels.dequantize(matrix, dtype).cpu(), reference.dequantize(to(matrix, "cpu"), dtype))
    coarser = reference.quantize(x, Cast((1, draw.choice((0, 64, 128)))))
    for left, slack in ((x, 0.0), (to(stored, "cpu"), fp8_sums), (coarser, fp8_sums)):
        got = kernels.matmul(left.to(device) if left is x else to(left, device), to(weight, device), None, dtype)
        assert error(got, reference.matmul(left, weight, None, torch.float32)) < ROUNDING[dtype] + slack


def mx_edges_match(device):
    edges = {0: 0, 1: 119, 255: 127, 448: 127, 449: 128, torch.inf: 254, torch.nan: 255, 1e-38: 0, 3e38: 247}
    edges |= {448 * 2.0**-127: 0, 448 * 1.5 * 2.0**-127: 1}
    x = torch.linspace(-0.9, 1, 32) * torch.tensor(list(edges))[:, None]
    got = kernels.quantize(x.to(device), MX)
    assert got.scale.flatten().tolist() == list(edges.values())
    want = reference.quantize(x, MX).codes.float()
    torch.testing.assert_close(got.codes.cpu().float(), want, rtol=0, atol=0, equal_nan=True)
    out = kernels.matmul(got, kernels.quantize(torch.ones(3, 32, device=device), MX), None, torch.float32).cpu()
    assert not out[5:7].isfinite().any() and out[:5].isfinite().all()
    return x


def deferred_casts_match(device, seed, dtype):
    draw = random.Random(seed)
    cast, x = Cast(BLOCKS[seed % 4], rule=draw.randrange(3)), uneven(draw.choice(SIZES), draw.choice(SIZES), seed)
    assert_same(kernels.quantize(kernels.Deferred(x.to(device), dtype), cast), reference.quantize(x.to(dtype), cast))
    cut = cast._replace(block=draw.choice([cast.block, (1, 32), (64, 128), (3, 48), (2, 7)]))
    amax = 2 * reference.block_amax(x, cut.block)
    got = kernels.encode(kernels.Deferred(x.to(device), dtype), amax.to(device), cut)
    assert_same(got, reference.quantize(x.to(dtype), cut, 1, amax))
    rows = reference.quantize(x, Cast(PER_ROW, rule=POWER_OF_TWO))
    turned = kernels.operands(kernels.Deferred(to(rows, device), dtype), None, cast)[1]
    assert_same(turned, reference.quantize(reference.dequantize(rows, dtype).t(), cast, 16))


def shards_are_measured(device, seed, dtype):
    """Two matrices are each cut in four. The largest of what the parts enter is the amax of the whole."""
    draw, block, sizes = random.Random(seed), BLOCKS[seed % 4], SIZES[-6:] if seed < 4 else (144, 256, 272)
    wholes = [uneven(draw.choice(sizes), draw.choice(sizes), seed + index) for index in range(2)]
    wholes[1][5, 7] = float("nan")
    grids = [reference.block_amax(each.to(dtype), block) for each in wholes]
    found, top, left = [], draw.choice((0, 48, 50)), draw.choice((32, 33) if seed < 4 else (32, 128))
    for rows, columns in itertools.product((slice(0, top), slice(top, None)), (slice(0, left), slice(left, None))):
        parts = [each[rows, columns].contiguous().to(device) for each in wholes]
        places = zip(parts, grids, (0, grids[0].numel()), strict=True)
        shards = [Shard(part, (rows.start, columns.start), tuple(grid.shape), at) for part, grid, at in places]
        found.append(torch.zeros(sum(grid.numel() for grid in grids), dtype=torch.int32, device=device))
        casts.measure(shards, block, dtype, found[-1])
    got, want = torch.stack(found).amax(0).view(torch.float32).cpu(), torch.cat([grid.flatten() for grid in grids])
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def matmuls_match(device, seed, dtypes=FLOAT_DTYPES, sizes=SIZES, fp8_sums=0.0):
    """`fp8_sums` is the error of FP8 tensor cores, which add with fewer bits than fp32."""
    draw = random.Random(seed)
    rows, columns, inner = (draw.choice(sizes) for _ in range(3))
    dtype, (a_block, b_block) = draw.choice(dtypes), SCALE_PAIRS[seed % len(SCALE_PAIRS)]
    x, bias = uneven(rows, inner, seed, dtype), draw.choice((None, data(columns, seed=seed, dtype=dtype)))
    a = reference.quantize(x, Cast(a_block, draw.choice((E4M3, E5M2))))
    b = reference.quantize(uneven(columns, inner, seed + 9) / 64, Cast(b_block, draw.choice((E4M3, E4M3, E5M2))))

    def place(matrix):
        if not isinstance(matrix, Scaled):
            return restride(matrix.to(device), draw)
        return Scaled(restride(matrix.codes.to(device), draw), restride(matrix.scale.to(device), draw), matrix.block)

    for left, slack in ((x, 0.0), (a, fp8_sums)):
        got = kernels.matmul(place(left), place(b), None if bias is None else bias.to(device), dtype)
        assert got.dtype == dtype and got.is_contiguous()
        assert error(got, reference.matmul(left, b, bias, torch.float32)) < ROUNDING[dtype] + slack


def non_finite_survives(device, block, rule, value):
    x = data(20, 200)
    x[3, 150] = value
    weight = kernels.quantize(data(24, 200, device=device), Cast(PER_TILE if block[1] else block))
    plain, transposed = kernels.operands(x.to(device), *[Cast(block, rule=rule)] * 2)
    assert not plain.scale.isfinite().all() and not transposed.scale.isfinite().all()
    for left in (x.to(device), kernels.quantize(x.to(device), Cast(block, rule=rule))):
        assert not kernels.matmul(left, weight, None, torch.float32)[3].isfinite().any()
