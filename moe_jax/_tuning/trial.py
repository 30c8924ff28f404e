"""The program that is timed, its random operands, and how its result is judged."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax._backends.base import Recipe, Routed
from moe_jax._backends.choice import BACKENDS
from moe_jax._backends.plans import Plan
from moe_jax._experts.activations import Activation
from moe_jax._quant.array import Matrix, format_of, rounds_activations

CALLS = 8  # Per timed program, each with its own routing, so that L2 cannot hold the weights.
# XLA would spend minutes tuning float32 matmuls that run once.
RUN_ONCE = {"xla_gpu_enable_triton_gemm": False}

# Bounds on the relative error. float32 leaves room for the TF32 that GPUs use by default.
_TOLERANCES = {"bfloat16": 5e-3, "float16": 1e-3, "float32": 2e-3}
_ROUNDED_ACTIVATIONS_SLACK = 2  # A last-bit difference can flip an activation's fp8 code.
_SHORT_SUMS_SLACK = 2  # Sums that stay in the fp8 tensor cores flip several times as many.
_GRADIENT_SLACK = 2  # Gradients go through the roundings of both passes.

type Layer = Callable[..., jax.Array]  # Takes x, ids, routing weights, and matrices.


@functools.partial(jax.jit, static_argnums=(1, 2))
def normal(seed: int, shape: tuple[int, ...], dtype: jnp.dtype, scale: float = 1.0) -> jax.Array:
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape, dtype) * scale


def uniform_ids(rng: np.random.Generator, tokens: int, experts: int, top_k: int) -> np.ndarray:
    """A token's ids differ, unless there are too few experts for that."""
    return np.argsort(rng.random((tokens, max(experts, top_k)), np.float32))[:, :top_k] % experts


def routing_weights(rng: np.random.Generator, tokens: int, top_k: int) -> np.ndarray:
    return rng.dirichlet(np.full(top_k, 4.0), tokens).astype(np.float32)


def layer_on(backend: str, activation: Activation, plan: Plan | None = None) -> Layer:
    recipe = Recipe(activation, plan=plan, training_plan=plan)
    return lambda *a: BACKENDS[backend].apply_experts(Routed(*a[:3]), a[3], recipe)


def with_gradients(layer: Layer, is_frozen: bool = False) -> Callable[..., Any]:
    """Adds those of x, the weights and the matrices. x stands in for the output's gradient."""

    def step(x: jax.Array, ids: jax.Array, weights: jax.Array | None, matrices: Any) -> Any:
        y, pull_back = jax.vjp(lambda x, w, m: layer(x, ids, w, m), x, weights, matrices)
        return y, *pull_back(x)[: 2 if is_frozen else 3]

    return step


def in_sequence(function: Callable[..., Any]) -> Callable[..., list[Any]]:
    """One program that runs `function(x, *call, *shared)` for each call, taking `xs` in turn."""

    def run(xs: list[Any], calls: Sequence[tuple[Any, ...]], *shared: Any) -> list[Any]:
        results = []
        for index, call in enumerate(calls):
            with jax.named_scope(f"call_{index}"):
                result = function(xs[0], *call, *shared)
            # The barrier keeps XLA from overlapping the calls.
            xs, result = jax.lax.optimization_barrier((xs[1:] + xs[:1], result))
            results.append(result)
        return results

    return run


def tolerance(dtype: jnp.dtype, matrix: Matrix, is_training: bool = False) -> float:
    slack = _ROUNDED_ACTIVATIONS_SLACK if rounds_activations(matrix) else 1
    if (weight_format := format_of(matrix)) and weight_format.activations:
        slack *= _SHORT_SUMS_SLACK
    return _TOLERANCES[dtype.name] * slack * (_GRADIENT_SLACK if is_training else 1)


def relative_error(actual: Any, expected: Any) -> float:
    """‖actual − expected‖ / ‖expected‖: the largest of any array in the two trees."""
    return float(np.max(jax.tree.leaves(jax.tree.map(_error_of_array, actual, expected))))


@jax.jit
def _error_of_array(actual: jax.Array, expected: jax.Array) -> jax.Array:
    wanted = expected.astype(jnp.float32).ravel()
    distance = jnp.linalg.norm(actual.astype(jnp.float32).ravel() - wanted)
    return distance / jnp.maximum(jnp.linalg.norm(wanted), jnp.finfo(jnp.float32).tiny)


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
