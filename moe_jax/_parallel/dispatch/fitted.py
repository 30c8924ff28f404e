"""Buffers that are sized near the expected load, and further rounds for what does not fit.

The first round is ordinary JAX, so its backward pass uses what the forward pass kept. How many
rounds follow is known only on the device. JAX cannot reverse such a loop, so the backward pass
repeats each of those rounds.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from moe_jax._backends.base import Routed
from moe_jax._base.context import with_standard_promotion
from moe_jax._base.indexing import from_each_row
from moe_jax._parallel.dispatch.exchange import Exchange, Traffic
from moe_jax._quant.array import with_trained, without_frozen
from pallas_kernels.contract import vary_like

# Room beyond the mean. That for rows costs bytes on the wire, and that for pairs only memory.
_ROW_HEADROOM, _PAIR_HEADROOM = 1.25, 1.5
_DEVIATIONS = 4.5  # So that under uniform routing, even thousands of buffers seldom overflow.


class Room(NamedTuple):
    """The most that one rank sends to another in a round."""

    rows: int
    pairs: int


# One round, there and back, of rows that fit the room.
type Visit = Callable[[Exchange, Room, Routed, Any], jax.Array]


def rooms(traffic: Traffic) -> tuple[Room, Room | None]:
    """Of the first round, and of later ones unless any routing fits the first."""
    tokens, pairs = traffic.tokens, traffic.tokens * traffic.top_k
    if traffic.capacity is not None:
        most = traffic.capacity * traffic.experts_per_rank
        return Room(min(tokens, most), min(pairs, most)), None

    def fit(count: int, chance: float, headroom: float) -> int:
        mean, deviation = count * chance, math.sqrt(count * chance * (1 - chance))
        return min(count, math.ceil(max(headroom * mean, mean + _DEVIATIONS * deviation)))

    rows = fit(tokens, traffic.reach, _ROW_HEADROOM)
    if rows == tokens <= traffic.round_tokens:
        return Room(tokens, pairs), None
    first = Room(rows, min(rows * traffic.top_k, fit(pairs, 1 / traffic.ranks, _PAIR_HEADROOM)))
    later = min(rows, traffic.round_tokens)
    return first, Room(later, later * traffic.top_k)


def rows_sent(traffic: Traffic, live_rows: np.ndarray) -> float:
    """By a rank to the others, padding included. It ignores that pairs can overflow before rows."""
    first, later = rooms(traffic)
    late = max(0, live_rows.max() - first.rows)
    rows = first.rows + (math.ceil(late / later.rows) * later.rows if later else 0)
    return (traffic.ranks - 1) * rows


def run(
    visit: Visit, visit_again: Visit, exchange: Exchange, routed: Routed, experts: Any
) -> jax.Array:
    first, later = rooms(exchange.traffic(routed))
    if later is None:
        return visit(exchange, first, routed, experts)
    turns = _turns(exchange, routed.ids, first, later)
    step = functools.partial(visit_again, exchange, later)
    rounds = lax.pmax(turns.max(), exchange.axes)
    late, trained = _later_rounds(step, rounds, turns, routed, experts)
    early = visit(exchange, first, _only(routed, turns == 0), with_trained(experts, trained))
    return early + late


def _turns(exchange: Exchange, ids: jax.Array, first: Room, later: Room) -> jax.Array:
    """The round in which each pair travels. A token's pairs for one rank stay together."""
    rank = exchange.rank_of(ids)
    pairs = (rank[..., None] == jnp.arange(exchange.ranks)).sum(1, dtype=jnp.int32)  # [T, ranks]
    rows = jnp.minimum(pairs, 1)
    is_late = (rows.cumsum(0) > first.rows) | (pairs.cumsum(0) > first.pairs)
    if exchange.batch_invariant:  # A token's sum must not be split between rounds.
        is_late = (is_late & (rows > 0)).any(1, keepdims=True)
        turns = -(-is_late.cumsum(0, dtype=jnp.int32) // later.rows)
        return jnp.where(is_late & (rank >= 0), turns, 0)
    late_so_far = jnp.where(is_late, rows, 0).cumsum(0, dtype=jnp.int32)
    return jnp.where(rank >= 0, from_each_row(-(-late_so_far // later.rows), rank), 0)


def _only(routed: Routed, is_wanted: jax.Array) -> Routed:
    return routed._replace(ids=jnp.where(is_wanted, routed.ids, -1))


type _Step = Callable[[Routed, Any], jax.Array]


@with_standard_promotion
def _forward(
    step: _Step, rounds: jax.Array, turns: jax.Array, routed: Routed, experts: Any
) -> tuple[jax.Array, Any]:
    """Also hands the weights on to the first round, so that its gradient comes back through here.

    With no later round, that gradient then needs nothing added to it.
    """

    def add_round(turn: jax.Array, total: jax.Array) -> jax.Array:
        return total + step(_only(routed, turns == turn), experts)

    zeros = vary_like(jnp.zeros(routed.x.shape, jnp.float32), routed)
    return lax.fori_loop(1, rounds + 1, add_round, zeros), without_frozen(experts)


@with_standard_promotion
def _backward(step: _Step, operands: Any, cotangents: Any) -> Any:
    (rounds, turns, routed, experts), (dy, d_trained) = operands, cotangents
    inputs = routed.x, routed.weights, without_frozen(experts)

    def add_round(turn: jax.Array, totals: Any) -> Any:
        def of_inputs(x: jax.Array, weights: jax.Array | None, trained: Any) -> jax.Array:
            own = _only(Routed(x, routed.ids, weights), turns == turn)
            return vary_like(step(own, with_trained(experts, trained)), dy)

        return jax.tree.map(jnp.add, totals, jax.vjp(of_inputs, *inputs)[1](dy))

    def add_rounds(gradients: Any) -> Any:
        totals = jax.tree.map(lambda g: g.astype(jnp.float32), gradients)
        totals = lax.fori_loop(1, rounds + 1, add_round, totals)
        return jax.tree.map(lambda total, g: total.astype(g.dtype), totals, gradients)

    so_far = *jax.tree.map(jnp.zeros_like, inputs[:2]), d_trained
    dx, d_weights, d_trained = lax.cond(rounds > 0, add_rounds, lambda same: same, so_far)
    return None, None, routed._replace(x=dx, ids=None, weights=d_weights), d_trained


_later_rounds = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_later_rounds.defvjp(lambda step, *operands: (_forward(step, *operands), operands), _backward)
