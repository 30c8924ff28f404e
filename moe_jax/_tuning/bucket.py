"""Checks and times plans at one token count."""

import dataclasses
import functools
import logging
import math
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import jax

from moe_jax._backends.plans import Plan
from moe_jax._tuning import rotation, timer, trial
from moe_jax._tuning.bench import Bench
from moe_jax._tuning.search import FAILED, search

_NOISE = 0.02  # A plan must beat the heuristic by this share of its time.
_SEARCH_RUNS = 3  # Enough to rank candidates. The winner gets the full number.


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
    bench: Bench
    tokens: int
    _programs: dict[Plan, Any] = dataclasses.field(default_factory=dict)

    def tune(self) -> tuple[Plan | None, Outcome]:
        """The plan is None if the heuristic's stands."""
        times = search(self.bench.job, self.tokens, self._measure)
        heuristic, best = next(iter(times)), min(times, key=times.__getitem__)
        if math.isinf(times[best]):
            raise RuntimeError(
                f"No plan passed at {self.tokens} tokens. The 'moe_jax' log says why."
            )
        before, after = times[heuristic], times[best]
        if after < (1 - _NOISE) * before < math.inf:
            # The least of many times is partly luck, so time again. This order cancels a drift
            # in the card's clock.
            order = heuristic, best, best, heuristic
            with self.bench.while_timing():
                again = [self._time(plan, timer.GPU_RUNS // 2).microseconds for plan in order]
            before, after = (again[0] + again[3]) / 2, (again[1] + again[2]) / 2
        winner = best if after < (1 - _NOISE) * before else None
        counts = len(times), sum(map(math.isinf, times.values()))
        name, microseconds = (str(winner), after) if winner else ("heuristic", before)
        return winner, Outcome(self.tokens, name, microseconds, before, *counts)

    @functools.cached_property
    def _operands(self) -> tuple[Any, ...]:
        return self.bench.operands(self.tokens)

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
        return self.bench.reference(x, *routes[-1], experts)

    def _measure(self, plans: Sequence[Plan]) -> list[timer.Timing]:
        if not plans:
            return []
        programs = self.bench.compile(plans, self._arguments)
        jax.block_until_ready((self._arguments, self._expected))  # Another tuner may go first.
        with self.bench.while_timing():
            return [self._try(*pair) for pair in zip(plans, programs, strict=True)]

    def _try(self, plan: Plan, program: Future[Any]) -> timer.Timing:
        self.bench.check_deadline()
        try:
            self._programs[plan] = functools.partial(program.result(), *self._arguments)
            self._check(plan)
            return self._time(plan, _SEARCH_RUNS)
        except Exception as failure:  # One candidate must not cost the others.
            job, reason = self.bench.job, trial.first_line(failure)
            layer = f"{job.experts} {job.weights} experts of {job.hidden} × {job.intermediate}"
            message = "Tuning skips %s for %s at %d tokens: %s"
            logging.getLogger("moe_jax").warning(message, plan, layer, self.tokens, reason)
            return FAILED

    def _check(self, plan: Plan) -> None:
        bench = self.bench
        tolerance = trial.tolerance(bench.dtype, bench.experts.w_up, bench.job.is_training)
        error = trial.relative_error(self._programs[plan]()[-1], self._expected)
        if not error < tolerance:
            raise ArithmeticError(f"its error is {error:.1e}, over {tolerance:.0e}")

    def _time(self, plan: Plan, runs: int) -> timer.Timing:
        return timer.measure(self._programs[plan], runs).per_call(len(self._arguments[1]))
