"""One exchange each way, of buffers with fixed room for each rank."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax._backends.base import Routed
from moe_jax._parallel.dispatch.exchange import Exchange
from moe_jax._parallel.dispatch.slots import Slots

SENDS_PADDING, RETURNS_SUMS = True, False


def run(exchange: Exchange, routed: Routed, experts: Any) -> jax.Array:
    def swap(array: jax.Array) -> jax.Array:
        return lax.all_to_all(array, exchange.axes, 0, 0, tiled=True)

    def step(routed: Routed) -> jax.Array:
        tokens = len(routed.x)
        room = min(tokens, exchange.most_rows or tokens)
        slots, size = Slots.of(exchange, routed.ids), exchange.ranks * room
        starts = jnp.arange(0, size, room, dtype=jnp.int32)
        arrived = exchange.send(swap, slots.pack(routed, starts, size))
        return slots.add_up(swap(exchange.work(arrived, experts, tokens / size)), starts)

    # A capacity bounds the buffers already.
    return step(routed) if exchange.most_rows else exchange.in_rounds(step, routed)
