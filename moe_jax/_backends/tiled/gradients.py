"""Joins the passes. The forward one keeps nothing unless JAX is differentiating."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from moe_jax._backends.base import Recipe, Routed
from moe_jax._backends.tiled import forward
from moe_jax._backends.tiled.backward import backward
from moe_jax._backends.tiled.matmul import fp8_rule
from moe_jax._base.context import with_standard_promotion
from moe_jax._experts.weights import ADAPTER_AXES, EVERY_AXES, MATRICES, Experts, matrices_in
from moe_jax._quant.array import QuantizedArray, is_quantized
from pallas_kernels.contract import Kernels, Quantized, shaped, vary_like

type Trained = tuple[tuple[str, jax.ShapeDtypeStruct], ...]  # The arrays that have gradients.


@functools.partial(jax.jit, static_argnums=(0, 1))
def apply_experts(kernels: Kernels, recipe: Recipe, routed: Routed, experts: Experts) -> jax.Array:
    arrays = routed, experts
    trained = tuple(
        (name, shaped(w.shape, w.dtype))
        for name, w in vars(experts).items()
        if w is not None and not is_quantized(w)
    )
    return _apply_experts(kernels, recipe, (type(experts), trained), *vary_like(arrays, arrays))


def _experts_only(
    kernels: Kernels, recipe: Recipe, _: Any, routed: Routed, experts: Experts
) -> jax.Array:
    experts, _ = _prepared(kernels, recipe, routed, experts, is_training=False)
    return forward.apply_experts(kernels, recipe, routed, experts)[0]


@with_standard_promotion
def _experts_forward(
    kernels: Kernels, recipe: Recipe, _: Any, routed: Routed, experts: Experts
) -> tuple[jax.Array, Any]:
    experts, for_backward = _prepared(kernels, recipe, routed, experts, is_training=True)
    y, saved = forward.apply_experts(kernels, recipe, routed, _widened(kernels, experts), True)
    return y, (routed, for_backward, saved)


@with_standard_promotion
def _experts_backward(
    kernels: Kernels, recipe: Recipe, given: tuple[type, Trained], kept: Any, dy: jax.Array
) -> Any:
    (routed, experts, saved), (kind, trained) = kept, given
    dtypes = {name: like.dtype for name, like in trained}
    arguments = kernels, recipe, routed, _widened(kernels, experts), saved
    dx, d_weights, gradients = backward(*arguments, recipe.narrowed(dy), dtypes)
    gradients = {name: gradients[name][*map(slice, like.shape)] for name, like in trained}
    return routed._replace(x=dx, ids=None, weights=d_weights), kind(
        **dict.fromkeys(MATRICES) | gradients
    )


def _prepared(
    kernels: Kernels, recipe: Recipe, routed: Routed, experts: Experts, is_training: bool
) -> tuple[Experts, Experts]:
    """As the forward and the backward pass take them.

    Casting in here, out of autodiff's sight, lets the gradients go out with no cast of their own.
    """
    dtype = recipe.narrowed(routed.x).dtype
    adapters: Any = {
        n: w.astype(dtype) for n in ADAPTER_AXES if (w := getattr(experts, n)) is not None
    }
    prepared = dataclasses.replace(recipe.prepared(experts), **adapters)
    if not (rule := fp8_rule(recipe.compute_format)):
        return prepared, prepared
    both_ways = {
        name: kernels.round_weights(w, rule, is_training)
        for name, w in matrices_in(experts).items()
    }

    def stored(name: str, w: Quantized | None) -> Any:
        return w and QuantizedArray(w.codes, w.scales, format=getattr(prepared, name).format)

    def one_way(i: int) -> Experts:
        matrices = {name: stored(name, pair[i]) for name, pair in both_ways.items()}
        return dataclasses.replace(prepared, **matrices)

    return one_way(0), one_way(1)


def _widened(kernels: Kernels, experts: Experts) -> Experts:
    """Fills I up with zeros, as far as the kernels for gradients need."""
    if not (spare := -experts.intermediate_size % kernels.training_step):
        return experts
    padded: Any = {
        name: jnp.pad(array, [(0, spare * (axis == "I")) for axis in axes])
        for name, axes in EVERY_AXES.items()
        if (array := getattr(experts, name)) is not None
    }
    return dataclasses.replace(experts, **padded)


_apply_experts = jax.custom_vjp(_experts_only, nondiff_argnums=(0, 1, 2))
_apply_experts.defvjp(_experts_forward, _experts_backward)
