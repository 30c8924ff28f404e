"""Checks and times the implementations of one layer at one token count."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import moe_jax
from benchmarks._peers import humming, in_jax, in_pytorch
from benchmarks._problems.layer import RULE, Entry, Route, Workload
from benchmarks._results.result import NotSupportedError, Result
from benchmarks._running.method import Method
from benchmarks._running.programs import Calls, Program
from moe_jax._benchmarking import instruments

type Layer = Callable[..., jax.Array]  # Takes x, ids, routing weights, and matrices.

_BASELINE_SLACK = 2  # The baselines round once more than moe-jax does, before the activation.


class Shared:
    """What a layer's token counts and routings have in common. Each is made on first use."""

    def __init__(self, entry: Entry) -> None:
        self._entry, self._draw = entry, Program(functools.partial(_make_experts, entry))
        self.programs: dict[tuple[Any, ...], Any] = {}  # A routing is only their argument.

    def prepare(self) -> moe_jax.Experts:
        return self._draw.prepare(self._entry.workload.seed)

    @functools.cached_property
    def experts(self) -> moe_jax.Experts:
        share = self._entry.share
        # Quantised weights pass through 16 bits too, but only one matrix of each expert at a time.
        matrices = share.experts * (1 if share.weight_format else share.matrices)
        size = matrices * share.hidden * share.intermediate
        instruments.require_memory(size * share.dtype.itemsize)
        return self._draw(share.seed)


def _make_experts(entry: Entry, seed: Any) -> moe_jax.Experts:
    return dataclasses.replace(entry.placed, seed=seed).make_experts()


