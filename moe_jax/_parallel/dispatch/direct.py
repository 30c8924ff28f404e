"""No collective: a kernel writes each token into the memory of the ranks that need it.

Every sender has a region of its own in each receiver's buffer, with room for all its tokens. So no
counts are exchanged first, no routing overflows, and the host never waits. The way out and the way
back are each other's transposes, so the backward pass is the same kernel.
"""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax._backends.base import Routed
from moe_jax._base.context import with_standard_promotion
from moe_jax._base.device import current_device
from moe_jax._base.indexing import place, take
from moe_jax._parallel.dispatch.direct_transport import Link
from moe_jax._parallel.dispatch.exchange import Exchange, as_fp8, from_fp8
from moe_jax._parallel.dispatch.slots import Slots
from moe_jax._quant.rounding import RowRounding


def at_once(exchange: Exchange, routed: Routed, experts: Any) -> jax.Array:
    """To all peers in one launch, for the least latency."""
    link = Link(exchange.axes, range(exchange.ranks), current_device().gpu)
    return exchange.in_rounds(lambda routed: _visit(exchange, link, routed, experts), routed)


def peer_by_peer(exchange: Exchange, routed: Routed, experts: Any) -> jax.Array:
    """The experts work on one peer's rows while another stream carries the next one's."""
    # Where what the visits keep would add up to too much, the backward pass repeats each.
    is_large = len(routed.x) > exchange.traffic(routed).round_tokens
    total = jnp.zeros_like(routed.x, jnp.float32)
    for distance in range(exchange.ranks):
        link = Link(
            exchange.axes, range(distance, distance + 1), current_device().gpu, is_beside_work=True
        )
        visit = functools.partial(_visit, exchange, link)
        sums = (jax.checkpoint(visit) if is_large else visit)(routed, experts)
        # The next visit waits for the one before this, so that just two are under way at once.
        routed, total = lax.optimization_barrier((routed, total))
        total += sums
    return total


class _Seats(NamedTuple):
    """Where a rank's tokens lie in the regions that it fills."""

    token_of_place: jax.Array  # [regions * T]
    place_of_pair: jax.Array  # [T, k], for a token's first pair with each rank, or else -1.
    counts: jax.Array  # [regions]

    @classmethod
    def of(cls, exchange: Exchange, link: Link, ids: jax.Array) -> Self:
        slots, tokens, ranks = Slots.of(exchange, ids), len(ids), exchange.ranks
        first_peer, regions = lax.axis_index(exchange.axes) + link.distances[0], len(link.distances)
        region_of_rank = (jnp.arange(ranks, dtype=jnp.int32) - first_peer) % ranks
        places = slots.rows(region_of_rank * tokens)
        places = jnp.where(places < regions * tokens, places, -1)
        owners = lax.broadcasted_iota(jnp.int32, ids.shape, 0)
        counts = slots.counts[(first_peer + jnp.arange(regions)) % ranks]
        return cls(place(owners, places, regions * tokens), places, counts)


def _visit(exchange: Exchange, link: Link, routed: Routed, experts: Any) -> jax.Array:
    seats = _Seats.of(exchange, link, routed.ids)
    arrived, received = _out(link, exchange.rounding, seats, routed)
    results = exchange.work(arrived, experts, 1 / exchange.ranks)
    return _back(link, results.dtype, seats, received, results)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
@with_standard_promotion
def _out(
    link: Link, rounding: RowRounding | None, seats: _Seats, routed: Routed
) -> tuple[Routed, jax.Array]:
    """The rows that arrive, and how many each region has. Other rows have no expert."""
    rows = routed.x if rounding is None else as_fp8(rounding, routed.x)
    outgoing = rows, routed.ids, routed.weights
    (rows, ids, weights), received = link.push(outgoing, seats.token_of_place, seats.counts)
    x = rows if rounding is None else from_fp8(rounding, rows[0], rows[1], routed.x.dtype)
    is_live = (jnp.arange(len(routed.x)) < received[:, None]).reshape(-1, 1)
    return Routed(x, jnp.where(is_live, ids, -1), weights), received


@with_standard_promotion
def _add_up(link: Link, seats: _Seats, received: jax.Array, rows: Any) -> Any:
    """Returns rows to their owners, which add them in float32, in the order of their choices."""
    returned, _ = link.reversed.push(rows, None, received)

    def add(array: jax.Array) -> jax.Array:
        parts = (take(array, places).astype(jnp.float32) for places in seats.place_of_pair.T)
        return functools.reduce(jnp.add, parts)

    return jax.tree.map(add, returned)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _back(
    link: Link, dtype: jnp.dtype, seats: _Seats, received: jax.Array, rows: jax.Array
) -> jax.Array:
    return _add_up(link, seats, received, rows)


def _out_forward(link: Link, rounding: Any, seats: _Seats, routed: Routed) -> Any:
    arrived, received = _out(link, rounding, seats, routed)
    return (arrived, received), (seats, received)


def _out_backward(link: Link, _: Any, kept: Any, cotangents: Any) -> Any:
    (seats, received), (d_arrived, _) = kept, cotangents
    dx, d_weights = _add_up(link, seats, received, (d_arrived.x, d_arrived.weights))
    return None, d_arrived._replace(x=dx.astype(d_arrived.x.dtype), ids=None, weights=d_weights)


def _back_backward(link: Link, dtype: jnp.dtype, seats: _Seats, dy: jax.Array) -> Any:
    return None, None, link.push(dy.astype(dtype), seats.token_of_place, seats.counts)[0]


_out.defvjp(_out_forward, _out_backward)
_back.defvjp(lambda link, dtype, seats, *a: (_add_up(link, seats, *a), seats), _back_backward)
