"""`xla`'s loop over tiles, each with one expert's weights. Its gradient costs no more than it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax._base.context import with_standard_promotion
from moe_jax._quant.array import is_quantized
from pallas_kernels.contract import vary_like

type Compute = Callable[[Any, Any], jax.Array]


def map_tiles(compute: Compute, experts: jax.Array, tiles: Any, weights: Any) -> jax.Array:
    """Stacks `compute(tiles[i], weights[experts[i]])`, with zeros where the expert is negative."""
    operands = experts, tiles, weights
    # JAX traces the backward pass later, when the precision in force may be another.
    compute = jax.default_matmul_precision(jax.default_matmul_precision.value)(compute)
    return _map_tiles(compute, *vary_like(operands, operands))


def _pick(stacked: Any, index: jax.Array | int) -> Any:
    return jax.tree.map(lambda array: array[index], stacked)


def _filled(partial: Any, whole: Any) -> Any:
    """`partial`, with what `whole` has in place of each None."""
    return jax.tree.map(
        lambda own, other: other if own is None else own,
        partial,
        whole,
        is_leaf=lambda a: a is None,
    )


@with_standard_promotion
def _forward(compute: Compute, experts: jax.Array, tiles: Any, weights: Any) -> jax.Array:
    def run(expert: jax.Array, tile: Any) -> jax.Array:
        return compute(tile, _pick(weights, expert))

    def skip(expert: jax.Array, tile: Any) -> jax.Array:
        blank = jax.eval_shape(run, expert, tile)
        return vary_like(jnp.zeros(blank.shape, blank.dtype), expert)

    return lax.map(lambda item: lax.cond(item[0] >= 0, run, skip, *item), (experts, tiles))


def _forward_and_keep(compute: Compute, *primals: Any) -> tuple[jax.Array, Any]:
    """Keeps the weights that need a gradient apart, with None for the others."""
    operands = jax.tree.map(lambda primal: primal.value, primals)
    trained = jax.tree.map(
        lambda w: None if is_quantized(w) or not w.perturbed else w.value,
        primals[-1],
        is_leaf=is_quantized,
    )
    return _forward(compute, *operands), (*operands, trained)


@with_standard_promotion
def _backward(compute: Compute, kept: tuple[Any, ...], cotangents: Any) -> tuple[Any, ...]:
    """Autodiff would make a gradient the size of all the experts for every tile."""
    experts, tiles, weights, trained = kept
    if isinstance(cotangents, jax.custom_derivatives.SymbolicZero):
        return None, None, None

    def run(expert: jax.Array, tile: Any, cotangent: jax.Array) -> Any:
        def with_frozen(tile: Any, own: Any) -> jax.Array:
            return compute(tile, _filled(own, _pick(weights, expert)))

        return jax.vjp(with_frozen, tile, _pick(trained, expert))[1](cotangent)

    def skip(expert: jax.Array, tile: Any, _: jax.Array) -> Any:
        return jax.tree.map(jnp.zeros_like, (tile, _pick(trained, expert)))

    def add_tile(totals: Any, item: tuple[Any, ...]) -> tuple[Any, Any]:
        tile_gradient, gradient = lax.cond(item[0] >= 0, run, skip, *item)
        totals = jax.tree.map(lambda total, g: total.at[item[0]].add(g), totals, gradient)
        return totals, tile_gradient

    zeros = jax.tree.map(functools.partial(jnp.zeros_like, dtype=jnp.float32), trained)
    totals, tile_gradients = lax.scan(add_tile, zeros, (experts, tiles, cotangents))
    return None, tile_gradients, jax.tree.map(lambda g, w: g.astype(w.dtype), totals, trained)


_map_tiles = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_map_tiles.defvjp(_forward_and_keep, _backward, symbolic_zeros=True)
