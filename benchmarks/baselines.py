"""The layer as a JAX user would build it without moe-jax: a sort, two ragged matmuls, a sum."""

import functools
import importlib
from collections.abc import Callable

import jax
import jax.numpy as jnp

import moe_jax
from moe_jax._activations import ActivationLike, resolve_activation

type RaggedDot = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

# Each name's module, which is imported only when the baseline is asked for.
BASELINES = {"ragged_dot": "jax.lax", "tokamax": "tokamax"}


def load_ragged_dot(name: str) -> RaggedDot:
    return importlib.import_module(BASELINES[name]).ragged_dot


def fuse(experts: moe_jax.Experts) -> tuple[jax.Array, jax.Array]:
    """Joins the gate and up matrices ahead of time, which saves the baselines a matmul call."""
    gate, up, down = experts.w_gate, experts.w_up, experts.w_down
    if isinstance(up, moe_jax.QuantizedArray):
        raise NotImplementedError("it does not take quantised weights")
    w_in = jnp.concatenate(jax.tree.leaves((gate, up)), axis=2)
    return w_in, jnp.asarray(down)


def ragged_layer(
    ragged_dot: RaggedDot,
    activation: ActivationLike,
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    matrices: tuple[jax.Array, jax.Array],
) -> jax.Array:
    (w_in, w_down), top_k = matrices, ids.shape[1]
    resolved = resolve_activation(activation)
    order = jnp.argsort(ids.ravel())
    sizes = jnp.bincount(ids.ravel(), length=len(w_down)).astype(jnp.int32)
    projected = ragged_dot(x[order // top_k], w_in, sizes).astype(jnp.float32)
    hidden = resolved.function(*jnp.split(projected, 1 + resolved.is_gated, axis=1))
    rows = ragged_dot(hidden.astype(x.dtype), w_down, sizes)
    places = jnp.zeros_like(order).at[order].set(jnp.arange(ids.size)).reshape(ids.shape)
    picks = (rows[places[:, j]] * weights[:, j, None] for j in range(top_k))
    return functools.reduce(jnp.add, picks).astype(x.dtype)
