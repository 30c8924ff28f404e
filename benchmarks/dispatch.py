"""Times the exchange of tokens alone, for each dispatch strategy, and checks where rows arrive.

  python -m benchmarks.dispatch --ep=8 --tokens=1:4096:x4

Exits with status 1 if a row went astray.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from absl import flags

from benchmarks import command, devices, output, sweep
from benchmarks.command import Flags, UsageError
from benchmarks.dispatch_case import ROUTINGS, DispatchCase
from benchmarks.method import Method
from benchmarks.result import Result
from moe_jax._parallel.dispatch import STRATEGIES

_CPU_RANKS = 4
_SIZES = "experts", "top_k", "hidden", "tokens"  # The last changes fastest.


def _define_flags(values: Flags) -> None:
    own: Any = {"flag_values": values}
    text = "Ranks. Default: every GPU, or 4 virtual CPUs."
    flags.DEFINE_integer("ep", None, text, lower_bound=1, **own)
    flags.DEFINE_string("tokens", "384", "Tokens on each rank.", **own)
    flags.DEFINE_string("experts", "16", "Number of experts.", **own)
    flags.DEFINE_string("top_k", "2", "Experts per token.", **own)
    flags.DEFINE_string("hidden", "8192", "bfloat16 values in a row.", **own)
    flags.DEFINE_string("dispatch", ",".join(STRATEGIES), "Strategies.", **own)
    flags.DEFINE_string("routing", ",".join(ROUTINGS), "static loads every rank alike.", **own)


def main(argv: Sequence[str]) -> int:
    definers = _define_flags, output.define_flags, devices.define_flags
    options, _ = command.parse(argv, __doc__, *definers)
    strategies = sweep.names("dispatch", options.dispatch, STRATEGIES)
    sizes = {name: sweep.integers(name, getattr(options, name)) for name in _SIZES}
    points = sweep.product({**sizes, "routing": sweep.names("routing", options.routing, ROUTINGS)})
    sweep.require_size(steps := len(points) * len(strategies))
    devices.start(options, options.ep or _CPU_RANKS)
    mesh = devices.make_mesh(expert=options.ep or jax.device_count())
    cases = [DispatchCase(**point, ep=mesh.size) for point in points]
    if all(case.fault for case in cases):
        raise UsageError(cases[0].fault)

    table = output.Output(
        "dispatch", options, steps, ["tokens", "routing"], ["µs", "bytes", "GB/s"]
    )
    if jax.default_backend() != "gpu":
        devices.say("note:     these are virtual devices, so the times say nothing about a network")
    for heading, group in itertools.groupby(cases, lambda case: case.heading):
        table.heading(heading)
        for case, strategy in itertools.product(group, strategies):
            table.advance()
            table.add(dataclasses.asdict(case), _result(case, mesh, strategy))
    return table.exit_status()


def _result(case: DispatchCase, mesh: jax.sharding.Mesh, strategy: str) -> Result:
    if case.fault:
        return Result(strategy, "invalid_problem", case.fault)
    measure = functools.partial(case.measure, mesh, strategy)
    return Method().attempt(Result(strategy, "not_run"), measure)


if __name__ == "__main__":
    command.run(main)
