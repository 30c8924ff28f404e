"""A dense matmul whose backward pass also runs in 16 bits.

Autodiff would multiply by the float32 result's gradient, which takes a GPU twice as long or more.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from moe_jax._base.context import with_standard_promotion
from pallas_kernels.contract import vary_like


def dot_in(
    dtype: DTypeLike, x: jax.Array, w: jax.Array, result: DTypeLike = jnp.float32
) -> jax.Array:
    """`x @ w` with both cast to `dtype`, summed in float32, and then rounded to `result`.

    The result's gradient is rounded to `dtype` too. That of a float32 operand is not.
    """
    if jnp.dtype(dtype).itemsize > 2:
        return _multiply(_Dtypes(dtype, result, ()), x, w)
    return _narrow_dot(_Dtypes(dtype, result, (x.dtype, w.dtype)), *vary_like((x, w), (x, w)))


class _Dtypes(NamedTuple):
    work: DTypeLike
    result: DTypeLike
    operands: tuple[DTypeLike, ...]


def _multiply(dtypes: _Dtypes, x: jax.Array, w: jax.Array) -> jax.Array:
    x, w = x.astype(dtypes.work), w.astype(dtypes.work)
    return jnp.dot(x, w, preferred_element_type=dtypes.result)


def _forward(dtypes: _Dtypes, x: jax.Array, w: jax.Array) -> tuple[jax.Array, Any]:
    # XLA would join all the matmuls that read x, at the price of copying their other operands.
    x, w = lax.optimization_barrier((x.astype(dtypes.work), w.astype(dtypes.work)))
    return _multiply(dtypes, x, w), (x, w)


@with_standard_promotion
def _backward(dtypes: _Dtypes, kept: Any, dy: jax.Array) -> tuple[Any, Any]:
    (x, w), dy = kept, dy.astype(dtypes.work)
    tokens = tuple(range(x.ndim - 1))

    def gradient(of: int, left: jax.Array, right: jax.Array, summed: Any) -> jax.Array:
        sharding, own = jax.typeof(kept[of]).sharding, dtypes.operands[of]
        return lax.dot_general(
            left,
            right,
            (summed, ((), ())),
            preferred_element_type=own if own == dtypes.work else jnp.float32,
            out_sharding=sharding if sharding.mesh.explicit_axes else None,
        ).astype(own)

    return gradient(0, dy, w, ((dy.ndim - 1,), (1,))), gradient(1, x, dy, (tokens, tokens))


_narrow_dot = jax.custom_vjp(_multiply, nondiff_argnums=(0,))
_narrow_dot.defvjp(_forward, _backward)
