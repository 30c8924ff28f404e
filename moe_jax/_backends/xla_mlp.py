"""One expert in plain JAX. Its arrays have no leading axis, and need not be cast yet."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from moe_jax._backends.base import Recipe
from moe_jax._backends.xla_format import Rounded, scaled_product
from moe_jax._base.context import with_standard_promotion
from moe_jax._base.narrow_dot import dot_in
from moe_jax._experts.activations import Activation
from moe_jax._experts.weights import Experts, adapter_of
from moe_jax._quant.array import (
    Matrix,
    QuantizedArray,
    common_dtype,
    is_quantized,
    operands,
    rounds_activations,
)

_ROWS_WORTH_A_COPY = 1024  # Of the gate's and the up matrix, side by side.


def product(
    x: jax.Array,
    w: Matrix,
    x_dtype: DTypeLike,
    w_dtype: DTypeLike | None = None,
    result: DTypeLike = jnp.float32,
) -> jax.Array:
    """As if `x` and a plain `w` had been cast to these dtypes, but for their gradients."""
    if isinstance(w, QuantizedArray):
        return jnp.dot(*operands(x, w))
    dtype = jnp.promote_types(x_dtype, w_dtype or w.dtype)
    return dot_in(dtype, x, w if w_dtype in (None, dtype) else w.astype(w_dtype), result)


def linear(
    x: jax.Array,
    expert: Experts,
    name: str,
    recipe: Recipe,
    scale: jax.Array | None = None,
    known: jax.Array | None = None,
) -> jax.Array:
    """`scale * (x @ matrix) + bias`, with the matrix of this name and its adapter.

    The product without the adapter may be `known` already.
    """
    w, bias = getattr(expert, f"w_{name}"), getattr(expert, f"b_{name}")
    dtype = x.dtype if name == "down" else recipe.narrowed(x).dtype

    def scaled(y: jax.Array) -> jax.Array:
        return y if scale is None else y * scale  # Scaling x instead would round it.

    if isinstance(w, Rounded):
        y = scaled_product(x.astype(jnp.float32), w, scale, name == "down")
    else:
        y = scaled(product(x, w, dtype, recipe.dtype) if known is None else known)
    if adapter := adapter_of(expert, f"w_{name}"):
        inner = narrowed(dot_in(dtype, x, adapter[0]), dtype)
        y += scaled(dot_in(inner.dtype, inner, adapter[1]))
    return y if bias is None else y + bias.astype(recipe.dtype or bias.dtype).astype(jnp.float32)


def narrowed(values: jax.Array, dtype: DTypeLike) -> jax.Array:
    """For values on their way to a result, which float16 may hold where it cannot hold them."""
    return values if dtype == jnp.float16 else values.astype(dtype)


def activated(x: jax.Array, expert: Experts, recipe: Recipe, scale: jax.Array | None) -> jax.Array:
    """In float32."""
    products = (linear(x, expert, name, recipe, scale) for name in recipe.up_names)
    return recipe.activation.function(*products)


def hidden_dtype(x: jax.Array, expert: Experts, recipe: Recipe) -> DTypeLike:
    if rounds_activations(expert.w_down):
        return jnp.float32
    return recipe.dtype or common_dtype(recipe.narrowed(x), expert.w_down)


def dense_mlp(x: jax.Array, expert: Experts, recipe: Recipe) -> jax.Array:
    """For all of a batch, where each pass over memory counts. Gives float32, or bfloat16."""
    known: Any = {}
    if expert.w_gate is not None and len(x) >= _ROWS_WORTH_A_COPY and not is_quantized(expert.w_up):
        both: Any = [expert.w_gate, expert.w_up]
        joined = product(x, jnp.concat(both, axis=1), recipe.narrowed(x).dtype, recipe.dtype)
        known = dict(zip(recipe.up_names, jnp.split(joined, 2, axis=1), strict=True))
    arguments = [linear(x, expert, name, recipe, known=known.get(name)) for name in recipe.up_names]
    if hidden_dtype(x, expert, recipe) != jnp.bfloat16:
        return linear(recipe.activation.function(*arguments), expert, "down", recipe)
    hidden = _activate_in_bfloat16(recipe.activation, *arguments)
    y = product(hidden, expert.w_down, hidden.dtype, recipe.dtype, result=x.dtype)
    return linear(hidden, expert, "down", recipe, known=y)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _activate_in_bfloat16(activation: Activation, *arguments: jax.Array) -> jax.Array:
    """Keeps its float32 arguments in bfloat16 for the backward pass, as the kernels do."""
    return activation.function(*arguments).astype(jnp.bfloat16)


@with_standard_promotion
def _activate_and_save(activation: Activation, *arguments: jax.Array) -> Any:
    saved = activation.to_save(*arguments) if activation.to_save else arguments
    results = _activate_in_bfloat16(activation, *arguments), [a.astype(jnp.bfloat16) for a in saved]
    # Or XLA would skip the rounding, and keep the float32 arrays.
    return lax.optimization_barrier(results)


@with_standard_promotion
def _activation_gradient(activation: Activation, saved: Any, d_hidden: jax.Array) -> Any:
    gradients = []
    for index in range(len(saved)):
        _, pull_back = jax.vjp(activation.function, *(a.astype(jnp.float32) for a in saved))
        gradients.append(pull_back(d_hidden.astype(jnp.float32))[index])
        # What the gradients have in common, XLA would write to memory in float32.
        saved = lax.optimization_barrier(saved)
    return tuple(gradients)


_activate_in_bfloat16.defvjp(_activate_and_save, _activation_gradient)
