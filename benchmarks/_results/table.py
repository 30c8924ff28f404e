"""Prints each result as a row of a table, and adds it to the user's file."""

import collections
import functools
import importlib.metadata
import textwrap
from collections.abc import Mapping, Sequence
from typing import Self

import jax
import rich.console
import rich.progress
import rich.table

from benchmarks import _values as values
from benchmarks._flags import Flag, Options
from benchmarks._results import files
from benchmarks._results.result import Limits, Result, Value

FLAGS = {
    "output": Flag(None, "A .csv or .json file for the rows.", values.path),
    "overwrite": Flag(False, "Replace --output, once a row has a time."),
    "label": Flag("", "Your own text, stored with each row."),
}
# Rows are printed as they finish, so the columns cannot wait to be fitted to them.
_WIDTHS = dict.fromkeys(["µs", "scaled µs", "tokens/s", "MFLOP"], 11)
_WIDTHS |= {"implementation": 14, "bytes": 14, "status": 0, "name": 23, "format": 15}
_WIDTHS |= {"back end": 9, "weights MB": 10, "against bf16": 12}
_TEXTS = "implementation", "name", "format", "routing", "back end", "status"


@functools.cache
def versions() -> str:
    own = next(iter(importlib.metadata.distributions(name="moe-jax")), None)
    return f"moe-jax {own.version if own else '(not installed)'}, JAX {jax.__version__}"


class Table:
    """`shown` names a problem's columns, "implementation", and figures of `_cells`."""

    def __init__(self, command: str, options: Options, steps: int, shown: Sequence[str]) -> None:
        self._command, self._label, self._shown = command, options.label, ["step", *shown, "status"]
        self._device, is_first = jax.local_devices()[0].device_kind, jax.process_index() == 0
        has_file = is_first and options.output is not None  # One process of several writes.
        self._writer = files.Writer(options.output, options.overwrite) if has_file else None
        self._heading = ""
        self._limits: Limits | None = None
        self._step, self._steps, self._counts = 0, steps, collections.Counter[str]()
        # So wide that no figure is ever cut short. A user's text is never markup.
        self._console = rich.console.Console(
            width=10_000, markup=False, emoji=False, highlight=False, quiet=not is_first
        )
        self._progress = rich.progress.Progress(
            console=self._console,
            auto_refresh=False,  # Its thread would disturb the launches that are timed.
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._progress.add_task("", total=steps)

    def __enter__(self) -> Self:
        self.say(f"device:   {self._device}, {versions()}")
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.stop()

    def say(self, text: str) -> None:
        self._console.print(text)

    def heading(self, text: str, limits: Limits | None = None, shown: Sequence[str] = ()) -> None:
        """Starts a table, whose rows have these limits, unless it is the one in hand."""
        if (text, limits) != (self._heading, self._limits):
            self._heading, self._limits = text, limits
            self._shown = ["step", *shown, "status"] if shown else self._shown
            self.say(f"\n{text}\n" + f"limit:    {limits}\n" * bool(limits))
            self._print({name: name for name in self._shown} | {"step": ""}, style="bold")

    def advance(self) -> None:
        self._progress.update(self._task, completed=self._step, refresh=True)
        self._step += 1

    def add(
        self,
        problem: Mapping[str, Value],
        result: Result,
        limits: Limits | None = None,
        base: float | None = None,
    ) -> None:
        """`limits` replace the table's. `base` is the time that this row's is set against."""
        self._counts[result.disposition] += 1
        figures = result.figures(limits or self._limits)
        status = f"{result.disposition}{': ' * bool(result.reason)}{result.reason}  {result.tactic}"
        cells = {"step": f"{self._step}/{self._steps}", "implementation": result.implementation}
        cells |= {"back end": result.backend or "-"}
        cells |= {"status": status.rstrip(), **_cells(figures, problem, base)}
        self._print({**problem, **cells})
        if result.details:
            self.say(textwrap.indent(result.details, " " * 10))
        if self._writer is None:
            return
        words = "implementation", "backend", "tactic", "disposition", "reason"
        # Last, so that a row which the disk refuses has been seen.
        self._writer.write(
            {
                "results_version": files.VERSION,
                "command": self._command,
                "label": self._label,
                **problem,
                **{name: getattr(result, name) for name in words},
                **figures,
                "kernels": "; ".join(f"{n}={time:.2f}" for n, time in result.by_kernel.items()),
                "device": self._device,
                "versions": versions(),
            }
        )

    def exit_status(self, may_be_empty: bool = False) -> int:
        """1 if anything was wrong or failed, or if nothing ran."""
        counts = self._counts
        self.say(f"\n{', '.join(f'{n} {name}' for name, n in counts.items()) or 'No rows'}.")
        if self._writer is not None and self._writer.keeps_older:
            self.say("No row was timed, so the file of --output is as it was.")
        has_run = may_be_empty or counts["passed"] or counts["not_verified"]
        return int(bool(counts["incorrect"] or counts["failed"] or not has_run))

    def _print(self, cells: Mapping[str, Value], style: str = "") -> None:
        grid = rich.table.Table.grid(padding=(0, 2))
        widths = _WIDTHS | {"step": 2 * len(str(self._steps)) + 1}
        for name in self._shown:
            width = widths.get(name, 8)
            grid.add_column(justify="left" if name in _TEXTS else "right", min_width=width)
        grid.add_row(*(str(cells[name]) for name in self._shown), style=style)
        self._console.print(grid)


def _cells(
    figures: Mapping[str, float | None], problem: Mapping[str, Value], base: float | None
) -> dict[str, str]:
    time, tokens = figures["microseconds"], problem.get("tokens")

    def show(value: float | None, spec: str, divisor: float | None = 1) -> str:
        return "-" if value is None or not divisor else format(value / divisor, spec)

    def rate(value: float | None) -> str:
        return show(value, ".4f" if not value or value < 0.1 else ".3g" if value < 100 else ",.0f")

    return {
        "µs": show(time, ",.1f"),
        "scaled µs": show(figures["scaled_microseconds"], ",.1f"),
        "tokens/s": show(tokens * 1e6 if isinstance(tokens, int) else None, ",.0f", time),
        "TFLOP/s": rate(figures["tflops_per_s"]),
        "GB/s": rate(figures["gb_per_s"]),
        "launches": show(figures["launches"], ".3g"),
        "limit µs": show(figures["limit_microseconds"], ",.1f"),
        "of limit": show(figures["limit_microseconds"], ".1%", time),
        "peak MB": show(figures["peak_bytes"], ",.0f", 1e6),
        "MFLOP": show(figures["flops"], ",.1f", 1e6),
        "bytes": show(figures["bytes"], ",.0f"),
        "error": show(figures["error"], ".1e"),
        "format": str(problem.get("compute_format") or problem.get("dtype")),
        "steps": show(time, ".2f", base),
        "speed-up": show(base, ".2f", time),
        "weights MB": show(figures["weight_bytes"], ",.1f", 1e6),
        "against bf16": show(figures["format_error"], ".1%"),
    }
