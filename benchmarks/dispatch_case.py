"""Checks and times one exchange of tokens, there and back."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.limits import require_memory
from benchmarks.result import Result
from benchmarks.routings import Routing
from moe_jax import _checks
from moe_jax._indexing import take
from moe_jax._measure import timer
from moe_jax._parallel.dispatch import STRATEGIES
from moe_jax._parallel.dispatch.exchange import Exchange, Routed

ROUTINGS = {"static": "balanced", "uniform": "uniform", "skewed": "skewed"}
_DTYPE = jnp.dtype(jnp.bfloat16)


@dataclasses.dataclass(frozen=True)
class DispatchCase:
    """Its fields are named as in flags and result files."""

    tokens: int  # On each rank.
    experts: int
    top_k: int
    hidden: int
    ep: int
    routing: str

    @property
    def heading(self) -> str:
        return (
            f"exchange: {self.ep} ranks, top-{self.top_k} of {self.experts} experts, "
            f"rows of {self.hidden * _DTYPE.itemsize:,} bytes"
        )

    @property
    def fault(self) -> str:
        """Why there is no such exchange, or else empty."""
        if self.experts % self.ep:
            return f"--experts must be a multiple of the {self.ep} ranks, not {self.experts}."
        try:
            _checks.count("--top_k", self.top_k, most=self.experts)
            _checks.rows("--tokens × --top_k × ranks", self.tokens * self.top_k * self.ep)
        except ValueError as error:
            return str(error)
        return ""

    def measure(self, mesh: jax.sharding.Mesh, strategy: str) -> Result:
        require_memory(self.ep * self.tokens * (self.hidden * 8 + self.experts * 16))
        rng, rows = np.random.default_rng(0), self.ep * self.tokens
        routing = Routing(ROUTINGS[self.routing])
        ids = routing.draw(rng, rows, self.experts, self.top_k).astype(np.int32)
        x = rng.integers(1, 9, (rows, self.hidden), np.int8).astype(_DTYPE)
        weights, marks = (1 + rng.random(shape, np.float32) for shape in (ids.shape, self.experts))
        factors = (marks[ids] * weights).sum(1, keepdims=True)
        arrays, split = (Routed(x, ids, weights), marks, factors), jax.P("expert")  # type: ignore[arg-type]
        routed, own_marks, own_factors = jax.device_put(arrays, jax.NamedSharding(mesh, split))

        exchange = Exchange(("expert",), self.experts // self.ep, _stamp)
        run = functools.partial(STRATEGIES[strategy].run, exchange)
        spread = jax.shard_map(run, mesh=mesh, in_specs=split, out_specs=split)
        there_and_back = jax.jit(lambda routed, marks: spread(routed, marks).astype(_DTYPE))
        program = functools.partial(there_and_back, routed, own_marks)
        return Result(
            strategy,
            "passed" if _is_scaled_by(program(), routed.x, own_factors) else "incorrect",
            nbytes=self._bytes_sent(strategy, ids),
            **timer.measure(program)._asdict(),
        )

    def _bytes_sent(self, strategy: str, ids: np.ndarray) -> float:
        """By one rank to the others, on average, there and back."""
        ranks, module = self.ep, STRATEGIES[strategy]
        owners = (ids // (self.experts // ranks)).reshape(ranks, -1, self.top_k)
        goes_to = (owners[..., None] == np.arange(ranks)).any(2).sum(1)  # [sender, receiver]
        live_rows = (goes_to.sum() - goes_to.trace()) / ranks
        rows = (ranks - 1) * self.tokens if module.SENDS_PADDING else live_rows
        returned_bytes = 4 if module.RETURNS_SUMS else _DTYPE.itemsize
        return rows * (self.hidden * (_DTYPE.itemsize + returned_bytes) + 8 * self.top_k)


def _stamp(arrived: Routed, marks: jax.Array, _: float) -> jax.Array:
    """Stands in for the experts: each multiplies a row by its own mark."""
    assert arrived.weights is not None
    factors = (take(marks, arrived.ids) * arrived.weights).sum(1, keepdims=True)
    return (arrived.x * factors).astype(_DTYPE)


@jax.jit
def _is_scaled_by(y: jax.Array, x: jax.Array, factors: jax.Array) -> jax.Array:
    return jnp.allclose(y.astype(jnp.float32), x * factors, 1e-2)
