"""Every rank gets every token, and a reduce-scatter adds the results: no sorting and few steps."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from moe_jax._backends.base import Routed
from moe_jax._parallel.dispatch.exchange import Exchange, Traffic


def run(exchange: Exchange, routed: Routed, experts: Any) -> jax.Array:
    def step(routed: Routed) -> jax.Array:
        arrived = exchange.send(lambda a: lax.all_gather(a, exchange.axes, tiled=True), routed)
        results = exchange.work(arrived, experts, 1 / exchange.ranks)
        return lax.psum_scatter(results.astype(jnp.float32), exchange.axes, tiled=True)

    return exchange.in_rounds(step, routed)


def rows_sent(traffic: Traffic, live_rows: np.ndarray) -> float:
    return (traffic.ranks - 1) * traffic.tokens
