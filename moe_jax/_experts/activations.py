"""Activations. The kernels trace these same functions, so they stick to simple operations."""

import dataclasses
import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from moe_jax._base import checks
from moe_jax._base.elementwise import check_elementwise, simplified


@dataclasses.dataclass(frozen=True)
class Activation:
    """`function(gate, up)` if gated, else `function(up)`: element by element, in float32."""

    function: Callable[..., jax.Array]
    is_gated: bool
    # Moves arguments that are saved in 16 bits, where rounding would change their slope.
    to_save: Callable[..., tuple[jax.Array, ...]] | None = None
    # For a kernel that differentiates it, if that needs another form than `function`.
    with_slopes: Callable[..., jax.Array] | None = None
    is_simple: bool = True  # If not, kernels need `for_kernels` of it.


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

    The defaults are gpt-oss's. With `clamp_after`, the limit applies to g · sigmoid(alpha · g)
    rather than to the gate.

    >>> ClampedSwiGLU(alpha=0.0, beta=1.0, limit=2.0)(jnp.array(5.0), jnp.array(9.0)).item()
    3.0
    """

    alpha: float = 1.702
    beta: float = 1.0
    limit: float = 7.0
    clamp_after: bool = False

    def __post_init__(self) -> None:
        checks.number("alpha", self.alpha)
        checks.number("beta", self.beta)
        checks.number("limit", self.limit, allow_infinite=True)
        if self.limit <= 0:
            raise ValueError(f"limit must be positive, but got {self.limit}.")
        checks.flag("clamp_after", self.clamp_after)
        if self.clamp_after and self.alpha < 0:
            raise ValueError(f"With clamp_after, alpha must not be negative, but got {self.alpha}.")

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        gate, limit = jnp.minimum(gate, _gate_limit(self)), float(self.limit)
        up = jnp.maximum(jnp.minimum(up, limit), -limit)
        return _times_sigmoid(gate, float(self.alpha) * gate) * (up + float(self.beta))


def _gate_limit(activation: ClampedSwiGLU) -> float:
    """Where the gate stops counting. Past zero, g · sigmoid(alpha · g) rises with g."""
    gate = limit = float(activation.limit)
    if activation.clamp_after and math.isfinite(limit):
        for _ in range(64):  # Each round leaves under half of the error.
            gate = limit * (1 + math.exp(-activation.alpha * gate))
    return gate


@dataclasses.dataclass(frozen=True)
class SoftcappedSwiGLU:
    """cap(gate) · sigmoid(gate) · cap(up), where cap(x) = c · tanh(x / c) for each one's own c.

    The defaults are Kimi K3's, which calls it SiTU.

    >>> SoftcappedSwiGLU(gate_cap=2.0, up_cap=3.0)(jnp.array(99.0), jnp.array(99.0)).item()
    6.0
    """

    gate_cap: float = 4.0
    up_cap: float = 25.0

    def __post_init__(self) -> None:
        checks.positive("gate_cap", self.gate_cap)
        checks.positive("up_cap", self.up_cap)

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        gate_cap, up_cap = float(self.gate_cap), float(self.up_cap)
        gated = _times_sigmoid((gate_cap * up_cap) * jnp.tanh(gate * (1 / gate_cap)), gate)
        return gated * jnp.tanh(up * (1 / up_cap))


@dataclasses.dataclass(frozen=True)
class _OffTheClamps:
    """Keeps `ClampedSwiGLU`'s arguments more than a rounding away from the limit, on their side."""

    gate_limit: float
    up_limit: float

    def __call__(self, gate: jax.Array, up: jax.Array) -> tuple[jax.Array, jax.Array]:
        def off_the_top(x: jax.Array, limit: float = self.up_limit) -> jax.Array:
            inside, outside = limit * (1 - 2**-8), limit * (1 + 2**-6)
            return jnp.where(x > limit, outside, jnp.minimum(x, inside))

        gate = off_the_top(gate, self.gate_limit)
        return gate, jnp.where(up < 0.0, -off_the_top(-up), off_the_top(up))


type ActivationLike = str | Callable[..., jax.Array]


def resolve_activation(activation: ActivationLike) -> Activation:
    if isinstance(activation, ClampedSwiGLU):
        to_save = _OffTheClamps(_gate_limit(activation), float(activation.limit))
        return Activation(activation, is_gated=True, to_save=to_save)
    if isinstance(activation, SoftcappedSwiGLU):
        return Activation(activation, is_gated=True)
    if callable(activation) and not isinstance(activation, type):
        arguments = _count_arguments(activation)
        check_elementwise("the activation", activation, arguments)
        return Activation(activation, is_gated=arguments == 2, is_simple=False)
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(
            f"activation must be one of {', '.join(ACTIVATIONS)}, or a ClampedSwiGLU(...), a "
            f"SoftcappedSwiGLU(...) or a function, but got {activation!r}."
        )
    return ACTIVATIONS[activation]


def _count_arguments(function: Callable[..., jax.Array]) -> int:
    count = sum(
        each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD
        for each in inspect.signature(function).parameters.values()
    )
    if count not in (1, 2):
        raise TypeError(
            f"An activation takes (up) or (gate, up), but {function!r} needs {count} arguments."
        )
    return count


@functools.lru_cache
def for_kernels(activation: Activation) -> Activation:
    """A user's function in simple operations. Its slopes keep any rule that it has for them."""
    if activation.is_simple:
        return activation
    count = 1 + activation.is_gated
    gradient = jax.grad(activation.function, tuple(range(count)))
    value = simplified("the activation", activation.function, count)

    def function(*arguments: jax.Array) -> jax.Array:
        return value(*arguments)[0]

    def change(arguments: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        slopes = simplified("the activation's gradient", gradient, count)(*arguments)
        terms = map(operator.mul, slopes, tangents)
        return function(*arguments), functools.reduce(operator.add, terms)

    with_slopes = jax.custom_jvp(function)
    with_slopes.defjvp(change)
    return Activation(function, activation.is_gated, with_slopes=with_slopes)
