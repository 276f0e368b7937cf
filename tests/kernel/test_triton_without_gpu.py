"""The Triton kernels compile, fit the shared memory, and get their arguments. This runs on three versions of Triton."""

import itertools
import re

import pytest
import torch

from fp8bridge import kernels
from fp8bridge.kernels import casts, devices, group_casts, grouped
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
    Cast,
    Shard,
    Stack,
    allocate,
)

pytest.importorskip("triton", reason="Triton is built for Linux only")
import triton
from stand_in_gpu import passing_for

from fp8bridge.kernels import gpu
from fp8bridge.kernels.gpu import tiles, weight_only
from fp8bridge.kernels.gpu.cast import BLOCKS

BF16 = torch.bfloat16
CAPABILITIES = (80, 89, 90)
TRITON_TURN = {"3.1.0": 1, "3.6.0": 2}.get(triton.__version__, 0)


def generations(first):
    """CI compiles a test's kernels for one capability on each Triton, in turns, so every two of the three meet."""
    in_ci = CAPABILITIES[(CAPABILITIES.index(first) + TRITON_TURN) % 3]
    cases = [pytest.param(each, marks=[] if each == in_ci else pytest.mark.exhaustive) for each in CAPABILITIES]
    return pytest.mark.parametrize("capability", cases)


def floats(rows, columns, dtype=BF16):
    return torch.empty(rows, columns, dtype=dtype)


def scaled(rows, columns, block, dtype=E4M3):
    return allocate(floats(0, 0), rows, columns, MX if block == PER_GROUP else Cast(block, dtype))


def multiply(a, b, bias=None, dtype=BF16):
    return gpu.plan_matmul(a, b, bias, dtype)(a, b, bias)


def ptx(launches):
    """Triton itself refuses a kernel that does not fit the shared memory."""
    assert launches and all(each.kernel.asm["cubin"] for each in launches)
    return [each.kernel.asm["ptx"] for each in launches]


@generations(first=89)
@pytest.mark.sweep
def test_the_casts_compile_and_round_once(capability):
    variants = itertools.cycle(zip((BF16, torch.float32, torch.float16), (E4M3, E5M2, E4M3), range(3), strict=True))
    with passing_for(capability) as launches:
        for block, layouts in itertools.product(BLOCKS, [(True, True), (True, False), (False, True)]):
            dtype, codes, rule = next(variants)
            kernels.operands(floats(256, 512, dtype), *(Cast(block, codes, rule) if on else None for on in layouts))
        kernels.operands(floats(256, 512), MX, MX)
        kernels.encode(floats(256, 512), floats(256, 16, torch.float32), MX)
        kernels.operands(kernels.Deferred(scaled(256, 512, PER_ROW), BF16), None, Cast(PER_ROW))
        for block, x in ((PER_TENSOR, floats(256, 512, torch.float32)), ((1, 64), floats(512, 256).t())):
            kernels.encode(kernels.Deferred(x, BF16), scaled(256, 512, block).scale, Cast(block))
        for block in (PER_TENSOR, PER_TILE):
            shards = [Shard(floats(64, 256), (64, 0), (1, 2), 0)]
            casts.measure(shards, block, BF16, torch.empty(2, dtype=torch.int32))
        for block, codes in ((PER_TENSOR, E5M2), (PER_ROW, E4M3), (PER_TILE, E4M3), (PER_GROUP, E4M3)):
            kernels.dequantize(scaled(256, 512, block, codes), BF16)
        casts.aligned(scaled(256, 512, PER_TILE).t(), 16)
    sources = set(re.findall(r"cvt\.[\w.]*e(?:4m3|5m2)x2\.(\w+)", "".join(ptx(launches))))
    assert sources == ({"f32"} if devices.gpu(capability).rounds_once else set()), "never by way of fp16"


@generations(first=90)
@pytest.mark.sweep
def test_every_tile_of_the_block_matmul_compiles(capability):
    with passing_for(capability) as launches:
        for (rows, inner), block in itertools.product(((16, 512), (256, 512), (256, 528)), (PER_TILE, PER_STRIP)):
            a, b = scaled(rows, inner, PER_STRIP, E5M2 if rows == 16 else E4M3), scaled(256, inner, block)
            multiply(a, b, floats(1, 256)[0])
        for rows in (16, 256):
            multiply(scaled(rows, 528, PER_GROUP), scaled(256, 528, PER_GROUP))
    on_fp8_cores = [capability >= 89] * 6 + [False] * 2  # MXFP8 is multiplied in bf16
    assert [".e4m3" in each for each in ptx(launches)] == on_fp8_cores
    assert ["!tt.ptr<f8E4M3" in each.kernel.asm["ttir"] for each in launches] == on_fp8_cores


@generations(first=80)
@pytest.mark.sweep
def test_every_tile_of_the_weight_only_matmul_compiles(capability):
    cases = {}
    for tokens, rows, dtype, block in itertools.product(
        tiles.TOKEN_COUNTS, (1024, 4096, 14336), FLOAT_DTYPES, (PER_ROW, PER_TILE, PER_GROUP)
    ):
        tile = weight_only.choose_tile(tokens, rows, dtype, block[1], devices.gpu(capability))
        if block != PER_GROUP or rows == 4096:
            cases.setdefault((tile._replace(programs=0), dtype.itemsize, block), (tokens, rows, dtype))
    with passing_for(capability) as launches:
        for (*_, block), (tokens, rows, dtype) in cases.items():
            multiply(floats(tokens, 4096, dtype), scaled(rows, 4096, block), None, dtype)
    assert len(ptx(launches)) >= len(cases) > 10


