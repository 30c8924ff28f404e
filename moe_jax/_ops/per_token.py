"""Runs plain JAX code on tokens so that no token's bits depend on the others."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from moe_jax._backends.base import Backend
from moe_jax._backends.choice import BACKENDS
from moe_jax._backends.staging import Staged, Target
from moe_jax._base.gradients import with_gradient_of
from moe_jax._base.invariance import in_fixed_chunks
from moe_jax._base.meshes import on_whole_arrays, shard_like

# A single token pays for a whole chunk, and a large batch for each chunk's launches.
CHUNK_ROWS = 512
UNROLLED_CHUNKS = 16  # On a GPU, each turn of a loop costs several launches more.


def invariantly(function: Callable[[Any, Any], jax.Array], tokens: Any, shared: Any) -> jax.Array:
    """`function(tokens, shared)`, which maps each token's arrays [..., n] to a result [..., m].

    `function` may not close over a traced array. Its gradient is taken over the whole batch.
    """
    whole, first = function(tokens, shared), jax.tree.leaves(tokens)[0]
    if first.size == 0:
        return whole

    def on_rows(_: Backend, rows: Any, shared: Any) -> jax.Array:
        return in_fixed_chunks(function, rows, shared, CHUNK_ROWS, UNROLLED_CHUNKS)

    # Staged, so that `vmap` adds chunks, not an axis to each of them.
    staged = Staged(Target.of("xla", tokens), lambda: BACKENDS["xla"], on_rows)

    def run(tokens: Any, shared: Any) -> jax.Array:
        rows = jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), tokens)
        return staged(rows, shared).reshape(whole.shape)

    values = on_whole_arrays(run, *lax.stop_gradient((tokens, shared)))
    return with_gradient_of(shard_like(values, whole, last_axis=True), whole)
