"""Tunes one layer after another, with a row for the heuristic and one for the winner."""

import functools
import math
from collections.abc import Sequence

from benchmarks._flags import Options
from benchmarks._problems.layer import Entry
from benchmarks._results.result import Result
from benchmarks._results.table import Table
from benchmarks._values import UsageError
from moe_jax import tuning
from moe_jax._benchmarking import instruments


def run(options: Options, entries: Sequence[Entry]) -> int:
    """The entries' token counts are one rank's, as the table's are. Returns the exit status."""
    backends = [_backend_for(entry, options.backend) for entry in entries]
    path = options.table or tuning.default_path()
    instruments.open_table(path)
    steps = sum(len(entry.tokens) for entry in entries)
    with Table("tune", options, steps, ["tokens", "implementation", "µs"]) as output:
        output.say(f"table:    {path}")
        for entry, backend in zip(entries, backends, strict=True):
            output.heading(entry.heading())
            try:
                tuning.tune(
                    entry.share.make_experts(),
                    entry.share.top_k,
                    activation=entry.share.activation,
                    tokens=entry.tokens,
                    train=entry.share.is_training,
                    backend=backend,
                    table=path,
                    budget_seconds=options.budget,
                    progress=output.say,
                    on_outcome=functools.partial(_add, output, entry, backend),
                )
            except Exception as error:  # One layer's failure must not cost the others.
                output.add(entry.columns(0), Result("tuned").stopped_by(error))
    return output.exit_status(may_be_empty=True)


def _backend_for(entry: Entry, name: str) -> str:
    entry.check()
    try:
        return entry.share.in_library.backend(name, to_tune=True)
    except ValueError as error:
        raise UsageError(f"There is nothing to tune. {error}") from error


def _add(output: Table, entry: Entry, backend: str, outcome: tuning.Outcome) -> None:
    columns, before = entry.columns(outcome.tokens * entry.ep), outcome.heuristic_microseconds
    output.advance()
    if math.isinf(before):
        output.add(columns, Result("heuristic", "failed", "it was wrong, or could not run"))
    else:
        output.add(columns, Result("heuristic", "passed", "", backend, "", before))
    reason = f"{outcome.tried} tried, {outcome.rejected} rejected"
    row = Result("tuned", "passed", reason, backend, outcome.tactics, outcome.microseconds)
    output.add(columns, row)
