"""Joins the passes: `forward` runs unless JAX is differentiating, and then `training` does."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from moe_jax._activations import Activation
from moe_jax._backends.tiled import forward, grouped, training
from moe_jax._backends.tiled.kernels import Kernels
from moe_jax._experts import Experts
from moe_jax._promotion import with_standard_promotion
from moe_jax._quant.array import Matrix, expand, is_quantized
from moe_jax._tuning.plan import Plan
from pallas_kernels import vary_like


@functools.partial(jax.jit, static_argnums=(0, 5, 6, 7, 8))
def apply_experts(
    kernels: Kernels,
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array | None,
    experts: Experts,
    activation: Activation,
    weight_input: bool,
    plan: Plan,
    training_plan: Plan,
) -> jax.Array:
    arrays = x, ids, weights, experts
    settings = activation, weight_input, plan, training_plan
    return _apply_experts(kernels, *vary_like(arrays, arrays), *settings)


@functools.partial(jax.jit, static_argnums=(0, 4))
def grouped_matmul(
    kernels: Kernels, lhs: jax.Array, rhs: Matrix, starts: jax.Array, dtype: DTypeLike
) -> jax.Array:
    arrays = lhs, rhs, starts
    return _grouped_matmul(kernels, *vary_like(arrays, arrays), dtype)


def _experts_alone(*arguments: Any) -> jax.Array:
    *for_inference, _training_plan = arguments
    return forward.apply_experts(*for_inference)


@with_standard_promotion
def _experts_forward(*arguments: Any) -> tuple[jax.Array, Any]:
    kernels, x, ids, weights, experts, activation, weight_input, _, training_plan = arguments
    arrays = x, ids, weights, experts
    if is_quantized(experts.w_up):  # The backward pass repeats the up projection, expanded.
        return _experts_alone(*arguments), (arrays, None)
    y, saved = training.forward(kernels, *arrays, activation, weight_input, training_plan)
    if x.dtype == jnp.float16:  # The kernel that saves has no room for results past its range.
        y = _experts_alone(*arguments)
    return y, (arrays, saved)


@with_standard_promotion
def _experts_backward(
    kernels: Kernels,
    activation: Activation,
    weight_input: bool,
    _: Plan,
    training_plan: Plan,
    kept: Any,
    dy: jax.Array,
) -> Any:
    (x, ids, weights, experts), saved = kept
    plain = _expanded(experts, dy)
    arguments = kernels, x, ids, weights, plain, activation, weight_input, training_plan
    saved = training.forward(*arguments)[1] if saved is None else saved
    dx, d_weights, d_experts = training.backward(*arguments, saved, dy)
    return dx, None, d_weights, _unless_frozen(experts, d_experts)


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
    return d_lhs, _unless_frozen(rhs, d_rhs), None


def _expanded(tree: Any, gradient: jax.Array) -> Any:
    """Expands quantised matrices to `gradient`'s dtype, but not before that exists."""

    def convert(w: Matrix) -> Any:
        if not is_quantized(w):
            return w
        # Otherwise XLA could expand them early, and keep every layer's at once.
        return expand(jax.lax.optimization_barrier((w, gradient))[0], gradient.dtype)

    return jax.tree.map(convert, tree, is_leaf=is_quantized)


def _unless_frozen(tree: Any, gradients: Any) -> Any:
    return jax.tree.map(
        lambda w, gradient: None if is_quantized(w) else gradient,
        tree,
        gradients,
        is_leaf=is_quantized,
    )


_apply_experts = jax.custom_vjp(_experts_alone, nondiff_argnums=(0, 5, 6, 7, 8))
_apply_experts.defvjp(_experts_forward, _experts_backward)
_grouped_matmul = jax.custom_vjp(lambda *a: grouped.forward(*a), nondiff_argnums=(0, 4))
_grouped_matmul.defvjp(_matmul_forward, _matmul_backward)
