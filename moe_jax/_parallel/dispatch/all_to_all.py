"""One exchange each way, of buffers with the same room for each rank."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax._backends.base import Routed
from moe_jax._parallel.dispatch import fitted
from moe_jax._parallel.dispatch.exchange import Exchange, Move
from moe_jax._parallel.dispatch.fitted import Room
from moe_jax._parallel.dispatch.slots import Slots


def visit(
    exchange: Exchange,
    room: Room,
    routed: Routed,
    experts: Any,
    moves: Callable[[Exchange, Slots], tuple[Move, Move]] | None = None,
) -> jax.Array:
    """`moves` gives other ways to swap the buffers: out, and back."""

    def swap(array: jax.Array) -> jax.Array:
        return lax.all_to_all(array, exchange.axes, 0, 0, tiled=True)

    slots, size = Slots.of(exchange, routed.ids), exchange.ranks * room.rows
    out, back = moves(exchange, slots) if moves else (swap, swap)
    starts = jnp.arange(0, size, room.rows, dtype=jnp.int32)
    arrived = exchange.send(out, slots.pack(routed, starts, size))
    results = exchange.work(arrived, experts, len(routed.x) / size, exchange.ranks * room.pairs)
    return slots.add_up(back(results), starts)


run = functools.partial(fitted.run, visit, visit)
