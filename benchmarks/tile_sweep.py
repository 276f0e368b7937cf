"""Measures other tiles for the Triton kernels on the GPU at hand, and writes the faster ones to a table to commit."""

import argparse
import concurrent.futures
import json
import multiprocessing
import os
import statistics
from pathlib import Path

import rehearsal
import results
import torch
from rehearsal import HALF
from run import show
from timing import DEVICE, machine, paired, speedup

from fp8bridge import kernels
from fp8bridge.kernels import compiled, devices, group_casts, grouped, plans
from fp8bridge.kernels.gpu import tiles
from fp8bridge.kernels.gpu.tiles import Tile
from fp8bridge.kernels.scaling import MX, PER_ROW, PER_STRIP, PER_TENSOR, PER_TILE, Cast

WORTHWHILE = 0.97  # of the time of the tile in use. Less than that is noise.
OUTPUTS = {"narrow": 1024, "medium": 4096, "wide": 14336}


def candidates(case):
    kernel, *where = case.split("/")
    if kernel == "weight_only":
        return _weight_only_tiles(int(where[0]))
    if case in ("block_matmul/few", "grouped/few"):
        height = tiles.DEFAULTS[case].height
        return [Tile(height, width, stages=stages) for width in (32, 64, 128) for stages in (3, 5)]
    if case == "cast/mx":
        return [Tile(32, width, warps) for width in (64, 128) for warps in (1, 2, 4)]
    if kernel in ("block_matmul", "grouped"):
        shapes = ((64, 128, 4), (128, 64, 4), (128, 128, 8), (256, 64, 8))
        return [Tile(*shape, stages) for shape in shapes for stages in (3, 4, 5)]
    shapes = (
        [(128, 128)] if case == "cast/blocks" else [(32, 128), (32, 256), (64, 64), (64, 128), (128, 64), (128, 128)]
    )
    return [Tile(*shape, warps) for shape in shapes for warps in (4, 8, 16)[: 4 - len(shapes[:2])]]


def _weight_only_tiles(tokens):
    if tokens <= 64:
        shapes = [(16, 128, 4), (32, 64, 4), (32, 128, 4), (32, 256, 4), (64, 128, 1), (64, 256, 1), (128, 128, 1)]
        found = [Tile(tokens, width, 4, 4, depth, slices) for width, depth, slices in shapes]
    else:
        shapes = [(64, 128, 4), (128, 64, 4), (128, 128, 4), (128, 128, 8), (256, 128, 8), (128, 256, 8)]
        found = [Tile(*shape, stages, depth) for shape in shapes for stages, depth in ((4, 64), (3, 128))]
    split = [
        tile._replace(programs=programs) for tile in found for programs in (0, 128, 256)[: 3 if tokens < 1024 else 1]
    ]
    return split + [tiles.DEQUANTIZE] * (tokens > 64)


