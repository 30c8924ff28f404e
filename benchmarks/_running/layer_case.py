"""Checks and times the implementations of one layer at one token count."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import moe_jax
from benchmarks._peers import in_jax, in_pytorch
from benchmarks._problems.layer import RULE, Entry, Route, Workload
from benchmarks._results.result import NotSupportedError, Result
from benchmarks._running.method import Method
from moe_jax._benchmarking import instruments

type Layer = Callable[..., jax.Array]  # Takes x, ids, routing weights, and matrices.

_BASELINE_SLACK = 2  # The baselines round once more than moe-jax does, before the activation.


@dataclasses.dataclass(frozen=True)
class Case:
    """Each public method fills in the row that it is given. Operands are made on first use."""

    entry: Entry
    tokens: int
    make_experts: Callable[[], moe_jax.Experts]
    method: Method

    def ours(self, row: Result, picked: Layer | None) -> Result:
        layer, experts = picked or self._automatic(row.backend), self.make_experts()
        if not self.entry.has_router:
            return self._only_part(self._layer(row, layer, experts, self._expected))

        def with_router(x: jax.Array, w: jax.Array, experts: moe_jax.Experts) -> jax.Array:
            return layer(x, *self._route(x, w), experts)

        timed = self._time(row, with_router, self._routers, experts)
        return self._only_part(self._judge(row, *timed, self._expected))

    def baseline(self, row: Result) -> Result:
        workload, name = self._workload, row.implementation
        if name == "humming":
            matrices = in_pytorch.humming_operands(workload, self.make_experts())
            return self._in_pytorch(row, matrices, self._expected)
        if workload.weight_format:
            raise NotSupportedError("it does not take quantised weights")
        instruments.require_memory(2 * self.make_experts().w_up.nbytes)
        fused, expected = in_jax.fuse(self.make_experts()), self._expected
        if workload.is_training:
            expected = *expected[:-1], in_jax.fuse(expected[-1])
        if name == "pytorch":
            return self._in_pytorch(row, fused._asdict(), expected)
        layer = in_jax.load(name, workload.activation)
        return self._layer(row, layer, fused, expected, _BASELINE_SLACK)

    def router(self, row: Result) -> Result:
        """The router's matmul and top-k, which the other rows leave out."""

        def router(x: jax.Array, w: jax.Array) -> tuple[jax.Array, ...]:
            logits = instruments.logits_of(x, w)
            return logits, *self._top_k(logits, self.method.options.backend)

        name = f"router at {self.tokens} tokens"
        (logits, ids, weights), timing = self.method.time(name, router, self._x, self._routers)
        expected_ids, expected_weights = self._top_k(logits, "reference")
        row = row.judged(instruments.relative_error(weights, expected_weights), 1e-5)
        return row._replace(
            disposition=row.disposition if np.array_equal(ids, expected_ids) else "incorrect",
            flops=2 * self._x.size * self._workload.experts,
            nbytes=self._x.nbytes + self._routers[0][0].nbytes,
            **timing._asdict(),
        )

    @property
    def _workload(self) -> Workload:
        return self.entry.placed

    @functools.cached_property
    def _x(self) -> jax.Array:
        whole = self.entry.workload  # This covers drawing the routes too.
        per_token = 2 * whole.top_k * whole.hidden + 16 * whole.experts
        instruments.require_memory(self.tokens * per_token)
        return self._workload.make_tokens(self.tokens)

    @functools.cached_property
    def _routers(self) -> list[tuple[jax.Array]]:
        shape, first = (self._workload.hidden, self._workload.experts), self._workload.seed
        seeds, scale = range(first, first + instruments.CALLS), shape[0] ** -0.5
        return [(instruments.normal(seed, shape, self._x.dtype, scale),) for seed in seeds]

    @functools.cached_property
    def _routes(self) -> list[Route]:
        x = self._x
        if self.entry.has_router:
            route = jax.jit(self._route)
            return [route(x, *router) for router in self._routers]
        routes = self._workload.make_routes(self.tokens)
        if self.entry.is_on_mesh:  # Every process must run one program, whatever memory it has.
            return routes
        self.make_experts()  # They take their memory first.
        return routes[: self._workload.in_library.calls_that_fit(len(routes))]

    @functools.cached_property
    def _expected(self) -> Any:
        """For the last routing, whose call runs on whatever the others left in memory."""
        layer = self._workload.in_library
        step = layer.step(layer.between_collectives("reference"))
        run = jax.jit(step, compiler_options=instruments.RUN_ONCE)
        return run(self._x.astype(jnp.float32), *self._routes[-1], self.make_experts())

    def _top_k(self, logits: jax.Array, backend: str) -> tuple[jax.Array, jax.Array]:
        return moe_jax.route(logits, self._workload.top_k, RULE, backend=backend)

    def _route(self, x: jax.Array, w: jax.Array) -> Route:
        ids, weights = self._top_k(instruments.logits_of(x, w), self.method.options.backend)
        return ids, weights if self._workload.has_final_scale else None

    def _automatic(self, backend: str) -> Layer:
        workload = self._workload
        if workload.ranks > 1:
            return workload.in_library.between_collectives(backend)
        settings: Any = {"activation": workload.activation, "parallel": workload.parallel}
        return functools.partial(moe_jax.apply_experts, backend=backend, **settings)

    def _time(self, row: Result, step: Any, calls: Any, matrices: Any) -> tuple[Any, Any]:
        reads = self._workload.in_library.reads(self._x, self._routes)
        name = f"{row.implementation} at {self.tokens} tokens"
        return self.method.time(name, step, self._x, calls, matrices, reads=reads)

    def _in_pytorch(self, row: Result, matrices: Any, expected: Any) -> Result:
        operands = self._workload, self._x, self._routes, matrices
        timed = in_pytorch.run(row.implementation, self.method.options, *operands)
        return self._judge(row, *timed, expected, _BASELINE_SLACK)

    def _layer(
        self, row: Result, layer: Layer, matrices: Any, expected: Any, slack: int = 1
    ) -> Result:
        step = self._workload.in_library.step(layer)
        timed = self._time(row, step, self._routes, matrices)
        if self._workload.is_training:
            row = row._replace(peak_bytes=_peak_bytes(step, self._x, *self._routes[0], matrices))
        return self._judge(row, *timed, expected, slack)

    def _judge(
        self, row: Result, actual: Any, timing: instruments.Timing, expected: Any, slack: int = 1
    ) -> Result:
        workload, error = self._workload, instruments.relative_error(actual, expected)
        return row.judged(error, slack * workload.in_library.tolerance)._replace(
            flops=workload.flops(self.tokens, self._routes),
            nbytes=workload.active_bytes(self._routes),
            **timing._asdict(),
        )

    def _only_part(self, result: Result) -> Result:
        """A projection is timed in place, so that it runs fused and its result is checked."""
        if (part := self.entry.part) == "layer":
            return result
        if (time := result.by_kernel.get(f"moe_{part}")) is None:
            raise RuntimeError(f"the profiler saw no moe_{part} among {list(result.by_kernel)}")
        down_share = 1 / self._workload.matrices
        share = down_share if part == "down" else 1 - down_share
        flops, nbytes = result.flops * share, result.nbytes * share
        return result._replace(microseconds=time, flops=flops, nbytes=nbytes)


def _peak_bytes(function: Callable[..., Any], *arguments: Any) -> int | None:
    if (memory := jax.jit(function).lower(*arguments).compile().memory_analysis()) is None:
        return None
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
