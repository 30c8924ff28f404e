"""The tactic for a problem, from its shape and the card alone."""

import math

from pallas_kernels.common import Gpu
from pallas_kernels.matmul.tactic import CHUNK, ITEM_BYTES, MIN_STAGES, Tactic
from pallas_kernels.tiles import busy_expert_rows

# The decode form's tile heights. Taller ones leave too little shared memory for stages.
_DECODE_ROWS = 16, 32, 48, 64, 96, 128, 160
_LARGE_ROWS = 128
_WIDEST = 256  # Weight columns in a tile, over all its matrices: the most that wgmma spans.
# Blocks that run side by side share rows through L2 even when a whole band is too large for it.
_MIN_BAND_TILES = 24


def choose_tactic(rows: int, shape: tuple[int, ...], matrices: int, gpu: Gpu) -> Tactic:
    """For `rows` rows in all, and `matrices` weight arrays of `shape` [E, K, N].

    `tile_rows` depends only on `rows` and E, so that a layer's matmuls can share one sort.
    """
    experts, depth, columns = shape
    # While one tile can hold a busy expert's rows, its weights are read once, and reading them
    # takes most of the time.
    busy_rows = busy_expert_rows(rows, experts)
    swap = busy_rows <= _DECODE_ROWS[-1]
    tile_rows = next((height for height in _DECODE_ROWS if busy_rows <= height), _LARGE_ROWS)

    # Wide tiles read the rows less often, which matters once they are tall. Narrow ones keep
    # every SM busy when the work is small.
    active_experts = experts * (1 - (1 - 1 / experts) ** rows)
    row_tiles = max(active_experts, rows / tile_rows)
    tile_columns = (_WIDEST if tile_rows > 96 else _WIDEST // 2) // matrices
    while tile_columns > CHUNK and (
        tile_columns >= 2 * columns
        or row_tiles * math.ceil(columns / tile_columns) < 0.75 * gpu.sms
    ):
        tile_columns //= 2

    consumers = 1 if swap and tile_columns == CHUNK else 2
    band_tiles = max(_MIN_BAND_TILES, gpu.l2_bytes // 2 // (tile_rows * depth * ITEM_BYTES))
    tactic = Tactic(tile_rows, tile_columns, MIN_STAGES, consumers, swap, band_tiles)
    return tactic.with_most_stages(matrices, gpu.smem_bytes)
