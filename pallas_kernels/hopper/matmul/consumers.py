"""The two ways for a consumer to work through its tiles."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.contract import DENSE, Rows
from pallas_kernels.hopper.matmul.backlog import Backlog
from pallas_kernels.hopper.matmul.epilogue import Epilogue
from pallas_kernels.hopper.matmul.loops import MainLoop
from pallas_kernels.hopper.matmul.ring import Ring
from pallas_kernels.hopper.matmul.schedule import EachTile, Tile
from pallas_kernels.hopper.matmul.split import Split
from pallas_kernels.hopper.matmul.store import Staging, Store
from pallas_kernels.hopper.matmul.tactic import CHUNK

type Consume = Callable[[EachTile[Tile], MainLoop, Split, Any], None]  # Last, the outputs.
# Turns a consumer's share of a tile, as a main loop returns it, into stores through that loop's
# outlet to the outputs.
type Finish = Callable[[Epilogue, Tile, list[jax.Array], Any, Any], None]


def storing_at_once(finish: Finish) -> Consume:
    def consume(each_tile: EachTile[Tile], loop: MainLoop, split: Split, out: Any) -> None:
        consumer = split.consumer

        def compute(i: jax.Array, loop: MainLoop, tile: Tile) -> None:
            first_step, epilogue = (
                i * loop.ring_steps,
                Epilogue(loop.operands, loop.tactic, consumer),
            )
            products = loop.multiply(first_step, tile, consumer)
            outlet = loop.outlet(first_step, consumer)
            split.add_up(i, tile, products, lambda sums: finish(epilogue, tile, sums, outlet, out))

        def work(tile: Tile, i: jax.Array) -> jax.Array:
            loop.with_weights_of(tile, functools.partial(compute, i))
            return i + 1

        each_tile(work, jnp.int32(0))

    return consume


def storing_late(results: Callable[..., list[jax.Array]]) -> Consume:
    """For dense tiles, neither swapped nor split, that go to 16-bit outputs.

    `results` takes the activation's arguments in a chunk, and returns that chunk of each output.
    """

    def consume(each_tile: EachTile[Tile], loop: MainLoop, split: Split, out: Any) -> None:
        assert (loop.operands.coding, loop.tactic.swap, loop.tactic.split_k) == (DENSE, False, 1)
        consumer, outs_gmem = split.consumer, jax.tree.leaves(out)
        epilogue = Epilogue(loop.operands, loop.tactic, consumer)

        def multiply(ring: Ring, first_step: jax.Array, tile: Tile) -> tuple[int, Iterator[Any]]:
            products = dataclasses.replace(loop, ring=ring).multiply(first_step, tile, consumer)
            chunks = epilogue.chunks(tile, products)
            return loop.ring_steps, (each for _, values in chunks for each in results(*values))

        def store(staging: Staging, tile: Tile, i: int, values: jax.Array) -> None:
            (across, output), share = divmod(i, len(outs_gmem)), epilogue.share_of(tile)
            chunk = share._replace(column=share.column + across * CHUNK)
            Store(loop.operands, loop.tactic, None, staging, Rows(outs_gmem[output]))(
                [(chunk, values)]
            )

        count = len(outs_gmem) * loop.tactic.consumer_columns // CHUNK
        Backlog(Tile, loop.staging_smem, consumer, count, store).run(each_tile, loop.ring, multiply)

    return consume
