"""Times the exchange of tokens alone, for each dispatch strategy, and checks where rows arrive.

  python -m benchmarks.dispatch --ep=8

Exits with status 1 if a row went astray.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags

from benchmarks import command, devices, output, sweep
from benchmarks.command import Flags
from benchmarks.limits import require_memory
from benchmarks.method import Method
from benchmarks.result import Result
from benchmarks.routings import Routing
from moe_jax import _checks
from moe_jax._measure import timer
from moe_jax._parallel.dispatch import STRATEGIES
from moe_jax._parallel.dispatch.exchange import Exchange, Routed, take

_ROUTINGS = {"static": "balanced", "uniform": "uniform", "skewed": "skewed"}
_DTYPE = jnp.dtype(jnp.bfloat16)
_CPU_RANKS = 4


def _define_flags(values: Flags) -> None:
    own: Any = {"flag_values": values}
    count = functools.partial(flags.DEFINE_integer, lower_bound=1, **own)
    count("ep", None, "Ranks. Default: every GPU, or 4 virtual CPUs.")
    count("tokens", 384, "Tokens on each rank.")
    count("experts", 16, "Number of experts.")
    count("top_k", 2, "Experts per token.")
    count("hidden", 8192, "bfloat16 values in a row.")
    flags.DEFINE_string("dispatch", ",".join(STRATEGIES), "Strategies.", **own)
    flags.DEFINE_string("routing", ",".join(_ROUTINGS), "static loads every rank alike.", **own)


def _stamp(arrived: Routed, marks: jax.Array, _: float) -> jax.Array:
    """Stands in for the experts: each multiplies a row by its own mark."""
    assert arrived.weights is not None
    factors = (take(marks, arrived.ids) * arrived.weights).sum(1, keepdims=True)
    return (arrived.x * factors).astype(_DTYPE)


def _measure(options: Flags, mesh: jax.sharding.Mesh, strategy: str, ids: np.ndarray) -> Result:
    """An exchange there and back."""
    rng, experts = np.random.default_rng(1), options.experts
    x = rng.integers(1, 9, (len(ids), options.hidden), np.int8).astype(_DTYPE)
    weights, marks = (1 + rng.random(shape, np.float32) for shape in (ids.shape, experts))
    factors = (marks[ids] * weights).sum(1, keepdims=True)
    arrays = Routed(x, ids, weights), marks, factors  # type: ignore[arg-type]
    routed, own_marks, own_factors = jax.device_put(
        arrays, jax.NamedSharding(mesh, jax.P("expert"))
    )

    exchange = Exchange(("expert",), experts // mesh.size, _stamp)
    run = functools.partial(STRATEGIES[strategy].run, exchange)
    spread = jax.shard_map(run, mesh=mesh, in_specs=jax.P("expert"), out_specs=jax.P("expert"))
    program = functools.partial(jax.jit(lambda *a: spread(*a).astype(_DTYPE)), routed, own_marks)
    is_right = jax.jit(lambda y, x, factors: jnp.allclose(y.astype(jnp.float32), x * factors, 1e-2))
    return Result(
        strategy,
        "passed" if is_right(program(), routed.x, own_factors) else "incorrect",
        nbytes=_bytes_sent(options, strategy, ids, mesh.size),
        **timer.measure(program)._asdict(),
    )


def _bytes_sent(options: Flags, strategy: str, ids: np.ndarray, ranks: int) -> float:
    """By one rank to the others, on average, there and back."""
    owners = (ids // (options.experts // ranks)).reshape(ranks, -1, ids.shape[1])
    goes_to = (owners[..., None] == np.arange(ranks)).any(2).sum(1)  # [sender, receiver]
    module = STRATEGIES[strategy]
    rows = (
        (ranks - 1) * options.tokens
        if module.SENDS_PADDING
        else (goes_to.sum() - goes_to.trace()) / ranks
    )
    returned_bytes = 4 if module.RETURNS_SUMS else _DTYPE.itemsize
    return rows * (options.hidden * (_DTYPE.itemsize + returned_bytes) + 8 * ids.shape[1])


def _checked_mesh(options: Flags) -> jax.sharding.Mesh:
    _checks.count("--top_k", options.top_k, most=options.experts)
    devices.start(options, options.ep or _CPU_RANKS)
    ranks = options.ep or jax.device_count()
    if options.experts % ranks:
        raise ValueError(
            f"--experts must be a multiple of the {ranks} ranks, not {options.experts}."
        )
    _checks.rows("--tokens × --top_k × ranks", options.tokens * options.top_k * ranks)
    require_memory(ranks * options.tokens * (options.hidden * 8 + options.experts * 16))
    return devices.make_mesh(expert=ranks)


def main(argv: Sequence[str]) -> int:
    definers = _define_flags, output.define_flags, devices.define_flags
    options, _ = command.parse(argv, __doc__, *definers)
    strategies = sweep.names("dispatch", options.dispatch, STRATEGIES)
    routings = sweep.names("routing", options.routing, _ROUTINGS)
    mesh = _checked_mesh(options)

    steps, figures = len(routings) * len(strategies), ["µs", "bytes", "GB/s"]
    table = output.Output("dispatch", options, steps, ["routing"], figures)
    if jax.default_backend() != "gpu":
        devices.say("note:     these are virtual devices, so the times say nothing about a network")
    table.heading(
        f"exchange: {mesh.size} ranks of {options.tokens} tokens, top-{options.top_k} of "
        f"{options.experts} experts, rows of {options.hidden * _DTYPE.itemsize:,} bytes"
    )
    sizes = {name: options[name].value for name in ("tokens", "experts", "top_k", "hidden")}
    for routing in routings:
        shape = mesh.size * options.tokens, options.experts, options.top_k
        ids = Routing(_ROUTINGS[routing]).draw(np.random.default_rng(0), *shape).astype(np.int32)
        for strategy in strategies:
            table.advance()
            measure = functools.partial(_measure, options, mesh, strategy, ids)
            result = Method().attempt(Result(strategy, "not_run"), measure)
            table.add({**sizes, "ep": mesh.size, "routing": routing}, result)
    return table.exit_status()


if __name__ == "__main__":
    command.run(main)
