"""The bytes that an FP8 matmul of ours moves to and from an H100's memory, given the order of its programs.

Programs start in the order of their ids, a wave at a time, and those of a wave go along the inner dimension side by
side. The L2 cache drops what was used longest ago. Tokens are spread evenly over the experts.
"""

import collections
import math
from typing import NamedTuple

L2_BYTES, MULTIPROCESSORS = 50e6, 132
KERNELS = ("_block_matmul", "_grouped_matmul", "_grouped_outer")
_PARTS = 4  # of the inner dimension, since a wave's operands may be larger than the cache


class Traffic(NamedTuple):
    moved: float
    least: float


def traffic(launch, tensors):
    """Takes a `Launch` of one of `KERNELS`, and its tensors."""
    given = dict(zip(launch.kernel.arg_names, (*tensors, *launch.sizes), strict=False))
    height, width = launch.constants["HEIGHT"], launch.constants["WIDTH"]
    inner, programs = _programs(launch, given)
    written = height * width * given["out"].itemsize
    wave_size = MULTIPROCESSORS * (1 if launch.constants["num_warps"] > 4 else 2)
    cache, held, moved, every = collections.OrderedDict(), 0, 0, {}
    for first in range(0, len(programs), wave_size):
        wave = programs[first : first + wave_size]
        panels = {("a", group, row): height * inner for group, row, _ in wave}
        panels |= {("b", group, column): width * inner for group, _, column in wave}
        every |= panels
        uses = [((panel, part), size / _PARTS) for part in range(_PARTS) for panel, size in panels.items()]
        for key, size in (*uses, (first, written * len(wave))):
            if key not in cache:
                cache[key], held, moved = size, held + size, moved + size
            cache.move_to_end(key)
            while held > L2_BYTES:
                held -= cache.popitem(last=False)[1]
    return Traffic(moved, sum(every.values()) + written * len(programs))


def _programs(launch, given):
    """Returns the inner size, and each working program's expert, row and column, by the kernel's own `tile_of`."""
    from fp8bridge.kernels.gpu.products import tile_of

    name, height = launch.kernel.__name__, launch.constants["HEIGHT"]
    across = math.ceil(given["columns"] / launch.constants["WIDTH"])
    count, groups, _ = launch.grid
    tiles = [tile_of.fn(each, count // across, across, launch.constants["GROUP"]) for each in range(count)]
    if name == "_grouped_outer":  # its operands have a spare strip for each expert
        return given["a_stride"] // groups - 128, [(group, *tile) for group in range(groups) for tile in tiles]
    if name == "_block_matmul":
        return given["inner"], [(0, *tile) for tile in tiles]
    each_expert = math.ceil(given["tokens"] / given["count"] / height)
    return given["inner"], [
        (row // each_expert, row, column) for row, column in tiles if row < each_expert * given["count"]
    ]
