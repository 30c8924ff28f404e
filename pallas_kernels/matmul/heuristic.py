"""The tactic for a problem, from its shape and the card alone."""

import math

from pallas_kernels.common import Gpu
from pallas_kernels.matmul.tactic import CHUNK, MIN_STAGES, Tactic
from pallas_kernels.matmul.weights import DENSE, FP8_BLOCK, Coding
from pallas_kernels.tiles import busy_expert_rows

# The decode form's tile heights. Taller ones leave too little shared memory for stages.
_DECODE_ROWS = 16, 32, 48, 64, 96, 128, 160
_LARGE_ROWS = 128
_WIDEST = 256  # Weight columns in a tile, over all its matrices: the most that wgmma spans.
# Blocks that run side by side share rows through L2 even when a whole band is too large for it.
_MIN_BAND_TILES = 24


def choose_tactic(
    rows: int,
    shape: tuple[int, ...],
    matrices: int,
    gpu: Gpu,
    coding: Coding = DENSE,
    is_training: bool = False,
) -> Tactic:
    """For `rows` rows in all, and `matrices` weight arrays of `shape` [E, K, N].

    `tile_rows` depends only on `rows`, E and the coding, so a layer's matmuls can share one sort.
    Training has only the form for large batches.
    """
    experts, inputs, columns = shape
    # While one tile can hold a busy expert's rows, its weights are read once, and reading them
    # takes most of the time.
    busy_rows = math.inf if is_training else busy_expert_rows(rows, experts)
    heights = (CHUNK,) if coding.kind == "fp8" else _DECODE_ROWS
    # Each decoded weight should serve as many rows as the registers allow.
    tallest = _DECODE_ROWS[-1] if coding.is_packed else _LARGE_ROWS
    tile_rows = next((height for height in heights if busy_rows <= height), tallest)

    # Wide tiles read the rows less often, which matters once they are tall. Narrow ones keep
    # every SM busy when the work is small.
    widest, narrowest = _WIDEST // matrices, CHUNK
    if coding.is_packed:  # Decoding takes two consumers to keep up with memory.
        swap, narrowest, depth = True, 2 * CHUNK, _packed_depth(tile_rows, inputs, coding)
    elif coding.kind == "fp8":  # The epilogue needs whole blocks to find their scales.
        swap, narrowest, depth = False, FP8_BLOCK if coding.group else CHUNK, FP8_BLOCK
    else:
        swap, depth = busy_rows <= _DECODE_ROWS[-1], CHUNK
        widest //= 1 if tile_rows > 96 else 2
    active_experts = experts * (1 - (1 - 1 / experts) ** rows)
    row_tiles, tile_columns = max(active_experts, rows / tile_rows), widest
    while tile_columns > narrowest and (
        tile_columns >= 2 * columns
        or row_tiles * math.ceil(columns / tile_columns) < 0.75 * gpu.sms
    ):
        tile_columns //= 2

    consumers = min(2, (tile_columns if swap else tile_rows) // CHUNK)
    row_tile_bytes = tile_rows * inputs * coding.row_item_bytes
    band_tiles = max(_MIN_BAND_TILES, gpu.l2_bytes // 2 // row_tile_bytes)
    tactic = Tactic(tile_rows, tile_columns, MIN_STAGES, consumers, swap, band_tiles, depth)
    return tactic.with_most_stages(matrices, gpu.smem_bytes, coding)


def _packed_depth(tile_rows: int, inputs: int, coding: Coding) -> int:
    """Deep steps wait on barriers less often, but shared memory must still hold a few."""
    deepest = 256 if (tile_rows, coding.bits) == (16, 4) else 128 if tile_rows <= 96 else CHUNK
    return next(depth for depth in (256, 128, CHUNK) if depth <= min(deepest, inputs))
