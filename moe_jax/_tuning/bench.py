"""Random operands for a job, and the programs that run plans on them."""

import dataclasses
import functools
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax._backends.plans import Job, Plan
from moe_jax._experts.activations import Activation
from moe_jax._experts.weights import Experts
from moe_jax._quant.array import is_quantized
from moe_jax._tuning import rotation, trial

# Fewer tokens are padded to this many, which go to no expert. The matmuls have the same work to
# do, and all those counts can share their compiled programs. One token has kernels of its own.
_LEAST_TOKENS = 16


class OutOfTimeError(Exception):
    """The budget ran out in the middle of a bucket."""


@dataclasses.dataclass(frozen=True)
class Bench:
    job: Job
    experts: Experts
    activation: Activation
    dtype: jnp.dtype
    deadline: float  # On `time.monotonic`'s clock.
    while_timing: Callable[[], AbstractContextManager[Any]]
    _compiled: dict[Any, Future[Any]] = dataclasses.field(default_factory=dict)

    def operands(self, tokens: int) -> tuple[jax.Array, list[Any], Experts]:
        """x, a routing for each call, and the experts."""
        rng, job = np.random.default_rng(0), self.job
        padded = tokens if tokens == 1 else max(tokens, _LEAST_TOKENS)

        def route() -> tuple[np.ndarray, np.ndarray]:
            ids = trial.uniform_ids(rng, padded, job.experts, job.top_k).astype(np.int32)
            ids[tokens:] = -1
            return ids, trial.routing_weights(rng, padded, job.top_k)

        routes = jax.device_put([route() for _ in range(self._calls)])
        return trial.normal(0, (padded, job.hidden), self.dtype), routes, self.experts

    @functools.cached_property
    def reference(self) -> Callable[..., Any]:
        step = self._step("reference")
        return jax.jit(
            lambda x, *rest: step(x.astype(jnp.float32), *rest), compiler_options=trial.RUN_ONCE
        )

    def compile(self, plans: Sequence[Plan], arguments: tuple[Any, ...]) -> list[Future[Any]]:
        """All compiling ends before this returns, or it would delay the launches that are timed."""
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves(arguments))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for plan in plans:
                if (plan, shapes) not in self._compiled:
                    self._compiled[plan, shapes] = self._start_compiling(plan, arguments, pool)
        return [self._compiled[plan, shapes] for plan in plans]

    def check_deadline(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTimeError

    @functools.cached_property
    def _calls(self) -> int:
        if not self.job.is_training:
            return trial.CALLS
        return rotation.calls_that_fit(trial.CALLS, rotation.bytes_in(self.experts))

    def _step(self, backend: str, plan: Plan | None = None) -> Any:
        layer = trial.layer_on(backend, self.activation, plan)
        is_frozen = is_quantized(self.experts.w_up)
        return trial.with_gradients(layer, is_frozen) if self.job.is_training else layer

    def _start_compiling(self, plan: Plan, arguments: Any, pool: ThreadPoolExecutor) -> Future[Any]:
        """Tracing stays on this thread: it holds the GIL, and JAX's settings are per thread."""
        self.check_deadline()
        step = self._step(self.job.backend, plan)
        try:
            lowered = jax.jit(trial.in_sequence(step)).lower(*arguments)
        except Exception as error:
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed
        return pool.submit(lowered.compile)
