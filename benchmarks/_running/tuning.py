"""Tunes layers, with a row for the heuristic and one for the winner."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks._flags import Options
from benchmarks._problems.layer import Entry
from benchmarks._results.result import Result
from benchmarks._results.table import Table
from benchmarks._running import turns, workers
from benchmarks._values import UsageError
from moe_jax import tuning
from moe_jax._benchmarking import instruments

type News = str | tuning.Outcome | Result  # A line of progress, a finished count, or a failure.


class Tuner(NamedTuple):
    """Of one layer."""

    entry: Entry
    backend: str
    table: Path
    seconds: float

    def run(
        self, tell: Callable[[News], None], while_timing: Callable[[], Any] = contextlib.nullcontext
    ) -> None:
        layer = self.entry.share
        try:
            tuning.tune(
                layer.make_experts(),
                layer.top_k,
                activation=layer.activation,
                tokens=self.entry.tokens,
                train=layer.is_training,
                backend=self.backend,
                table=self.table,
                budget_seconds=self.seconds,
                progress=tell,
                on_outcome=tell,
                while_timing=while_timing,
            )
        except Exception as error:  # One layer's failure must not cost the others.
            tell(Result("tuned").stopped_by(error))

    def in_turns(self, turn: turns.Turn) -> None:
        workers.start_the_profiler()
        self.run(turn.send, turn.alone)

    def show(self, output: Table, news: News) -> None:
        output.heading(self.entry.heading())
        if isinstance(news, str):
            output.say(news)
        elif isinstance(news, Result):
            output.add(self.entry.columns(0), news)
        else:
            output.advance()
            for row in _rows(news, self.backend):
                output.add(self.entry.columns(news.tokens * self.entry.ep), row)


def run(options: Options, entries: Sequence[Entry]) -> int:
    """The entries' token counts are one rank's, as the table's are. Returns the exit status."""
    path, jobs = options.table or tuning.default_path(), min(options.jobs, len(entries))
    # Tuners that run together spend most of their time waiting for each other.
    tuners = [
        Tuner(entry, _backend_for(entry, options.backend), path, options.budget * jobs)
        for entry in entries
    ]
    instruments.open_table(path)
    steps = sum(len(entry.tokens) for entry in entries)
    with Table("tune", options, steps, ["tokens", "implementation", "µs"]) as output:
        output.say(f"table:    {path}")
        if jobs > 1:
            _run_together(tuners, jobs, output)
        else:
            for tuner in tuners:
                output.heading(tuner.entry.heading())
                tuner.run(functools.partial(tuner.show, output))
    return output.exit_status(may_be_empty=True)


def _run_together(tuners: Sequence[Tuner], jobs: int, output: Table) -> None:
    with contextlib.closing(turns.run([tuner.in_turns for tuner in tuners], jobs)) as messages:
        for index, message in messages:
            if not isinstance(message, turns.Ended):
                tuners[index].show(output, message)
            elif message.exit_code:
                reason = f"its process ended with status {message.exit_code}"
                tuners[index].show(output, Result("tuned", "failed", reason))


def _backend_for(entry: Entry, name: str) -> str:
    entry.check()
    try:
        return entry.share.in_library.backend(name, to_tune=True)
    except ValueError as error:
        raise UsageError(f"There is nothing to tune. {error}") from error


def _rows(outcome: tuning.Outcome, backend: str) -> tuple[Result, Result]:
    heuristic = Result("heuristic", "passed", "", backend, "", outcome.heuristic_microseconds)
    if math.isinf(outcome.heuristic_microseconds):
        heuristic = Result("heuristic", "failed", "it was wrong, or could not run")
    reason = f"{outcome.tried} tried, {outcome.rejected} rejected"
    tuned = Result("tuned", "passed", reason, backend, outcome.tactics, outcome.microseconds)
    return heuristic, tuned
