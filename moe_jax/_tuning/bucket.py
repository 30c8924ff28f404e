"""Checks and times plans at one token count."""

import dataclasses
import functools
import logging
import math
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax._activations import Activation
from moe_jax._backends import hopper, reference
from moe_jax._experts import Experts
from moe_jax._measure import rotation, timer, trial
from moe_jax._tuning.plan import Job, Plan
from moe_jax._tuning.search import search

_NOISE = 0.02  # A plan must beat the heuristic by this share of its time.


class OutOfTimeError(Exception):
    """The budget ran out in the middle of a bucket."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What tuning found for one token count.

    Attributes:
      tokens: The count.
      tactics: The winning ones, in short; "heuristic" if nothing beat it.
      microseconds: Of one call with them.
      heuristic_microseconds: Of one call without tuning. Infinite if that failed.
      tried: How many plans were tried.
      rejected: How many of those were wrong or failed to run.
    """

    tokens: int
    tactics: str
    microseconds: float
    heuristic_microseconds: float
    tried: int
    rejected: int


@dataclasses.dataclass(frozen=True)
class Bucket:
    job: Job
    experts: Experts
    activation: Activation
    dtype: jnp.dtype
    tokens: int
    deadline: float  # On `time.monotonic`'s clock.
    _programs: dict[Plan, Any] = dataclasses.field(default_factory=dict)

    def tune(self) -> tuple[Plan | None, Outcome]:
        """The plan is None if the heuristic's stands."""
        times = search(self.job, self.tokens * self.job.top_k, self._measure)
        heuristic, best = next(iter(times)), min(times, key=times.__getitem__)
        if math.isinf(times[best]):
            raise RuntimeError(
                f"No plan passed at {self.tokens} tokens. The 'moe_jax' log says why."
            )
        before, after = times[heuristic], times[best]
        if best != heuristic and math.isfinite(before):
            # The least of many times is partly luck, and the card's clock drifts. So time again.
            before, after = self._time(heuristic), self._time(best)
        winner = best if after < (1 - _NOISE) * before else None
        counts = len(times), sum(map(math.isinf, times.values()))
        name, microseconds = (str(winner), after) if winner else ("heuristic", before)
        return winner, Outcome(self.tokens, name, microseconds, before, *counts)

    @functools.cached_property
    def _operands(self) -> tuple[jax.Array, list[Any], Experts]:
        rng, job = np.random.default_rng(0), self.job
        routes = [
            (
                trial.uniform_ids(rng, self.tokens, job.experts, job.top_k).astype(np.int32),
                trial.routing_weights(rng, self.tokens, job.top_k),
            )
            for _ in range(trial.CALLS)
        ]
        x = trial.normal(0, (self.tokens, job.hidden), self.dtype)
        return x, jax.device_put(routes), self.experts

    @functools.cached_property
    def _arguments(self) -> tuple[Any, ...]:
        """Of the timed program."""
        x, routes, experts = self._operands
        copies = rotation.copies_for(rotation.Reads.of_layer(x, routes, experts), (x, experts))
        return rotation.rotate(copies, x, routes, experts)

    @functools.cached_property
    def _expected(self) -> Any:
        """For the last routing, whose call runs on whatever the others left in memory."""
        x, routes, experts = self._operands
        step = self._step(lambda *a: reference.apply_experts(*a, self.activation, False, 1.0))
        return jax.jit(step, compiler_options=trial.RUN_ONCE)(
            x.astype(jnp.float32), *routes[-1], experts
        )

    def _step(self, layer: trial.Layer) -> Any:
        return trial.with_gradients(layer) if self.job.is_training else layer

    def _measure(self, plans: Sequence[Plan]) -> Iterator[float]:
        # All compiling ends before any timing starts, or it would delay the launches.
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            futures = [self._start_compiling(plan, pool) for plan in plans]
        tolerance = trial.tolerance(self.dtype, self.experts.w_up, self.job.is_training)
        for plan, future in zip(plans, futures, strict=True):
            self._check_deadline()
            expected = self._expected
            try:
                self._programs[plan] = functools.partial(future.result(), *self._arguments)
                error = trial.relative_error(self._programs[plan]()[-1], expected)
                if not error < tolerance:
                    raise ArithmeticError(f"its error is {error:.1e}, over {tolerance:.0e}")
                microseconds = self._time(plan)
            except Exception as failure:  # One candidate must not cost the others.
                message = "Tuning skips %s at %d tokens: %s"
                reason = trial.first_line(failure)
                logging.getLogger("moe_jax").warning(message, plan, self.tokens, reason)
                microseconds = math.inf
            yield microseconds

    def _start_compiling(self, plan: Plan, pool: ThreadPoolExecutor) -> Future[Any]:
        """Tracing stays on this thread: it holds the GIL, and JAX's settings are per thread."""
        self._check_deadline()
        step = self._step(lambda *a: hopper.run(*a, self.activation, False, plan, plan))
        try:
            lowered = jax.jit(trial.in_sequence(step)).lower(*self._arguments)
        except Exception as error:
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed
        return pool.submit(lowered.compile)

    def _time(self, plan: Plan) -> float:
        return timer.measure(self._programs[plan]).microseconds / len(self._arguments[1])

    def _check_deadline(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTimeError
