"""`lax.ragged_all_to_all`, with a stand-in for the CPU, where XLA lacks it."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import vary_like


def ragged_all_to_all(
    rows: jax.Array,
    into: jax.Array,
    starts: jax.Array,
    sizes: jax.Array,
    targets: jax.Array,
    arriving: jax.Array,
    axes: tuple[str, ...],
) -> jax.Array:
    """Copies `sizes[r]` rows from `starts[r]` on to rank r's `into`, from `targets[r]` on.

    `arriving[r]` is the size that rank r has for this one.
    """

    def native(*arrays: jax.Array) -> jax.Array:
        return vary_like(lax.ragged_all_to_all(*arrays, axis_name=axes), arrays)

    def emulated(*arrays: jax.Array) -> jax.Array:
        rows, into, starts, sizes, targets, arriving = arrays
        offsets = jnp.arange(min(len(rows), len(into)))
        is_sent = (offsets < sizes[:, None])[..., None]
        pieces = jnp.where(is_sent, rows[starts[:, None] + offsets], 0)
        pieces, targets = (lax.all_to_all(a, axes, 0, 0, tiled=True) for a in (pieces, targets))
        places = jnp.where(offsets < arriving[:, None], targets[:, None] + offsets, len(into))
        return into.at[places].set(pieces, mode="drop")

    operands = rows, into, starts, sizes, targets, arriving
    return lax.platform_dependent(*vary_like(operands, operands), cpu=emulated, default=native)
