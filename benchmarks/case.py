"""Checks and times the implementations of one layer at one token count."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import moe_jax
from benchmarks import baselines, pytorch
from benchmarks.entry import Entry
from benchmarks.humming_operands import humming_operands
from benchmarks.limits import require_memory
from benchmarks.method import Method
from benchmarks.result import NotSupportedError, Result, verdict
from benchmarks.workload import Route, Workload
from moe_jax._activations import resolve_activation
from moe_jax._apply import Pipeline
from moe_jax._backends import TILED_BACKENDS
from moe_jax._backends.staging import Target
from moe_jax._logits import logits_of
from moe_jax._measure import trial
from moe_jax._measure.rotation import Reads, bytes_in, calls_that_fit
from moe_jax._measure.timer import Timing
from moe_jax._parallel.dispatch.exchange import Routed
from moe_jax._tuning.plan import Plan

_BASELINE_SLACK = 2  # The baselines round once more than moe-jax does, before the activation.


@dataclasses.dataclass(frozen=True)
class Case:
    """Each public method fills in the row that it is given. Operands are made on first use."""

    entry: Entry
    tokens: int
    make_experts: Callable[[], moe_jax.Experts]
    method: Method
    backend: str  # As the user asked for it, which the router resolves for itself.

    def ours(self, row: Result, plan: Plan | None) -> Result:
        layer, experts = self._moe_jax(row.backend, plan), self.make_experts()
        if not self.entry.has_router:
            return self._only_part(self._layer(row, layer, experts, self._expected))

        def with_router(x: jax.Array, w: jax.Array, experts: moe_jax.Experts) -> jax.Array:
            return layer(x, *self._route(x, w), experts)

        timed = self._time(row, with_router, self._routers, experts)
        return self._only_part(self._judge(row, *timed, self._expected))

    def baseline(self, row: Result, torch_python: str | None) -> Result:
        workload, name = self._workload, row.implementation
        if name == "humming":
            matrices = humming_operands(workload, self.make_experts())
            return self._in_pytorch(row, torch_python, matrices, self._expected)
        if workload.weight_format:
            raise NotSupportedError("it does not take quantised weights")
        require_memory(2 * self.make_experts().w_up.nbytes)
        fused, expected = baselines.fuse(self.make_experts()), self._expected
        if workload.is_training:
            expected = *expected[:-1], baselines.fuse(expected[-1])
        if name == "pytorch":
            return self._in_pytorch(row, torch_python, fused._asdict(), expected)
        layer = baselines.load(name, workload.activation)
        return self._layer(row, layer, fused, expected, _BASELINE_SLACK)

    def router(self, row: Result) -> Result:
        """The router's matmul and top-k, which the other rows leave out."""
        top_k = self._workload.top_k

        def router(x: jax.Array, w: jax.Array) -> tuple[jax.Array, ...]:
            logits = logits_of(x, w)
            return logits, *moe_jax.route(logits, top_k, backend=self.backend)

        name = f"router at {self.tokens} tokens"
        (logits, ids, weights), timing = self.method.time(name, router, self._x, self._routers)
        expected_ids, expected_weights = moe_jax.route(logits, top_k, backend="reference")
        error = trial.relative_error(weights, expected_weights)
        return dataclasses.replace(
            row,
            disposition=verdict(error, 1e-5) if np.array_equal(ids, expected_ids) else "incorrect",
            error=error,
            flops=2 * self._x.size * self._workload.experts,
            nbytes=self._x.nbytes + self._routers[0][0].nbytes,
            **timing._asdict(),
        )

    @functools.cached_property
    def _workload(self) -> Workload:
        return self.entry.placed()

    @functools.cached_property
    def _x(self) -> jax.Array:
        workload = self.entry.workload  # This covers drawing the routes too.
        require_memory(self.tokens * (2 * workload.top_k * workload.hidden + 16 * workload.experts))
        return self._workload.make_tokens(self.tokens)

    @functools.cached_property
    def _routers(self) -> list[tuple[jax.Array]]:
        shape, first = (self._workload.hidden, self._workload.experts), self._workload.seed
        seeds = range(first, first + trial.CALLS)
        return [(trial.normal(seed, shape, self._x.dtype, shape[0] ** -0.5),) for seed in seeds]

    @functools.cached_property
    def _routes(self) -> list[Route]:
        x, workload = self._x, self._workload
        if self.entry.has_router:
            route = jax.jit(self._route)
            return [route(x, *router) for router in self._routers]
        routes = workload.make_routes(self.tokens)
        # On a mesh, every process must run the same program, whatever memory it has free.
        if workload.is_training and not (workload.weight_format or self.entry.is_on_mesh):
            return routes[: calls_that_fit(len(routes), bytes_in(self.make_experts()))]
        return routes

    @functools.cached_property
    def _expected(self) -> Any:
        """For the last routing, whose call runs on whatever the others left in memory."""
        step = jax.jit(self._step(self._pipeline("reference")), compiler_options=trial.RUN_ONCE)
        return step(self._x.astype(jnp.float32), *self._routes[-1], self.make_experts())

    def _route(self, x: jax.Array, w: jax.Array) -> Route:
        ids, weights = moe_jax.route(logits_of(x, w), self._workload.top_k, backend=self.backend)
        return ids, weights if self._workload.has_final_scale else None

    def _moe_jax(self, backend: str, plan: Plan | None) -> trial.Layer:
        activation, parallel = self._workload.activation, self._workload.parallel
        if plan is not None:
            run = TILED_BACKENDS[backend].run
            return lambda *a: run(*a, resolve_activation(activation), False, plan, plan)
        if self._workload.ranks > 1:
            return self._pipeline(backend)
        return functools.partial(
            moe_jax.apply_experts, activation=activation, backend=backend, parallel=parallel
        )

    def _pipeline(self, backend: str) -> trial.Layer:
        """What a rank runs between the collectives."""
        activation = resolve_activation(self._workload.activation)
        pipeline = Pipeline(activation, False, Target.of(backend))
        return lambda *arrays: pipeline(Routed(*arrays[:3]), arrays[3], 1 / self._workload.ranks)

    def _step(self, layer: trial.Layer) -> Callable[..., Any]:
        is_frozen = self._workload.weight_format is not None
        return trial.with_gradients(layer, is_frozen) if self._workload.is_training else layer

    def _time(self, row: Result, step: Any, calls: Any, matrices: Any) -> tuple[Any, Timing]:
        reads = Reads.of_layer(self._x, self._routes, self.make_experts())
        name = f"{row.implementation} at {self.tokens} tokens"
        return self.method.time(name, step, self._x, calls, matrices, reads=reads)

    def _in_pytorch(self, row: Result, python: str | None, matrices: Any, expected: Any) -> Result:
        operands = self._workload, self._x, self._routes, matrices
        timed = pytorch.run(row.implementation, python, *operands, self.method.cuda_graphs)
        return self._judge(row, *timed, expected, _BASELINE_SLACK)

    def _layer(
        self, row: Result, layer: trial.Layer, matrices: Any, expected: Any, slack: int = 1
    ) -> Result:
        step = self._step(layer)
        timed = self._time(row, step, self._routes, matrices)
        if self._workload.is_training:
            peak_bytes = _peak_bytes(step, self._x, *self._routes[0], matrices)
            row = dataclasses.replace(row, peak_bytes=peak_bytes)
        return self._judge(row, *timed, expected, slack)

    def _judge(
        self, row: Result, actual: Any, timing: Timing, expected: Any, slack: int = 1
    ) -> Result:
        workload, error = self._workload, trial.relative_error(actual, expected)
        tolerance = trial.tolerance(workload.dtype, self.make_experts().w_up, workload.is_training)
        return dataclasses.replace(
            row,
            disposition=verdict(error, slack * tolerance),
            error=error,
            flops=workload.flops(self.tokens, self._routes),
            nbytes=workload.active_bytes(self._routes),
            **timing._asdict(),
        )

    def _only_part(self, result: Result) -> Result:
        """A projection is timed in place, so that it runs fused and its result is checked."""
        if (part := self.entry.part) == "layer":
            return result
        if f"moe_{part}" not in result.by_kernel:
            raise RuntimeError(f"the profiler saw no moe_{part} among {list(result.by_kernel)}")
        down_share = 1 / (3 if self._workload.is_gated else 2)
        share = down_share if part == "down" else 1 - down_share
        work: Any = {"flops": result.flops * share, "nbytes": result.nbytes * share}
        return dataclasses.replace(result, microseconds=result.by_kernel[f"moe_{part}"], **work)


def _peak_bytes(function: Callable[..., Any], *arguments: Any) -> int | None:
    if (memory := jax.jit(function).lower(*arguments).compile().memory_analysis()) is None:
        return None
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
