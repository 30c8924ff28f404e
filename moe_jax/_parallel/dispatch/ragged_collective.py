"""`lax.ragged_all_to_all`, with a stand-in for the CPU, where XLA lacks it."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from moe_jax._base.indexing import take
from moe_jax._parallel.dispatch.exchange import spans, spans_hosts
from pallas_kernels.contract import vary_like

# Among up to eight GPUs of a host, XLA copies each slice with one small block, at about 5 GB/s.
# So a peer's rows go in many slices, for about a block on each SM.
_HOST_RANKS, _BLOCKS = 8, 128


def check_devices(groups: np.ndarray) -> None:
    """Raises where XLA would stop, hang or be wrong. Each row has the devices of one exchange."""
    if not spans(groups, "process_index"):
        return
    if spans_hosts(groups):
        needs: str | None = "needs the expert axis within one host"
    else:
        needs = None if jax.__version_info__ >= (0, 12) else "between processes needs JAX 0.12"
    if needs:
        raise ValueError(f"dispatch='ragged' {needs}. dispatch='auto' works anywhere.")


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
    slices = _BLOCKS // len(sizes) if len(sizes) <= _HOST_RANKS else 1
    offsets, sizes = _cut(sizes, slices)
    starts, targets = (each.repeat(slices) + offsets for each in (starts, targets))

    def native(*arrays: jax.Array) -> jax.Array:
        return vary_like(lax.ragged_all_to_all(*arrays, axis_name=axes), arrays)

    def emulated(*arrays: jax.Array) -> jax.Array:
        rows, into, starts, sizes, targets, arriving = arrays
        offsets = jnp.arange(math.ceil(min(len(rows), len(into)) / slices))
        is_sent = (offsets < sizes[:, None])[..., None]
        pieces = jnp.where(is_sent, take(rows, starts[:, None] + offsets), 0)
        pieces, targets = (lax.all_to_all(a, axes, 0, 0, tiled=True) for a in (pieces, targets))
        places = jnp.where(offsets < arriving[:, None], targets[:, None] + offsets, len(into))
        return jnp.pad(into, ((0, 1), (0, 0))).at[places].set(pieces)[:-1]

    operands = rows, into, starts, sizes, targets, _cut(arriving, slices)[1]
    return lax.platform_dependent(*vary_like(operands, operands), cpu=emulated, default=native)


def _cut(sizes: jax.Array, slices: int) -> tuple[jax.Array, jax.Array]:
    """Cuts each run of rows into slices. Gives their offsets in their runs, and their sizes."""
    lengths = -(-sizes[:, None] // slices)
    edges = jnp.minimum(lengths * jnp.arange(slices + 1, dtype=sizes.dtype), sizes[:, None])
    return edges[:, :-1].ravel(), jnp.diff(edges).ravel()
