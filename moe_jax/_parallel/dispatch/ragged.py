"""`all_to_all`, but the ranks share their counts first, and then move live rows only."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax._base.context import with_standard_promotion
from moe_jax._parallel.dispatch import all_to_all, fitted
from moe_jax._parallel.dispatch.exchange import Exchange, Move
from moe_jax._parallel.dispatch.ragged_collective import ragged_all_to_all
from moe_jax._parallel.dispatch.slots import Slots


def _moves(exchange: Exchange, slots: Slots) -> tuple[Move, Move]:
    sent, received = slots.counts, lax.all_to_all(slots.counts, exchange.axes, 0, 0, tiled=True)
    return (
        functools.partial(_swap, exchange.axes, sent, received),
        functools.partial(_swap, exchange.axes, received, sent),
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
@with_standard_promotion
def _swap(
    axes: tuple[str, ...], sent: jax.Array, received: jax.Array, rows: jax.Array
) -> jax.Array:
    """`lax.all_to_all` of the first `sent[r]` rows for each rank r. The others arrive as zeros."""
    room = len(rows) // len(sent)
    starts = jnp.arange(0, len(rows), room, dtype=jnp.int32)
    targets = jnp.full_like(starts, room) * lax.axis_index(axes)
    return ragged_all_to_all(rows, jnp.zeros_like(rows), starts, sent, targets, received, axes)


_swap.defvjp(
    lambda axes, sent, received, rows: (_swap(axes, sent, received, rows), (received, sent)),
    lambda axes, counts, gradient: (None, None, _swap(axes, *counts, gradient)),
)
_visit = functools.partial(all_to_all.visit, moves=_moves)
run = functools.partial(fitted.run, _visit, _visit)
