"""What all dispatch strategies work with."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax._backends.base import Routed
from moe_jax._base.context import with_standard_promotion
from moe_jax._base.indexing import take
from moe_jax._quant.rounding import RowRounding

_MIN_ROUND_ROWS = 8192

type Move = Callable[[jax.Array], jax.Array]  # A collective, which is linear in its array.


def reach(ranks: int, top_k: int) -> float:
    """The chance that a token goes to a given rank, if its choices are independent and uniform."""
    return 1 - (1 - 1 / ranks) ** top_k


def round_rows(tokens: int) -> int:
    """The most rows that a rank takes in at once, so that memory does not grow with the ranks."""
    return max(2 * tokens, _MIN_ROUND_ROWS)


@dataclasses.dataclass(frozen=True)
class Exchange:
    axes: tuple[str, ...]
    experts_per_rank: int
    pipeline: Callable[[Routed, Any, float], jax.Array]
    rounding: RowRounding | None = None  # If set, rows travel to the experts as fp8.
    most_rows: int | None = None  # That one rank has for another, if a capacity bounds them.

    @property
    def ranks(self) -> int:
        return lax.axis_size(self.axes)

    def work(self, arrived: Routed, experts: Any, live_share: float) -> jax.Array:
        """This rank's experts on rows that have arrived. Ids of other ranks' experts add zero."""
        first = lax.axis_index(self.axes) * self.experts_per_rank
        ids = jnp.where(arrived.ids >= 0, arrived.ids - first, -1)
        return self.pipeline(arrived._replace(ids=ids), experts, min(1.0, live_share))

    def send(self, move: Move, routed: Routed) -> Routed:
        """Moves rows and their routing. Where `move` leaves zeros, the rows have no experts."""
        x = move(routed.x) if self.rounding is None else _move_as_fp8(move, self.rounding, routed.x)
        weights = None if routed.weights is None else move(routed.weights)
        return Routed(x, move(routed.ids + 1) - 1, weights)

    def in_rounds(self, step: Callable[[Routed], jax.Array], routed: Routed) -> jax.Array:
        """Applies `step` to as many tokens at a time as a rank can take in from every rank."""
        tokens = len(routed.x)
        rounds = -(-tokens // max(1, round_rows(tokens) // self.ranks))
        if rounds == 1:
            return step(routed)
        index = jnp.arange(rounds * -(-tokens // rounds)).reshape(rounds, -1)
        pieces = take_routed(routed, jnp.where(index < tokens, index, -1))
        # Residuals would add up over the rounds, so the backward pass repeats each one.
        return lax.map(jax.checkpoint(step), pieces).reshape(index.size, -1)[:tokens]


def take_routed(routed: Routed, rows: jax.Array) -> Routed:
    """`routed[rows]`. A negative row is zeros, with no experts."""
    weights = None if routed.weights is None else take(routed.weights, rows)
    return Routed(take(routed.x, rows), take(routed.ids, rows, fill=-1), weights)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _move_as_fp8(move: Move, rounding: RowRounding, x: jax.Array) -> jax.Array:
    """The experts round what arrives again, to the same codes."""
    codes, scales = rounding.encode(x.astype(jnp.float32))
    # As bytes, because XLA would widen fp8 for a collective.
    moved = move(lax.bitcast_convert_type(codes.astype(jnp.float8_e4m3fn), jnp.uint8))
    codes = lax.bitcast_convert_type(moved, jnp.float8_e4m3fn).astype(jnp.float32)
    return rounding.decode(codes, move(scales)).astype(x.dtype)


@_move_as_fp8.defjvp
@with_standard_promotion
def _straight_through(move: Move, rounding: RowRounding, primals: Any, tangents: Any) -> Any:
    return _move_as_fp8(move, rounding, *primals), move(*tangents)
