"""Peer by peer, starting from a rank's own tokens, so that transfers overlap the experts' work."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax._backends.base import Routed
from moe_jax._parallel.dispatch.exchange import Exchange

SENDS_PADDING, RETURNS_SUMS = True, False


def run(exchange: Exchange, routed: Routed, experts: Any) -> jax.Array:
    ranks = exchange.ranks

    def shift(distance: int, array: jax.Array) -> jax.Array:
        return lax.ppermute(
            array, exchange.axes, [(r, (r + distance) % ranks) for r in range(ranks)]
        )

    def visit(distance: int, routed: Routed, experts: Any) -> jax.Array:
        arrived = exchange.send(functools.partial(shift, distance), routed)
        return shift(-distance, exchange.work(arrived, experts, 1 / ranks))

    total = exchange.work(routed, experts, 1 / ranks).astype(jnp.float32)
    for distance in range(1, ranks):
        # Residuals would add up over the ranks, so the backward pass repeats each visit.
        results = jax.checkpoint(functools.partial(visit, distance))(routed, experts)
        # The next visit waits for the one before this, so that just two are under way at once.
        routed, total = lax.optimization_barrier((routed, total))
        total += results
    return total
