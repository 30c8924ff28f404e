"""Checks and times each implementation of a workload."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import moe_jax
from benchmarks import baselines, timer
from benchmarks.limits import free_bytes
from benchmarks.result import Result
from benchmarks.workload import CALLS, Route, Workload, normal
from moe_jax._activations import resolve_activation
from moe_jax._functions import Pipeline
from moe_jax._parallel.dispatch.exchange import Routed
from moe_jax._quant.array import rounds_activations

# Bounds on the relative error. float32 leaves room for the TF32 that GPUs use by default.
_TOLERANCES = {"bfloat16": 5e-3, "float16": 1e-3, "float32": 2e-3}
_ROUNDED_ACTIVATIONS_SLACK = 2  # A last-bit difference can flip an activation's fp8 code.
_BASELINE_SLACK = 2  # The baselines round once more than moe-jax does, before the activation.
_GRADIENT_SLACK = 2  # Gradients go through the roundings of both passes.

type Layer = Callable[..., jax.Array]  # Takes x, ids, routing weights, and matrices.


@dataclasses.dataclass(frozen=True)
class Case:
    """A workload at one token count."""

    workload: Workload
    experts: moe_jax.Experts
    tokens: int

    @functools.cached_property
    def x(self) -> jax.Array:
        return self.workload.make_tokens(self.tokens)

    @functools.cached_property
    def routes(self) -> list[Route]:
        return self.workload.make_routes(self.tokens)

    @functools.cached_property
    def expected(self) -> Any:
        """For the last routing, whose call runs on whatever the others left in memory."""
        # XLA would spend minutes tuning float32 matmuls that run once.
        options = {"xla_gpu_enable_triton_gemm": False}
        reference = jax.jit(self._step(self._pipeline("reference")), compiler_options=options)
        return reference(self.x.astype(jnp.float32), *self.routes[-1], self.experts)

    def _ours(self, backend: str) -> Layer:
        activation, parallel = self.workload.activation, self.workload.parallel
        if self.workload.ranks == 1:
            return functools.partial(
                moe_jax.apply_experts, activation=activation, backend=backend, parallel=parallel
            )
        return self._pipeline(backend)

    def _pipeline(self, backend: str) -> Layer:
        """What a rank runs between the collectives."""
        pipeline = Pipeline(resolve_activation(self.workload.activation), False, backend)
        return lambda *arrays: pipeline(Routed(*arrays[:3]), arrays[3], 1 / self.workload.ranks)

    def _step(self, layer: Layer) -> Callable[..., Any]:
        """What is timed. In training, x also stands in for the output's gradient."""
        is_frozen = self.workload.weight_format is not None

        def train(x: jax.Array, ids: jax.Array, weights: jax.Array, matrices: Any) -> Any:
            y, pull_back = jax.vjp(lambda x, w, m: layer(x, ids, w, m), x, weights, matrices)
            return y, *pull_back(x)[: 2 if is_frozen else 3]

        return train if self.workload.is_training else layer

    def results(self, backend: str, baseline_names: Sequence[str]) -> Iterator[Result]:
        yield self._attempt("moe_jax", lambda name: self._moe_jax(name, backend))
        if not self.workload.is_whole:
            return
        yield self._attempt("router alone", lambda name: self._router(name, backend))
        for name in baseline_names:
            result = self._attempt(name, self._baseline)
            # A baseline that cannot run says nothing against moe-jax.
            yield dataclasses.replace(result, status="skipped") if result.reason else result

    def _attempt(self, name: str, measure: Callable[[str], Result]) -> Result:
        try:
            return measure(name)
        except Exception as error:  # One row's failure must not cost the others.
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            return Result(self.tokens, name, "failed", reason)

    def _moe_jax(self, name: str, backend: str) -> Result:
        slack = _ROUNDED_ACTIVATIONS_SLACK if rounds_activations(self.experts.w_up) else 1
        return self._layer(name, self._ours(backend), self.experts, self.expected, slack)

    def _baseline(self, name: str) -> Result:
        ragged_dot = baselines.load_ragged_dot(name)
        layer = functools.partial(baselines.ragged_layer, ragged_dot, self.workload.activation)
        require_memory(2 * self.experts.w_up.nbytes)
        matrices, expected = baselines.fuse(self.experts), self.expected
        if self.workload.is_training:
            expected = *expected[:-1], baselines.fuse(expected[-1])
        return self._layer(name, layer, matrices, expected, _BASELINE_SLACK)

    def _layer(self, name: str, layer: Layer, matrices: Any, expected: Any, slack: int) -> Result:
        step, peak_bytes = self._step(layer), None
        actual, microseconds = _time_in_sequence(step, self.x, self.routes, matrices)
        if self.workload.is_training:
            slack *= _GRADIENT_SLACK
            peak_bytes = _peak_bytes(step, self.x, *self.routes[0], matrices)
        error = _relative_error(actual, expected)
        status = "passed" if error < slack * _TOLERANCES[self.workload.dtype.name] else "incorrect"
        work = self.workload.flops(self.tokens), self.workload.active_bytes(self.routes)
        return Result(self.tokens, name, status, "", microseconds, error, *work, peak_bytes)

    def _router(self, name: str, backend: str) -> Result:
        """The router's matmul and top-k, which the other rows leave out."""
        shape, top_k = (self.workload.hidden, self.workload.experts), self.workload.top_k

        def router(x: jax.Array, w: jax.Array) -> tuple[jax.Array, ...]:
            logits = jnp.dot(x, w, preferred_element_type=jnp.float32)
            return logits, *moe_jax.route(logits, top_k, backend=backend)

        matrices = [(normal(i, shape, self.x.dtype, shape[0] ** -0.5),) for i in range(CALLS)]
        (logits, ids, weights), microseconds = _time_in_sequence(router, self.x, matrices)
        expected_ids, expected_weights = moe_jax.route(logits, top_k, backend="reference")
        error = _relative_error(weights, expected_weights)
        status = "passed" if error < 1e-5 and np.array_equal(ids, expected_ids) else "incorrect"
        work = 2 * self.x.size * shape[1], self.x.nbytes + matrices[0][0].nbytes
        return Result(self.tokens, name, status, "", microseconds, error, *work)


