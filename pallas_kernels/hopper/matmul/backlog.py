"""Stores a tile's results while the tensor cores are already at work on the next tile.

Rounded to 16 bits, the results fit in the registers beside the next tile's sums. In float32, half
of them do.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.contract import Ref
from pallas_kernels.hopper.common import full
from pallas_kernels.hopper.matmul.ring import Ring
from pallas_kernels.hopper.matmul.schedule import EachTile
from pallas_kernels.hopper.matmul.store import Staging

_MOST_HELD = 4  # Chunks, of 16 registers each.
_STEPS_APART = 2  # So that a staging buffer has been read by the time that it is needed again.

# Takes a ring, the first step and a tile. Returns the steps taken, and this consumer's chunks.
type Multiply[T] = Callable[[Ring, jax.Array, T], tuple[jax.Array | int, Iterable[jax.Array]]]


class _Held(NamedTuple):
    tile: Any
    chunks: list[jax.Array]
    is_real: jax.Array  # False until the first tile is done.


@dataclasses.dataclass(frozen=True)
class Backlog[T]:
    tile_type: Any  # T itself: a named tuple of int32 scalars.
    staging_smem: dict[str, Ref]  # With one entry.
    consumer: jax.Array
    chunks: int  # That a consumer has in each tile.
    store: Callable[[Staging, T, int, jax.Array], None]  # A tile's chunk, by its number.
    transpose: bool = False  # Whether the buffers hold the chunks' transposes.

    def run(self, each_tile: EachTile[T], ring: Ring, multiply: Multiply[T]) -> None:
        """A consumer works through its tiles."""
        # Otherwise a tile would start on the buffer that the last one has only just sent.
        assert self.chunks % self._buffers.shape[1] == 0

        def work(tile: T, state: tuple[jax.Array, _Held]) -> tuple[jax.Array, _Held]:
            first_step, held = state

            def meanwhile(step: jax.Array) -> None:
                self._send_due(held, lambda due: due == step)

            busy_ring = dataclasses.replace(ring, meanwhile=meanwhile)
            steps, chunks = multiply(busy_ring, first_step, tile)
            self._send_due(held, lambda due: due >= steps)  # The tile was too short for them.
            return first_step + steps, self._hold(tile, chunks)

        zero = jnp.int32(0)
        shape = self._buffers.shape[2:][:: -1 if self.transpose else 1]
        blank = full(shape, jnp.zeros((), self._buffers.dtype), plgpu.Layout.WGMMA)
        no_tile = self.tile_type(*[zero] * len(self.tile_type._fields))
        nothing = _Held(no_tile, [blank] * (self.chunks - self._sent_at_once), jnp.bool_(False))
        _, held = each_tile(work, (zero, nothing))
        self._send_due(held, lambda _: True)

    @property
    def _buffers(self) -> Ref:
        (buffers,) = self.staging_smem.values()
        return buffers

    @property
    def _sent_at_once(self) -> int:
        return max(0, self.chunks - _MOST_HELD)

    def _hold(self, tile: T, chunks: Iterable[jax.Array]) -> _Held:
        rounded = (values.astype(self._buffers.dtype) for values in chunks)
        for i, values in enumerate(itertools.islice(rounded, self._sent_at_once)):
            self.send(tile, i, values)
        # In JAX 0.11, a loaded value keeps its type from `shard_map` until it is computed with.
        tile = jax.tree.map(lambda field: field + 0, tile)
        return _Held(tile, list(rounded), jnp.bool_(True))

    def _send_due(self, held: _Held, has_come: Callable[[int], Any]) -> None:
        """`has_come` is asked about the step of the next tile at which each chunk is due."""
        for i, values in enumerate(held.chunks):
            send = functools.partial(self.send, held.tile, self._sent_at_once + i, values)
            is_due = has_come(1 + i * _STEPS_APART)
            if is_due is not False:  # Where that is known while tracing, it costs no code.
                pl.when(held.is_real & is_due)(send)

    def send(self, tile: T, i: int, values: jax.Array) -> None:
        self.store(Staging(self.staging_smem, self.consumer, first_turn=i), tile, i, values)