@generations(first=90)
@pytest.mark.sweep
def test_the_grouped_matmuls_compile(capability):
    def stack(block):
        codes, scale, _ = scaled(4 * 256, 512, block)
        return Stack(codes.unflatten(0, (4, -1)), scale.unflatten(0, (4, -1)), block)

    ends = torch.empty(4, dtype=torch.int32)
    with passing_for(capability) as launches:
        for tokens in (8, 512):
            for a, b in (
                (floats(tokens, 512), stack(PER_ROW)),
                (floats(tokens, 512, torch.float32), stack(PER_ROW)),
                (floats(tokens, 256), stack(PER_ROW if tokens == 8 else (16, 128)).t()),
                (scaled(tokens, 512, PER_STRIP, E5M2), stack(PER_TILE)),
                (scaled(tokens, 256, PER_ROW), stack((32, 128)).t()),
                (scaled(tokens, 512, PER_GROUP), stack(PER_GROUP)),
            ):
                grouped.matmul(a, b, ends, BF16)
        grouped.outer(scaled(64, 512, PER_STRIP, E5M2), scaled(200, 512, PER_STRIP), ends, BF16)
        grouped.outer(scaled(64, 512, PER_GROUP), scaled(200, 512, PER_GROUP), ends, BF16)
    assert len(ptx(launches)) == 14


@generations(first=90)
@pytest.mark.sweep
def test_the_casts_and_sums_of_experts_compile(capability):
    ends, tokens, x = torch.empty(4, dtype=torch.int32), torch.empty(512, dtype=torch.int64), floats(256, 512)
    with passing_for(capability) as launches:
        for cast in (Cast(PER_TENSOR, E5M2), Cast(PER_ROW, rule=1), Cast(PER_STRIP), MX):
            group_casts.operands(x, cast, cast, ends, tokens)
        group_casts.operands(x, Cast(PER_ROW), None, ends[:1], factors=floats(1, 512, torch.float32))
        for block in (PER_TENSOR, PER_ROW, PER_TILE):
            group_casts.stacks(x.view(2, 128, 512), Cast(block), Cast(block))
        casts.quantize_product(x, torch.empty(512), Cast(PER_ROW))
        for places, weights in ((tokens.view(128, 4), floats(128, 4)), (tokens.view(512, 1), floats(512, 1))):
            gpu.routes.combine(x, places, weights, BF16)
            gpu.routes.combine_backward(x, x, places, weights)
        gpu.routes.combine(x, places, None, BF16)
        gpu.grouped.zero_tail(x, ends)
    assert len(ptx(launches)) == 20


@pytest.mark.parametrize(("rows", "columns", "inner"), [(1, 1, 1), pytest.param(17, 33, 200, marks=pytest.mark.sweep)])
def test_sizes_of_one_and_odd_sizes_compile(rows, columns, inner):
    """Triton turns a size of one into a constant, and loads odd widths byte by byte."""
    with passing_for(90) as launches:
        for block in BLOCKS:
            kernels.operands(floats(rows, inner), Cast(block), Cast(block))
        kernels.quantize(floats(rows, inner), Cast(PER_ROW))
        weight = scaled(columns, inner, PER_TILE)
        kernels.encode(floats(columns, inner), weight.scale, Cast(PER_TILE))
        casts.measure([Shard(floats(rows, inner), (0, 0), (1, 2), 0)], PER_TILE, BF16, weight.scale.view(torch.int32))
        kernels.dequantize(weight.t(), BF16)
        multiply(floats(rows, inner), weight, floats(1, columns)[0])
        multiply(scaled(rows, inner, PER_STRIP), weight)
    assert len(ptx(launches)) == 13


def test_narrow_layers_split_the_inner_dimension_and_there_is_no_cliff():
    def names(tokens, rows):
        with passing_for(90) as launches:
            multiply(floats(tokens, 4096), scaled(rows, 4096, PER_ROW))
        return [each.kernel.name for each in launches]

    assert names(16, 1024) == ["_weight_only", "_sum_splits"] and names(16, 14336) == ["_weight_only"]
    assert names(80, 14336) == ["_weight_only"]


def test_later_launches_skip_the_binding_and_pass_the_same_arguments(monkeypatch):
    def as_the_launcher_reads(launch):
        values = [x.data_ptr() if isinstance(x, torch.Tensor) else x or 0 for x in launch.arguments[9:]]
        return launch.kernel, launch.arguments[:6], values

    wide, weight, out = floats(16, 4104), scaled(14336, 4096, PER_ROW), floats(16, 14336)
    x, shifted = floats(16, 4096), wide.view(-1)[1 : 1 + 16 * 4096].view(16, 4096)
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **kwargs: out)
    with passing_for(90) as launches:
        for each in (x, x, shifted, x):
            kernels.matmul(each, weight, None, BF16)
    assert [isinstance(each.arguments[9], torch.Tensor) for each in launches] == [True, False, True, False]
    first, second, misaligned, last = map(as_the_launcher_reads, launches)
    assert first == second == last and misaligned[0] is not first[0]
