"""Peer by peer, starting from a rank's own tokens, so that transfers overlap the experts' work."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax._backends.base import Routed
from moe_jax._parallel.dispatch import all_to_all, fitted
from moe_jax._parallel.dispatch.exchange import Exchange
from moe_jax._parallel.dispatch.fitted import Room
from moe_jax._parallel.dispatch.slots import Slots


def _visit(exchange: Exchange, room: Room, routed: Routed, experts: Any) -> jax.Array:
    ranks, slots = exchange.ranks, Slots.of(exchange, routed.ids)
    distances = (jnp.arange(ranks, dtype=jnp.int32) - lax.axis_index(exchange.axes)) % ranks
    starts, live_share = distances * room.rows, len(routed.x) / (ranks * room.rows)

    def shift(distance: int, array: jax.Array) -> jax.Array:
        pairs = [(rank, (rank + distance) % ranks) for rank in range(ranks)]
        return lax.ppermute(array, exchange.axes, pairs) if distance else array

    returned = list[jax.Array]()
    for distance in range(ranks):
        # This visit waits for the last but one, so that just two are under way at once.
        routed, returned[-2:-1] = lax.optimization_barrier((routed, returned[-2:-1]))
        outgoing = slots.pack(routed, starts - distance * room.rows, room.rows)
        arrived = exchange.send(functools.partial(shift, distance), outgoing)
        results = exchange.work(arrived, experts, live_share, room.pairs)
        returned.append(shift(-distance, results))
    return slots.add_up(jnp.concatenate(returned), starts)


run = functools.partial(fitted.run, _visit, all_to_all.visit)