def require_memory(nbytes: int) -> None:
    if nbytes > (free := free_bytes()):
        raise MemoryError(f"needs {nbytes / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} are free")


def _time_in_sequence(
    function: Callable[..., Any], x: jax.Array, calls: Sequence[tuple[Any, ...]], *shared: Any
) -> tuple[Any, float]:
    """Times `function(x, *call, *shared)` for each call, one after another in one program.

    Returns the last call's result, and the microseconds per call.
    """

    def run(x: jax.Array, calls: Sequence[tuple[Any, ...]], *shared: Any) -> list[Any]:
        results = []
        for call in calls:
            # The barrier keeps XLA from overlapping the calls.
            x, result = jax.lax.optimization_barrier((x, function(x, *call, *shared)))
            results.append(result)
        return results

    compiled = jax.jit(run).lower(x, calls, *shared).compile()
    if memory := compiled.memory_analysis():
        require_memory(memory.temp_size_in_bytes + memory.output_size_in_bytes)
    program = functools.partial(compiled, x, calls, *shared)
    microseconds = timer.microseconds(program) / len(calls)
    return program()[-1], microseconds


def _peak_bytes(function: Callable[..., Any], *arguments: Any) -> int | None:
    if (memory := jax.jit(function).lower(*arguments).compile().memory_analysis()) is None:
        return None
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


def _relative_error(actual: Any, expected: Any) -> float:
    """The largest of any array in the two trees."""
    return float(np.max(jax.tree.leaves(jax.tree.map(_error_of_array, actual, expected))))


@jax.jit
def _error_of_array(actual: jax.Array, expected: jax.Array) -> jax.Array:
    wanted = expected.astype(jnp.float32).ravel()
    distance = jnp.linalg.norm(actual.astype(jnp.float32).ravel() - wanted)
    return distance / jnp.maximum(jnp.linalg.norm(wanted), jnp.finfo(jnp.float32).tiny)
