"""How each kernel divides its work. Nothing is tuned at run time.

`make gpu STAGES=tiles` measures other tiles on the card at hand, and writes the faster ones to tuned_tiles.json, under
the card's architecture. The defaults are estimates, and fit the shared memory of every card.
"""

import json
from pathlib import Path
from typing import NamedTuple

TUNED_FILE = Path(__file__).with_name("tuned_tiles.json")
TOKEN_COUNTS = (16, 32, 64, 256, 1024)  # the weight-only kernel has tiles for up to each of these
OUTPUT_COUNTS = {"narrow": 2048, "medium": 8192, "wide": 2**31}


class Tile(NamedTuple):
    height: int  # rows of the result, or of the matrix that is cast
    width: int
    warps: int = 4
    stages: int = 3  # loads that are in flight
    depth: int = 128  # of the inner dimension, per step
    slices: int = 1  # the warps split the inner dimension so many ways
    programs: int = 0  # with fewer tiles than this, programs split the inner dimension too


DEQUANTIZE = Tile(0, 0)  # in place of a weight-only tile: cuBLAS on a passing float copy of the weight
WITHOUT_SLICES = Tile(16, 64, stages=4, programs=256)  # for a Triton that has no batched dot

_WEIGHT_ONLY = {
    16: Tile(16, 32, stages=4, slices=4, programs=128),
    32: Tile(32, 32, stages=4, depth=64, slices=4, programs=128),
    64: Tile(64, 64, stages=4, programs=256),
    256: Tile(128, 128, warps=8, depth=64, programs=128),
    1024: Tile(128, 128, warps=8, depth=64),
}
DEFAULTS = {
    **{f"weight_only/{tokens}/{size}": _WEIGHT_ONLY[tokens] for tokens in TOKEN_COUNTS for size in OUTPUT_COUNTS},
    "weight_only/16/narrow": _WEIGHT_ONLY[16]._replace(width=16),
    "block_matmul/few": Tile(64, 32, stages=4),
    "block_matmul/many": Tile(64, 128),
    "block_matmul/by_rows": Tile(64, 128),
    "block_matmul/mx": Tile(128, 128, warps=8),
    "grouped/few": Tile(16, 32),
    "grouped/many": Tile(64, 128),
    "grouped/mx": Tile(128, 128, warps=8),
    "grouped/outer": Tile(64, 128),
    "amax/tensor": Tile(32, 256, warps=8),
    "amax/axes": Tile(64, 128, warps=8),
    "cast/whole": Tile(128, 64),
    "cast/blocks": Tile(128, 128, warps=8),  # the size is that of a block
    "cast/mx": Tile(32, 64, warps=1),
    "elementwise": Tile(32, 128),
    "transpose": Tile(128, 128, warps=8),
}
_FOR_ONE_ARCHITECTURE = {
    "sm90": {"block_matmul/many": Tile(128, 128, warps=8, stages=4)},
    # AMD's pipeliner is made for two stages, and gfx942 has 64 KB of shared memory.
    **{name: {case: each._replace(stages=2) for case, each in DEFAULTS.items()} for name in ("gfx942", "gfx950")},
}

TUNED = {
    architecture: {case: Tile(**fields) for case, fields in table.items()}
    for architecture, table in json.loads(TUNED_FILE.read_text(encoding="utf-8")).items()
}


def tile(case: str, architecture: str) -> Tile:
    tuned = TUNED.get(architecture, {}).get(case)
    return tuned or _FOR_ONE_ARCHITECTURE.get(architecture, {}).get(case) or DEFAULTS[case]


def weight_only_case(tokens: int, outputs: int) -> str | None:
    """None for so many tokens that arithmetic is the whole cost."""
    size = next(name for name, most in OUTPUT_COUNTS.items() if outputs <= most)
    return next((f"weight_only/{most}/{size}" for most in TOKEN_COUNTS if tokens <= most), None)