def workload(case, copies=1, other_uses=False):
    """Functions that run the case's kernel. `other_uses` are those that share its tile, and must also fit."""
    kernel, *where = case.split("/")
    torch.manual_seed(0)

    def floats(*shape):
        return torch.randn([min(size, 64) for size in shape] if rehearsal.IS_ON else shape, device=DEVICE, dtype=HALF)

    def cast(block, *shape):
        return kernels.operands(floats(*shape), Cast(block), None)[0]

    def matmul(a, b):
        return lambda: compiled.TRITON.multiply(a, b, None, HALF, False)

    if kernel == "weight_only":
        x, rows = floats(int(where[0]), 4096), OUTPUTS[where[1]]
        if other_uses:
            return [matmul(each, cast(block, rows, 4096)) for each in (x, x.float()) for block in (PER_ROW, PER_TILE)]
        return [matmul(x, cast(PER_ROW, rows, 4096)) for _ in range(min(copies, 200_000_000 // (rows * 4096) + 1))]
    if case in ("grouped/outer", "grouped/mx"):
        a = kernels.operands(floats(4096, 2048).repeat(1, 2), MX if where == ["mx"] else Cast(PER_STRIP), None)[0]
        ends = torch.tensor([a.codes.shape[1]], dtype=torch.int32, device=DEVICE)
        return [lambda: grouped.outer(a, a, ends, HALF)]
    if case == "block_matmul/mx":
        return [matmul(kernels.quantize(floats(4096, 4096), MX), kernels.quantize(floats(8192, 4096), MX))]
    if kernel == "block_matmul":
        blocks = {"few": [PER_TILE, PER_STRIP], "many": [PER_TILE], "by_rows": [PER_STRIP]}
        a = cast(PER_STRIP, 16 if where == ["few"] else 4096, 4096)
        return [matmul(a, cast(block, 8192, 4096)) for block in blocks[where[0]]]
    if kernel == "grouped":
        count = 2 if rehearsal.IS_ON else 64
        x, weights = floats(count * (1 if where == ["few"] else 512), 2048), floats(count, 1536, 2048)
        ends = torch.arange(1, count + 1, dtype=torch.int32, device=DEVICE) * (len(x) // count)
        stack = group_casts.stack(weights, Cast(PER_ROW))
        inputs = [x, kernels.quantize(x, Cast(PER_ROW))] + [x.float()] * other_uses
        return [lambda a=a: grouped.matmul(a, stack, ends, HALF) for a in inputs]
    x = floats(8192, 8192)
    blocks = {"amax/tensor": [PER_TENSOR], "amax/axes": [PER_ROW], "cast/whole": [PER_TENSOR, PER_ROW]}
    casts = [MX] if case == "cast/mx" else map(Cast, blocks.get(case, [PER_STRIP, PER_TILE]))
    return [lambda each=each: kernels.operands(x, each, each)[1].codes for each in casts]


def with_tile(case, tile, calls):
    tiles.TUNED.setdefault(architecture(), {})[case] = tile
    plans.KNOWN.clear()
    return [call() for call in calls]


def problem(case, tile, other_uses=False):
    """Why a tile will not do. Trying it leaves its kernel in Triton's cache on disk."""
    calls, usual = workload(case, other_uses=other_uses), tiles.tile(case, architecture())
    try:
        for got, want in zip(with_tile(case, tile, calls), with_tile(case, usual, calls), strict=True):
            if not (got.float() - want.float()).norm() <= 0.01 * want.float().norm():
                return "a wrong result"
    except Exception as error:  # most often, too much shared memory
        return type(error).__name__
    finally:
        with_tile(case, usual, [])
    return None


def architecture():
    return devices.gpu_of(DEVICE).name


def sweep(cases, table_file):
    yield f"Tiles for {architecture()}", ["case", "tried", "unfit", "tile", "us", "vs the one in use"]
    table = json.loads(tiles.TUNED_FILE.read_text(encoding="utf-8"))
    trials = [(case, tile) for case in cases for tile in candidates(case)[: 1 if rehearsal.IS_ON else None]]
    workers = 1 if rehearsal.IS_ON else min(os.cpu_count(), 12)
    with concurrent.futures.ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        problems = dict(zip(trials, pool.map(problem, *zip(*trials, strict=True)), strict=True))
    for case in cases:
        tried, usual = [tile for each, tile in trials if each == case], tiles.tile(case, architecture())
        calls = workload(case, copies=1 if rehearsal.IS_ON else 64)
        fit = [usual] + [tile for tile in tried if problems[case, tile] is None]
        samples = paired({tile: rehearsal.as_graph(_step(case, tile, calls)) for tile in fit}, rounds=3)
        seconds = {tile: statistics.median(each) for tile, each in samples.items()}
        with_tile(case, usual, [])
        faster = (tile for tile in sorted(fit, key=seconds.get) if seconds[tile] < WORTHWHILE * seconds[usual])
        best = next((tile for tile in faster if problem(case, tile, other_uses=True) is None), usual)
        with_tile(case, best, [])
        table.setdefault(architecture(), {})[case] = best._asdict()
        table_file.write_text(json.dumps(table, indent=1, sort_keys=True) + "\n", encoding="utf-8")
        microseconds = f"{seconds[best] / len(calls) * 1e6:.1f}"
        yield case, len(tried), len(tried) + 1 - len(fit), str(tuple(best)), microseconds, speedup(samples, best, usual)


def _step(case, tile, calls):
    return lambda: with_tile(case, tile, calls) and None


def main():
    every = [case for case in tiles.DEFAULTS if "/" in case]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="the start of their names, as in weight_only/16; all by default")
    parser.add_argument("--table", type=Path, default=tiles.TUNED_FILE, help="where the table goes")
    parser.add_argument("--results", help="a file that each row is appended to")
    args = parser.parse_args()
    if not (cases := [case for case in every if case.startswith(tuple(args.cases) or "")]):
        parser.error(f"no such case: choose from {', '.join(every)}")
    if devices.tier(DEVICE) != "gpu":
        parser.error("it needs Triton and a GPU that fp8bridge has kernels for")
    results.append(args.results, machine=machine())
    show(sweep(cases, args.table), args.results)


if __name__ == "__main__":
    main()