@dataclasses.dataclass(frozen=True)
class Case:
    """Each method that takes a row fills it in. Operands are made on first use."""

    entry: Entry
    tokens: int
    method: Method
    shared: Shared
    _prepared: dict[str, Calls] = dataclasses.field(default_factory=dict)  # By tactic.
    _our_kernels: dict[str, float] = dataclasses.field(default_factory=dict)

    def prepare(self, variants: Sequence[instruments.Variant], with_router: bool) -> None:
        experts, x = self.shared.prepare(), self._x
        expected = self._reference.prepare(x, *self._routes[-1], experts)
        for variant in variants:
            calls = self._our_calls(variant.backend, variant.run, experts)
            self._prepared[variant.tactic] = calls
            self._error.prepare(calls.prepare(x, self._our_routes, experts), expected)
        if with_router:
            self._router_calls.prepare(x, self._routers)

    def ours(self, row: Result, picked: Layer | None) -> Result:
        experts = self.shared.experts
        calls = self._prepared.pop(row.tactic, None)
        calls = calls or self._our_calls(row.backend, picked, experts)
        row, actual = self._time(row, calls, self._our_routes, experts)
        self._our_kernels.update(row.by_kernel)
        error = float(self._error(actual, self._expected))
        return self._only_part(self._judge(row, error))

    def baseline(self, row: Result) -> Result:
        workload, name = self._workload, row.implementation
        if workload.compute_format:
            raise NotSupportedError("it has no compute format")
        if name == "humming":
            return self._humming(row)
        if workload.weight_format:
            raise NotSupportedError("it does not take quantised weights")
        instruments.require_memory(2 * self.shared.experts.w_up.nbytes)
        fused, expected = in_jax.fuse(self.shared.experts), self._expected
        if workload.is_training:
            expected = *expected[:-1], in_jax.fuse(expected[-1])
        if name == "pytorch":
            return self._in_pytorch(row, fused._asdict(), expected)
        step = workload.in_library.step(in_jax.load(name, workload.activation))
        row, actual = self._time(row, self.method.calls(step, self._reads), self._routes, fused)
        return self._judge(row, instruments.relative_error(actual, expected), _BASELINE_SLACK)

    def router(self, row: Result) -> Result:
        """The router's matmul and top-k, which the other rows leave out."""
        name, operands = f"router at {self.tokens} tokens", (self._x, self._routers)
        (logits, ids, weights), timing = self.method.time(name, self._router_calls, *operands)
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
        return routes[: self.entry.calls_that_fit(len(routes))]

    @property
    def _our_routes(self) -> Sequence[Any]:
        return self._routers if self.entry.has_router else self._routes

    @functools.cached_property
    def _reads(self) -> tuple[float, float]:
        return self._workload.in_library.reads(self._x, self._routes)

    @functools.cached_property
    def _reference(self) -> Program:
        layer = self._workload.in_library
        step = layer.step(layer.between_collectives("reference"))
        fresh = Program(lambda x, *rest: step(x.astype(jnp.float32), *rest), instruments.RUN_ONCE)
        return self._once(fresh, "reference")

    @functools.cached_property
    def _expected(self) -> Any:
        """For the last routing, whose call runs on whatever the others left in memory."""
        return self._reference(self._x, *self._routes[-1], self.shared.experts)

    @functools.cached_property
    def _error(self) -> Program:
        return self._once(Program(instruments.largest_error), "error")

    @functools.cached_property
    def _router_calls(self) -> Calls:
        top_k, backend = self._workload.top_k, self.method.options.backend

        def router(x: jax.Array, w: jax.Array) -> tuple[jax.Array, ...]:
            logits = instruments.logits_of(x, w)
            return logits, *moe_jax.route(logits, top_k, RULE, backend=backend)

        return self.method.calls(router)

    def _once[T](self, fresh: T, *key: Any) -> T:
        """`fresh`, unless another routing at these tokens has the same program already."""
        return self.shared.programs.setdefault((self.tokens, *key), fresh)

    def _our_calls(self, backend: str, picked: Layer | None, experts: moe_jax.Experts) -> Calls:
        workload, layer = self._workload, picked or self._automatic(backend)

        def with_router(x: jax.Array, w: jax.Array, experts: moe_jax.Experts) -> jax.Array:
            return layer(x, *self._route(x, w), experts)

        def unlike_its_cotangent(x: jax.Array, *others: Any) -> jax.Array:
            """x stands in for the output's gradient too. XLA must not round the two as one."""
            return layer(jax.lax.optimization_barrier(x), *others)

        function = with_router if self.entry.has_router else layer
        if workload.is_training:
            function = workload.in_library.step(unlike_its_cotangent)
        are_separate = workload.is_training or bool(workload.compute_format)
        calls = self.method.calls(function, self._reads, are_separate=are_separate)
        if picked or self.entry.has_router or workload.is_training:
            return calls
        return self._once(calls, "ours", calls.copies_of(self._x, self._routes, experts))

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
        settings |= workload.numerics
        return functools.partial(moe_jax.apply_experts, backend=backend, **settings)

    def _time(self, row: Result, calls: Calls, *operands: Any) -> tuple[Result, Any]:
        """The row with its times, and the last call's result."""
        name = f"{row.implementation} at {self.tokens} tokens"
        actual, timing = self.method.time(name, calls, self._x, *operands)
        peak_bytes = calls.peak_bytes(self._x, *operands) if self._workload.is_training else None
        return row._replace(peak_bytes=peak_bytes, **timing._asdict()), actual

    def _humming(self, row: Result) -> Result:
        experts = humming.exact_experts(self._workload, self.shared.experts)
        expected = self._reference(self._x, *self._routes[-1], experts)
        row = self._in_pytorch(row, humming.operands(self._workload, experts), expected)
        return row._replace(details=humming.without_its_glue(row.by_kernel, self._our_kernels))

    def _in_pytorch(self, row: Result, matrices: Any, expected: Any) -> Result:
        operands = self._workload, self._x, self._routes, matrices
        actual, timing = in_pytorch.run(row.implementation, self.method.options, *operands)
        error = instruments.relative_error(actual, expected)
        return self._judge(row._replace(**timing._asdict()), error, _BASELINE_SLACK)

    def _judge(self, row: Result, error: float, slack: int = 1) -> Result:
        workload = self._workload
        return row.judged(error, slack * workload.in_library.tolerance)._replace(
            flops=workload.flops(self.tokens, self._routes),
            nbytes=workload.active_bytes(self._routes),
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
