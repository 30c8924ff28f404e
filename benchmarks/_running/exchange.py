"""Checks and times exchanges of tokens, there and back."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks._flags import Options
from benchmarks._problems import devices
from benchmarks._problems.problem import Problem, require_one_sound
from benchmarks._problems.routings import Routing
from benchmarks._results.result import Result
from benchmarks._results.table import Table
from benchmarks._running.method import attempt
from benchmarks._values import UsageError, checked, whole
from moe_jax._benchmarking import instruments

ROUTINGS = {"static": "balanced", "uniform": "uniform", "skewed": "skewed"}


@dataclasses.dataclass(frozen=True)
class Exchange(Problem):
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
            f"rows of {2 * self.hidden:,} bytes"
        )

    def check(self) -> None:
        if self.experts % self.ep:
            raise UsageError(
                f"--experts must be a multiple of the {self.ep} ranks, not {self.experts}."
            )
        checked("--top_k", whole(1, self.experts), self.top_k)
        rows = self.tokens * self.top_k * self.ep
        checked("--tokens × --top_k × ranks", whole(1, instruments.MAX_ROWS), rows)

    def measure(self, row: Result, mesh: jax.sharding.Mesh) -> Result:
        strategy, rows = instruments.Strategy(row.implementation), self.ep * self.tokens
        if obstacle := strategy.obstacle(mesh):
            return row._replace(disposition="not_supported", reason=obstacle)
        instruments.require_memory(rows * (self.hidden * 8 + self.experts * 16))
        rng, routing = np.random.default_rng(0), Routing(ROUTINGS[self.routing])
        ids = routing.draw(rng, rows, self.experts, self.top_k).astype(np.int32)
        x = rng.integers(1, 9, (rows, self.hidden), np.int8).astype(jnp.bfloat16)
        weights, marks = (1 + rng.random(shape, np.float32) for shape in (ids.shape, self.experts))
        factors, split = (marks[ids] * weights).sum(1, keepdims=True), jax.P("expert")
        sharding = jax.NamedSharding(mesh, split)
        *operands, own_factors = jax.device_put((x, ids, weights, marks, factors), sharding)
        spread = jax.shard_map(strategy.there_and_back, mesh=mesh, in_specs=split, out_specs=split)
        program = functools.partial(jax.jit(lambda *a: spread(*a).astype(jnp.bfloat16)), *operands)
        has_arrived = _is_scaled_by(program(), operands[0], own_factors)
        return row._replace(
            disposition="passed" if has_arrived else "incorrect",
            nbytes=strategy.bytes_sent(ids, self.experts, self.ep, self.hidden),
            **instruments.time_program(program)._asdict(),
        )


def run(options: Options, exchanges: Sequence[Exchange]) -> int:
    """Returns the exit status."""
    mesh, steps = devices.make_mesh(expert=exchanges[0].ep), len(exchanges) * len(options.dispatch)
    require_one_sound(exchanges)
    shown = "tokens", "routing", "implementation", "µs", "bytes", "GB/s"
    with Table("dispatch", options, steps, shown) as output:
        if not devices.has_gpu():
            output.say("note:     these are virtual devices, so times say nothing about a network")
        for exchange, strategy in itertools.product(exchanges, options.dispatch):
            output.heading(exchange.heading)
            output.advance()
            row = Result(strategy, "invalid_problem", exchange.fault)
            row = row if exchange.fault else attempt(Result(strategy), exchange.measure, mesh)
            output.add(dataclasses.asdict(exchange), row)
    return output.exit_status()


@jax.jit
def _is_scaled_by(y: jax.Array, x: jax.Array, factors: jax.Array) -> jax.Array:
    return jnp.allclose(y.astype(jnp.float32), x * factors, 1e-2)
