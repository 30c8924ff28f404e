"""`accumulate`: a sum over micro-batches, with no pass over the weights that is not needed."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax._base.context import with_standard_promotion
from moe_jax._ops.summing import evaluate, value_of, with_casts


def accumulate(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function that adds up `function(fixed, *microbatch)` over the micro-batches.

    It equals a `lax.scan` that adds each result to a running sum. But `fixed` is cast to 16 bits
    only once, and the kernels add the experts' gradients into their sums in place.

    >>> gradient = jax.grad(lambda w, x: (w * x).sum())
    >>> accumulate(gradient)(jnp.ones(2), jnp.array([[1.0, 2.0], [10.0, 20.0]])).tolist()
    [11.0, 22.0]

    Args:
      function: Takes pytrees of arrays, and returns one. What it changes in a module is lost.

    Returns:
      A function of `fixed`, such as the parameters, and then of one or more pytrees whose arrays
      all have a leading axis of micro-batches. Floats are summed, and returned, in at least
      float32, and integers in at least int32.
    """
    if not callable(function):
        raise TypeError(f"accumulate takes a function, but got a {type(function).__name__}.")

    @jax.jit
    def accumulated(fixed: Any, *microbatches: Any) -> Any:
        count = _count(microbatches)

        def microbatch(index: Any) -> Any:
            pick = functools.partial(lax.dynamic_index_in_dim, index=index, keepdims=False)
            return jax.tree.map(pick, microbatches)

        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(fixed, *microbatch(0))
        constants = [with_casts(array) for array in jax.tree.leaves(fixed)]

        @with_standard_promotion
        def add(index: Any, totals: list[Any]) -> list[jax.Array]:
            results = evaluate(jaxpr, [*constants, *jax.tree.leaves(microbatch(index))], totals)
            return [_widened(value_of(result)) for result in results]

        # The first results start the sums, so that no zeros are written and read back.
        totals = add(0, [None] * len(jaxpr.outvars))
        totals = lax.fori_loop(1, count, add, totals) if count > 1 else totals
        return jax.tree.unflatten(jax.tree.structure(shapes), totals)

    return accumulated


def _count(microbatches: Any) -> int:
    shapes = [array.shape for array in jax.tree.leaves(microbatches)]
    lengths = {shape[0] if shape else 0 for shape in shapes}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            "After its first argument, an accumulated function takes arrays with one leading axis "
            f"of at least 1 micro-batch, but their shapes are {shapes}."
        )
    return lengths.pop()


def _widened(result: jax.Array) -> jax.Array:
    if not any(jnp.issubdtype(result.dtype, kind) for kind in (jnp.number, jnp.bool)):
        raise TypeError(f"accumulate can only add up numbers, but a result is {result.dtype}.")
    least = jnp.float32 if jnp.issubdtype(result.dtype, jnp.floating) else jnp.int32
    return lax.convert_element_type(result, least if result.dtype.itemsize < 4 else result.dtype)
