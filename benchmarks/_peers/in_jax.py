"""The layer as a JAX user would build it without moe-jax."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import moe_jax
from moe_jax._benchmarking.instruments import Activation, resolve_activation

type RaggedDot = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

# Where each has its `ragged_dot`. A module is imported only when its baseline is asked for.
_MODULES = {"ragged_dot": "jax.lax", "tokamax": "tokamax"}
NAMES = "dense", *_MODULES


class Fused(NamedTuple):
    """Gate and up are joined ahead of time, which saves the baselines a matmul call."""

    w_in: Any
    w_down: Any
    b_in: Any
    b_down: Any


def default_names(is_training: bool) -> list[str]:
    """On an H100, tokamax 0.0.17's weight gradients are wrong."""
    has_tokamax = not is_training and importlib.util.find_spec("tokamax")
    return ["ragged_dot", "tokamax"] if has_tokamax else ["ragged_dot"]


def fuse(experts: moe_jax.Experts) -> Fused:
    def join(*arrays: Any) -> jax.Array | None:
        return jnp.concatenate(leaves, -1) if (leaves := jax.tree.leaves(arrays)) else None

    w_in, b_in = join(experts.w_gate, experts.w_up), join(experts.b_gate, experts.b_up)
    return Fused(w_in, experts.w_down, b_in, experts.b_down)


def load(name: str, activation: str | Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    layer: Callable[..., jax.Array] = _dense_layer
    if name != "dense":
        layer = functools.partial(_ragged_layer, importlib.import_module(_MODULES[name]).ragged_dot)
    # A timed program's calls then share one lowering of its kernels.
    return jax.jit(functools.partial(layer, resolve_activation(activation)))


def _activate(activation: Activation, projected: jax.Array) -> jax.Array:
    return activation.function(*jnp.split(projected, 1 + activation.is_gated, axis=-1))


def _biased(rows: jax.Array, bias: jax.Array | None, index: Any) -> jax.Array:
    rows = rows.astype(jnp.float32)
    return rows if bias is None else rows + bias.astype(jnp.float32)[index]


def _ragged_layer(
    ragged_dot: RaggedDot,
    activation: Activation,
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array | None,
    fused: Fused,
) -> jax.Array:
    """A sort, two ragged matmuls and a sum."""
    order, top_k = jnp.argsort(ids.ravel()), ids.shape[1]
    sizes = jnp.bincount(ids.ravel(), length=len(fused.w_down)).astype(jnp.int32)
    projected = ragged_dot(x[order // top_k], fused.w_in, sizes)
    hidden = _activate(activation, _biased(projected, fused.b_in, ids.ravel()[order]))
    rows = ragged_dot(hidden.astype(x.dtype), fused.w_down, sizes)
    places = jnp.zeros_like(order).at[order].set(jnp.arange(ids.size)).reshape(ids.shape)
    picks = (
        _biased(rows[places[:, j]], fused.b_down, ids[:, j])
        * (1 if weights is None else weights[:, j, None])
        for j in range(top_k)
    )
    return functools.reduce(jnp.add, picks).astype(x.dtype)


def _dense_layer(
    activation: Activation, x: jax.Array, ids: jax.Array, weights: jax.Array | None, fused: Fused
) -> jax.Array:
    """Every expert on every token, with a weight of zero where it was not chosen."""
    is_chosen = jax.nn.one_hot(ids, len(fused.w_down))
    shares = (is_chosen if weights is None else is_chosen * weights[..., None]).sum(1)
    projected = _biased(jnp.einsum("th,ehi->tei", x, fused.w_in), fused.b_in, None)
    hidden = (_activate(activation, projected) * shares[..., None]).astype(x.dtype)
    y = jnp.einsum("tei,eih->th", hidden, fused.w_down, preferred_element_type=jnp.float32)
    if fused.b_down is not None:
        y += jnp.dot(shares, fused.b_down.astype(jnp.float32), precision="highest")
    return y.astype(x.dtype)
