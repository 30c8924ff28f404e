"""Copies rows into a sorted buffer, from which TMA can then load them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.contract import Ref, Rows, TileTable, shaped
from pallas_kernels.hopper import ptx
from pallas_kernels.hopper.common import NOWHERE, WARP, along, row_pieces
from pallas_kernels.hopper.launch import launch

_BLOCK_ROWS, _PIECES = 8, 4  # So a thread has eight loads in flight.


def gather_rows(rows: Rows, gather: jax.Array, table: TileTable) -> Rows:
    """`rows[gather]` for fp8 codes and their scales. Only live tiles are defined."""
    tile_rows = len(gather) // len(table.expert)

    def body(inputs: Any, out: Rows) -> None:
        (rows, gather_gmem, table), first = inputs, lax.axis_index("block") * _BLOCK_ROWS
        tile = lax.div(first, jnp.int32(tile_rows))

        def copy(source_gmem: Ref, target_gmem: Ref, vector: int) -> None:
            shape, layout = (_BLOCK_ROWS, _PIECES * WARP * vector), row_pieces(WARP, vector)
            down, across = (
                plgpu.broadcasted_iota(jnp.int32, shape, i, layout=layout) for i in (0, 1)
            )
            per_row = layout.reduce(1)
            targets = first + plgpu.broadcasted_iota(jnp.int32, shape[:1], 0, layout=per_row)
            end = table.first_tile[tile] * tile_rows + table.expert_rows[tile]
            sources = jnp.where(
                targets < end, ptx.take(gather_gmem, targets, layout=per_row), NOWHERE
            )
            sources = along(sources, shape, 0, layout)

            @pl.loop(0, source_gmem.shape[1], step=shape[1])
            def _(column: jax.Array) -> None:
                values = ptx.take(source_gmem, sources, column + across, layout=layout)
                ptx.put(target_gmem, first + down, column + across, values=values, layout=layout)

        @pl.when(tile < table.live_tiles[0])
        def _() -> None:
            copy(rows.values, out.values, vector=16)
            copy(rows.scales, out.scales, vector=1)

    outputs = jax.tree.map(lambda each: shaped((len(gather), each.shape[1]), each.dtype), rows)
    options: Any = {"name": "moe_gather", "outputs": outputs, "blocks": len(gather) // _BLOCK_ROWS}
    return launch(body, (rows, gather, table), **options)
