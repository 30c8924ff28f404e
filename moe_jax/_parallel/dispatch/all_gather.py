"""Every rank gets every token, and a reduce-scatter adds the results: no sorting and few steps."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from moe_jax._backends.base import Routed
from moe_jax._parallel.dispatch.exchange import Exchange, Traffic, take_routed


def run(exchange: Exchange, routed: Routed, experts: Any) -> jax.Array:
    def step(routed: Routed) -> jax.Array:
        arrived = exchange.send(lambda a: lax.all_gather(a, exchange.axes, tiled=True), routed)
        results = exchange.work(arrived, experts, 1 / exchange.ranks)
        return lax.psum_scatter(results.astype(jnp.float32), exchange.axes, tiled=True)

    tokens = len(routed.x)
    rounds = -(-tokens // exchange.traffic(routed).round_tokens)
    if rounds == 1:
        return step(routed)
    index = jnp.arange(rounds * -(-tokens // rounds)).reshape(rounds, -1)
    pieces = take_routed(routed, jnp.where(index < tokens, index, -1))
    # Residuals would add up over the rounds, so the backward pass repeats each one.
    return lax.map(jax.checkpoint(step), pieces).reshape(index.size, -1)[:tokens]


def rows_sent(traffic: Traffic, live_rows: np.ndarray) -> float:
    return (traffic.ranks - 1) * traffic.tokens
