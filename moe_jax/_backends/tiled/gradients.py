"""Joins the passes: `forward` runs unless JAX is differentiating, and then `training` does."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from moe_jax._backends.base import Recipe, Routed
from moe_jax._backends.tiled import forward, grouped, training
from moe_jax._base.context import with_standard_promotion
from moe_jax._experts.weights import AXES, Experts
from moe_jax._quant.array import Matrix, expand, is_quantized
from pallas_kernels.contract import Kernels, vary_like


@functools.partial(jax.jit, static_argnums=(0, 1))
def apply_experts(kernels: Kernels, recipe: Recipe, routed: Routed, experts: Experts) -> jax.Array:
    arrays = routed, experts
    return _apply_experts(kernels, recipe, *vary_like(arrays, arrays))


@functools.partial(jax.jit, static_argnums=(0, 4))
def grouped_matmul(
    kernels: Kernels, lhs: jax.Array, rhs: Matrix, starts: jax.Array, dtype: DTypeLike
) -> jax.Array:
    arrays = lhs, rhs, starts
    return _grouped_matmul(kernels, *vary_like(arrays, arrays), dtype)


@with_standard_promotion
def _experts_forward(
    kernels: Kernels, recipe: Recipe, routed: Routed, experts: Experts
) -> tuple[jax.Array, Any]:
    arguments = kernels, recipe, routed, experts
    if is_quantized(experts.w_up):  # The backward pass repeats the up projection, expanded.
        return forward.apply_experts(*arguments), (routed, experts, None)
    y, saved = training.forward(kernels, recipe, routed, _widened(kernels, experts))
    # The kernel that saves has no room for results past float16's range.
    if recipe.narrowed(routed.x).dtype == jnp.float16:
        y = forward.apply_experts(*arguments)
    return y, (routed, experts, saved)


@with_standard_promotion
def _experts_backward(kernels: Kernels, recipe: Recipe, kept: Any, dy: jax.Array) -> Any:
    (routed, experts, saved), dy = kept, recipe.narrowed(dy)
    arguments = kernels, recipe, routed, _widened(kernels, _expanded(experts, dy))
    saved = training.forward(*arguments)[1] if saved is None else saved
    dx, d_weights, d_experts = training.backward(*arguments, saved, dy)
    return routed._replace(x=dx, ids=None, weights=d_weights), _like(experts, d_experts)


@with_standard_promotion
def _matmul_forward(
    kernels: Kernels, lhs: jax.Array, rhs: Matrix, starts: jax.Array, dtype: DTypeLike
) -> tuple[jax.Array, Any]:
    return grouped.forward(kernels, lhs, rhs, starts, dtype), (lhs, rhs, starts)


@with_standard_promotion
def _matmul_backward(kernels: Kernels, _: DTypeLike, kept: Any, d_out: jax.Array) -> Any:
    lhs, rhs, starts = kept
    d_out = d_out.astype(lhs.dtype)
    d_lhs, d_rhs = grouped.backward(kernels, lhs, _expanded(rhs, d_out), starts, d_out)
    return d_lhs, _like(rhs, d_rhs), None


def _widened(kernels: Kernels, experts: Experts) -> Experts:
    """Fills I up with zeros, as far as the kernels for gradients need."""
    if not (spare := -experts.intermediate_size % kernels.training_step):
        return experts
    padded: Any = {
        name: jnp.pad(array, [(0, spare * (axis == "I")) for axis in axes])
        for name, axes in AXES.items()
        if (array := getattr(experts, name)) is not None
    }
    return dataclasses.replace(experts, **padded)


def _expanded(tree: Any, gradient: jax.Array) -> Any:
    """Expands quantised matrices to `gradient`'s dtype, but not before that exists."""

    def convert(w: Matrix) -> Any:
        if not is_quantized(w):
            return w
        # Otherwise XLA could expand them early, and keep every layer's at once.
        return expand(jax.lax.optimization_barrier((w, gradient))[0], gradient.dtype)

    return jax.tree.map(convert, tree, is_leaf=is_quantized)


def _like(tree: Any, gradients: Any) -> Any:
    """Drops the gradients of what is frozen, and of what `_widened` added."""
    return jax.tree.map(
        lambda w, gradient: None if is_quantized(w) else gradient[*map(slice, w.shape)],
        tree,
        gradients,
        is_leaf=is_quantized,
    )


_apply_experts = jax.custom_vjp(forward.apply_experts, nondiff_argnums=(0, 1))
_apply_experts.defvjp(_experts_forward, _experts_backward)
_grouped_matmul = jax.custom_vjp(lambda *a: grouped.forward(*a), nondiff_argnums=(0, 4))
_grouped_matmul.defvjp(_matmul_forward, _matmul_backward)
