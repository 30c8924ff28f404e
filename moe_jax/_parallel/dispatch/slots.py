"""A send buffer that holds each token once for each rank that it goes to."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from moe_jax._backends.base import Routed
from moe_jax._base.indexing import from_each_row, place, take
from moe_jax._base.invariance import sum_in_order
from moe_jax._parallel.dispatch.exchange import Exchange, take_routed


class Slots(NamedTuple):
    """A rank's tokens keep their order. A token's first pair for a rank stands for all of them."""

    rank: jax.Array  # [T, k]: where a first pair goes, and -1 for other pairs.
    place: jax.Array  # [T, k]: how many earlier tokens go there.
    counts: jax.Array  # [ranks]
    batch_invariant: bool

    @classmethod
    def of(cls, exchange: Exchange, ids: jax.Array) -> Self:
        rank = exchange.rank_of(ids)
        is_repeat = jnp.tril(rank[:, :, None] == rank[:, None], -1).any(2)
        rank = jnp.where(is_repeat, -1, rank)
        goes_to = (rank[..., None] == jnp.arange(exchange.ranks)).any(1)
        so_far = goes_to.cumsum(0, dtype=jnp.int32)
        return cls(rank, from_each_row(so_far, rank) - 1, so_far[-1], exchange.batch_invariant)

    def rows(self, starts: jax.Array) -> jax.Array:
        """Each first pair's row in a buffer that has rank r's from `starts[r]` on, or -1."""
        return jnp.where(self.rank >= 0, starts[self.rank] + self.place, -1)

    def pack(self, routed: Routed, starts: jax.Array, size: int) -> Routed:
        """A buffer of `size` rows, with those for rank r from `starts[r]` on."""
        pairs = jnp.arange(self.rank.size, dtype=jnp.int32).reshape(self.rank.shape)
        pair_of_row = place(pairs, self.rows(starts), size, fill=-1)
        # Each pair reads a copy of its own, so the gradient is a plain sum, with nothing atomic.
        copies = jax.tree.map(lambda array: array.repeat(pairs.shape[1], axis=0), routed)
        return take_routed(copies, pair_of_row)

    def add_up(self, returned: jax.Array, starts: jax.Array) -> jax.Array:
        """Sums each token's rows of a buffer that is laid out as by `pack`."""
        parts = take(returned, self.rows(starts)).astype(jnp.float32)
        return sum_in_order(parts, 1) if self.batch_invariant else parts.sum(1)
