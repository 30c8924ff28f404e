"""Runs a function on each device's tokens and shards of the weights."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from moe_jax._base.meshes import mesh_of
from moe_jax._parallel.layout import Layout


def over_tokens(
    layout: Layout,
    function: Callable[..., tuple[Any, Any]],
    x: jax.Array,
    extras: Any,
    arrays: Mapping[str, Any],
) -> tuple[Any, Any]:
    """Calls `function(x, is_token, extras, arrays)` on every device, with x as [T, H].

    `extras` is a pytree with x's leading axes, and `arrays` has parameters by name. `is_token` is
    false for the padding that evens out the devices' shares. `function` returns two pytrees: of
    arrays [T, n], which get x's leading axes back, and of arrays that are the same on all devices.
    Call this under `jit`.
    """
    batch, axes = x.shape[:-1], layout.open(layout.token_axes)
    count = math.prod(batch)
    padding = -count % layout.size(axes)

    def run(x: jax.Array, extras: Any, arrays: Mapping[str, Any]) -> tuple[Any, Any]:
        def as_rows(array: jax.Array) -> jax.Array:
            rows = array.reshape(count, *array.shape[len(batch) :])
            return jnp.pad(rows, [(0, padding)] + [(0, 0)] * (rows.ndim - 1))

        specs = {name: layout.specs(name, array, layout.open) for name, array in arrays.items()}
        by_token = jax.P(axes or None)
        mapped = layout.shard_map(function, (*[by_token] * 3, specs), (by_token, jax.P()))
        rows = jax.tree.map(as_rows, (x, jnp.ones(batch, bool), extras))
        per_token, totals = mapped(*rows, dict(arrays))
        return jax.tree.map(lambda a: a[:count].reshape(*batch, a.shape[1]), per_token), totals

    mesh = layout.mesh
    if not mesh.explicit_axes:
        return run(x, extras, arrays)
    # Explicit axes would refuse the reshapes, and any operand that lies otherwise than its spec.
    spec, whole = jax.typeof(x).sharding.spec, NamedSharding(mesh, jax.P())
    if mesh_of(x).empty:  # Then nothing else would tell `jit` which devices to use.
        x = layout.replicate(x)
    shardings = NamedSharding(mesh, jax.P(*spec[: len(batch)])), whole
    automatic = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=shardings)
    return automatic(x, extras, arrays)
