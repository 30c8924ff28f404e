"""The router's matmul. With few tokens, it is cut up so that XLA spreads it over a GPU."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.typing import DTypeLike

from moe_jax._base.device import current_device
from moe_jax._base.gradients import with_gradient_of
from moe_jax._base.meshes import global_axes
from moe_jax._base.narrow_dot import dot_in

_FEW_TOKENS = 1024
_TOKENS_WORTH_A_SPLIT = 256
_PART = 64  # A part's inputs are a multiple of this.
_MOST_PARTS = 8
_MOST_TERMS = 2048  # Over all experts. The gating kernel's one warp would take too long for more.


class Projection(NamedTuple):
    """Stands for the float32 logits `x @ w + bias`."""

    x: jax.Array
    w: jax.Array
    bias: jax.Array | None

    @property
    def has_few_terms(self) -> bool:
        """Whether adding up `terms` in the gating kernel is faster than in a launch of XLA's."""
        is_one_token = self.x.size == len(self.w) and len(self.w) % _PART == 0
        few = self.w.size // _inputs_in_term(self.w) <= _MOST_TERMS
        return is_one_token and few and not global_axes(self)

    def terms(self) -> jax.Array:
        """[1, terms, E], which add up to one token's logits."""
        return _terms(*self)[None]


def logits_of(x: jax.Array, w: jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """`x @ w` with the full precision of `dtype`: near ties, rounding changes the routing."""
    tokens, is_gpu = math.prod(x.shape[:-1]), current_device(x, w).is_gpu
    is_mixed = x.dtype == jnp.bfloat16 and w.dtype == jnp.dtype(dtype) == jnp.float32
    if is_mixed and is_gpu and tokens >= _TOKENS_WORTH_A_SPLIT and not global_axes(x, w):
        return _by_bfloat16_parts(x, w)
    # Products of equal 16-bit types are exact in float32, so those need no slow float32 matmul.
    if not (x.dtype == w.dtype and jnp.dtype(dtype) == jnp.float32):
        x, w = x.astype(dtype), w.astype(dtype)
    multiply = _whole
    may_be_sharded = bool(global_axes(x, w))  # Cutting up a sharded H would move data.
    can_be_cut = len(w) % _PART == 0 and not may_be_sharded
    if is_gpu and can_be_cut and 0 < tokens <= _FEW_TOKENS:
        multiply = _of_one_token if tokens == 1 else _in_parts
    return multiply(x, w).astype(dtype)


def with_bfloat16_gradients(logits: jax.Array, x: jax.Array, w: jax.Array) -> jax.Array:
    """The logits of a bfloat16 `x`. Their gradients need no more precision than the experts'."""
    if x.dtype != jnp.bfloat16:
        return logits
    return with_gradient_of(lax.stop_gradient(logits), dot_in(x.dtype, x, w).astype(logits.dtype))


def _by_bfloat16_parts(x: jax.Array, w: jax.Array) -> jax.Array:
    """A float32 is the sum of three bfloat16s, which the tensor cores multiply exactly."""
    rest, parts = lax.stop_gradient(w), []
    for _ in range(3):
        parts.append(lax.reduce_precision(rest, exponent_bits=8, mantissa_bits=7))
        rest -= parts[-1]
    products = logits_of(lax.stop_gradient(x), jnp.concat(parts, axis=1).astype(jnp.bfloat16))
    high, middle, low = jnp.split(products, 3, axis=-1)
    return with_gradient_of(high + (middle + low), _whole(x.astype(jnp.float32), w))


def _whole(x: jax.Array, w: jax.Array) -> jax.Array:
    return _einsum("...h,he->...e", x, w)


def _in_parts(x: jax.Array, w: jax.Array) -> jax.Array:
    """XLA would choose the parts itself, but pad both operands unless they divide H."""
    parts = max(n for n in range(1, _MOST_PARTS + 1) if len(w) % (n * _PART) == 0)
    x, w = x.reshape(*x.shape[:-1], parts, -1), w.reshape(parts, -1, w.shape[1])
    return _einsum("...ph,phe->p...e", x, w).sum(0)


def _inputs_in_term(w: jax.Array) -> int:
    return math.gcd(len(w), 2 * _PART)


def _terms(x: jax.Array, w: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    products = x.reshape(-1, 1).astype(jnp.float32) * w.astype(jnp.float32)
    if bias is not None:  # After the sum, XLA would add it in another launch.
        is_first = lax.broadcasted_iota(jnp.int32, w.shape, 0) == 0
        products += jnp.where(is_first, bias.astype(jnp.float32)[None], 0)
    return products.reshape(-1, _inputs_in_term(w), w.shape[1]).sum(1)


@custom_vmap
def _summed_twice(x: jax.Array, w: jax.Array) -> jax.Array:
    """XLA would leave a sum over all of H to a few blocks."""
    return lax.optimization_barrier(_terms(x, w)).sum(0).reshape(*x.shape[:-1], -1)


@_summed_twice.def_vmap
def _of_mapped_tokens(_: int, is_mapped: list[bool], *operands: Any) -> tuple[jax.Array, bool]:
    """A batch's partial sums would be far larger than the batch."""
    return jax.vmap(_whole, tuple(0 if each else None for each in is_mapped))(*operands), True


# `custom_vmap` has no gradient of its own.
_of_one_token = jax.custom_jvp(lambda x, w: _summed_twice(x, w))
_of_one_token.defjvps(lambda dx, _, x, w: _whole(dx, w), lambda dw, _, x, w: _whole(x, dw))


def _einsum(subscripts: str, x: jax.Array, w: jax.Array) -> jax.Array:
    precision = "highest" if x.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, x, w, precision=precision, preferred_element_type=jnp.float32)
