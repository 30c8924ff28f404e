"""Operations that Pallas lacks, in inline PTX.

The interpreter cannot run PTX, so each operation has a plain twin beside it. The twin also says,
in a few lines of JAX, what the PTX does.
"""

from pallas_kernels.hopper.ptx.barriers import arrive_after_copied_rows, stream_to_smem
from pallas_kernels.hopper.ptx.chunks import from_lanes, from_slots, store_chunk
from pallas_kernels.hopper.ptx.counting import claim, count
from pallas_kernels.hopper.ptx.fp8 import (
    byte_product,
    divide_as_xla,
    put_shuffled,
    wgmma_from_quads,
)
from pallas_kernels.hopper.ptx.indexing import prefetch, put, put_turned, take
from pallas_kernels.hopper.ptx.low_rank import add_thin_product
from pallas_kernels.hopper.ptx.ordering import fence_cluster, not_before_here
from pallas_kernels.hopper.ptx.pairs import (
    load_words,
    mask_and_flip,
    multiply_add_pairs,
    multiply_pairs,
    pairs_to_float16,
    subtract_pairs,
)
from pallas_kernels.hopper.ptx.quads import (
    even_and_odd,
    load_words_in_order,
    pick_bytes,
    round_to_quads,
    spread_over_quads,
)
from pallas_kernels.hopper.ptx.row_copy import copy_rows, fence_copied_rows, row_offsets
from pallas_kernels.hopper.ptx.wgmma import (
    Shared,
    finish_wgmma,
    wgmma,
    wgmma_from_registers,
    zero_accumulator,
)

__all__ = [
    "Shared",
    "add_thin_product",
    "arrive_after_copied_rows",
    "byte_product",
    "claim",
    "copy_rows",
    "count",
    "divide_as_xla",
    "even_and_odd",
    "fence_cluster",
    "fence_copied_rows",
    "finish_wgmma",
    "from_lanes",
    "from_slots",
    "load_words",
    "load_words_in_order",
    "mask_and_flip",
    "multiply_add_pairs",
    "multiply_pairs",
    "not_before_here",
    "pairs_to_float16",
    "pick_bytes",
    "prefetch",
    "put",
    "put_shuffled",
    "put_turned",
    "round_to_quads",
    "row_offsets",
    "spread_over_quads",
    "store_chunk",
    "stream_to_smem",
    "subtract_pairs",
    "take",
    "wgmma",
    "wgmma_from_quads",
    "wgmma_from_registers",
    "zero_accumulator",
]
