"""The Triton kernels where there is no GPU: their values under the interpreter, and their compilation."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fp8bridge.kernels.formats import (
    E4M3,
    E5M2,
    FLOAT_DTYPES,
    PER_ROW,
    PER_STRIP,
    PER_TENSOR,
    PER_TILE,
    Cast,
    Stack,
    allocate,
)

pytest.importorskip("triton", reason="Triton is built for Linux only")
from triton_compiler import SHARED_MEMORY, compiling_for

from fp8bridge.kernels.gpu import block_matmul, cast, grouped, weight_only

generations = pytest.mark.parametrize("capability", [80, 89, 90])
BF16 = torch.bfloat16


def floats(rows, columns, dtype=BF16):
    return torch.empty(rows, columns, dtype=dtype)


def scaled(rows, columns, block, dtype=E4M3):
    return allocate(floats(0, 0), rows, columns, Cast(block, dtype))


def assert_fit(compiled, capability):
    # sm86 runs the code of sm80, with less shared memory.
    assert compiled and all(kernel.asm["cubin"] for kernel in compiled)
    assert max(kernel.metadata.shared for kernel in compiled) <= SHARED_MEMORY[86 if capability == 80 else capability]


@pytest.mark.sweep
def test_values_under_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).with_name("interpreted_kernels.py"))]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@generations
@pytest.mark.sweep
def test_the_casts_compile(capability):
    variants = itertools.cycle(zip((BF16, torch.float32, torch.float16), (E4M3, E5M2, E4M3), range(3), strict=True))
    with compiling_for(capability) as compiled:
        for block, layouts in itertools.product(cast.BLOCKS, [(True, True), (True, False), (False, True)]):
            dtype, codes, rule = next(variants)
            cast.quantize(floats(256, 512, dtype), Cast(block, codes, rule), *layouts, 16, capability >= 89)
        for block, amax in ((PER_TENSOR, torch.ones(1, 1)), (PER_ROW, torch.ones(256, 1))):
            cast.quantize(floats(512, 256).t(), Cast(block), True, False, 16, capability >= 89, amax)
        for block, codes in ((PER_TENSOR, E5M2), (PER_ROW, E4M3), (PER_TILE, E4M3)):
            cast.dequantize(scaled(256, 512, block, codes), BF16)
    assert_fit(compiled, capability)
    assert any("cvt.rn.satfinite.e4m3x2" in kernel.asm["ptx"] for kernel in compiled) == (capability >= 89)


@generations
@pytest.mark.sweep
def test_every_tile_of_the_block_matmul_compiles(capability):
    with compiling_for(capability) as compiled:
        for rows, block in itertools.product((16, 256), (PER_TILE, PER_STRIP)):
            a, b = scaled(rows, 512, PER_STRIP, E5M2 if rows == 16 else E4M3), scaled(256, 512, block)
            block_matmul.matmul(a, b, floats(1, 256)[0], BF16, capability)
    assert_fit(compiled, capability)
    assert all((".e4m3" in kernel.asm["ptx"]) == (capability >= 89) for kernel in compiled)


@generations
@pytest.mark.sweep
def test_every_tile_of_the_weight_only_matmul_compiles(capability):
    sizes = itertools.product(range(1, weight_only.MOST_TOKENS + 1), (16, 1024, 2048, 4096, 8192, 14336), FLOAT_DTYPES)
    cases = {
        (weight_only.choose_tile(tokens, rows, dtype, block[1] != 0, capability), dtype.itemsize, block): (
            tokens,
            rows,
            dtype,
        )
        for (tokens, rows, dtype), block in itertools.product(sizes, (PER_ROW, PER_TILE))
    }
    with compiling_for(capability) as compiled:
        for (*_, block), (tokens, rows, dtype) in cases.items():
            weight_only.matmul(floats(tokens, 2048, dtype), scaled(rows, 2048, block), None, dtype, capability)
    assert_fit(compiled, capability)


@generations
@pytest.mark.sweep
def test_the_grouped_matmuls_compile(capability):
    def stack(block):
        codes, scale, _ = scaled(4 * 256, 512, block)
        return Stack(codes.unflatten(0, (4, -1)), scale.unflatten(0, (4, -1)), block)

    ends = torch.empty(4, dtype=torch.int32)
    with compiling_for(capability) as compiled:
        for tokens in (8, 512):
            for a, b in (
                (floats(tokens, 512), stack(PER_ROW)),
                (floats(tokens, 512, torch.float32), stack(PER_ROW)),
                (scaled(tokens, 512, PER_STRIP, E5M2), stack(PER_TILE)),
                (scaled(tokens, 256, PER_ROW), stack((32, 128)).t()),
            ):
                grouped.matmul(a, b, ends, floats(tokens, b.codes.shape[1]), capability)
        operands = scaled(64, 512, PER_STRIP, E5M2), scaled(200, 512, PER_STRIP)
        grouped.outer(*operands, ends, torch.empty(4, 64, 200, dtype=BF16), capability)
    assert_fit(compiled, capability)


@pytest.mark.parametrize(("rows", "columns", "inner"), [(1, 1, 1), (17, 33, 200)])
def test_sizes_of_one_and_odd_sizes_compile(rows, columns, inner):
    """Triton turns a size of one into a constant, and loads odd widths byte by byte."""
    with compiling_for(90) as compiled:
        for block in cast.BLOCKS:
            cast.quantize(floats(rows, inner), Cast(block), True, block != PER_ROW or rows > 1, 16, True)
        weight = scaled(columns, inner, PER_TILE)
        cast.dequantize(weight.t(), BF16)
        weight_only.matmul(floats(rows, inner), weight, floats(1, columns)[0], BF16, 90)
        block_matmul.matmul(scaled(rows, inner, PER_STRIP), weight, None, BF16, 90)
    assert_fit(compiled, 90)
