"""The ranks share their counts, and then exchange live rows only.

All the rows for a rank form one queue, in order of their senders. It takes in a fixed number of
them each round, and there are as many rounds as the longest queue needs.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax._backends.base import Routed
from moe_jax._backends.choice import BACKENDS
from moe_jax._backends.staging import Staged, Target
from moe_jax._base.context import with_standard_promotion
from moe_jax._parallel.dispatch.exchange import Exchange, reach, round_rows
from moe_jax._parallel.dispatch.ragged_collective import ragged_all_to_all
from moe_jax._parallel.dispatch.slots import Slots
from moe_jax._quant.array import with_trained, without_frozen

SENDS_PADDING, RETURNS_SUMS = False, False


def run(exchange: Exchange, routed: Routed, experts: Any) -> jax.Array:
    # `vmap` must fold its axis in out here, or it would map the backward pass below.
    staged = Staged(
        Target.of("xla"), lambda: BACKENDS["xla"], lambda _, *a: _exchange(exchange, *a)
    )
    return staged(routed, experts)


def _exchange(exchange: Exchange, routed: Routed, experts: Any) -> jax.Array:
    (tokens, top_k), ranks = routed.ids.shape, exchange.ranks
    slots = Slots.of(exchange, routed.ids)
    starts = slots.counts.cumsum() - slots.counts
    outgoing = slots.pack(routed, starts, tokens * min(top_k, ranks))
    room = min(ranks * tokens, round_rows(tokens))
    live_share = min(tokens / room, 1 / (ranks * reach(ranks, top_k)))
    plan = _Plan(exchange, room, live_share, is_single=room == ranks * tokens)
    counts = lax.all_gather(slots.counts, exchange.axes)
    return slots.add_up(_in_rounds(plan, counts, outgoing, experts), starts)


class _Plan(NamedTuple):
    exchange: Exchange
    room: int  # Rows that a rank takes in each round.
    live_share: float
    is_single: bool  # Whether one round is enough for any routing.

    def loop(self, counts: jax.Array, run_round: Callable[["_Round", Any], Any], state: Any) -> Any:
        if self.is_single:  # A loop of unknown length makes the host wait for the GPU.
            return run_round(_Round(self, counts, jnp.int32(0)), state)
        rounds = -(-counts.sum(0).max() // self.room)
        return lax.fori_loop(
            0, rounds, lambda i, state: run_round(_Round(self, counts, i), state), state
        )


class _Round:
    """One round's two collectives. `counts` and the arrays made of it are [sender, receiver]."""

    def __init__(self, plan: _Plan, counts: jax.Array, index: jax.Array) -> None:
        self._plan, self._rank = plan, lax.axis_index(plan.exchange.axes)
        in_queue = counts.cumsum(0) - counts - index * plan.room
        self._in_receiver = in_queue.clip(0, plan.room)
        self._sizes = (in_queue + counts).clip(0, plan.room) - self._in_receiver
        sent_before = (-in_queue).clip(0, counts)
        self._in_sender = counts.cumsum(1) - counts + sent_before

    def out(self, rows: jax.Array) -> jax.Array:
        empty = jnp.zeros_like(rows, shape=(self._plan.room, *rows.shape[1:]))
        return self._move(rows, empty, self._in_sender, self._sizes, self._in_receiver)

    def back(self, rows: jax.Array, into: jax.Array) -> jax.Array:
        return self._move(rows, into, self._in_receiver.T, self._sizes.T, self._in_sender.T)

    def _move(
        self,
        rows: jax.Array,
        into: jax.Array,
        starts: jax.Array,
        sizes: jax.Array,
        targets: jax.Array,
    ) -> jax.Array:
        own = starts[self._rank], sizes[self._rank], targets[self._rank], sizes[:, self._rank]
        return ragged_all_to_all(rows, into, *own, self._plan.exchange.axes)


@with_standard_promotion
def _forward(plan: _Plan, counts: jax.Array, outgoing: Routed, experts: Any) -> jax.Array:
    def run_round(moves: _Round, returned: jax.Array) -> jax.Array:
        arrived = plan.exchange.send(moves.out, outgoing)
        return moves.back(plan.exchange.work(arrived, experts, plan.live_share), returned)

    return plan.loop(counts, run_round, jnp.zeros_like(outgoing.x))


@with_standard_promotion
def _backward(plan: _Plan, operands: Any, d_returned: jax.Array) -> Any:
    """JAX cannot reverse a loop of unknown length. This repeats each round, and reverses that."""
    counts, outgoing, experts = operands
    trained = without_frozen(experts)

    def work(ids: jax.Array, rows: tuple[jax.Array, Any], trained: Any) -> jax.Array:
        merged = with_trained(experts, trained)
        return plan.exchange.work(Routed(rows[0], ids, rows[1]), merged, plan.live_share)

    def run_round(moves: _Round, totals: Any) -> Any:
        x, ids, weights = plan.exchange.send(moves.out, outgoing)
        _, pull_back = jax.vjp(functools.partial(work, ids), (x, weights), trained)
        d_rows, d_trained = pull_back(moves.out(d_returned))
        return jax.tree.map(moves.back, d_rows, totals[0]), jax.tree.map(
            jnp.add, totals[1], d_trained
        )

    d_rows = jax.tree.map(jnp.zeros_like, (outgoing.x, outgoing.weights))
    d_trained = jax.tree.map(lambda w: jnp.zeros_like(w, jnp.float32), trained)
    (dx, d_weights), d_trained = plan.loop(counts, run_round, (d_rows, d_trained))
    d_experts = jax.tree.map(lambda g, w: g.astype(w.dtype), d_trained, trained)
    return None, Routed(dx, None, d_weights), d_experts  # type: ignore[arg-type]


_in_rounds = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_in_rounds.defvjp(lambda plan, *operands: (_forward(plan, *operands), operands), _backward)
