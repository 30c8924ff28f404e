"""What all dispatch strategies work with."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax._backends.base import Routed
from moe_jax._base.gradients import with_gradient_of
from moe_jax._base.indexing import take
from moe_jax._quant.rounding import RowRounding

_MIN_ROUND_ROWS = 8192

type Move = Callable[[jax.Array], jax.Array]  # A collective, which is linear in its array.
# The one-device pipeline. It is told the share of the pairs that is likely to be live, and maybe
# the most that can be.
type Work = Callable[[Routed, Any, float, int | None], jax.Array]


class Traffic(NamedTuple):
    """What is known of an exchange before it runs."""

    ranks: int
    experts_per_rank: int
    tokens: int  # On each rank.
    top_k: int
    capacity: int | None = None  # The most pairs that one rank may have for one expert.

    @property
    def reach(self) -> float:
        """The chance that a token goes to a given rank, under uniform routing."""
        experts = self.ranks * self.experts_per_rank
        elsewhere = experts - self.experts_per_rank
        if self.top_k > elsewhere:
            return 1.0
        return 1 - math.prod((elsewhere - i) / (experts - i) for i in range(self.top_k))

    @property
    def round_tokens(self) -> int:
        """What a rank takes from each rank at once, so that memory does not grow with them."""
        return max(1, max(2 * self.tokens, _MIN_ROUND_ROWS) // self.ranks)


@dataclasses.dataclass(frozen=True)
class Exchange:
    axes: tuple[str, ...]
    experts_per_rank: int
    pipeline: Work
    rounding: RowRounding | None = None  # If set, rows travel to the experts as fp8.
    capacity: int | None = None

    @property
    def ranks(self) -> int:
        return lax.axis_size(self.axes)

    def traffic(self, routed: Routed) -> Traffic:
        tokens, top_k = routed.ids.shape
        return Traffic(self.ranks, self.experts_per_rank, tokens, top_k, self.capacity)

    def rank_of(self, ids: jax.Array) -> jax.Array:
        """-1 for a pair with no expert."""
        rank = ids // self.experts_per_rank
        return jnp.where((rank >= 0) & (rank < self.ranks), rank, -1)

    def work(
        self, arrived: Routed, experts: Any, live_share: float, most_pairs: int | None = None
    ) -> jax.Array:
        """This rank's experts on rows that have arrived. Ids of other ranks' experts add zero."""
        first = lax.axis_index(self.axes) * self.experts_per_rank
        ids = jnp.where(arrived.ids >= 0, arrived.ids - first, -1)
        return self.pipeline(arrived._replace(ids=ids), experts, min(1.0, live_share), most_pairs)

    def send(self, move: Move, routed: Routed) -> Routed:
        """Moves rows and their routing. Where `move` leaves zeros, the rows have no experts."""
        x = move(routed.x) if self.rounding is None else _move_as_fp8(move, self.rounding, routed.x)
        weights = None if routed.weights is None else move(routed.weights)
        return Routed(x, move(routed.ids + 1) - 1, weights)


def take_routed(routed: Routed, rows: jax.Array) -> Routed:
    """`routed[rows]`. A negative row is zeros, with no experts."""
    weights = None if routed.weights is None else take(routed.weights, rows)
    return Routed(take(routed.x, rows), take(routed.ids, rows, fill=-1), weights)


def _move_as_fp8(move: Move, rounding: RowRounding, x: jax.Array) -> jax.Array:
    """The experts round what arrives again, to the same codes. Gradients pass straight through."""
    codes, scales = rounding.encode(lax.stop_gradient(x).astype(jnp.float32))
    # As bytes, because XLA would widen fp8 for a collective.
    moved = move(lax.bitcast_convert_type(codes.astype(jnp.float8_e4m3fn), jnp.uint8))
    codes = lax.bitcast_convert_type(moved, jnp.float8_e4m3fn).astype(jnp.float32)
    # Nothing reads the values of the last argument, so only its gradient travels.
    return with_gradient_of(rounding.decode(codes, move(scales)).astype(x.dtype), move(x))
