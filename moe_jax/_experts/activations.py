"""Activations. The kernels trace these same functions, so they stick to simple operations."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from moe_jax._base import checks


@dataclasses.dataclass(frozen=True)
class Activation:
    """`function(gate, up)` if gated, else `function(up)`: element by element, in float32."""

    function: Callable[..., jax.Array]
    is_gated: bool
    # Moves arguments that are saved in 16 bits, where rounding would change their slope.
    to_save: Callable[..., tuple[jax.Array, ...]] | None = None


def _times_sigmoid(x: jax.Array, logit: jax.Array) -> jax.Array:
    # tanh is one instruction on a GPU; an exponential and a division are several. The price
    # is an absolute error near rounding, rather than a relative one, far out on the negative side.
    half = 0.5 * x
    return half + half * jnp.tanh(0.5 * logit)


def _silu(x: jax.Array) -> jax.Array:
    return _times_sigmoid(x, x)


def _gelu(x: jax.Array) -> jax.Array:
    """The tanh form, which `jax.nn.gelu` computes by default."""
    return _times_sigmoid(x, math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


def _relu(x: jax.Array) -> jax.Array:
    return jnp.where(x <= 0.0, 0.0, x)


ACTIVATIONS = {
    "swiglu": Activation(lambda gate, up: _silu(gate) * up, is_gated=True),
    "geglu": Activation(lambda gate, up: _gelu(gate) * up, is_gated=True),
    "relu": Activation(_relu, is_gated=False),
    "relu2": Activation(lambda up: jnp.square(_relu(up)), is_gated=False),
    "gelu": Activation(_gelu, is_gated=False),
    "silu": Activation(_silu, is_gated=False),
    "identity": Activation(lambda up: up, is_gated=False),
}


@dataclasses.dataclass(frozen=True)
class ClampedSwiGLU:
    """g · sigmoid(alpha · g) · (u + beta), with g = min(gate, limit) and u = clip(up, ±limit).

    The defaults are gpt-oss's.

    >>> ClampedSwiGLU(alpha=0.0, beta=1.0, limit=2.0)(jnp.array(5.0), jnp.array(9.0)).item()
    3.0
    """

    alpha: float = 1.702
    beta: float = 1.0
    limit: float = 7.0

    def __post_init__(self) -> None:
        checks.number("alpha", self.alpha)
        checks.number("beta", self.beta)
        checks.number("limit", self.limit, allow_infinite=True)
        if self.limit <= 0:
            raise ValueError(f"limit must be positive, but got {self.limit}.")

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        limit = float(self.limit)
        gate, up = jnp.minimum(gate, limit), jnp.maximum(jnp.minimum(up, limit), -limit)
        return _times_sigmoid(gate, float(self.alpha) * gate) * (up + float(self.beta))


@dataclasses.dataclass(frozen=True)
class _OffTheClamps:
    """Keeps `ClampedSwiGLU`'s arguments more than a rounding away from the limit, on their side."""

    limit: float

    def __call__(self, gate: jax.Array, up: jax.Array) -> tuple[jax.Array, jax.Array]:
        inside, outside = self.limit * (1 - 2**-8), self.limit * (1 + 2**-6)

        def off_the_top(x: jax.Array) -> jax.Array:
            return jnp.where(x > self.limit, outside, jnp.minimum(x, inside))

        return off_the_top(gate), jnp.where(up < 0.0, -off_the_top(-up), off_the_top(up))


type ActivationLike = str | ClampedSwiGLU


def resolve_activation(activation: ActivationLike) -> Activation:
    if isinstance(activation, ClampedSwiGLU):
        return Activation(activation, is_gated=True, to_save=_OffTheClamps(float(activation.limit)))
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(
            f"activation must be one of {', '.join(ACTIVATIONS)}, or a ClampedSwiGLU(...), "
            f"but got {activation!r}."
        )
    return ACTIVATIONS[activation]
