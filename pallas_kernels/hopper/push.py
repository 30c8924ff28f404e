"""Writes rows straight into other GPUs' memory, and waits for those that others write here.

Why calls in a row are safe, whatever the ranks' speeds:

1. XLA gives every call its own outputs and a semaphore of zero. Before the kernel, Mosaic's runtime
   puts a barrier over all the devices on the same stream. So when any rank starts to write, every
   rank has reached this call, and has finished all that used that memory before.
2. A block signals a peer only after its writes, with a release. Block 0 waits for a signal from
   every block of every sender, even one that had no row. So when the kernel ends, all its rows have
   arrived, and nobody will touch its outputs or its semaphore again.
3. No block waits for anything before it has signalled, so the wait ends however few blocks run at
   a time.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.contract import Ref, shaped
from pallas_kernels.hopper import ptx
from pallas_kernels.hopper.common import WARPGROUP, iota, strided
from pallas_kernels.hopper.launch import launch

_PIECES_IN_FLIGHT = 8


def push_rows(
    arrays: Sequence[jax.Array],
    sources: jax.Array | None,
    counts: jax.Array,
    *,
    axes: tuple[str, ...],
    distances: range,
    blocks: int,
) -> tuple[list[jax.Array], jax.Array]:
    """Sends region j of the rows to the rank `distances[j]` further on, as its region j.

    Every rank along the mesh's `axes` must call this, inside a `shard_map`.

    Args:
      arrays: Each is int32 [rows, words].
      sources: int32 [regions * room]: the row of the arrays that goes to each place. None sends
        the rows as they lie.
      counts: int32 [regions]: how many places of each region, from its start, are written.
      axes: Those of the ranks.
      distances: One for each region.
      blocks: How many share the work.

    Returns:
      The arrays [regions * room, words] and the counts that arrived. Other rows are undefined.
    """
    places = len(arrays[0] if sources is None else sources)
    room = places // len(distances)

    def body(inputs: Any, outputs: Any) -> None:
        (arrays_gmem, sources_gmem, counts_gmem), block = inputs, lax.axis_index("block")
        ranks, arrived = lax.axis_size(axes), pl.get_global(plgpu.SemaphoreType.REGULAR)

        @pl.loop(0, len(distances))
        def _(region: jax.Array) -> None:
            peer = None  # In a program for one device, Mosaic cannot name even that one.
            if ranks > 1:
                ahead = distances.start % ranks + ranks + region * distances.step
                peer = {axes: lax.rem(lax.axis_index(axes) + ahead, jnp.int32(ranks))}
            *targets, counts_there = (plgpu.remote_ref(a, peer) if peer else a for a in outputs)
            count = counts_gmem[region]

            @pl.loop(block, count, step=blocks)
            def _(index: jax.Array) -> None:
                place = region * room + index
                row = place if sources_gmem is None else sources_gmem[place]
                for source, target in zip(arrays_gmem, targets, strict=True):
                    _copy_row(source, row, target, place)

            @pl.when(block == 0)
            def _() -> None:
                counts_there[region] = count

            pl.semaphore_signal(arrived, device_id=peer)

        pl.when(block == 0)(lambda: pl.semaphore_wait(arrived, len(distances) * blocks))

    shapes = [(places, array.shape[1]) for array in arrays] + [counts.shape]
    *moved, received = launch(
        body,
        (list(arrays), sources, counts),
        name="moe_push",
        outputs=[shaped(shape, jnp.int32) for shape in shapes],
        blocks=blocks,
        dependent=False,  # It must not start before the barrier has ended.
    )
    return moved, received


def _copy_row(source_gmem: Ref, row: jax.Array, target_gmem: Ref, place: jax.Array) -> None:
    words = source_gmem.shape[1]
    vector = math.gcd(words, 4)
    piece = WARPGROUP * vector
    layout, pieces = strided(piece, vector), min(_PIECES_IN_FLIGHT, pl.cdiv(words, piece))

    @pl.loop(0, words, step=pieces * piece)
    def _(first: jax.Array) -> None:
        # All loads come before any store, so that they overlap.
        spans = [first + i * piece + iota(piece, vector) for i in range(pieces)]
        loaded = [ptx.take(source_gmem, row, columns, layout=layout) for columns in spans]
        for columns, values in zip(spans, loaded, strict=True):
            ptx.put(target_gmem, place, columns, values=values, layout=layout)
