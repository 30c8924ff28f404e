"""What all dispatch strategies work with."""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from moe_jax._backends.base import Routed
from moe_jax._base.gradients import with_gradient_of
from moe_jax._base.indexing import take
from moe_jax._base.invariance import pinned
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
    batch_invariant: bool = False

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
    batch_invariant: bool = False

    @property
    def ranks(self) -> int:
        return lax.axis_size(self.axes)

    def traffic(self, routed: Routed) -> Traffic:
        tokens, top_k = routed.ids.shape
        return Traffic(
            self.ranks, self.experts_per_rank, tokens, top_k, self.capacity, self.batch_invariant
        )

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
        y = self.pipeline(arrived._replace(ids=ids), experts, min(1.0, live_share), most_pairs)
        # Or results that need not travel might skip their rounding.
        return pinned(y) if self.batch_invariant else y

    def send(self, move: Move, routed: Routed) -> Routed:
        """Moves rows and their routing. Where `move` leaves zeros, the rows have no experts."""
        x = move(routed.x)
        if self.rounding is not None:  # Then only the gradient of that travels, straight through.
            codes, scales = map(move, as_fp8(self.rounding, routed.x))
            x = with_gradient_of(from_fp8(self.rounding, codes, scales, x.dtype), x)
        weights = None if routed.weights is None else move(routed.weights)
        return Routed(x, move(routed.ids + 1) - 1, weights)

    def in_rounds(self, step: Callable[[Routed], jax.Array], routed: Routed) -> jax.Array:
        """Applies `step` to as many tokens at a time as a rank can take in from every rank."""
        tokens = len(routed.x)
        rounds = -(-tokens // self.traffic(routed).round_tokens)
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


def as_fp8(rounding: RowRounding, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Codes and scales. The codes are bytes, because XLA would widen fp8 for a collective."""
    codes, scales = rounding.encode(lax.stop_gradient(x).astype(jnp.float32))
    return lax.bitcast_convert_type(codes.astype(jnp.float8_e4m3fn), jnp.uint8), scales


def from_fp8(rounding: RowRounding, codes: jax.Array, scales: jax.Array, dtype: Any) -> jax.Array:
    """The experts round this again, to the same codes."""
    values = lax.bitcast_convert_type(codes, jnp.float8_e4m3fn).astype(jnp.float32)
    return rounding.decode(values, scales).astype(dtype)


def spans(groups: np.ndarray, attribute: str) -> bool:
    """Whether the GPUs in any one row differ in this."""
    is_gpu = groups.flat[0].platform == "gpu"
    return is_gpu and any(len({getattr(d, attribute, 0) for d in row}) > 1 for row in groups)


def spans_hosts(groups: np.ndarray) -> bool:
    # NCCL_HOSTID overrides NCCL's idea of a host, in a way that JAX does not see.
    is_apart = bool(os.environ.get("NCCL_HOSTID")) or spans(groups, "slice_index")
    return is_apart and spans(groups, "process_index")
