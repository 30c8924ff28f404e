"""Finds the fastest tactics for some layers on this GPU, and stores them for moe-jax to use.

  python -m benchmarks.tune --preset=olmoe --dtype=bf16,fp8_block

Run it again to go on where it stopped. Exits with status 1 if a layer could not be tuned.
"""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags

from benchmarks import command, devices, output, shapes, sweep
from benchmarks.command import Flags, UsageError
from benchmarks.entry import Entry
from benchmarks.result import Result
from benchmarks.routings import Routing
from moe_jax import _checks, tuning
from moe_jax._backends import TILED_BACKENDS, choose_tiled_backend
from moe_jax._backends.problem import experts_problem
from moe_jax._measure.trial import first_line
from moe_jax._tuning.table import merge
from moe_jax._tuning.tuner import DEFAULT_TOKENS


def _define_flags(values: Flags) -> None:
    own: Any = {"flag_values": values}
    text = "Over all the ranks. Default: for each, 1 to 15 and the powers of two up to 8192."
    flags.DEFINE_string("tokens", None, text, **own)
    flags.DEFINE_string("table", None, "The file to add to. Default: the one in use.", **own)
    flags.DEFINE_enum("backend", "auto", ["auto", *TILED_BACKENDS], "Whose tactics to tune.", **own)
    flags.DEFINE_float("budget", 300.0, "Seconds for each layer.", lower_bound=0, **own)


def _entries(options: Flags) -> list[Entry]:
    """Their token counts are one rank's, as the table's are."""
    _checks.number("--budget", options.budget, allow_infinite=True)
    given = options.tokens is not None and sweep.integers("tokens", options.tokens)
    entries, points = [], shapes.points(options, {})
    sweep.require_size(len(points) * len(given or DEFAULT_TOKENS))
    for point in points:
        workload = shapes.workload_at(point, Routing("uniform"), is_training=options.train)
        name, ep, tp = point["preset"] or "", point["ep"], point["tp"]
        if workload.is_training and workload.weight_format:
            raise UsageError("Training expands quantised weights to 16 bits: tune --dtype=bf16.")
        tokens = (
            dict.fromkeys(math.ceil(count / ep) for count in given) if given else DEFAULT_TOKENS
        )
        entries.append(entry := Entry(workload, tuple(tokens), name, ep=ep, tp=tp, rank=0))
        entry.check()
        _backend_for(entry, options)
    return entries


def _backend_for(entry: Entry, options: Flags) -> str:
    problem = experts_problem(entry.workload.dtype, entry.share.abstract_experts)
    try:
        return choose_tiled_backend(options.backend, problem)
    except ValueError as error:
        raise UsageError(f"There is nothing to tune. {error}") from error


def _add(table: output.Output, entry: Entry, backend: str, outcome: tuning.Outcome) -> None:
    problem, before = entry.problem(outcome.tokens * entry.ep), outcome.heuristic_microseconds
    table.advance()
    if math.isinf(before):
        table.add(problem, Result("heuristic", "failed", "it was wrong, or could not run"))
    else:
        table.add(problem, Result("heuristic", "passed", "", backend, "", before))
    reason = f"{outcome.tried} tried, {outcome.rejected} rejected"
    row = Result("tuned", "passed", reason, backend, outcome.tactics, outcome.microseconds)
    table.add(problem, row)


def main(argv: Sequence[str]) -> int:
    definers = shapes.define_flags, _define_flags, output.define_flags
    options, _ = command.parse(argv, __doc__, *definers)
    entries = _entries(options)
    path = tuning.default_path() if options.table is None else Path(options.table).expanduser()
    merge(path)  # A file that cannot be added to is refused now.
    steps = sum(len(entry.tokens) for entry in entries)
    table = output.Output("tune", options, steps, ["tokens"], ["µs"])
    devices.say(f"table:    {path}")
    for entry in entries:
        share, backend = entry.share, _backend_for(entry, options)
        table.heading(*entry.heading())
        try:
            tuning.tune(
                share.make_experts(),
                share.top_k,
                activation=share.activation,
                tokens=entry.tokens,
                train=share.is_training,
                backend=backend,
                table=path,
                budget_seconds=options.budget,
                progress=devices.say,
                on_outcome=functools.partial(_add, table, entry, backend),
            )
        except Exception as error:  # One layer's failure must not cost the others.
            table.add(entry.problem(0), Result("tuned", "failed", first_line(error)))
    return table.exit_status(may_be_empty=True)


if __name__ == "__main__":
    command.run(main)
